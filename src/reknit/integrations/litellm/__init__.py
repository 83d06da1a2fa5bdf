"""LiteLLM's library, to any provider."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "litellm",
    (PatchTarget("litellm", "litellm.requests", "litellm", ("1.115",)),),
    when_off="calls that LiteLLM makes are guarded only where it makes them through the openai client",
)
PATCHES: Final = (PATCH,)
