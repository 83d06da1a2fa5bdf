"""The `signoz` section. With it, SigNoz is the evidence source and the embedded store keeps no telemetry."""

import os
from typing import Annotated, Final, Literal

from pydantic import AfterValidator, Field, HttpUrl, ValidationError

from reknit.config.section import Section
from reknit.config.units import Duration

URL_VARIABLE: Final = "SIGNOZ_URL"


class SigNozSetupError(Exception):
    """Something that SigNoz needs was not given; the message says where to give it."""


def address(text: str) -> str:
    """A base address without its last slash. The complaint never repeats it, since it may hold a password."""
    text = text.strip()
    try:
        parts = HttpUrl(text) if text.isprintable() and "://" in text else None
    except ValidationError:
        parts = None
    if not parts or parts.port == 0 or parts.query is not None or parts.fragment is not None:
        raise ValueError("give a whole address, such as http://signoz:8080")
    if parts.username or parts.password:
        raise ValueError("an address may hold no user name or password, since it is shown in links and messages")
    return text.rstrip("/")


def _variable(name: str) -> str:
    if not (name.isidentifier() and name.isupper()):
        raise ValueError("give the name of the variable that holds the key, such as SIGNOZ_API_KEY, not the key")
    return name


Address = Annotated[str, AfterValidator(address)]


class SigNoz(Section):
    """The `signoz` section."""

    url: Address | None = None  # the API; without it, SIGNOZ_URL
    api_key_env: Annotated[str, AfterValidator(_variable)] = "SIGNOZ_API_KEY"
    public_url: Address | None = None  # what people's browsers reach, if that is not `url`
    otlp: Address | None = None  # the collector, for the supervisor's own telemetry; without it, the OTEL_* variables
    otlp_protocol: Literal["http", "grpc"] | None = None  # without it, grpc on port 4317 and http on any other
    lag: Duration = Field(default=10.0, le=120)  # from a span's end until Reknit has read it, at the most
    poll: Duration = Field(default=1.0, ge=0.1, le=60)
    supervisor_url: Address | None = None  # where SigNoz reaches Reknit, for the webhook
    name: str = Field(default="reknit", pattern=r"^[a-z][a-z0-9-]{0,29}$")  # marks what this supervisor made there
    people: tuple[str, ...] = ()  # SigNoz's own channels, to be told when the supervisor goes quiet

    def api(self) -> str:
        """The address of SigNoz's API. Raises SigNozSetupError."""
        given = self.url or os.environ.get(URL_VARIABLE, "").strip()
        if not given:
            raise SigNozSetupError(f"Say where SigNoz is: set {URL_VARIABLE}, or signoz.url in the configuration.")
        try:
            return address(given)
        except ValueError as error:
            raise SigNozSetupError(f"{URL_VARIABLE}: {error}.") from None

    def key(self) -> str:
        """The service account's key, from its variable. Raises SigNozSetupError."""
        key = os.environ.get(self.api_key_env, "").strip()
        if not key:
            raise SigNozSetupError(f"Set {self.api_key_env} to the key of a SigNoz service account.")
        if not (key.isascii() and key.isprintable()):
            raise SigNozSetupError(f"{self.api_key_env} holds a line break or another character that no key has.")
        return key
