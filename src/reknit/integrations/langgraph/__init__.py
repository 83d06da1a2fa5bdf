"""LangGraph: its invocations, nodes and checkpoints."""

from typing import Final

from reknit.integrations.patching import Patch, PatchTarget

PATCH: Final = Patch(
    "langgraph",
    (
        PatchTarget("langgraph.pregel.main", "langgraph.runs", "langgraph", ("1",)),
        PatchTarget("langgraph.pregel.main", "langgraph.plans"),  # after the one above, so that it is around it
    ),
    when_off="a graph's invocation is no run, and no budget holds over it, except inside reknit.run",
)
PATCHES: Final = (PATCH,)
