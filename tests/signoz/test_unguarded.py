"""Through SigNoz, a service that only another instrumentor reports has the same runs and signs as in the store."""

from collections import Counter
from dataclasses import replace

import pytest

from reknit.evidence.dialects import translate
from reknit.evidence.signoz import unguarded
from reknit.evidence.signoz.arrivals import SWEEP_EVERY, Arrivals
from reknit.evidence.signoz.selection import MeasuredRecords
from reknit.evidence.signoz.unguarded import WithUnguarded
from reknit.evidence.totals import SETTLE, assemble
from reknit.measures.definitions import Measure
from reknit.measures.modes import BUILT_IN
from reknit.measures.predicates import NAME, Test
from reknit.protocol import names, signs
from testkit.telemetry import genai_call, guarded_run, span

KIND = "openinference.span.kind"


def following(source, measures=BUILT_IN):
    measured = Arrivals(source.client, MeasuredRecords(measures), source.now(), source.evidence.lag)
    arrivals = WithUnguarded(measured, source.client, measures, source.evidence.lag)

    def poll(seconds=0):
        source.wait(seconds)
        return [record for records in arrivals.poll(source.now()) for record in records]

    return poll


def refused_after_an_empty_search(now):
    root = span("POST /ask", start=now)
    model = {
        KIND: "LLM",
        "llm.model_name": "gpt-4o",
        "llm.token_count.prompt": 1000,
        "llm.token_count.completion": 10,
        "llm.finish_reason": "stop",
        "llm.input_messages.0.message.content": "my secret",
        "llm.output_messages.0.message.content": "I'm sorry, but I can't help with that.",
    }
    tool = {KIND: "TOOL", "tool.name": "search", "input.value": "my secret", "output.value": "[]"}
    step = {KIND: "CHAIN", "output.value": "my secret", names.SESSION: "s1"}
    return [*(span("part", one, parent=root, start=now, duration=0.5) for one in (tool, model, step)), root]


@pytest.mark.parametrize("order", [1, -1], ids=["root last", "root first"])
def test_its_signs_and_totals_are_those_of_the_embedded_store_and_no_prompt_is_read(source, order):
    poll = following(source)
    assert poll() == []
    spans = refused_after_an_empty_search(source.now())
    found = []
    for one in spans[::order]:
        source.send([one])
        found += poll(1)
    found += poll(SWEEP_EVERY) + poll(SETTLE) + poll(SWEEP_EVERY)
    by_kind = {one.kind: one.attributes for one in found}
    assert len(found) == len(by_kind) == 4
    assert by_kind[names.TOOL_CALL][signs.RESULT] == signs.EMPTY
    assert by_kind[names.MODEL_CALL][signs.ANSWER] == signs.REFUSED
    assert by_kind[names.RUN][signs.RUN_UNSERVED] == signs.BAD_ANSWER
    [(_, stored)] = assemble(map(translate, spans))
    assert by_kind[names.RUN] == next(one.attributes for one in stored if one.closes_run)
    assert "my secret" not in str(source.transport.exchanges)
    assert "sorry" not in str(found)


def test_a_call_that_is_reported_twice_or_is_its_own_root_counts_once(source):
    poll = following(source)
    outer = genai_call(start=source.now())
    source.send([genai_call(outer, duration=0.9)])
    found = poll(1)
    source.send([outer, span("GET /health", start=source.now())])
    found += poll(1) + poll(SETTLE + 1)
    assert sorted(one.kind for one in found if one.kind) == [names.MODEL_CALL, names.RUN]
    assert [one.attributes[names.RUN_MODEL_CALLS] for one in found if one.closes_run and one.kind] == [1]


def test_a_service_with_a_guard_is_read_by_the_guards_spans_alone(source):
    poll = following(source)
    spans = guarded_run(start=source.now())
    source.send([*spans, genai_call(spans[-1], more={"gen_ai.completion.0.content": "my secret"})])
    assert {one.span_id for one in poll(1) + poll(SWEEP_EVERY)} == {one.span_id for one in spans}
    assert "my secret" not in str(source.transport.exchanges)


def test_one_off_services_give_way_to_a_busier_one_and_hide_none_of_its_spans(source, monkeypatch):
    monkeypatch.setattr(unguarded, "MAX_UNGUARDED", 3)
    poll = following(source)
    start = source.now()

    def calls(service, number, later=0):
        return [replace(genai_call(start=start + later), service=service) for _ in range(number)]

    source.send([*calls("job-1", 2), *calls("job-2", 2), *calls("steady", 3)])
    found = poll(1) + poll(SETTLE + 1)
    source.send([*calls("checkout", 5, later=6), *calls("job-3", 1, later=6)])
    found += poll(SWEEP_EVERY)
    source.send(calls("steady", 1))
    found += poll(SWEEP_EVERY) + poll(SWEEP_EVERY)
    read = Counter(one.service for one in found if one.kind == names.MODEL_CALL)
    assert read == {"job-1": 2, "job-2": 2, "steady": 4, "checkout": 5}


def test_a_span_that_a_users_own_mode_matches_is_given_once(source):
    own = Measure(
        failure="own", target_kind="service", target_key=None, event=Test(NAME, "=", "part"), limit=0.1, noun=""
    )
    poll = following(source, [*BUILT_IN, own])
    spans = refused_after_an_empty_search(source.now())
    source.send([*spans, span("part", parent=spans[-1], start=source.now())])
    found = poll(1) + poll(SETTLE + 1)
    assert [one.kind for one in found if one.name == "part"].count(None) == 1
    assert len(found) == 5
