import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send, interrupt

from reknit.rewind import Change, NotFound, Rewind, RewindError
from reknit.rewind.records import Difference
from tests.rewind.graphs import State, chain, ids, logging, on


def test_each_step_has_its_input_output_and_change(db):
    nodes = {"a": lambda state: {"value": state["value"] + 1, "log": ["a"]}, "b": lambda state: {"text": "hi"}}
    graph = chain(nodes).compile(db.saver)
    graph.invoke({"value": 1, "log": ["start"]}, on())
    timeline = Rewind(graph).timeline(" t ")
    first, second = timeline.steps
    assert (timeline.status, timeline.state) == ("finished", {"value": 2, "log": ["start", "a"], "text": "hi"})
    assert (first.input, first.output) == ({"value": 1, "log": ["start"]}, {"value": 2, "log": ["a"]})
    assert first.changes == (
        Difference(key="value", kind="changed", before=1, after=2),
        Difference(key="log", kind="appended", after=["a"]),
    )
    assert second.changes == (Difference(key="text", kind="added", after="hi"),)
    assert first.usage.seconds > 0 and first.usage.cost_usd is None


def test_without_telemetry_tokens_come_from_messages_and_count_once(db):
    usage = {"input_tokens": 30, "output_tokens": 5, "total_tokens": 35}
    said = AIMessage("Hi", id="1", usage_metadata=usage, response_metadata={"model_name": "gpt-4o"})
    nodes = {"talk": lambda state: {"messages": [said]}, "repeat": lambda state: {"messages": state["messages"]}}
    graph = chain(nodes, MessagesState).compile(db.saver)
    graph.invoke({"messages": ["Hello"]}, on())
    timeline = Rewind(graph).timeline("t")
    assert (timeline.steps[0].models, timeline.usage.tokens, timeline.usage.cost_usd) == (("gpt-4o",), 35, None)
    assert "Telemetry has nothing" in timeline.notes[0]


def test_parallel_steps_show_their_own_change_and_input(db):
    builder = StateGraph(State).add_node("work", lambda item: {"log": [item["n"]]})
    graph = builder.add_conditional_edges(START, lambda _: [Send("work", {"n": n}) for n in (1, 2)]).compile(db.saver)
    graph.invoke({"log": [0]}, on())
    steps = Rewind(graph).timeline("t").steps
    assert [(step.id, step.input, step.changes[0].after) for step in steps] == [
        ("work#1", {"n": 1}, [1]),
        ("work#2", {"n": 2}, [2]),
    ]


def test_errors_pauses_and_turns(db):
    def risky(state):
        return {"text": interrupt("Go on?")} if state["value"] else {"value": 1 // state["value"]}

    graph = chain({"risky": risky}).compile(db.saver)
    with pytest.raises(ZeroDivisionError):
        graph.invoke({"value": 0}, on())
    assert Rewind(graph).timeline("t").status == "error"
    graph.invoke({"value": 1}, on())
    timeline = Rewind(graph).timeline("t")
    assert [(step.id, step.turn, step.status) for step in timeline.steps] == [
        ("risky#1", 1, "error"),
        ("risky#2", 2, "paused"),
    ]
    assert "ZeroDivisionError" in timeline.steps[0].error
    assert (timeline.status, timeline.steps[1].asks) == ("paused", ("Go on?",))


def test_an_edit_by_hand_adds_no_step(db):
    graph = chain(logging([], "a", "b")).compile(db.saver, interrupt_before=["b"])
    graph.invoke({"value": 1}, on())
    graph.update_state(on(), {"value": 2})
    graph.invoke(None, on())
    timeline = Rewind(graph).timeline("t")
    assert ids(timeline) == ["a#1", "b#1"] and timeline.steps[1].input["value"] == 2


def test_a_timeline_is_abridged_and_a_step_is_whole(sqlite):
    graph = chain({"a": lambda state: {"text": "x" * 5000, "log": list(range(100))}}).compile(sqlite.saver)
    graph.invoke({}, on())
    brief, whole = Rewind(graph).timeline("t").steps[0].output, Rewind(graph).step("t", "a").output
    assert len(brief["text"]) < 500 and brief["log"] == ["… 97 earlier", 97, 98, 99]
    assert whole == {"text": "x" * 5000, "log": list(range(100))}


def test_threads_are_the_newest_first_without_forks_or_subgraphs(db):
    graph = chain({"team": chain(logging([], "a")).compile()}).compile(db.saver)
    for thread in ("one", "two", "three", "one"):
        graph.invoke({}, on(thread))
    rewind = Rewind(graph)
    for _ in range(3):
        rewind.fork("two", "team")
    assert [thread.id for thread in rewind.threads()] == ["one", "three", "two"]
    assert [thread.id for thread in rewind.threads(limit=2)] == ["one", "three"]


@pytest.mark.parametrize(
    ("id", "before", "state", "said"),
    [
        ("nope", "coder", {}, "The latest threads: t"),
        ("t", "codr", {}, "Did you mean 'coder'.*planner, coder"),
        ("t", "coder#2", {}, "That node has: coder#1"),
        ("t", "coder", {"valeu": 1}, "Did you mean 'value'.*log, value, text"),
    ],
)
def test_what_is_unknown_gets_a_list_and_writes_nothing(db, id, before, state, said):
    graph = chain(logging(ran := [], "planner", "coder")).compile(db.saver)
    graph.invoke({}, on())
    rows = db.rows()
    with pytest.raises(NotFound, match=said):
        Rewind(graph).fork(id, before, Change(state=state))
    assert db.rows() == rows and len(ran) == 2


def test_a_value_of_the_wrong_type_is_refused(sqlite):
    graph = chain(logging([], "a")).compile(sqlite.saver)
    graph.invoke({}, on())
    with pytest.raises(RewindError, match="'value' cannot take 'many'"):
        Rewind(graph).fork("t", "a", Change(state={"value": "many"}))
