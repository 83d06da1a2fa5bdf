"""Google's Agent Development Kit."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "google-adk",
    (
        PatchTarget("google.adk.tools.base_tool", "google_adk.tool_patches"),
        PatchTarget("google.adk.agents.base_agent", "google_adk.run_patches"),
        PatchTarget("google.adk.runners", "google_adk.run_patches", "google-adk", ("2.17",)),
        PatchTarget("google.adk.workflow._retry_config", "google_adk.run_patches"),
    ),
    when_off=(
        "no budget holds over what a Runner runs, except inside reknit.run, "
        "and its tool calls are not guarded, and count in no budget, except under AdkGuardPlugin"
    ),
)
PATCHES: Final = (PATCH,)
