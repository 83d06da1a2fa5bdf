"""Two graphs that run for a thousand checkpoints, in a module that imports LangGraph and nothing else."""

from collections.abc import Callable
from typing import Annotated, Any, Final, TypedDict

from langchain_core.messages import AIMessage
from langgraph.graph import END, START, StateGraph
from langgraph.graph.message import add_messages

CHECKPOINTS: Final = 1000


class Talk(TypedDict, total=False):
    messages: Annotated[list[Any], add_messages]
    count: int
    note: str


def _long(step: Callable[[int], Talk]) -> Any:
    builder = StateGraph(Talk)
    for name, following in (("think", "act"), ("act", "think")):
        builder.add_node(name, lambda state: {"count": state["count"] + 1, **step(state["count"])})
        builder.add_conditional_edges(name, lambda state, to=following: to if state["count"] < CHECKPOINTS - 2 else END)
    return builder.add_edge(START, "think")


steady = _long(lambda count: {"note": f"{count} " * 250})
growing = _long(lambda count: {"messages": [AIMessage(f"Step {count}: " + "some words " * 15)]})
