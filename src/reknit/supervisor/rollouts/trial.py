"""A rollout's trial: which side each unit is on, and what the service's other runs show."""

from collections import deque
from dataclasses import replace
from math import sqrt
from typing import Final

from reknit.evidence.attributes import label
from reknit.protocol import names
from reknit.protocol.leases import POSITIONS, position_of
from reknit.protocol.run_names import without_ids
from reknit.store.state import Reported
from reknit.supervisor.detection.aggregator import RunAggregator
from reknit.supervisor.detection.runs import ObservedRun
from reknit.supervisor.rollouts import changes
from reknit.supervisor.rollouts.counts import LaterRun, RolloutCounts
from reknit.supervisor.rollouts.sessions import KnownSessions, would_cross
from reknit.supervisor.trials.outcomes import Unit
from reknit.supervisor.trials.units import UnitCounter

_MANY_RUNS: Final = 20  # that are overdue; fewer may have been killed in a quiet hour
_SPLIT_MEMORY: Final = 200  # units, from which a canary's share is worked out
_FEWEST_TO_SPLIT: Final = 30
_LEAST_STEP: Final = 0.2  # in a canary's share, and
_STEP_DEVIATIONS: Final = 3.5  # in standard deviations, from which the earlier split is forgotten
_WIDER_LEVELS: Final = 3  # eight times the sample, beyond which more sessions are under way than are remembered


class RolloutTrial(UnitCounter[RolloutCounts]):
    """Feeds a rollout's counts with the units that its lease splits."""

    def __init__(
        self, counts: RolloutCounts, sessions: KnownSessions, holdout: float, aggregator: RunAggregator, lag: float
    ) -> None:
        super().__init__(counts, aggregator, lag)
        self.sessions = sessions
        self.holdout = holdout  # for the sessions that begin now
        self.has_session_to_hold = False  # one that the lease does not name yet
        self.watching_from = counts.saved_at  # the runs that ended earlier are no part of its traffic
        self._created_from = counts.saved_at

    def admit(self, reported: Reported, now: float) -> None:
        """Take a start that a guard reported. A session is a unit once, with the chance that it had at first."""
        start = reported.start
        holdout = start.holdouts[self.lease_id]
        if start.session:
            position = position_of(self.lease_id, start.session)
            is_new = position not in self.sessions.first_runs
            first = self.sessions.note(position, holdout, reported.received)
            self.has_session_to_hold |= is_new and would_cross(position, first, self.holdout)
            is_later = reported.received > first.at + self.counts.window
            if is_later and not self._picks_later_run(position, start.name, reported.seq):
                return
            reported = replace(reported, start=replace(start, holdouts={self.lease_id: first.holdout}))
        super().admit(reported, now)

    def report_level(self, *, will_widen: bool) -> int:
        """The sample level of the runs whose starts guards are to report.

        A session is kept on its side across processes only if it was reported, so more are while the share may widen.
        """
        level = self._aggregator.sample.level()
        return max(0, level - _WIDER_LEVELS) if will_widen else level

    def is_treated(self, run: ObservedRun) -> bool:
        """Whether a run is on the new side. One that has not ended is placed by its session."""
        if run.closing:
            return run.lists(names.TREATED, self.lease_id)
        position = position_of(self.lease_id, run.unit)
        first = self.sessions.first_runs.get(position)
        is_covered = run.began >= (self.counts.began or 0.0)
        return is_covered and position / POSITIONS >= (first.holdout if first else self.holdout)

    def is_blind(self, since: float) -> bool:
        """Whether many runs were overdue by this time, and nothing has arrived since they started."""
        last_seen = self._aggregator.last_seen
        if last_seen >= since:
            return False
        return sum(unit.reported_at > last_seen and unit.due < since for unit in self._running) >= _MANY_RUNS

    def finished(self, run: ObservedRun) -> None:
        """Note whether a run uses what is changed, and whether its code has made the change."""
        counts = self.counts
        if run.arrived < self._created_from:  # read again after a restart
            return
        if not self._aggregator.is_sampled(run):  # it was read for a rare tool or model, so is not like the others
            return
        if run.closing and run.began + run.closing.duration >= self.watching_from:
            counts.traffic.add(self._aggregator.sample.one_in(), 0.0, run.finished_at or self.watching_from)
        counts.concerned.add(changes.concerns(counts.change, run))
        counts.code.note(counts.change, self.lease_id, run)

    def _picks_later_run(self, position: int, run_name: str | None, seq: int) -> bool:
        run_names = self.counts.code.run_names
        may_concern = not run_name or not run_names or without_ids(label(run_name)) in run_names
        return may_concern and self.sessions.picks_later_run(position, seq)

    def _enter(self, unit: Unit) -> None:
        first = self.sessions.first_runs.get(position_of(self.lease_id, unit.session)) if unit.session else None
        if first and first.later_run == unit.seq:
            unit = LaterRun(
                runs=unit.runs,
                session=None,
                held=unit.held,
                holdout=first.holdout,
                seq=unit.seq,
                reported_at=unit.reported_at,
                due=unit.due,
                timeout=unit.timeout,
                session_reported_at=first.at,
            )
        super()._enter(unit)


class ReleaseTrial(RolloutTrial):
    """Feeds the counts of a canary that the deployer has split off. A run's release gives its side."""

    def __init__(
        self, counts: RolloutCounts, sessions: KnownSessions, holdout: float, aggregator: RunAggregator, lag: float
    ) -> None:
        super().__init__(counts, sessions, holdout, aggregator, lag)
        self._held = deque[bool](maxlen=_SPLIT_MEMORY)

    @property
    def has_no_control(self) -> bool:
        """Whether the canary has taken all of the traffic."""
        return len(self._held) == _SPLIT_MEMORY and not any(self._held)

    def is_treated(self, run: ObservedRun) -> bool:
        """Whether a run is the canary's."""
        return run.version == self.counts.change.value

    def _enter_seen(self, unit: Unit) -> None:
        """The latest units' split stands in for the chance that each had, which only the deployer knows."""
        (run,) = unit.runs
        if run.version is None and not run.closing:  # a log record, or a call that a guard says is under way
            self.counts.unplaced_runs += bool(run.counted_open)
            return
        unit.held = not self.is_treated(run)
        if unit.session:  # a deployer that splits requests gives a session both sides
            unit.session = f"{unit.held:d}{unit.session}"
        if len(self._held) >= _FEWEST_TO_SPLIT:
            self._follow_step()
            unit.holdout = sum(self._held) / len(self._held)
            self.holdout = unit.holdout
        if unit.session not in self._counted_at:
            self._held.append(unit.held)
        if unit.session:
            position = position_of(self.lease_id, unit.session)
            first = self.sessions.note(position, unit.holdout, unit.reported_at)
            is_later = unit.reported_at > first.at + self.counts.window
            if is_later and not self._picks_later_run(position, run.name, unit.seq):
                return
        self._enter(unit)

    def _follow_step(self) -> None:
        """Forget the split from before the deployer changed it, or the canary would seem to get more than its due."""
        latest = list(self._held)[-_FEWEST_TO_SPLIT:]
        share = sum(self._held) / len(self._held)
        noise = _STEP_DEVIATIONS * sqrt(share * (1 - share) / len(latest))
        if abs(sum(latest) / len(latest) - share) > max(noise, _LEAST_STEP):
            self._held = deque(latest, maxlen=_SPLIT_MEMORY)
