"""A rollout's trial: which side each unit is on, and what the service's other runs show."""

from collections import deque
from dataclasses import replace
from typing import Final

from reknit.protocol import names
from reknit.protocol.leases import POSITIONS, position_of
from reknit.store.state import Reported
from reknit.supervisor.detection.aggregator import RunAggregator
from reknit.supervisor.detection.runs import ObservedRun
from reknit.supervisor.rollouts import changes
from reknit.supervisor.rollouts.counts import LATER_RUNS, RolloutCounts
from reknit.supervisor.rollouts.sessions import KnownSessions, would_cross
from reknit.supervisor.trials.outcomes import Unit
from reknit.supervisor.trials.units import UnitCounter

_REPORT_DELAY: Final = 1.0  # seconds from a run's start to its report
_SPLIT_MEMORY: Final = 200  # units, from which a canary's share is worked out
_FEWEST_TO_SPLIT: Final = 30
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
            if reported.received > first.at + self.counts.window:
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

    def finished(self, run: ObservedRun) -> None:
        """Note whether a run uses what is changed, and whether its code has made the change."""
        counts = self.counts
        if run.arrived < self._created_from:  # read again after a restart
            return
        if not self._aggregator.is_sampled(run):  # it was read for a rare tool or model, so is not like the others
            return
        is_concerned = changes.concerns(counts.change, run)
        counts.concerned.add(is_concerned)
        counts.runs_since_old += 1
        if changes.is_in_code(counts.change, self.lease_id, run):
            counts.adopted_runs += 1
        elif is_concerned:
            counts.adopted_runs = 0
            counts.runs_since_old = 0
            counts.old_seen_at = run.finished_at or counts.old_seen_at
            self._count_if_later(run)

    def _count_if_later(self, run: ObservedRun) -> None:
        """Count one run of each session that outlasts its unit, since a change may fail only in long conversations."""
        counts = self.counts
        if run.session is None:
            return
        position = position_of(self.lease_id, run.session)
        first = self.sessions.first_runs.get(position)
        if first is None or first.has_later_run or run.began <= first.at + counts.window + _REPORT_DELAY:
            return
        held = run.lists(names.HOLDOUT, self.lease_id)
        if held or run.lists(names.TREATED, self.lease_id):
            self.sessions.first_runs[position] = first._replace(has_later_run=True)
            unit = Unit([run], run.session, held, first.holdout, seq=0, reported_at=run.began, due=run.began)
            counts.add_losses(LATER_RUNS, unit, [counts.loss_of(run, self._aggregator.baseline)])


class ReleaseTrial(RolloutTrial):
    """Feeds the counts of a canary that the deployer has split off. A run's release gives its side."""

    def __init__(self, counts: RolloutCounts, holdout: float, aggregator: RunAggregator, lag: float) -> None:
        super().__init__(counts, KnownSessions(), holdout, aggregator, lag)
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
        unit.held = not self.is_treated(unit.runs[0])
        if unit.session:  # a deployer that splits requests gives a session both sides
            unit.session = f"{unit.held:d}{unit.session}"
        if len(self._held) >= _FEWEST_TO_SPLIT:
            unit.holdout = sum(self._held) / len(self._held)
            self.holdout = unit.holdout
        if unit.session not in self._counted_at:
            self._held.append(unit.held)
        self._enter(unit)
