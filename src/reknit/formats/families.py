"""What a model's name, or a provider's address, says of the calls that can work."""

import re
from functools import lru_cache
from typing import Final, NamedTuple

from reknit.formats.providers import provider_at


class ModelFamily(NamedTuple):
    """The models whose names show whose API serves them."""

    owner: str
    names: str  # a pattern for how they begin
    libraries: tuple[str, ...]  # the clients that call them there
    provider: str  # in the GenAI conventions: the one that serves no other family


_ON_BEDROCK: Final = (
    r"arn:aws[\w-]*:bedrock:|([a-z-]+\.)?(ai21|amazon|anthropic|cohere|deepseek|meta|mistral|qwen|writer)\.[a-z]"
)
_FAMILIES: Final = (
    ModelFamily("OpenAI", r"(ft:)?(gpt-(?!oss)|chatgpt-|codex-|o\d\b|text-embedding-(3|ada))", ("openai",), "openai"),
    ModelFamily("Anthropic", r"claude-", ("anthropic",), "anthropic"),
    ModelFamily("Google", r"(models/)?gemini-|tunedModels/", ("google-genai",), "gcp.gemini"),
    ModelFamily("Bedrock", _ON_BEDROCK, ("Bedrock", "anthropic", "openai"), "aws.bedrock"),
)
# The APIs that take only some wire formats.
_FORMATS_AT: Final = {
    "openai": ("chat", "responses", "embeddings", "decisions"),
    "anthropic": ("messages", "chat"),
}


def family_of(model: str) -> ModelFamily | None:
    """None if the name says nothing, as a deployment's or an open model's does not."""
    return next((family for family in _FAMILIES if re.match(family.names, model)), None)


@lru_cache(maxsize=256)
def why_not_served(model: str, url: str, format: str | None = None) -> str | None:
    """Why an address is sure to refuse calls to a model, in a format if one is named, and what to do about it."""
    provider = provider_at(url)
    host = next((family for family in _FAMILIES if family.provider == provider), None)
    if host is None:
        return None
    if family_of(model) not in (None, host):
        return f"is {host.owner}'s API, which has no model {model}; name one of its own, as that API spells it"
    if format is not None and format not in _FORMATS_AT.get(host.provider, (format,)):
        return f"is {host.owner}'s API, which does not speak the wire format {format!r}; name a provider that does"
    return None
