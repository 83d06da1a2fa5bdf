"""Pydantic AI."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "pydantic-ai",
    (PatchTarget("pydantic_ai.agent", "pydantic_ai.patches", "pydantic-ai-slim", ("2",)),),
    when_off="its runs and tool calls are not guarded, and count in no budget, except under GuardCapability",
)
PATCHES: Final = (PATCH,)
