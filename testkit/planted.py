"""Graphs with one planted faulty node. LangGraph, the OpenAI client and the guard are real; the model is simulated."""

import json
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from random import Random
from typing import Annotated, Any, Final, TypedDict

import httpx2
import openai
from langgraph.graph import END, START, StateGraph

import reknit
from reknit.rewind import Change

CANDIDATES: Final = {
    "model": Change(model="gpt-4o"),
    "prompt": Change(prompts={"style": "careful"}),
    "knob": Change(knobs={"depth": 3}),
}


class State(TypedDict, total=False):
    said: Annotated[dict[str, str], operator.or_]  # each node's latest answer
    rounds: int


def gate(state: State) -> bool:
    return "bad" not in state["said"].values()


@dataclass
class World:
    """One candidate cures the faulty node. In a flaky world the fault comes and goes, the cure sometimes fails,
    a second candidate halves the fault, and any node may slip."""

    random: Random
    flaky: bool
    faulty: str = ""
    calls: int = 0
    slips: bool = False
    nodes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.cure, self.decoy = self.random.sample(sorted(CANDIDATES), 2)
        self.rate = self.random.uniform(0.4, 0.8) if self.flaky else 1.0
        transport = httpx2.MockTransport(self._answer)
        self._client = openai.OpenAI(api_key="simulated", http_client=httpx2.Client(transport=transport))

    def _answer(self, request: httpx2.Request) -> httpx2.Response:
        self.calls += 1
        body = json.loads(request.content)
        node, style, depth = body["messages"][0]["content"].split()
        changed = {"model": body["model"] == "gpt-4o", "prompt": style == "careful", "knob": depth == "3"}
        risk = 0.003 if self.slips else 0.0
        if node == self.faulty and changed[self.cure]:
            risk = 0.03 if self.flaky else 0.0
        elif node == self.faulty:
            risk = self.rate / 2 if self.flaky and changed[self.decoy] else self.rate
        message = {"role": "assistant", "content": "bad" if self.random.random() < risk else "good"}
        usage = {"prompt_tokens": 200, "completion_tokens": 20, "total_tokens": 220}
        choices = [{"index": 0, "finish_reason": "stop", "message": message}]
        return httpx2.Response(200, json={"model": body["model"], "choices": choices, "usage": usage})

    def _node(self, path: str) -> Callable[[State], State]:
        def node(state: State) -> State:
            style = reknit.prompt("style", {"quick": "quick", "careful": "careful"}, current="quick")
            messages: Any = [{"role": "user", "content": f"{path} {style} {reknit.knob('depth', 1)}"}]
            reply = self._client.chat.completions.create(model="gpt-4o-mini", messages=messages, max_tokens=20)
            return {"said": {path: reply.choices[0].message.content or ""}}

        self.nodes.append(path)
        return node

    def row(self, graph: Any, after: Sequence[str], stem: str, least: int, most: int, within: str = "") -> list[str]:
        names = [f"{stem}{number}" for number in range(self.random.randint(least, most))]
        for name in names:
            graph.add_node(name, self._node(within + name))
        graph.add_edge(list(after) if len(after) > 1 else after[0], names[0])
        for edge in pairwise(names):
            graph.add_edge(*edge)
        return names


def chain(world: World, graph: Any) -> None:
    world.row(graph, [START], "n", 3, 12)


def loop(world: World, graph: Any) -> None:
    body = world.row(graph, world.row(graph, [START], "before", 1, 2)[-1:], "body", 2, 3)
    rounds = world.random.randint(2, 3)
    graph.add_node("count", lambda state: {"rounds": state.get("rounds", 0) + 1})
    graph.add_node("leave", lambda state: {})
    graph.add_edge(body[-1], "count")
    graph.add_conditional_edges("count", lambda state: body[0] if state["rounds"] < rounds else "leave")
    world.row(graph, ["leave"], "after", 1, 2)


def parallel(world: World, graph: Any) -> None:
    last = world.row(graph, [START], "before", 1, 2)[-1:]
    ends = [world.row(graph, last, f"branch{number}_", 1, 2)[-1] for number in range(world.random.randint(2, 4))]
    world.row(graph, ends, "after", 1, 2)


def subgraph(world: World, graph: Any, within: str = "") -> None:
    inner = StateGraph(State)
    if not within and world.random.random() < 0.5:
        subgraph(world, inner, "team/")
    else:
        world.row(inner, [START], "inner", 2, 4, f"{within}team/")
    graph.add_node("team", inner.compile())
    graph.add_edge(world.row(graph, [START], "before", 1, 2, within)[-1], "team")
    graph.add_edge(world.row(graph, ["team"], "after", 1, 2, within)[-1], END)


SHAPES: Final[dict[str, Callable[[World, Any], None]]] = {
    "chain": chain,
    "loop": loop,
    "parallel": parallel,
    "subgraph": subgraph,
}


def failed_run(shape: str, seed: int, flaky: bool, saver: Any) -> tuple[World, Any, str]:
    """A world, its graph, and a thread that the planted fault made fail. `world.calls` is then one run's."""
    world = World(Random(f"{shape} {seed}"), flaky)
    builder = StateGraph(State)
    SHAPES[shape](world, builder)
    world.faulty = world.random.choice(world.nodes)
    graph = builder.compile(checkpointer=saver)
    for attempt in range(100):
        thread = f"{shape}-{seed}-{attempt}"
        world.calls = 0
        if not gate(graph.invoke({"said": {}}, {"configurable": {"thread_id": thread}})):
            world.slips = flaky
            return world, graph, thread
    raise AssertionError("the planted fault never showed")
