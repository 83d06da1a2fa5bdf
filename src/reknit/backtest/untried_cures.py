"""A cure's life in a backtest, where the policy's choice is real and nothing is tried."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from reknit.backtest.report import WouldBeCure
from reknit.cures import cures_applied_by
from reknit.measures.stats import recovery_step
from reknit.store.incidents import AppliedCure, CureSpec, Incident
from reknit.supervisor.detection.aggregator import RunAggregator
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.runs import ObservedRun
from reknit.supervisor.incidents import policy
from reknit.supervisor.incidents.lifecycle import CureLifecycle
from reknit.supervisor.incidents.open_incident import OpenIncident
from reknit.supervisor.trials.counts import Counts
from reknit.supervisor.trials.trial import Trial
from reknit.supervisor.trials.verdict import RECOVERED


class _UntriedTrial(Trial):
    """No recorded run had the cure, so all are its holdout, and they can only show that the fault has passed."""

    def __init__(self, counts: Counts, aggregator: RunAggregator, incident: Incident) -> None:
        super().__init__(counts, aggregator, 0.0)
        self._limit = incident.limit
        self._healthy = incident.healthy

    def appeared(self, run: ObservedRun) -> None:
        """Count no unit."""

    def finished(self, run: ObservedRun) -> None:
        """Count a run towards the fault's end."""
        if (share := run.share(self.key)) is not None:
            self.counts.recovery.add(recovery_step(share, self._limit, self._healthy), run.finished_at or 0.0)


class UntriedCures(CureLifecycle):
    """Notes each cure that the policy picks. One that it applies is never judged, and lasts as long as the fault.

    So it holds what it touches, and counts against the hourly budget, as it would have.
    """

    def __init__(self, *arguments: Any, note: Callable[[str, WouldBeCure], None]) -> None:
        super().__init__(*arguments)
        self._note = note

    def decide(self, open_incident: OpenIncident, alarm: Alarm, now: float) -> bool:
        """Ask the policy. If it has no cure for want of a guard, ask too what it would do with one."""
        if super().decide(open_incident, alarm, now):
            return True
        incident = open_incident.incident
        situation = self._situation(now)
        if incident.proposal:
            self._note(incident.id, WouldBeCure.of(incident.proposal, "proposed", now))
        elif not situation.guard_cures:
            guarded = replace(situation, guard_cures=cures_applied_by("guard"))
            if spec := policy.decide(incident, alarm, guarded).spec:
                self._note(incident.id, WouldBeCure.of(spec, "needs_guard", now))
        return False

    def apply(self, open_incident: OpenIncident, spec: CureSpec, alarm: Alarm, now: float, **how: Any) -> AppliedCure:
        """Put a cure on the incident's record. Nothing delivers it."""
        self._note(open_incident.incident.id, WouldBeCure.of(spec, "applied", now))
        return super().apply(open_incident, spec, alarm, now, **how)

    def review(self, open_incident: OpenIncident, now: float, *, can_see: bool) -> None:
        """Lift each cure whose fault has passed, and end any that has reached the policy's cap."""
        for applied in open_incident.incident.in_force:
            if open_incident.trials[applied.id].counts.recovery.score >= RECOVERED:
                self._lift(open_incident, applied, now)
            elif now >= applied.started_at + self._situation(now).rules.policy.max_cure_time:
                self.end(open_incident, applied, policy.CAPPED, f"The lease on {applied.cure} ran out.", now)
                open_incident.escalate(f"{applied.cure} {policy.CAPPED}", now)

    def _begin(self, open_incident: OpenIncident, counts: Counts) -> None:
        open_incident.trials[counts.lease_id] = _UntriedTrial(counts, self._aggregator, open_incident.incident)
