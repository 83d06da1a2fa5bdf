"""The providers that the gateway may forward to."""

import os
import re
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from reknit.config.gateway import ProviderSettings
from reknit.formats import WireFormat
from reknit.formats.providers import provider_at
from reknit.gateway.errors import GatewayError
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.protocol.tokens import is_loopback


@dataclass(frozen=True, slots=True)
class Upstream:
    """A configured provider. No request goes anywhere but to the `origin` of one of these."""

    name: str
    url: str
    origin: str
    path: str  # the rest of `url`
    key: str | None = field(repr=False)
    proxy: str | None = field(repr=False)  # from HTTPS_PROXY and its like

    def endpoint(self, format: WireFormat, usual_provider: str) -> Endpoint:
        """Its API in a format. At an unknown address, models have the usual provider's prices."""
        return Endpoint(format, provider_at(self.url) or usual_provider, self.url)

    @classmethod
    def configured(cls, name: str, settings: ProviderSettings) -> Self:
        """The provider, with its key read from its variable. Raises GatewayError."""
        url = settings.url.rstrip("/")
        parts = urlsplit(url)
        key = None
        if settings.key_env is not None:
            key = os.environ.get(settings.key_env, "").strip()
            if not re.fullmatch("[!-~]+", key):
                problem = "holds characters that no key has" if key else "is not set"
                raise GatewayError(f"The variable that providers.{name}.key_env names {problem}.")
        is_direct = is_loopback(url) or urllib.request.proxy_bypass(parts.netloc)
        proxy = None if is_direct else urllib.request.getproxies().get(parts.scheme)
        return cls(name, url, f"{parts.scheme}://{parts.netloc}", parts.path, key, proxy)


def read_providers(configured: Mapping[str, ProviderSettings]) -> dict[str, Upstream]:
    """The `providers` section, by name. Raises GatewayError."""
    if not configured:
        example = 'providers: {main: {url: "https://api.openai.com/v1", key_env: OPENAI_API_KEY}}'
        raise GatewayError(f"The gateway forwards only to configured providers. Add to reknit.yaml:\n  {example}")
    return {name: Upstream.configured(name, settings) for name, settings in configured.items()}
