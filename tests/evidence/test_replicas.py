"""Several processes write to one PostgreSQL database, and one of them follows the feed."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from reknit.evidence.embedded.source import EmbeddedEvidence
from reknit.evidence.totals import SETTLE
from reknit.measures.modes import BUILT_IN
from reknit.protocol import names
from reknit.protocol.records import Scope
from reknit.store.database import Database
from testkit.telemetry import START, guarded_run
from tests.evidence.sources import on_postgres
from tests.evidence.test_foreign_runs import TANGLED, TANGLED_TOTALS, totals


@pytest.fixture
def replicas(request):
    with on_postgres(request) as store, closing(Database(store.url)) as other:
        yield store, [store.evidence, EmbeddedEvidence(other, store.now)]


def test_spans_split_and_repeated_between_them_count_once_and_are_followed_once(replicas):
    store, (one, other) = replicas
    spans = [each for _ in range(40) for each in guarded_run(cost=1.0, stamp={names.SESSION: "s"})] + TANGLED
    feed, followed = one.follow(0, BUILT_IN), []

    def write(evidence, seed):
        """Each is sent everything, in its own order, as when an exporter's retry reaches another replica."""
        shuffled = random.Random(seed).sample(spans, len(spans))
        for first in range(0, len(shuffled), 7):
            evidence.add(shuffled[first : first + 7])

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write, one, 1), pool.submit(write, other, 2)]
        while not all(writer.done() for writer in writers):
            followed += feed.read().spans
    for writer in writers:
        writer.result()
    store.wait(SETTLE)
    followed += feed.read().spans

    assert sorted(each.span_id for each in followed) == sorted(each.span_id for each in spans)
    for evidence in (one, other):
        assert totals(evidence.run(TANGLED[0].trace_id).run) == TANGLED_TOTALS
        assert sorted(run.spans for run in evidence.runs(limit=99)) == [3] * 40 + [len(TANGLED)]
        (spent,) = [row for row in evidence.spend("session") if row.name == "s"]
        assert (spent.runs, spent.model_calls, spent.priced_usd) == (40, 40, 40.0)
        points = evidence.series(BUILT_IN[0], Scope("shop"), "search", start=START, end=START + 1, step=1, where=None)
        assert [point.events for point in points] == [40]


def test_the_feed_gives_what_another_wrote_in_the_order_of_writing(replicas):
    _, both = replicas
    feed, runs = both[0].follow(0, BUILT_IN), [guarded_run() for _ in range(6)]
    for number, run in enumerate(runs):
        both[number % 2].add(run)
    assert [each.span_id for each in feed.read().spans] == [each.span_id for run in runs for each in run]
