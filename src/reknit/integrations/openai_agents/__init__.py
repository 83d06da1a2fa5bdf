"""The OpenAI Agents SDK."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "openai-agents",
    (
        PatchTarget("agents.run", "openai_agents.patches", "openai-agents", ("0.30",), beside="agents.run_context"),
        PatchTarget("agents.run_internal.tool_actions", "openai_agents.native_tools"),
    ),
    when_off=(
        "no budget holds over what a Runner runs, except inside reknit.run, "
        "and its tool calls are not guarded, and count in no budget, except under guard_tool"
    ),
)
PATCHES: Final = (PATCH,)
