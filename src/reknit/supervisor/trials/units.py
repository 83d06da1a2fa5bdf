"""Which units count towards a verdict, and in what order. A cure's trial and a rollout's both build on this."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count
from typing import Final, Generic, TypeVar
from weakref import WeakSet

from reknit.evidence.attributes import label
from reknit.evidence.samples import ON_EVERY_SPAN, Target
from reknit.protocol.leases import held_out
from reknit.protocol.run_names import without_ids
from reknit.protocol.sampling import SESSION_RUNS
from reknit.store.state import Reported
from reknit.supervisor.detection.aggregator import RunAggregator
from reknit.supervisor.detection.baseline import Baseline
from reknit.supervisor.detection.runs import Key, ObservedRun
from reknit.supervisor.trials.comparison import Comparison
from reknit.supervisor.trials.outcomes import Unit

MAX_RUN_NAMES: Final = 200
_MAX_UNITS: Final = 20_000  # remembered, so as to count each once; and waiting
_KEPT_SESSIONS: Final = 2000  # across a restart
_COUNT_ANEW: Final = 600.0
_RELEARNED: Final = 100  # runs, after which a new leader knows how long they take as well as the last one did
_BUSY_TIMEOUTS: Final = 3  # a run whose calls keep arriving is given this many times as long
_UNSPLIT_STARTS: Final = 10
_UNSPLIT_GRACE: Final = 5.0  # seconds for guards to hear that a lease now splits by run
_ABSENCE: Final = 20.0  # since a trial was last saved; a takeover is over sooner
_BACKLOG: Final = 10.0  # seconds that guards take to report the starts that they have been holding


@dataclass(slots=True, kw_only=True)
class TrialCounts(Comparison):
    """What any trial stores: how its units are formed, their comparison, and how far the counting has got."""

    lease_id: str
    guarded: bool  # guards apply the change; otherwise it is made outside them
    by_run: bool  # there are too few sessions to count
    narrow: bool  # the change touches only the runs that use its target
    run_names: list[str]  # those that use it
    window: float  # the seconds over which a session's runs make up its unit
    began: float | None  # None until an outside action has been delivered
    judged: bool = False  # it has had a verdict and is now only monitored, so sessions may count again
    last_unit_at: float = 0.0

    ended_seq: int = -1  # the last start whose ending is counted,
    done_seq: int = -1  # and whose scores are
    resume_from: float | None = None
    saved_at: float = 0.0
    void_until: float = 0.0  # starts that were reported before this do not count
    sessions: list[str] = field(default_factory=list)
    run_timeouts: dict[str, float] = field(default_factory=dict)  # by run name, which a new leader could not relearn
    score_timeout: float = 0.0

    def awaits(self, unit: Unit) -> bool:
        """Whether something that the verdict needs may still come."""
        raise NotImplementedError

    def count_ending(self, unit: Unit, baseline: Baseline, other_faults: Collection[Key], now: float) -> None:
        """Count how a unit's runs ended."""
        raise NotImplementedError

    def count_scores(self, unit: Unit, baseline: Baseline, other_faults: Collection[Key], now: float) -> None:
        """Count a unit's scores, and any other events that come after its runs' ends."""
        raise NotImplementedError

    def skip_absence(self, started_at: float, now: float) -> float:
        """Leave out the runs of a time in which no supervisor was at work, and give the seconds that are lost.

        Their spans may have been lost, and they would be overdue, and so bad. Every run of that time is left out,
        however it went, so that those which really hung are not hidden.
        """
        absence = now - max(self.saved_at, started_at)
        if absence <= _ABSENCE:
            return 0.0
        self.saved_at = now
        self.void_until = now + _BACKLOG
        return absence + _BACKLOG


C = TypeVar("C", bound=TrialCounts)


class UnitCounter(Generic[C]):
    """Feeds units to one trial's counts.

    Units are counted in the order that they started, which cannot depend on how they went.
    """

    def __init__(self, counts: C, aggregator: RunAggregator, lag: float) -> None:
        self.lease_id = counts.lease_id
        self.counts = counts
        self.target: Target | None = None  # runs that have it may count, though their service's sample lacks them
        self._with_target = WeakSet[ObservedRun]()
        self._aggregator = aggregator
        self._lag = lag
        self._running = deque[Unit]()
        self._scoring = deque[Unit]()
        self._open_sessions: dict[str, Unit] = {}
        self._counted_at: OrderedDict[str, float] = OrderedDict.fromkeys(counts.sessions, counts.last_unit_at)
        self._seen: list[tuple[float, int, ObservedRun]] = []
        self._serial = count()
        self._independent_faults: set[Key] = set()
        self._split_starts = 0
        self._unsplit_starts = 0  # from guards that cannot give a run its own side
        self._resumed_after = counts.done_seq
        self._resumed_endings = counts.ended_seq
        self._run_timeouts: dict[str, float] = {}
        self._blind = 0.0  # seconds without evidence, which no run's time includes
        self._score_wait = 0.0
        self._timeouts_at = float("-inf")

    def admit(self, reported: Reported, now: float) -> None:
        """Take a start that a guard reported."""
        start = reported.start
        counts = self.counts
        share = start.holdouts.get(self.lease_id)
        if share is None or reported.seq <= counts.done_seq:
            return
        if reported.received < counts.void_until:
            return
        has_target = start.at_target or (self.target is not None and self.target.key in ON_EVERY_SPAN)
        target = self.target if has_target else None
        if not self._aggregator.sample.has(start.run_id, reported.received - _BACKLOG, target):
            return
        name = None if start.name is None else without_ids(label(start.name))
        if counts.narrow and name is not None and counts.run_names and name not in counts.run_names:
            return
        took_own_side = self.lease_id in start.by_run or not start.session
        if counts.by_run and share and not took_own_side:
            self._unsplit_starts += reported.received > (counts.began or 0) + _UNSPLIT_GRACE
            return
        self._split_starts += 1
        held = held_out(self.lease_id, start.run_id if took_own_side else start.session or "", share)
        session = None if counts.by_run or not start.session else label(start.session)
        timeout = self._wait_for(name or "")
        runs = [self._aggregator.run(start.run_id)]
        if has_target:
            self._with_target.update(runs)
        self._enter(Unit(runs, session, held, share, reported.seq, reported.received, now + timeout, timeout))

    @property
    def cannot_split(self) -> bool:
        """Whether the guards are of a release in which only sessions take sides, though runs were to."""
        return self._unsplit_starts >= _UNSPLIT_STARTS and not self._split_starts

    def appeared(self, run: ObservedRun) -> None:
        """Take a run whose first span has arrived.

        An action outside the agent reaches every run, and no guard reports for it: its units come from the spans.
        """
        if not self.counts.guarded and self.counts.began is not None and len(self._seen) < _MAX_UNITS:
            heapq.heappush(self._seen, (run.began, next(self._serial), run))

    def advance(self, now: float) -> None:
        """Count the units that have ended or are overdue, and then those whose scores are in."""
        counts = self.counts
        baseline = self._aggregator.baseline
        if now - self._timeouts_at >= 5:
            self._run_timeouts = {}
            self._timeouts_at = now
            counts.score_timeout = self._relearned(self._aggregator.score_timeout(), counts.score_timeout)
            self._score_wait = counts.score_timeout + self._lag
        self._admit_seen(now)
        while self._drop_unsampled() and self._has_ended(self._running[0], now):
            unit = self._running.popleft()
            self._open_sessions.pop(unit.session or "", None)
            if any(run.began < self._aggregator.read_from for run in unit.runs):
                continue  # a bad call may be among those not read, and the run would pass for a good one
            if unit.seq > self._resumed_endings:
                counts.count_ending(unit, baseline, self._independent_faults, now)
                counts.ended_seq = max(counts.ended_seq, unit.seq)
            self._scoring.append(unit)
        while self._scoring:
            unit = self._scoring[0]
            ended = max(run.finished_at or 0 for run in unit.runs)
            if now < ended + self._score_wait and counts.awaits(unit):
                break
            self._scoring.popleft()
            counts.count_scores(unit, baseline, self._independent_faults, now)
            counts.done_seq = max(counts.done_seq, unit.seq)
            if unit.session:
                counts.sessions = [*counts.sessions[1 - _KEPT_SESSIONS :], unit.session]

    def oldest_wait(self) -> float | None:
        """When the earliest start that is not yet fully counted was reported: where a restart must read from."""
        waiting = self._scoring or self._running
        if waiting:
            return waiting[0].reported_at
        return self._seen[0][0] if self._seen else None

    def mark_saved(self, now: float) -> None:
        """Note in the counts that they are stored as they stand at this time."""
        self.counts.saved_at = now
        self.counts.resume_from = self.oldest_wait() or now

    def postpone(self, seconds: float) -> None:
        """Leave out the time of an outage of the evidence source, which is no fault of the runs."""
        self._blind += seconds

    def _drop_unsampled(self) -> bool:
        """Drop the first units for as long as the sample has lost them, and say whether any unit is left.

        Whether their runs have ended makes no difference, or the slow ones would be the ones to go.
        """
        sample = self._aggregator.sample
        while self._running:
            unit = self._running[0]
            # Its report dates a run too, so that one of which nothing was read goes with the others of its time.
            began = unit.reported_at - _BACKLOG
            unit.runs = [run for run in unit.runs if sample.has(run.id, min(run.began, began), self._target_of(run))]
            if unit.runs:
                return True
            self._open_sessions.pop(self._running.popleft().session or "", None)
        return False

    def _target_of(self, run: ObservedRun) -> Target | None:
        return self.target if run in self._with_target else None

    def _has_ended(self, unit: Unit, now: float) -> bool:
        if unit.session and now < unit.reported_at + self.counts.window:
            return False
        unfinished = [run for run in unit.runs if run.finished_at is None]
        if not unfinished or not self.counts.has_endings:
            return True
        # A run is overdue only while others are arriving. If none are, the telemetry may be what is missing.
        seen_until = self._aggregator.last_seen - self._blind
        if seen_until <= unit.due:
            return False
        is_busy = all(run.arrived > self._aggregator.last_seen - unit.timeout for run in unfinished)
        if is_busy and seen_until <= unit.due + (_BUSY_TIMEOUTS - 1) * unit.timeout:
            return False
        unit.overdue = unfinished
        return True

    def _wait_for(self, run_name: str) -> float:
        if run_name not in self._run_timeouts:
            stored = self.counts.run_timeouts
            timeout = self._relearned(self._aggregator.run_timeout(run_name), stored.get(run_name, 0.0))
            if run_name in stored or len(stored) < MAX_RUN_NAMES:
                stored[run_name] = timeout
            self._run_timeouts[run_name] = timeout + self._lag
        return self._run_timeouts[run_name]

    def _relearned(self, timeout: float, stored: float) -> float:
        """A new leader has seen few runs, and those are the quick ones, so what the last one knew still stands."""
        return timeout if len(self._aggregator.recent) >= _RELEARNED else max(timeout, stored)

    def _admit_seen(self, now: float) -> None:
        # Waiting out the slowest run is what puts these in the order of their starts.
        wait = max(map(self._wait_for, self.counts.run_names or [""])) if self._seen else 0.0
        while self._seen and self._seen[0][0] + wait <= now:
            run = heapq.heappop(self._seen)[2]
            seq = int(run.began * 1e6)  # no guard numbers these, and a restart must know which were counted
            is_sampled = self._aggregator.sample.has(run.id, run.began, self._target_of(run))
            if is_sampled and run.began >= (self.counts.began or 0) and seq > self._resumed_after:
                session = None if self.counts.by_run else run.session
                self._enter_seen(Unit([run], session, False, 0.0, seq, run.began, run.began + wait))

    def _enter_seen(self, unit: Unit) -> None:
        """Take a unit that no guard reported. It is treated, unless a subclass can tell its side."""
        self._enter(unit)

    def _enter(self, unit: Unit) -> None:
        (run,) = unit.runs
        now = unit.reported_at
        unit.due -= self._blind
        first = self._open_sessions.get(unit.session or "")
        if first and now < first.reported_at + self.counts.window:
            if run not in first.runs and len(first.runs) < SESSION_RUNS:
                first.runs.append(run)
                first.due = max(first.due, unit.due)
            return
        # A verdict counts a session once. The monitoring that follows would go blind if sessions never counted again.
        name = unit.session or run.id
        counted_at = self._counted_at.get(name)
        if counted_at is not None and not (unit.session and self.counts.judged and now > counted_at + _COUNT_ANEW):
            return
        if len(self._running) + len(self._scoring) >= _MAX_UNITS:
            return
        self._counted_at[name] = now
        self._counted_at.move_to_end(name)
        if len(self._counted_at) > _MAX_UNITS:
            self._counted_at.popitem(last=False)
        self._running.append(unit)
        if unit.session:
            self._open_sessions[unit.session] = unit
