"""A small graph to rewind. It picks a policy, works a refund out from it, and replies."""

from typing import TypedDict

from langgraph.graph import END, START, StateGraph

RATES = {"current": 1.0, "archived": 0.5}


class State(TypedDict, total=False):
    paid: float
    policy: str
    refund: float
    reply: str


def choose_policy(state):
    return {"policy": "archived" if state["paid"] > 100 else "current"}


def work_out(state):
    if state["paid"] < 0:
        raise ValueError("the order has no payment")
    return {"refund": state["paid"] * RATES[state["policy"]]}


def reply(state):
    return {"reply": f"We have refunded ${state['refund']:.2f}."}


def refunded_in_full(state):
    return state["refund"] == state["paid"], f"refunded {state['refund']:.2f} of {state['paid']:.2f}"


builder = StateGraph(State).add_sequence([choose_policy, work_out, reply])
builder.add_edge(START, "choose_policy").add_edge("reply", END)
