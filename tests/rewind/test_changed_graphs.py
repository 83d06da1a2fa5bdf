from functools import partial

import pytest
from langgraph.graph import END, START, MessagesState
from langgraph.types import Command, Send

from reknit.rewind import Change, GraphChanged, Rewind
from tests.rewind.graphs import chain, ids, logging, on


class Narrower(MessagesState):
    value: int


def nothing(state):
    return {}


def to_b(state):
    return Command(goto="b")


def unjoined(first):
    return chain({"a": first}).add_node("b", nothing)


def refused(db, graph, said):
    rows, rewind = db.rows(), Rewind(graph.compile(db.saver), gate=lambda state: False)
    with pytest.raises(GraphChanged, match=said):
        rewind.fork("t", "a")
    with pytest.raises(GraphChanged, match=said):
        rewind.search("t", [Change(model="gpt-4o")])
    assert db.rows() == rows


@pytest.mark.parametrize(
    ("builder", "said"),
    [
        (chain(logging([], "a", "renamed")), "no node 'b'.*nodes are now: a, renamed"),
        (chain(logging([], "a", "check", "b")), "a now leads to check"),
        (chain(logging([], "a", "b", "more")), "b now leads to more"),
        (chain(logging([], "b", "a")), "now leads to"),
        (chain(logging([], "a", "b")).add_node("c", nothing).add_edge(["a", "b"], "c"), "a now leads to c"),
        (chain(logging([], "a", "b"), Narrower), "no state key 'log'.*keys: messages, value"),
        (unjoined(nothing), "a no longer leads to b.*edges: __start__ -> a\\..*destinations"),
        (unjoined(lambda state: Command(update={"value": 1})), "a no longer leads to b"),
        (unjoined(nothing).add_conditional_edges("a", lambda state: END, [END]), "a no longer leads to b"),
    ],
)
def test_a_changed_graph_is_refused_and_nothing_is_written(db, builder, said):
    chain(logging([], "a", "b")).compile(db.saver).invoke({}, on())
    refused(db, builder, said)


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (unjoined(nothing).add_edge(START, "b"), unjoined(nothing), "no longer starts at b"),
        (unjoined(nothing).add_conditional_edges("a", lambda state: Send("b", {})), unjoined(nothing), "leads to b"),
        (
            chain({"team": chain({"a": nothing, "b": nothing}).compile()}),
            chain({"team": unjoined(nothing).compile()}),
            "team/a no longer leads to b",
        ),
    ],
)
def test_other_removed_edges_are_refused(sqlite, before, after, said):
    before.compile(sqlite.saver).invoke({}, on())
    refused(sqlite, after, said)


class Router:
    def __call__(self, state):
        return self.choose(state)

    def choose(self, state):
        return to_b(state)


@pytest.mark.parametrize(
    "node", [to_b, lambda state: to_b(state), partial(to_b), Router(), lambda state: Command(goto=Send("b", {}))]
)
def test_a_node_that_chooses_its_route_is_no_change(sqlite, node):
    (graph := unjoined(node).compile(sqlite.saver)).invoke({}, on())
    fork = Rewind(graph).fork("t", "a")
    assert ids(fork.fork) == ["a#1", "b#1"] and len(fork.notes) == 1


def test_a_route_that_such_a_node_passes_by_is_noted(sqlite):
    chain(logging([], "a", "b")).compile(sqlite.saver).invoke({}, on())
    rewind = Rewind(unjoined(lambda state: Command(goto=END)).compile(sqlite.saver), gate=lambda state: False)
    for found in (rewind.fork("t", "a"), rewind.search("t", [Change(state={"value": 1})], trials=2)):
        assert "a led to b" in found.notes[0]


def test_new_code_and_a_node_off_the_runs_path_are_no_change(sqlite):
    chain({"a": lambda state: {"value": 1}}).add_edge("a", END).compile(sqlite.saver).invoke({}, on())
    fixed = unjoined(lambda state: {"value": 2}).compile(sqlite.saver)
    assert Rewind(fixed).fork("t", "a").fork.state["value"] == 2
