"""Hugging Face's smolagents."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "smolagents",
    (PatchTarget("smolagents.agents", "smolagents.patches", "smolagents", ("1.26",)),),
    when_off="an agent's run is no run, and its tool calls are not guarded, except under reknit.run and @reknit.tool",
)
PATCHES: Final = (PATCH,)
