"""What only the embedded source does: spend, its feed's pages and its limits."""

import pytest
from sqlalchemy import func, select

from reknit.evidence.protocol import HOUR, EvidenceError
from reknit.measures.modes import BUILT_IN
from reknit.protocol import names
from reknit.protocol.records import Log, Scope
from reknit.store.tables import telemetry as tables
from testkit.telemetry import START, guarded_run


def rows(store, table):
    with store.database.read() as connection:
        return connection.scalar(select(func.count()).select_from(table))


def test_spend_is_added_up_four_ways_and_says_what_it_could_not_price(store):
    store.send(guarded_run(cost=1.0, stamp={names.SESSION: "a"}, start=START - 2 * HOUR))
    store.send(guarded_run(cost=2.0, stamp={names.SESSION: "a", names.REQUEST_MODEL: "small"}, name="plan"))
    store.send([*guarded_run(cost=4.0, stamp={names.SESSION: "b"}, service="desk"), *guarded_run(cost=None)])

    def spend(by, **query):
        return [(row.name, row.runs, row.priced_usd, row.unpriced_calls) for row in store.evidence.spend(by, **query)]

    assert spend("service") == [("desk", 1, 4, 0), ("shop", 3, 3, 1)]
    assert spend("model") == [("gpt-4o", 3, 5, 1), ("small", 1, 2, 0)]
    assert spend("run_name", service="shop") == [("plan", 1, 2, 0), ("answer", 2, 1, 1)]
    assert spend("session", since=START) == [("b", 1, 4, 0), ("a", 1, 2, 0), ("", 1, 0, 1)]
    assert spend("session", limit=1) == [("b", 1, 4, 0)]


def test_the_same_line_twice_in_one_request_is_two_lines(store):
    line = Log(service="shop", time=START, body="retrying")
    for _ in range(2):
        store.send(logs=[line, line], metrics_of="shop")
    assert (rows(store, tables.logs), rows(store, tables.metrics)) == (2, 1)


def test_runs_that_share_a_trace_keep_their_own_spans_and_logs(store):
    first = guarded_run()
    second = guarded_run(trace_id=first[0].trace_id, start=START + 5)
    logs = [
        Log(service="shop", time=START, trace_id=run[0].trace_id, span_id=run[0].span_id) for run in (first, second)
    ]
    store.send([*first, *second], logs)
    detail = store.evidence.run(second[0].run_id)
    assert (len(detail.spans), detail.logs) == (3, (logs[1],))
    assert store.evidence.run(first[0].trace_id).run.id == first[0].run_id


def test_a_feed_pages_through_large_spans(store):
    feed = store.evidence.follow(0, BUILT_IN)
    store.send([one for _ in range(100) for one in guarded_run(stamp={"prompt": "x" * 100_000})])
    batches = [feed.read()]
    while batches[-1].more:
        batches.append(feed.read())
    assert len(batches) > 1
    assert len({one.span_id for batch in batches for one in batch.spans}) == 300


def test_a_series_of_too_many_steps_is_refused(store):
    with pytest.raises(EvidenceError, match="at most 5,000 steps"):
        store.evidence.series(BUILT_IN[0], Scope("shop"), "search", start=0, end=START, step=1, where=None)


def test_a_run_from_a_clock_far_ahead_is_listed_where_it_arrived(store):
    store.send(guarded_run(name="next year", start=store.now() + 365 * 24 * HOUR))
    store.wait(60)
    store.send(guarded_run(name="now", start=store.now()))
    assert [run.name for run in store.evidence.runs(limit=10)] == ["now", "next year"]
