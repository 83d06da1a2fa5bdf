import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from sqlalchemy import func, select

from reknit.config.load import parse_config
from reknit.evidence.embedded.source import EmbeddedEvidence
from reknit.protocol import names
from reknit.protocol.records import Link, Log
from reknit.server.runtime import retention
from reknit.server.runtime.retention import Retention
from reknit.store import space
from reknit.store.incidents import AppliedCure, Incident, Judgement, Stage
from reknit.store.state import StateChanges
from reknit.store.tables import telemetry
from reknit.supervisor import Supervisor
from reknit.supervisor.incidents.lifecycle import TRIALS
from reknit.supervisor.trials.counts import Counts
from testkit.helpers import eventually
from testkit.serving import in_process
from testkit.telemetry import guarded_run, span

DAY, LIMIT = 86400, 10**7
NOISE = random.Random(1)
both = pytest.mark.parametrize("filled", ["sqlite", "postgres"], indirect=True)


class FilledStore:
    """A served store, filled as if in the past, whose retention the test runs."""

    def __init__(self, served):
        self.served, self.services, self.database = served, served.services, served.services.database
        self.retention = Retention(self.services)

    def arrived(self, at):
        return EmbeddedEvidence(self.database, lambda: at)

    def add(self, at, count=1, **options):
        runs = [guarded_run(start=at, **options) for _ in range(count)]
        self.arrived(at).add([span for run in runs for span in run])
        return [run[-1] for run in runs]

    def fill(self, at, batches, runs=200):
        """A run takes some 5 kB."""
        for part in range(batches):
            batch = [guarded_run(start=at, stamp={"prompt": NOISE.randbytes(500).hex()}) for _ in range(runs)]
            self.arrived(at + part).add([span for run in batch for span in run])

    def store(self, incident, **memory):
        self.services.state_store.commit(StateChanges(incidents={incident.id: incident}, memory=memory))

    def has(self, run):
        return self.services.embedded.run(run.run_id) is not None

    def count(self, table):
        with self.database.read() as connection:
            return connection.scalar(select(func.count()).select_from(table))

    def charts(self):
        return [self.served.get("incidents/i1/series", view=view) for view in ("trial", "whole")]


@pytest.fixture
def filled(request, tmp_path, monkeypatch):
    monkeypatch.setattr(Retention, "start", lambda *_: None)
    monkeypatch.setattr(Supervisor, "tick", lambda *_, **__: False)  # or it would open incidents of its own
    monkeypatch.setattr(retention, "_PAUSE_SECONDS", 0)
    url = request.getfixturevalue("postgres_url") if getattr(request, "param", "") == "postgres" else None
    with in_process(tmp_path, parse_config("max_store_size: 10MB"), url) as served:
        yield FilledStore(served)


def incident(at, **fields):
    defaults = {"id": "i1", "state": "closed", "closed_at": at + 100, "onset": at, "opened_at": at + 10}
    where = {"service": "shop", "environment": "default", "target_kind": "tool", "target": "search"}
    return Incident(failure="tool_errors", summary="", limit=0.3, trace_id="ab" * 16, **where, **defaults | fields)


def treatment(at, **fields):
    times = {"started_at": at, "deadline": at + 60, "expires_at": at + 60, "seconds": 60}
    return AppliedCure(
        id="lease",
        incident_id="i1",
        cure="retry",
        holdout=0.2,
        judgement=Judgement(design="holdout"),
        **times,
        **fields,
    )


@both
def test_telemetry_goes_after_thirty_days_unless_an_incident_cites_it(filled):
    now = time.time()
    old = now - 31 * DAY
    cited, earlier, investigated, other = filled.add(old, 4, stamp={names.SESSION: "s"})
    (young,) = filled.add(now - 29 * DAY)
    filled.arrived(old).add(logs=[Log(service="shop", time=old, trace_id=one.trace_id) for one in (cited, other)])
    stages = (
        Stage(name="detect", at=old, summary="", evidence={"run_ids": [earlier.run_id]}),
        Stage(name="diagnose", at=old, summary=f"See trace {investigated.trace_id}."),
    )
    filled.store(incident(old, run_ids=(cited.run_id,), stages=stages))
    filled.retention.enforce(now)
    assert [filled.has(one) for one in (cited, earlier, investigated, young, other)] == [True] * 4 + [False]
    assert len(filled.served.get(f"runs/{cited.run_id}")["logs"]) == filled.count(telemetry.logs) == 1
    assert filled.count(telemetry.spans) == 12
    assert [one.runs for one in filled.services.embedded.spend("service")] == [5]
    assert [one.name for one in filled.services.embedded.spend("session")] == [""]  # of the run that is kept
    assert [one.runs for one in filled.services.embedded.spend("run_name")] == [1]  # each run may have its own


def test_the_runs_that_an_incidents_own_spans_link_to_stay(filled):
    old = time.time() - 31 * DAY
    linked, other = filled.add(old, 2)
    filled.store(closed := incident(old))
    heal = span(names.HEAL_SPAN, {}, trace_id=closed.trace_id, links=(Link(linked.trace_id, linked.span_id),))
    filled.arrived(old).record([heal])
    filled.retention.enforce(time.time())
    assert (filled.has(linked), filled.has(other)) == (True, False)


@both
def test_a_run_that_never_ends_loses_its_old_spans_and_one_that_is_scored_late_stays_whole(filled):
    now = time.time()
    old = now - 31 * DAY
    endless, cited, scored = filled.add(old, 3)
    filled.arrived(old).add(logs=[Log(service="shop", time=old, trace_id=one.trace_id) for one in (endless, scored)])
    for run, kind in ((endless, names.TOOL_CALL), (cited, names.TOOL_CALL), (scored, names.SCORE)):
        late = span("late", {names.RUN_ID: run.run_id, names.KIND: kind}, parent=run, start=now - 600)
        filled.arrived(now - 600).add([late])
    filled.store(incident(old, run_ids=(cited.run_id,)))
    filled.retention.enforce(now)
    left = [filled.services.embedded.run(one.run_id) for one in (endless, cited, scored)]
    assert [(len(one.spans), len(one.logs)) for one in left] == [(1, 0), (4, 0), (4, 1)]


def test_the_write_ahead_log_is_emptied_though_reads_never_pause(filled, tmp_path, monkeypatch):
    monkeypatch.setattr(space, "_LONGEST_LOG", 10**5)
    stop = threading.Event()

    def read():
        while not stop.is_set():
            with filled.database.read() as connection:
                connection.execute(select(telemetry.runs).limit(1)).all()
                stop.wait(0.05)

    def emptied():
        filled.retention.enforce(time.time())
        return (tmp_path / "reknit.db-wal").stat().st_size < 10**5

    with ThreadPoolExecutor() as pool:
        try:
            for _ in range(2):
                pool.submit(read)
                filled.fill(time.time(), 1, runs=50)
            eventually(emptied)
        finally:
            stop.set()


def test_a_feed_goes_on_after_every_span_has_been_deleted(filled):
    now = time.time()
    feed = filled.services.embedded.follow(0, ())
    filled.add(now - 31 * DAY)
    assert len(feed.read().spans) == 3
    filled.retention.enforce(now)
    assert filled.count(telemetry.spans) == filled.count(telemetry.shapes) == 0
    filled.add(now)
    assert len(feed.read().spans) == 3


def test_the_runs_of_the_oldest_of_very_many_incidents_stay(filled):
    now = time.time()
    cited, other = filled.add(now - 31 * DAY, 2)
    filled.store(incident(now - 31 * DAY, run_ids=(cited.run_id,)))
    later = {f"n{number}": incident(now - DAY, id=f"n{number}") for number in range(150)}
    filled.services.state_store.commit(StateChanges(incidents=later))
    filled.retention.enforce(now)
    assert (filled.has(cited), filled.has(other)) == (True, False)


@both
def test_an_incidents_charts_are_the_same_after_their_telemetry_has_gone(filled):
    old = time.time() - 31 * DAY
    for second in range(0, 100, 7):
        side = {} if second < 20 else {names.HOLDOUT if second % 3 == 0 else names.TREATED: "lease"}
        filled.add(old + second, 2, tool_fails=names.TREATED not in side, stamp=side)
    filled.store(incident(old, treatments=(treatment(old + 20, verdict_at=old + 50, ended_at=old + 80),)))
    before = filled.charts()
    assert all(chart[line] for chart in before for line in ("points", "treated", "holdout"))
    filled.retention.enforce(time.time())
    assert filled.count(telemetry.spans) == 0
    assert filled.charts() == before
    Retention(filled.services).enforce(time.time())
    assert filled.charts() == before


def test_an_incident_that_stays_open_keeps_its_whole_chart_and_does_not_hold_the_store(filled, monkeypatch):
    began = time.time() - 200 * DAY
    opened = incident(began, state="escalated", closed_at=None)
    filled.store(opened)
    for round in range(4):
        filled.add(began + round * 40 * DAY, 5, tool_fails=True)
        now = began + (round * 40 + 35) * DAY
        monkeypatch.setattr(filled.services.supervisor, "clock", lambda now=now: now)
        filled.retention.enforce(now)
        assert filled.count(telemetry.spans) == 0
    filled.store(replace(opened, treatments=(treatment(now - 30),)))
    for chart in filled.charts():
        assert [(point["events"], point["bad"]) for point in chart["points"]] == [(5, 5)] * 4


@both
def test_the_database_stops_growing_however_much_arrives(filled):
    now = time.time()
    (cited,) = filled.add(now - DAY)
    filled.store(incident(now - DAY, run_ids=(cited.run_id,)))
    sizes = []
    for round in range(60):
        filled.fill(now - DAY + 600 * (round + 1), 1, runs=70)
        (newest,) = filled.add(now - DAY + 600 * (round + 1) + 1)
        filled.retention.enforce(now)
        sizes.append(space.on_disk(filled.database))
    assert 0.7 * LIMIT < max(sizes) < 1.1 * LIMIT, sizes  # PostgreSQL's room in use is an estimate
    assert sizes[-1] < 1.03 * sizes[-15], sizes
    assert filled.has(cited) and filled.has(newest)
    assert filled.count(telemetry.runs) > 500
    assert filled.services.warnings == []


@pytest.mark.parametrize("filled", ["postgres"], indirect=True)
def test_room_that_a_reader_kept_from_being_reclaimed_is_reclaimed_at_the_next_turn(filled):
    now = time.time()
    filled.fill(now - 40 * DAY, 3)
    with filled.database.read() as reader:
        reader.scalar(select(func.count()).select_from(telemetry.spans))
        filled.retention.enforce(now)
    filled.retention.enforce(now + 10)
    before = space.on_disk(filled.database)
    filled.fill(now, 3)
    assert space.on_disk(filled.database) < 1.3 * before


def test_a_trial_under_way_and_the_last_minutes_stay_and_the_status_says_so(filled, monkeypatch):
    now = time.time()
    (before_it,) = filled.add(now - 4000)
    (awaited,) = filled.add(now - 3000)
    filled.fill(now - 100, 11)
    filled.store(incident(now - 5000, state="verifying", closed_at=None, treatments=(treatment(now - 4500),)))
    trial, recall = {"lease": SimpleNamespace(resume_from=now - 3000)}, filled.services.state_store.recall
    monkeypatch.setattr(
        filled.services.state_store, "recall", lambda *asked: trial if asked == (TRIALS, Counts) else recall(*asked)
    )
    filled.retention.enforce(now)
    assert (filled.has(before_it), filled.has(awaited), filled.count(telemetry.runs)) == (False, True, 2201)
    assert "cannot be kept under 10 MB" in filled.served.get("status")["warnings"][0]
    trial.clear()
    filled.retention.enforce(now + 300)
    assert not filled.has(awaited)
    assert filled.services.warnings == []


@pytest.mark.parametrize(("used", "took", "warns"), [(0.95, 0, True), (0.95, 100, False), (1.05, 100, True)])
def test_what_arrived_during_a_long_deletion_is_not_said_to_be_undeletable(filled, monkeypatch, used, took, warns):
    for size in ("in_use", "on_disk"):
        monkeypatch.setattr(space, size, lambda _: used * LIMIT)  # simulated
    filled.retention.enforce(filled.services.supervisor.clock() - took)
    assert bool(filled.services.warnings) == warns


def test_a_disk_that_is_nearly_full_is_the_limit(filled, monkeypatch):
    filled.fill(time.time() - DAY, 5)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))  # simulated
    filled.retention.enforce(time.time())
    assert 0 < filled.count(telemetry.runs) < 1000


def test_a_follower_deletes_nothing(filled, monkeypatch):
    (old,) = filled.add(time.time() - 31 * DAY)
    monkeypatch.setattr(Supervisor, "leading", False)
    filled.retention.enforce(time.time())
    assert filled.has(old)
