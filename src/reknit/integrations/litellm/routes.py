"""Where a call of LiteLLM's goes: its provider, and the provider's own name for the model."""

import sys
from functools import lru_cache
from typing import Final, NamedTuple

from reknit.formats.providers import conventional_name

# Parts of a name that choose one of a provider's APIs, as in bedrock/converse/MODEL.
_APIS: Final = ("converse/", "invoke/", "converse_like/", "responses/", "chat_completions/", "o_series/")


class ModelRoute(NamedTuple):
    """A model's name, as LiteLLM reads it."""

    provider: str | None  # LiteLLM's name for it
    prefix: str  # what stands before the provider's own name for the model
    model: str

    def provider_name(self) -> str:
        """The provider, as the GenAI conventions name it."""
        return conventional_name(self.provider or "litellm")

    def full_prefix(self) -> str:
        """What keeps any other model's name at this provider."""
        return self.prefix or (f"{self.provider}/" if self.provider else "")


@lru_cache(maxsize=1024)
def route_of(name: str, provider: str | None) -> ModelRoute:
    """Read a model's name, with its `custom_llm_provider`. LiteLLM's own reader is slow, and for some it signs in."""
    litellm = sys.modules["litellm"]
    first, slash, model = name.partition("/")
    if slash and (first == provider or (provider is None and first in litellm.provider_list)):
        provider = first
    else:
        model = name
    if provider is None and (listed := litellm.model_cost.get(name, {}).get("litellm_provider")):
        provider = listed.partition("-")[0].removesuffix("_converse")  # as in vertex_ai-language-models
    for api in _APIS:
        model = model.removeprefix(api)
    return ModelRoute(provider, name.removesuffix(model), model)
