import operator
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, TypedDict

from langgraph.graph import START, StateGraph

from tests.guard.fakes import completion, reply


@dataclass
class Checkpoints:
    saver: Any
    address: str
    tables: tuple

    def rows(self, thread=None):
        """Straight from the database."""
        where = f" WHERE thread_id = '{thread}'" if thread else ""
        return [sorted(map(repr, self.saver.conn.execute(f"SELECT * FROM {one}{where}"))) for one in self.tables]


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    value: int
    text: str


def on(thread="t", **more):
    return {"configurable": {"thread_id": thread, **more}}


def chain(nodes, state=State):
    builder = StateGraph(state)
    for name, node in nodes.items():
        builder.add_node(name, node)
    for edge in pairwise([START, *nodes]):
        builder.add_edge(*edge)
    return builder


def logging(ran, *names):
    def node(name):
        return lambda state: ran.append(name) or {"log": [name]}

    return {name: node(name) for name in names}


def echo(request):
    body = completion(model=request["model"])
    body["choices"][0]["message"]["content"] = request["model"]
    return reply(body)


def ids(timeline):
    return [step.id for step in timeline.steps]
