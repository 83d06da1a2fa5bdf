"""A trace from another instrumentor is a run, and nothing in it counts twice."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reknit.config.load import parse_config
from reknit.evidence.attributes import INSTRUMENTOR, RESPONSE_ID
from reknit.evidence.dialects import translate
from reknit.evidence.totals import SETTLE, assemble
from reknit.measures.modes import BUILT_IN
from reknit.protocol import names
from reknit.protocol.records import Scope
from reknit.store.state import StateStore
from reknit.supervisor import Supervisor
from testkit.telemetry import START, genai_call, guarded_run, span
from tests.evidence.sources import embedded

CALL = (1000 * 2.5 + 100 * 10) / 1e6  # the listed price of one genai_call()
COST_SPIKE = next(measure for measure in BUILT_IN if measure.id == "cost_spike/run")


def tool(parent, instrumentor="genai", name="search", **fields):
    attributes = {names.OPERATION: "execute_tool", names.TOOL: name, INSTRUMENTOR: instrumentor}
    return span(name, attributes, parent=parent, **fields)


def tangled_trace():
    """Five model calls and three tool calls, most of them reported more than once. The root is first."""
    root = span("agent", {names.OPERATION: "invoke_agent", names.INPUT_TOKENS: 5000, names.SESSION: "s1"}, duration=99)
    wrapper = genai_call(root, instrumentor="a", start=START + 1)
    summing = genai_call(root, sent=2000, received=200, instrumentor="a", start=START + 10, duration=5)
    outer_tool = tool(root, "a", start=START + 30)
    return [
        root,
        wrapper,
        genai_call(wrapper, instrumentor="b", duration=0.9),
        genai_call(wrapper, sent=None, received=None, instrumentor="c", duration=0.8),
        summing,
        *(genai_call(summing, instrumentor="b", start=START + at) for at in (10, 12)),
        # Two identical calls in parallel, each seen by two instrumentors as siblings.
        *(genai_call(root, instrumentor=by, start=START + 20, duration=time) for by in "ab" for time in (1, 2)),
        outer_tool,
        tool(outer_tool, "b", duration=0.9),
        tool(outer_tool, "a", "fetch", duration=0.5),
        tool(root, "a", start=START + 40),
    ]


def totals(run):
    return run.model_calls, run.tool_calls, run.input_tokens, run.output_tokens, run.cost_usd


TANGLED = tangled_trace()
TANGLED_TOTALS = (5, 3, 5000, 500, pytest.approx(5 * CALL))


@settings(max_examples=25)
@given(st.permutations(TANGLED), st.integers(1, 6), st.booleans())
def test_totals_are_the_same_in_any_order_and_with_no_root(spans, size, root_comes):
    spans = [one for one in spans if root_comes or one.parent_id]
    with embedded() as store:
        feed = store.evidence.follow(0, BUILT_IN)
        for first in range(0, len(spans), size):
            store.send(spans[max(0, first - 1) : first + size])  # each repeats one span of the last
        (run,) = store.evidence.runs(limit=9)
        assert (totals(run), run.spans) == (TANGLED_TOTALS, len(spans))
        assert run.status == ("ok" if root_comes else "running")
        assert assemble(map(translate, spans))[0][0].cost_usd == run.cost_usd
        for by in ("service", "model", "run_name"):
            assert [(row.runs, row.model_calls, row.priced_usd) for row in store.evidence.spend(by)] == [
                (1, 5, run.cost_usd)
            ]
        store.wait(SETTLE)
        kinds = [one.kind for one in feed.read().spans]
        assert [kinds.count(kind) for kind in (names.MODEL_CALL, names.TOOL_CALL, names.RUN)] == [5, 3, root_comes]


@pytest.mark.parametrize("order", [1, -1], ids=["root first", "root last"])
def test_the_closing_span_has_the_runs_totals_in_the_feed_and_in_series(store, order):
    root = span("POST /ask")
    spans = [
        root,
        genai_call(root, more={"gen_ai.conversation.id": "s1"}),
        genai_call(root, sent=3000, start=START + 2),
    ]
    feed = store.evidence.follow(0, BUILT_IN)
    for one in spans[::order]:
        store.send([one])
        store.wait(1)
        assert not feed.read().spans
    store.wait(SETTLE)
    (closing,) = [one for one in feed.read().spans if one.closes_run]
    expected = {
        names.KIND: names.RUN,
        names.RUN_NAME: "POST /ask",
        names.SESSION: "s1",
        names.RUN_COST: pytest.approx(2 * CALL + 2000 * 2.5e-6),
        names.RUN_LARGEST_PROMPT: 3000,
        names.RUN_MODEL: "gpt-4o",
        names.RUN_MODEL_CALLS: 2,
    }
    assert {key: closing.attributes.get(key) for key in expected} == expected
    query = {"start": START, "end": START + 60, "step": 60, "where": None}
    (point,) = store.evidence.series(COST_SPIKE.at(3 * CALL), Scope("shop"), "POST /ask", **query)
    assert (point.events, point.bad) == (1, 1)


@pytest.mark.parametrize(
    "call",
    [
        {names.OPERATION: "acompletion", names.INPUT_TOKENS: 1000, names.OUTPUT_TOKENS: 100},
        {"span.type": "llm_request", "input_tokens": 900, "cache_creation_tokens": 100, "output_tokens": 100},
    ],
    ids=["LiteLLM", "Claude Code"],
)
def test_a_program_s_own_spans_are_counted_as_they_arrive(store, call):
    root = span("answer")
    calls = [span("call", {names.REQUEST_MODEL: "gpt-4o", **call}, parent=root) for _ in range(3)]
    store.send([*calls, span("tool", {"span.type": "tool", "tool_name": "Read"}, parent=root), root])
    (run,) = store.evidence.runs(limit=9)
    assert (run.model_calls, run.tool_calls, run.input_tokens, run.output_tokens) == (3, 1, 3000, 300)
    assert run.cost_usd == pytest.approx(3 * CALL)


def test_a_lone_call_is_both_a_call_and_a_run_which_closes_once(store):
    feed = store.evidence.follow(0, BUILT_IN)
    store.send([call := genai_call()])
    store.wait(SETTLE)
    assert [(one.kind, one.closes_run) for one in feed.read().spans] == [(names.MODEL_CALL, False), (names.RUN, True)]
    detail = store.evidence.run(call.trace_id)
    assert (detail.run.spans, [one.parent_id for one in detail.spans]) == (1, [None])


def test_a_trace_with_nothing_of_an_agent_is_listed_but_counts_in_no_measure(store):
    feed = store.evidence.follow(0, BUILT_IN)
    store.send([span("GET /health", error=True)])
    store.wait(SETTLE)
    assert [one.kind for one in feed.read().spans] == [None]
    assert [run.status for run in store.evidence.runs(limit=9)] == ["failed"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("place", ["outside", "inside", "beside"])
def test_a_call_that_the_guard_and_another_instrumentor_both_wrap_counts_once(store, place, order):
    searched, guarded, own = guarded_run()
    stamp = {names.RUN_ID: own.span_id}
    other = genai_call(guarded if place == "inside" else own, sent=100, received=20, more=stamp, duration=0.5)
    guarded = replace(guarded, parent_id=other.span_id) if place == "outside" else guarded
    unguarded = genai_call(own, more=stamp, start=START + 0.6, duration=0.2)  # a client that the guard does not know
    for one in [searched, other, guarded, unguarded, own][::order]:
        store.send([one])
    (run,) = store.evidence.runs(limit=9)
    assert totals(run) == (2, 1, 1100, 120, pytest.approx(0.01 + CALL))


@pytest.mark.parametrize("order", [1, -1])
def test_so_does_one_that_the_guard_saw_outside_any_run(store, order):
    root = span("POST /ask")
    outer = genai_call(root)
    guarded = guarded_run(tokens=1000)[1]
    attributes = {**guarded.attributes, names.RUN_ID: guarded.span_id}
    for one in [replace(guarded, trace_id=root.trace_id, parent_id=outer.span_id, attributes=attributes), outer, root][
        ::order
    ]:
        store.send([one])
    assert sum(run.model_calls for run in store.evidence.runs(limit=9)) == 1
    assert [row.priced_usd for row in store.evidence.spend("service")] == [0.01]


@pytest.mark.parametrize("order", [1, -1])
def test_repeats_that_do_not_name_the_guards_run_make_no_run_of_their_own(store, order):
    spans = guarded_run()
    for one in [genai_call(spans[-1], sent=100, received=20, duration=0.5), *spans][::order]:
        store.send([one])
    assert [(run.id, run.model_calls) for run in store.evidence.runs(limit=9)] == [(spans[0].run_id, 1)]
    assert [(row.runs, row.priced_usd) for row in store.evidence.spend("service")] == [(1, 0.01)]


def test_a_report_s_parent_does_not_hide_the_sibling_that_it_repeats():
    root = span("agent")
    same = {RESPONSE_ID: "reply-1"}
    wrapper = genai_call(root, instrumentor="a", more=same, duration=3)
    client = genai_call(wrapper, instrumentor="a", more=same, duration=2)
    without_cached_tokens = genai_call(wrapper, instrumentor="b", sent=200, more=same, start=START + 0.5)
    ((run, _),) = assemble(map(translate, [root, wrapper, client, without_cached_tokens]))
    assert (run.model_calls, run.input_tokens) == (1, 1000)


def test_separate_calls_are_not_mistaken_for_repeats():
    root = span("agent")
    recursive = tool(root)
    spans = [
        root,
        *(genai_call(root) for _ in range(3)),  # identical and in parallel
        genai_call(root, instrumentor="b", start=START + 5),  # identical, but later
        genai_call(root, instrumentor="b", sent=7),  # at the same time, but different
        recursive,
        tool(recursive),
    ]
    ((run, _),) = assemble(map(translate, spans))
    assert (run.model_calls, run.tool_calls) == (5, 2)


def test_the_supervisor_detects_cost_and_context_in_an_agent_without_the_guard(store):
    config = parse_config("failures: {cost_spike: {over_usd: 0.01}, context_overload: {over_tokens: 8000}}")
    state_store = StateStore(store.database)
    supervisor = Supervisor(config, store.evidence, state_store, clock=store.now)
    for _ in range(60):
        roots = [span("answer", service=service, start=store.now() - 1) for service in ("wordy", "costly")]
        store.send([*roots, genai_call(roots[0], sent=20_000), genai_call(roots[1], received=5000)])
        store.wait(0.5)
        supervisor.tick()
    found = {(incident.service, incident.failure, incident.target) for incident in state_store.incidents()}
    assert found >= {("wordy", "context_overload", "gpt-4o"), ("costly", "cost_spike", "answer")}


def test_building_an_agent_is_no_run():
    assert assemble([translate(span("create_agent a", {names.OPERATION: "create_agent"}))]) == []
