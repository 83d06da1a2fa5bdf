"""A small graph to rewind, which stops to ask a person, and has a key of text that looks like a number."""

from typing import TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import interrupt


class State(TypedDict, total=False):
    zip: str
    label: str


def ship(state):
    confirmed = interrupt(f"Ship to {state['zip']}?")
    return {"label": f"to {state['zip']}" if confirmed is True else "cancelled"}


def shipped_to_new_york(state):
    return state["zip"] == "10001" and state["label"] == "to 10001", state["label"]


builder = StateGraph(State).add_node(ship).add_edge(START, "ship")
