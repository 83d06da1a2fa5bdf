"""What every source of evidence must do. Only the guard's own spans are used: dialects are the embedded source's."""

import random
import secrets
from collections import Counter
from contextlib import suppress
from dataclasses import astuple, replace

import pytest

from reknit.config.load import parse_config
from reknit.evidence.protocol import EvidenceError, Point
from reknit.measures.modes import BUILT_IN
from reknit.measures.predicates import Test, checker
from reknit.protocol import names, signs
from reknit.protocol.records import Event, Link, Log, Scope
from testkit.helpers import eventually
from testkit.telemetry import guarded_run, new_id, span

SHOP = Scope("shop")
OWN_MODES = """
failures:
  empty_search: {events: {gen_ai.tool.name: search}, bad: {documents: {under: 2}}}
  by_region: {bad: {"@error": true}, target: region}
  timeouts: {signal: logs, bad: {"@body": {contains: TIMED out}}}
"""
MEASURES = {measure.id: measure for measure in (*parse_config(OWN_MODES).all_measures(), *BUILT_IN)}


def drain(source, feed):
    source.wait(source.evidence.lag)
    spans, logs = [], []
    while True:
        batch = feed.read()
        spans += batch.spans
        logs += batch.logs
        if not batch.more:
            return spans, logs


def ids(spans):
    return sorted(one.span_id for one in spans)


def test_a_feed_gives_each_span_once_from_its_start_on(followed):
    followed.send(guarded_run(start=followed.now()))
    followed.wait(2 * followed.evidence.lag + 1)
    feed = followed.evidence.follow(followed.now(), BUILT_IN)
    assert drain(followed, feed) == ([], [])
    first, second = guarded_run(start=followed.now()), guarded_run(start=followed.now())
    followed.send(first)
    found, _ = drain(followed, feed)
    assert sorted((replace(one, received=None) for one in found), key=lambda one: one.span_id) == sorted(
        first, key=lambda one: one.span_id
    )
    followed.send([*first, *second, *second])
    assert ids(drain(followed, feed)[0]) == ids(second)


def test_a_feed_that_is_behind_says_so_and_skips_nothing(followed):
    feed = followed.evidence.follow(followed.now(), BUILT_IN)
    spans = [one for _ in range(1400) for one in guarded_run(start=followed.now())]
    followed.send(spans)
    assert ids(drain(followed, feed)[0]) == ids(spans)


def test_a_feed_gives_the_logs_that_a_measure_reads(followed):
    feed = followed.evidence.follow(followed.now(), [MEASURES["timeouts/service"]])
    log = Log(service="shop", time=followed.now(), severity=17, body="search timed out", attributes={"try": 2})
    followed.send(logs=[log])
    followed.send(logs=[log])
    assert drain(followed, feed)[1] == [log]


def test_a_feed_gives_long_and_late_spans_once_however_long_ago_they_began(followed):
    feed = followed.evidence.follow(followed.now(), BUILT_IN)
    followed.wait(200)
    assert drain(followed, feed) == ([], [])
    now, step = followed.now(), {names.KIND: names.STEP}
    lengths = (0, 0.5, 1, 3, 15.5, 16, 63, 64, 300, 4000, 80_000)
    for waited in (0, 150):
        spans = [span("wait", step, start=now - waited - length, duration=length) for length in lengths]
        followed.send(spans)
        assert ids(drain(followed, feed)[0]) == ids(spans)
    beside = [replace(one, span_id=new_id()) for one in spans]
    followed.send([*spans, *beside])
    assert ids(drain(followed, feed)[0]) == ids(beside)
    assert drain(followed, feed) == ([], [])


def test_a_feed_gives_what_a_users_own_mode_reads_and_a_runs_own_attributes(followed):
    feed = followed.evidence.follow(followed.now(), list(MEASURES.values()))
    tool, _, run = guarded_run(start=followed.now(), stamp={"documents": 0, "tier": "gold", "beta": False})
    foreign = span("GET /", {"region": "eu"}, parent=run, error=True)
    followed.send([tool, run, foreign])
    found = {one.span_id: one.attributes for one in drain(followed, feed)[0]}
    assert found == {one.span_id: one.attributes for one in (tool, run, foreign)}


def test_a_failing_feed_raises_and_loses_nothing(followed):
    spans, found = guarded_run(start=followed.now()), []
    feed = followed.evidence.follow(followed.now(), BUILT_IN)
    followed.send(spans)
    with followed.failing(), pytest.raises(EvidenceError):
        eventually(lambda: found.extend(feed.read().spans))
    followed.wait(3600)

    def recovered():
        with suppress(EvidenceError):
            found.extend((batch := feed.read()).spans)
            return not batch.more

    eventually(recovered)
    assert ids(found) == ids(spans)


def test_a_failure_is_an_error_rather_than_an_empty_answer(source):
    evidence, spans, now = source.evidence, guarded_run(start=source.now()), source.now()
    source.send(spans)
    questions = (
        evidence.signals,
        lambda: evidence.runs(limit=1),
        lambda: evidence.run(spans[0].run_id),
        lambda: evidence.series(BUILT_IN[0], SHOP, "search", start=now, end=now + 10, step=5, where=None),
    )
    with source.failing():
        for ask in questions:
            with pytest.raises(EvidenceError):
                ask()


def test_names_stay_literal_whatever_they_hold(source):
    awkward = ["o'brien", 'say "hi"', "back\\slash", "ends\\", "\\'", "a' OR 'b'='b", "100%", "a_c", "abc", "<é&$1?>"]
    now, spans = source.now(), []
    for name in awkward:
        tool, model, run = guarded_run(start=now, service=name, environment=name)
        spans += [replace(tool, attributes={**tool.attributes, names.TOOL: name, "note": f"({name})"}), model, run]
    source.send(spans, [Log(service="shop", time=now, body=body) for body in ("Délai (1+1)", "Delai 11")])
    delay = replace(MEASURES["timeouts/service"], always_bad=Test("@body", "contains", "DÉLAI (1+"))
    assert source.evidence.series(delay, SHOP, "", start=now, end=now + 5, step=5, where=None) == [
        Point(time=now, events=2, bad=1)
    ]

    def events(name, where):
        scope = Scope(name, name)
        points = source.evidence.series(BUILT_IN[0], scope, name, start=now, end=now + 5, step=5, where=where)
        return sum(point.events for point in points)

    for name in awkward:
        assert [run.service for run in source.evidence.runs(limit=1, service=name)] == [name]
        assert events(name, Test("note", "contains", name.upper())) == 1, name
    assert (events("abc", Test("note", "contains", "a_c")), events("abc", Test("note", "contains", "%"))) == (0, 0)


def test_spend_is_added_up_with_the_costliest_first(source):
    now = source.now()
    for service, cost in (("shop", 0.25), ("desk", 0.5), ("shop", 0.5), ("shop", None)):
        source.send(guarded_run(start=now, service=service, cost=cost))
    shop, desk = source.evidence.spend("service")
    assert astuple(shop) == ("shop", 3, 3, 1, 300, 60, 0.75, 0, 0, 0)
    assert astuple(desk) == ("desk", 1, 1, 0, 100, 20, 0.5, 0, 0, 0)
    assert source.evidence.spend("run_name", service="desk") == [replace(desk, name="answer")]
    assert source.evidence.spend("session", service="desk") == [replace(desk, name="")]


def test_spend_begins_at_the_minute_that_is_asked_for(source):
    hour = source.now() // 3600 * 3600 - 7200
    for minute in (5, 29, 30, 59, 70):
        source.send(guarded_run(start=hour + 60 * minute + 1, cost=1.0, stamp={names.SESSION: f"chat-{minute // 30}"}))
    assert [row.priced_usd for row in source.evidence.spend("service", since=hour + 1830)] == [3]
    by_session = source.evidence.spend("session", since=hour + 1830)
    assert [(row.name, row.runs) for row in by_session] == [("chat-1", 2), ("chat-2", 1)]


def test_spend_marks_estimates_and_counts_a_judges_calls(source):
    stamp = {names.REQUEST_MODEL: "gpt-4o", names.SESSION: "chat"}
    tool, model, root = guarded_run(start=source.now(), cost=1.0, stamp=stamp)
    judging = {names.JUDGE_MODEL: "mini", names.JUDGE_COST: 0.25, names.JUDGE_INPUT_TOKENS: 7, names.KIND: names.SCORE}
    common = {names.RUN_ID: root.span_id, names.RUN_NAME: "answer", names.SESSION: "chat"}
    source.send([tool, replace(model, attributes={**model.attributes, names.ESTIMATED: True}), root])
    source.send([span("score", common | judging, parent=root)])
    for by in ("service", "run_name", "session"):
        assert [astuple(row)[1:] for row in source.evidence.spend(by)] == [(1, 2, 0, 107, 20, 1.25, 1, 1, 0.25)]
    by_model = [(row.name, row.priced_usd, row.judge_calls) for row in source.evidence.spend("model")]
    assert by_model == [("gpt-4o", 1, 0), ("mini (judge)", 0.25, 1)]
    (run,) = source.evidence.runs(limit=5)
    assert (run.cost_usd, run.estimated_calls) == (1, 1)


def test_a_runs_totals_do_not_depend_on_order_or_repeats(source):
    spans = guarded_run(cost=0.125, stamp={names.SESSION: "chat-1"}, start=source.now())
    tool, model, own = spans
    source.send([model])
    assert [(run.status, run.name) for run in source.evidence.runs(limit=9)] == [("running", "answer")]
    for some in ([own], [tool, model], spans):
        source.send(some)
    (run,) = source.evidence.runs(limit=9)
    assert (run.id, run.trace_id, run.status, run.session, run.duration) == (
        own.span_id,
        own.trace_id,
        "ok",
        "chat-1",
        1,
    )
    assert (run.spans, run.model_calls, run.tool_calls, run.input_tokens, run.output_tokens) == (3, 1, 1, 100, 20)
    assert run.cost_usd == 0.125


def test_runs_are_newest_first_with_their_status_and_an_unknown_cost_is_none(source):
    now = source.now()
    source.send(guarded_run(start=now - 1, error=True, cost=None))
    source.send(guarded_run(start=now - 3, service="desk"))
    source.send(guarded_run(start=now - 2, error=True, stamp={names.RUN_STOPPED: "budget"}))
    runs = source.evidence.runs(limit=9)
    assert [(run.status, run.cost_usd) for run in runs] == [("failed", None), ("stopped", 0.01), ("ok", 0.01)]
    assert source.evidence.runs(limit=2) == runs[:2]
    assert source.evidence.runs(limit=9, service="desk") == runs[2:]
    assert source.evidence.runs(limit=9, service="' OR 1=1 --") == []


def test_a_run_comes_with_its_spans_logs_and_late_scores(source):
    now = source.now()
    tool, model, own = guarded_run(start=now)
    event, link = Event(names.CURED_EVENT, now + 0.5, {names.CHANGE: "fallback"}), Link("ab" * 16, "cd" * 8)
    tool = replace(tool, events=(event,), links=(link,), start=now + 0.25)
    log = Log(service="shop", time=now, body="hello", trace_id=own.trace_id, span_id=tool.span_id)
    score = span("score", {names.KIND: names.SCORE, names.RUN_ID: own.span_id}, service="feedback", start=now + 50)
    source.send([score])
    assert source.evidence.runs(limit=9) == []
    source.send([tool, model, own, *guarded_run(start=now)], [log, replace(log, trace_id="ef" * 16)])
    detail = source.evidence.run(own.span_id)
    assert [replace(one, received=None) for one in detail.spans] == [own, model, tool, score]
    assert (detail.logs, detail.run.service, detail.run.duration) == ((log,), "shop", 1)
    assert source.evidence.run(own.trace_id) == detail
    assert source.evidence.run("0" * 16) is None


def test_signals_say_what_has_arrived_from_each_service(source):
    source.send(guarded_run(start=source.now(), environment="staging"))
    source.send(logs=[Log(service="desk", time=source.now())], metrics_of="desk")
    found = {(one.service, one.environment): (one.traces, one.metrics, one.logs) for one in source.evidence.signals()}
    assert {scope: tuple(map(bool, times)) for scope, times in found.items()} == {
        ("shop", "staging"): (True, False, False),
        ("desk", "default"): (False, True, True),
    }


def test_the_supervisors_own_spans_may_be_repeated_and_are_no_run(source):
    heal = span(names.HEAL_SPAN, {names.KIND: names.HEAL}, service="reknit", start=source.now())
    heal = replace(heal, trace_id=secrets.token_hex(16), links=(Link("ab" * 16, "cd" * 8),))
    source.evidence.record([heal])
    source.evidence.record([heal])
    found = eventually(lambda: source.evidence.own_spans(heal.trace_id))
    assert [replace(one, received=None) for one in found] == [heal]
    assert source.evidence.runs(limit=9) == []


def varied_traffic(start):
    rng, spans, logs = random.Random(4), [], []
    sometimes = {
        names.TREATED: "l1,l2",
        names.HOLDOUT: "l1",
        names.FORK_OF: "r0",
        names.BLAMELESS: "guard",
        names.SHORT_CIRCUIT: names.REFUSED,
        names.RUN_LOOPED: True,
        names.RUN_OVERFLOWED: True,
    }
    for _ in range(240):
        stamp = {key: value for key, value in sometimes.items() if rng.random() < 0.15}
        stamp |= {names.SESSION: rng.choice("ab"), names.RUN_DRIFTED: rng.random() < 0.3}
        stamp |= {key: rng.choice([signs.OK, signs.EMPTY]) for key in (signs.ANSWER, signs.RESULT)}
        stamp |= {"documents": rng.randrange(4), "region": rng.choice(["eu", "us"])}
        scope = dict(
            zip(Scope._fields, rng.choice([SHOP] * 4 + [Scope("shop", "staging"), Scope("desk")]), strict=True)
        )
        time, cost = start + rng.randrange(-20, 260) / 4, rng.choice([None, 0.01, 0.5, 0.75])
        run = guarded_run(cost=cost, tokens=rng.randrange(3), stamp=stamp, start=time, **scope)
        score = {names.KIND: names.SCORE, names.SCORE_NAME: "quality", names.SCORE_VALUE: rng.randrange(5) / 4}
        run.append(span("score", {**stamp, **score, names.RUN_ID: run[0].run_id}, parent=run[-1]))
        spans += [replace(one, error=rng.random() < 0.3, duration=rng.randrange(5) / 4) for one in run]
        logs.append(Log(time=time, body=rng.choice(["ok", "It timed out"]), attributes=stamp, **scope))
    return spans, logs


def test_every_series_agrees_with_its_measures_own_definition(source):
    start = source.now() - 80
    spans, logs = varied_traffic(start)
    source.send(spans, logs)
    targets = {"tool": "search", "model": "gpt-4o", "run": "answer", "session": "a", "score": "quality"}
    for measure in (measure.at(0.5) for measure in MEASURES.values()):
        target = targets.get(measure.target_kind, "eu" if measure.target_key else "")
        for where in (None, Test(names.TREATED, "contains", "l2"), Test("documents", ">=", 2)):
            is_event, is_bad, narrowed = checker(measure.event), checker(measure.bad), checker(where or measure.event)
            events, bad = Counter(), Counter()
            for record in logs if measure.signal == "logs" else spans:
                time = record.time if measure.signal == "logs" else record.start
                on_target = record.scope == SHOP and record.attributes.get(measure.target_key, "") == target
                if start <= time < start + 55 and on_target and is_event(record) and narrowed(record):
                    events[(time - start) // 10] += 1
                    bad[(time - start) // 10] += is_bad(record)
            expected = [Point(time=start + 10 * step, events=events[step], bad=bad[step]) for step in sorted(events)]
            found = source.evidence.series(measure, SHOP, target, start=start, end=start + 55, step=10, where=where)
            assert found == expected, (measure.id, where)
            assert where or 0 < bad.total() < events.total(), measure.id
