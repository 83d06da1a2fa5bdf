"""CrewAI."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "crewai",
    (
        PatchTarget("crewai", "crewai.patches", "crewai", ("1.15",), beside="crewai.crew"),
        PatchTarget("crewai.lite_agent", "crewai.lite_patches"),  # apart, since it is deprecated and may go
    ),
    when_off="a kickoff is no run, and its tool calls are not guarded, except under reknit.run and @reknit.tool",
)
PATCHES: Final = (PATCH,)
