"""Verify, first half: which units count towards a cure's verdict, and in what order."""

import heapq
from collections import OrderedDict, deque
from dataclasses import dataclass
from itertools import count
from typing import Final

from reknit.core import names
from reknit.core.leases import held_out
from reknit.core.stats import wilson
from reknit.store.ledger import Reported
from reknit.supervisor.counts import Counts, Unit
from reknit.supervisor.runs import Key, Run
from reknit.supervisor.traffic import Traffic

_MAX_UNITS: Final = 20_000  # remembered, so as to count each once; and waiting
_KEPT_SESSIONS: Final = 2000  # across a restart
_PROPAGATION: Final = 1.0  # a run that began this soon after the cure is not held against its coverage


@dataclass(frozen=True, slots=True)
class Coverage:
    """Of the latest runs that began after the cure."""

    share: float | None = None  # that began in an agent holding the lease
    uncovered_bad: float = 0.0  # what the rest add to the service's share of bad events,
    uncovered_high: float = 0.0  # and the most that they may add


class Trial:
    """Units are counted in the order that they started, which cannot depend on how they went."""

    def __init__(self, lease_id: str, key: Key, counts: Counts, traffic: Traffic) -> None:
        self.lease_id, self.key, self.counts, self._traffic = lease_id, key, counts, traffic
        self._running, self._scoring = deque[Unit](), deque[Unit]()
        self._units = OrderedDict.fromkeys(counts.sessions)
        self._seen: list[tuple[float, int, Run]] = []
        self._serial = count()
        self._since_cure = deque[float | None](maxlen=500)  # an uncovered run's share; None for a covered run
        self._patience, self._patience_at = 0.0, float("-inf")

    def admit(self, reported: Reported, now: float) -> None:
        """Take a start that a guard reported."""
        start = reported.start
        if reported.seq <= self.counts.done_seq or (share := start.holdouts.get(self.lease_id)) is None:
            return
        unit = start.session or start.run_id
        if self._first(start.run_id if self.counts.by_run else unit):
            held = held_out(self.lease_id, unit, share)
            run = self._traffic.run(start.run_id)
            self._running.append(Unit(run, start.session, held, share, reported.seq, reported.received, now))

    def appeared(self, run: Run) -> None:
        """An action outside the agent reaches every run, and no guard reports for it: its units come from the spans."""
        if not self.counts.guarded and self.counts.began is not None and len(self._seen) < _MAX_UNITS:
            heapq.heappush(self._seen, (run.began, next(self._serial), run))

    def finished(self, run: Run, now: float) -> None:
        counts = self.counts
        share = run.share(self.key)
        if not counts.guarded or share is None or counts.began is None or run.began < counts.began + _PROPAGATION:
            return
        covered = run.lists(names.TREATED, self.lease_id) or run.lists(names.HOLDOUT, self.lease_id)
        self._since_cure.append(None if covered else share)
        if not covered:
            counts.watch_for_relapse(share, now)

    def coverage(self) -> Coverage:
        if not self.counts.guarded:
            return Coverage(1.0)
        if not (runs := len(self._since_cure)):
            return Coverage()
        covered, bad = self._since_cure.count(None), sum(filter(None, self._since_cure))
        return Coverage(covered / runs, bad / runs, wilson(bad, runs, z=2.6)[1] if covered < runs else 0.0)

    def advance(self, now: float, lag: float) -> None:
        if now - self._patience_at >= 5:
            self._patience, self._patience_at = self._traffic.patience() + lag, now
        counts, baseline = self.counts, self._traffic.baseline
        self._admit_seen(now)
        while self._running:
            unit = self._running[0]
            if unit.run.finished_at is None:
                # A run is overdue only while others are arriving. If none are, the telemetry may be what is missing.
                if self._traffic.last_seen <= unit.waiting_since + self._patience:
                    break
                unit.overdue = True
            self._running.popleft()
            if unit.seq > counts.ended_seq or not counts.guarded:
                counts.count_ending(unit, self.key, baseline, now)
                counts.ended_seq = unit.seq
            self._scoring.append(unit)
        wait = self._traffic.score_patience() + lag
        while self._scoring:
            unit = self._scoring[0]
            if counts.awaits(unit, self.key) and now < (unit.run.finished_at or 0) + wait:
                break
            self._scoring.popleft()
            counts.count_scores(unit, self.key, baseline, now)
            counts.done_seq = unit.seq
            if unit.session and not counts.by_run:
                counts.sessions = [*counts.sessions[1 - _KEPT_SESSIONS :], unit.session]

    def oldest_wait(self) -> float | None:
        """When the earliest start that is not yet fully counted was reported: where a restart must read from."""
        waiting = self._scoring or self._running
        return waiting[0].reported_at if waiting else None

    def restart_waits(self, now: float) -> None:
        """After an outage of the evidence source, which is no fault of the runs."""
        for unit in self._running:
            unit.waiting_since = now

    def _admit_seen(self, now: float) -> None:
        # Waiting out the slowest run is what puts these in the order of their starts.
        while self._seen and self._seen[0][0] + self._patience <= now:
            run = heapq.heappop(self._seen)[2]
            if run.began >= (self.counts.began or 0) and self._first(run.id if self.counts.by_run else run.unit):
                self._running.append(Unit(run, run.session, False, 0.0, 0, now, run.began))

    def _first(self, unit: str) -> bool:
        if unit in self._units or len(self._running) + len(self._scoring) >= _MAX_UNITS:
            return False
        self._units[unit] = None
        if len(self._units) > _MAX_UNITS:
            self._units.popitem(last=False)
        return True
