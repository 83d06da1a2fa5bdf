"""The `providers` and `gateway` sections: where the gateway may forward to, and what it enforces."""

import re
from typing import Annotated, Any, Final, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from reknit.config.mistakes import Mistake
from reknit.config.section import Section
from reknit.config.units import Duration

NAME: Final = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")  # of a service or a provider, as an address holds it

Rate = Annotated[float, Field(ge=0)]


def _checked_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError("this name is part of an address, so use only letters, digits, '.', '_' and '-'")
    return name


ProviderName = Annotated[str, AfterValidator(_checked_name)]


class ProviderSettings(Section):
    """One entry of `providers`."""

    url: str
    key_env: str | None = None  # the variable that holds its key; without it, clients send their own

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if self.key_env is not None and not (self.key_env.isidentifier() and len(self.key_env) < 50):
            raise Mistake(("key_env",), "give the name of the variable that holds the key, not the key")
        if why := address_mistake(self.url):
            raise Mistake(("url",), why)
        return self


def address_mistake(url: str) -> str | None:
    """Why this cannot be a provider's base address, if it cannot."""
    try:
        parts = urlsplit(url)
        is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole or not re.fullmatch("[!-~]+", url):
        return "give a whole address, such as https://api.openai.com/v1"
    if "@" in parts.netloc:
        return "keep credentials out of the address; name the key's variable in key_env"
    if "?" in url or "#" in url:
        return "give the address without a query; clients send their own"
    return None


class BudgetSettings(Section):
    """A budget: the arguments of `reknit.Budget`."""

    usd: float | None = Field(default=None, ge=0)
    tokens: int | None = Field(default=None, ge=0)
    steps: int | None = Field(default=None, ge=0)
    seconds: float | None = Field(default=None, ge=0)
    cheaper: dict[str, str] = {}
    cheaper_at: float = Field(default=0.8, ge=0, le=1)

    @model_validator(mode="after")
    def _cheaper_needs_dollars(self) -> Self:
        if self.cheaper and self.usd is None:
            raise Mistake(("cheaper",), "it takes over at a share of the dollars, so the budget needs `usd`")
        return self


class PriceSettings(Section):
    """A model's price, in dollars for a million tokens: the arguments of `reknit.Price`."""

    input: Rate
    output: Rate
    cache_read: Rate | None = None
    cache_write: Rate | None = None
    input_audio: Rate | None = None
    output_audio: Rate | None = None
    output_image: Rate | None = None
    window: int | None = Field(default=None, gt=0)


class ToolSettings(Section):
    """What is known of a tool: the options of `reknit.tool` that need no code."""

    read_only: bool = False
    poller: bool = False


class GatewaySettings(Section):
    """The `gateway` section, at the top level or in a service. With nothing set, the gateway only observes."""

    budget: BudgetSettings | None = None
    session_budget: BudgetSettings | None = None
    daily_budget: BudgetSettings | None = None
    stop_loops: bool = False
    trim_on_overflow: bool = False
    capture_content: bool = False
    failover: dict[str, Any] = {}  # as `reknit.init` takes it, and checked by the same code
    prices: dict[str, PriceSettings] = {}
    tools: dict[str, ToolSettings] = {}
    tool_timeout: Duration = 600.0  # for which a run waits for a tool's result

    @model_validator(mode="after")
    def _a_day_has_no_seconds(self) -> Self:
        if self.daily_budget is not None and self.daily_budget.seconds is not None:
            raise Mistake(("daily_budget", "seconds"), "a daily budget limits usd, tokens or steps")
        return self
