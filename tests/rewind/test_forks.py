import asyncio
import sys
from typing import Annotated, TypedDict

import pytest
from langgraph.cache.memory import InMemoryCache
from langgraph.channels.delta import DeltaChannel
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import CachePolicy, Command, Send, interrupt
from pydantic import BaseModel

import reknit
from reknit.protocol import names
from reknit.rewind import Change, Rewind, RewindError
from tests.rewind.graphs import State, chain, ids, logging, on


def test_later_nodes_run_again_and_the_original_is_untouched(db):
    nodes = {**logging(ran := [], "a", "b"), "c": lambda state: {"value": state["value"] * 2}}
    graph = chain(nodes).compile(db.saver)
    graph.invoke({"value": 1}, on())
    rows, head = db.rows("t"), graph.get_state(on())
    fork = Rewind(graph, gate=lambda state: state["value"] == 10).fork("t", "b", Change(state={"value": 5}))
    assert ran == ["a", "b", "b"]
    assert (fork.original_verdict.passed, fork.verdict.passed) == (False, True)
    assert [pair.relation for pair in fork.comparison.pairs] == ["kept", "same", "different"]
    assert fork.comparison.diverges_at == "c#1"
    assert [(one.key, one.before, one.after) for one in fork.comparison.state] == [("value", 2, 10)]
    assert db.rows("t") == rows and graph.get_state(on()) == head
    assert graph.get_state(on(fork.fork.thread_id)).values == {"value": 10, "log": ["a", "b"]}
    reloaded = Rewind(graph).timeline(fork.fork.thread_id)
    assert reloaded.fork_of == "t" and [step.input["value"] for step in reloaded.steps] == [1, 5, 5]


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("own_history", [None, True])
def test_a_fork_inside_a_subgraph_runs_no_earlier_node(db, wrapped, own_history):
    inner = chain(logging(ran := [], "x", "y", "z")).compile(own_history)
    team = (lambda state: inner.invoke(state)) if wrapped else inner
    graph = chain({**logging(ran, "a"), "team": team, **logging(ran, "b")}).compile(db.saver)
    graph.invoke({}, on())
    ran.clear()
    fork = Rewind(graph).fork("t", "team/z", Change(state={"value": 7}))
    assert ran == ["z", "b"] and fork.fork.state["value"] == 7
    assert ids(fork.fork) == ["a#1", "team#1", "team/x#1", "team/y#1", "team/z#1", "b#1"]
    assert any("its own code ran again" in note for note in fork.notes) == wrapped


def test_a_fork_two_subgraphs_deep_beside_a_sibling(db):
    middle = chain({**logging(ran := [], "m"), "core": chain(logging(ran, "x", "y")).compile()}).compile()
    builder = StateGraph(State).add_node("left", middle).add_node("right", chain(logging(ran, "r")).compile())
    graph = builder.add_edge(START, "left").add_edge(START, "right").compile(db.saver)
    original = graph.invoke({}, on())
    ran.clear()
    fork = Rewind(graph).fork("t", "y")
    assert ran == ["y"] and graph.get_state(on(fork.fork.thread_id)).values == original
    assert ids(fork.fork) == ids(fork.original) and fork.comparison.diverges_at is None


def test_a_subgraph_with_its_own_history_runs_whole_at_a_later_turn(db):
    graph = chain({"team": chain(logging(ran := [], "x", "y")).compile(True)}).compile(db.saver)
    graph.invoke({}, on())
    original = graph.invoke({}, on())
    ran.clear()
    fork = Rewind(graph).fork("t", "team")
    assert ran == ["x", "y"] and graph.get_state(on(fork.fork.thread_id)).values == original


def extend(items, batches):
    return [*items, *(item for batch in batches for item in batch)]


class Delta(TypedDict):
    log: Annotated[list, DeltaChannel(extend)]


def diamond(ran, state=State):
    builder = StateGraph(state)
    for name, node in logging(ran, "a", "left", "middle", "right", "join", "last").items():
        builder.add_node(name, node)
    for branch in ("left", "middle", "right"):
        builder.add_edge("a", branch)
    return builder.add_edge(START, "a").add_edge(["left", "middle", "right"], "join").add_edge("join", "last")


@pytest.mark.parametrize("before", ["a", "left", "middle", "join", "last"])
def test_delta_channels_reload_clean_in_both_threads(db, before):
    graph = diamond([], Delta).compile(db.saver)
    original = graph.invoke({"log": ["start"]}, on())
    rows, fork = db.rows("t"), Rewind(graph).fork("t", before)
    assert graph.get_state(on(fork.fork.thread_id)).values == graph.get_state(on()).values == original
    assert db.rows("t") == rows
    assert Rewind(graph).step("t", "last").input == {"log": original["log"][:-1]}


@pytest.mark.parametrize("state", [State, Delta])
def test_a_key_with_a_reducer_is_replaced_just_after_a_parallel_step(db, state):
    graph = diamond(ran := [], state).compile(db.saver)
    graph.invoke({"log": ["start"]}, on())
    ran.clear()
    fork = Rewind(graph).fork("t", "join", Change(state={"log": ["other"]}))
    assert ran == ["join", "last"]
    assert graph.get_state(on(fork.fork.thread_id)).values == {"log": ["other", "join", "last"]}


def test_steps_beside_the_forked_one_keep_their_results(db):
    graph = diamond(ran := []).compile(db.saver)
    graph.invoke({}, on())
    ran.clear()
    Rewind(graph).fork("t", "middle")
    assert ran == ["middle", "join", "last"]


@pytest.mark.parametrize("defer", [False, True])
def test_a_join_that_was_saved_with_a_later_branch_does_not_run_early(db, defer):
    builder = StateGraph(State)
    for name, node in logging(ran := [], "short", "long", "longer", "join").items():
        builder.add_node(name, node, defer=defer and name == "join")
    builder.add_edge(START, "short").add_edge(START, "long").add_edge("long", "longer")
    graph = builder.add_edge(["short", "longer"], "join").compile(db.saver)
    put, held = db.saver.put, []
    db.saver.put = lambda *given: held.append(given) or given[0]  # a saver that is slower than the graph
    graph.invoke({}, on())
    del db.saver.put
    for given in held:
        put(*given)
    ran.clear()
    fork = Rewind(graph).fork("t", "longer")
    assert ids(fork.original) == ["long#1", "short#1", "longer#1", "join#1"] and ran == ["longer", "join"]


def test_one_of_several_sends_gets_other_input(db):
    builder = StateGraph(State).add_node("work", lambda item: {"log": [item["n"]]})
    graph = builder.add_conditional_edges(START, lambda _: [Send("work", {"n": n}) for n in range(3)]).compile(db.saver)
    graph.invoke({}, on())
    assert Rewind(graph).fork("t", "work#2", Change(state={"n": "9"})).fork.state["log"] == [0, 9, 2]


def test_the_nth_visit_of_a_loop_and_another_route(db):
    builder = chain({"count": lambda state: {"value": state["value"] + 1}})
    graph = builder.add_conditional_edges("count", lambda state: "count" if state["value"] < 5 else END)
    graph = graph.compile(db.saver)
    graph.invoke({"value": 0}, on())
    fork = Rewind(graph).fork("t", "count#3", Change(state={"value": 4}))
    relations = [pair.relation for pair in fork.comparison.pairs]
    assert relations == ["kept", "kept", "different", "only_original", "only_original"]


def test_an_earlier_turn_is_forked_and_compared_alone(db):
    graph = chain({"a": lambda state: {"log": [state["value"]]}}).compile(db.saver)
    for value in (1, 2, 3):
        graph.invoke({"value": value}, on())
    fork = Rewind(graph).fork("t", "a#2", Change(state={"value": 9}))
    assert (fork.original.state["log"], fork.fork.state["log"], ids(fork.fork)) == ([1, 2], [1, 9], ["a#2"])
    assert Rewind(graph).fork("t", "a").before == "a#3"


def test_an_approval_is_asked_again(db):
    nodes = {"ask": lambda state: {"text": interrupt("Send it?")}, **logging(ran := [], "send")}
    graph = chain(nodes).compile(db.saver)
    graph.invoke({}, on())
    graph.invoke(Command(resume="yes"), on())
    paused = Rewind(graph, gate=bool).fork("t", "ask")
    assert (paused.status, paused.verdict.passed, ran) == ("paused", None, ["send"])
    assert "Send it?" in paused.reason
    assert graph.get_state(on(paused.fork.thread_id)).interrupts[0].value == "Send it?"
    assert Rewind(graph).fork("t", "ask", answers=["no"]).fork.state["text"] == "no"


@pytest.mark.parametrize("before", ["draft", "send"])
@pytest.mark.parametrize("compiled_in", [True, False])
def test_a_breakpoint_is_an_approval_too(db, before, compiled_in):
    breaks = {"interrupt_before": ["send"]}
    graph = chain(logging(ran := [], "draft", "send")).compile(db.saver, **(breaks if compiled_in else {}))
    graph.invoke({}, on(), **({} if compiled_in else breaks))
    graph.invoke(None, on())
    assert Rewind(graph).fork("t", before).status == "paused" and ran.count("send") == 1
    assert Rewind(graph).fork("t", before, answers=["yes"]).status == "finished" and ran.count("send") == 2


class Order(BaseModel):
    size: int


class Typed(MessagesState):
    order: Order
    version: str


def test_text_and_json_become_the_states_own_types(sqlite):
    seen = []
    graph = chain({"a": lambda state: seen.append(state)}, Typed).compile(sqlite.saver)
    graph.invoke({"messages": ["Hi"]}, on())
    state = {"order": '{"size": 3}', "version": "1.10", "messages": '[{"role": "user", "content": "Bye"}]'}
    Rewind(graph).fork("t", "a", Change(state=state))
    assert (seen[1]["order"], seen[1]["version"]) == (Order(size=3), "1.10")
    assert [(one.type, one.content) for one in seen[1]["messages"]] == [("human", "Bye")]


@pytest.fixture
def crew(sqlite, ask):
    def work(state):
        prompt = reknit.prompt("work", {"v1": "old", "v2": "new"}, current="v2")
        return {"log": [f"{ask()} {prompt} {reknit.knob('docs', 15)}"]}

    graph = chain(dict.fromkeys("abc", work)).compile(sqlite.saver)
    graph.invoke({}, on())
    return graph


def test_model_prompt_and_knob_change_from_there_on_or_in_one_node(crew):
    change, same = Change(model="gpt-4o", prompts={"work": "v1"}, knobs={"docs": 5}), "gpt-4o-mini new 15"
    onward = Rewind(crew).fork("t", "b", change)
    assert onward.fork.state["log"] == [same, "gpt-4o old 5", "gpt-4o old 5"]
    assert onward.fork.steps[1].models == ("gpt-4o",)
    assert (onward.comparison.fork.tokens, onward.comparison.fork.cost_usd) == (2200, pytest.approx(0.007))
    assert Rewind(crew).fork("t", "b", change, only_node=True).fork.state["log"] == [same, "gpt-4o old 5", same]


def test_a_change_that_nothing_used_is_called_out(crew):
    notes = Rewind(crew).fork("t", "b", Change(knobs={"dcs": 5}, prompts={"work": "v1"})).notes
    assert [note[:30] for note in notes if "no effect" in note] == ["Changing the knob dcs had no e"]


def test_a_fork_stops_at_its_cap(crew, provider):
    fork = Rewind(crew, gate=bool).fork("t", "a", Change(model="gpt-4o"), max_usd=0.003)
    assert (fork.status, fork.verdict.passed, len(provider.requests)) == ("stopped", None, 4)
    assert "cap" in fork.reason


def test_a_model_of_unknown_price_needs_a_cap_in_tokens(crew):
    assert "price of 'homemade' is unknown" in Rewind(crew).fork("t", "c", Change(model="homemade")).reason
    assert Rewind(crew).fork("t", "c", Change(model="homemade"), max_tokens=9000).status == "finished"


def test_every_span_of_a_fork_is_marked_and_none_is_a_start(supervisor, crew):
    reknit.init(service="support")
    with reknit.run("whoever asks") as outer:
        fork = Rewind(crew, judge=lambda state: 0.5).fork("t", "b")
    reknit.shutdown()
    spans = [span for span in supervisor.spans() if span.id != outer.id]
    assert {span[names.KIND] for span in spans} == {"run", "step", "model", "score"}
    assert {(span[names.FORK_OF], span.raw.trace_id.hex()) for span in spans} == {("t", fork.fork.trace_id)}


def test_a_guard_that_only_observes_cannot_fork(supervisor, crew, monkeypatch):
    monkeypatch.setenv("REKNIT_MODE", "observe")
    reknit.init(service="support")
    with pytest.raises(RewindError, match="REKNIT_MODE"):
        Rewind(crew).fork("t", "b")


def test_no_fork_is_made_while_a_patch_is_off(supervisor, crew):
    reknit.init(service="support", disable_patches=["langchain"])
    try:
        with pytest.raises(RewindError, match="switch on langchain"):
            Rewind(crew).fork("t", "b")
    finally:
        reknit.init(service="support")


def test_async_nodes_the_configuration_and_the_cache(sqlite):
    ran = []

    async def greet(state, config):
        await asyncio.sleep(0)
        ran.append(config["configurable"]["user"])
        return {"text": str(reknit.knob("size", 1))}

    builder = StateGraph(State).add_node("greet", greet, cache_policy=CachePolicy()).add_edge(START, "greet")

    async def original():
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        async with AsyncSqliteSaver.from_conn_string(sqlite.address) as saver:
            await builder.compile(saver, cache=cache).ainvoke({}, on(user="u7"))

    cache = InMemoryCache()
    asyncio.run(original())
    with Rewind(builder.compile(sqlite.saver, cache=cache)) as rewind:
        assert rewind.fork("t", "greet", Change(knobs={"size": 2}), only_node=True).fork.state["text"] == "2"
    assert ran == ["u7", "u7"]


def test_a_run_that_raised_is_forked_before_the_node_that_did(db):
    graph = chain({"divide": lambda state: {"value": 10 // state["value"]}}).compile(db.saver)
    with pytest.raises(ZeroDivisionError):
        graph.invoke({"value": 0}, on())
    again, fixed = (Rewind(graph, gate=bool).fork("t", "divide", Change(state={"value": value})) for value in (0, 2))
    assert (again.status, again.verdict.passed, again.original_verdict.passed) == ("error", False, False)
    assert (fixed.verdict.passed, fixed.fork.state["value"]) == (True, 5)


def asserts(state):
    print("looking")
    assert state["value"] == 2, "not two"


@pytest.mark.parametrize(
    ("gate", "passed", "said"),
    [
        (asserts, False, "looking\nTraceback"),
        (lambda state: (True, "all good"), True, "all good"),
        (lambda state: "wrong answer", False, "wrong answer"),
        (lambda state: None, False, "returned None"),
        (None, None, "No gate"),
        ([sys.executable, "-c", "import os; print(open(os.environ['REKNIT_STATE']).read())"], True, '"value":1'),
        ([sys.executable, "-c", "raise SystemExit('no good')"], False, "no good"),
    ],
)
def test_the_gate_decides_and_the_judge_does_not(sqlite, gate, passed, said):
    graph = chain({"a": lambda state: {"value": 1}}).compile(sqlite.saver)
    graph.invoke({}, on())
    verdict = Rewind(graph, gate=gate, judge=lambda state: 0.0 if passed else 1.0).fork("t", "a").verdict
    assert (verdict.passed, verdict.score) == (passed, 0.0 if passed else 1.0)
    assert said in verdict.output


def test_a_broken_judge_is_noted_and_a_missing_gate_is_refused_first(sqlite):
    graph = chain(logging(ran := [], "a")).compile(sqlite.saver)
    graph.invoke({}, on())
    with pytest.raises(RewindError, match="'no-such-program', was not found"):
        Rewind(graph, gate="no-such-program -q").fork("t", "a")
    assert ran == ["a"]
    fork = Rewind(graph, gate=bool, judge=lambda state: 1 / 0).fork("t", "a")
    assert fork.verdict.passed and "The judge gave no score" in fork.notes[0]


def test_an_approval_inside_a_subgraph_is_asked_again(db):
    inner = chain({**logging(ran := [], "draft"), "ask": lambda state: {"text": interrupt("Send it?")}}).compile()
    graph = chain({"team": inner}).compile(db.saver)
    graph.invoke({}, on())
    graph.invoke(Command(resume="yes"), on())
    paused = Rewind(graph).fork("t", "ask")
    assert (paused.status, paused.fork.status) == ("paused", "paused")
    assert Rewind(graph).fork("t", "ask", answers=["no"]).fork.state["text"] == "no" and ran == ["draft"]


def test_a_handover_from_a_subgraph_to_its_parent(sqlite):
    def route(state):
        return Command(graph=Command.PARENT, goto="high" if state["value"] else "low")

    builder = chain({"team": chain({"route": route}).compile()})
    for name, node in logging([], "high", "low").items():
        builder.add_node(name, node)
    graph = builder.compile(sqlite.saver)
    graph.invoke({"value": 0}, on())
    fork = Rewind(graph).fork("t", "route", Change(state={"value": 1}))
    assert [(step.id, step.status) for step in fork.fork.steps] == [
        (id, "ok") for id in ("team#1", "team/route#1", "high#1")
    ]


def test_a_state_that_is_a_pydantic_model(sqlite):
    graph = chain({"grow": lambda state: {"size": state.size + 1}}, Order).compile(sqlite.saver)
    graph.invoke(Order(size=1), on())
    assert Rewind(graph).fork("t", "grow", Change(state={"size": "5"})).fork.state == {"size": 6}


def test_an_entrypoint_is_one_step(sqlite):
    double = task(lambda number: 2 * number, name="double")

    @entrypoint(sqlite.saver)
    def flow(number):
        return double(number).result() + reknit.knob("more", 0)

    flow.invoke(3, on())
    fork = Rewind(flow, gate=lambda state: 7 in state.values()).fork("t", "flow", Change(knobs={"more": 1}))
    assert ids(fork.original) == ["flow#1"] and (fork.original_verdict.passed, fork.verdict.passed) == (False, True)
    assert Rewind(flow, gate=lambda state: state == fork.fork.state).fork("t", "flow", fork.change).verdict.passed
