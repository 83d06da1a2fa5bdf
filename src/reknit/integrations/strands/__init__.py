"""Strands Agents."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "strands",
    (
        PatchTarget("strands.agent.agent", "strands.patches", "strands-agents", ("1.72",)),
        PatchTarget("strands.multiagent.graph", "strands.patches"),
        PatchTarget("strands.multiagent.swarm", "strands.patches"),
    ),
    when_off=(
        "no budget holds over an agent's invocation, except inside reknit.run, "
        "and its tool calls are not guarded, and count in no budget, except under StrandsGuardPlugin"
    ),
)
PATCHES: Final = (PATCH,)
