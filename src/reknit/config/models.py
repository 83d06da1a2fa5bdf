"""The `models` section: the language models that may explain and advise. Without it, none is ever called."""

from typing import Annotated, Final, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from reknit.config.mistakes import Mistake
from reknit.config.section import Section
from reknit.config.signoz import Address
from reknit.config.units import Duration

KEY_VARIABLES: Final = {"groq": "GROQ_API_KEY", "openai": "OPENAI_API_KEY", "anthropic": "ANTHROPIC_API_KEY"}


class Model(Section):
    """One language model, and how to reach it."""

    provider: Literal["groq", "openai", "anthropic"] = "openai"
    name: str = Field(min_length=1)
    url: Address | None = None  # another server with the provider's API
    key_env: str | None = None  # the variable that holds the key; with `url`, no key is sent unless this is given

    @field_validator("key_env")
    @classmethod
    def _is_no_key(cls, name: str) -> str:
        if not (name.isidentifier() and name.isupper()):
            raise ValueError("give the name of the variable that holds the key, such as GROQ_API_KEY, not the key")
        return name

    @model_validator(mode="after")
    def _says_where(self) -> Self:
        if self.url is None and "provider" not in self.model_fields_set:
            raise Mistake(("name",), "say where the model is, with 'provider' or 'url'")
        return self

    @property
    def key_variable(self) -> str | None:
        """The variable that holds its key; None if no key is sent."""
        return self.key_env or (None if self.url else KEY_VARIABLES[self.provider])


def _spelt_out(value: object) -> object:
    if not isinstance(value, str):
        return value
    provider, _, name = value.partition(":")
    if provider not in KEY_VARIABLES or not name:
        raise ValueError(f"write PROVIDER:MODEL, with one of {', '.join(KEY_VARIABLES)}; or {{name: ..., url: ...}}")
    return {"provider": provider, "name": name.strip()}


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


class Models(Section):
    """The `models` section."""

    # The first that answers is used.
    use: Annotated[tuple[Annotated[Model, BeforeValidator(_spelt_out)], ...], BeforeValidator(_listed)] = ()
    investigate: bool = True
    tokens_per_minute: int = Field(default=6000, ge=2000)  # the investigator's; also the most for one answer
    deadline: Duration = 60.0  # for one investigation or answer
    signoz_mcp: Address | None = None  # SigNoz's MCP server, such as http://signoz-mcp:8000/mcp
