"""One rollout that has not ended: its record as it changes, its lease, and who is told."""

from dataclasses import replace
from typing import Any, Final

from reknit.protocol.leases import Lease
from reknit.store.rollouts import Rollout, RolloutEvent
from reknit.supervisor.cluster.lease_cache import ScopedLease
from reknit.supervisor.outbox.unit_of_work import UnitOfWork
from reknit.supervisor.outbox.writer import Severity
from reknit.supervisor.rollouts import changes
from reknit.supervisor.rollouts.results import with_figures
from reknit.supervisor.rollouts.trial import RolloutTrial
from reknit.supervisor.rollouts.verdict import PROVED_SHARE

# The prefixes of their keys in the state store
COUNTS: Final = "rollout counts "
SESSIONS: Final = "rollout sessions "
_MAX_EVENTS: Final = 100


class ActiveRollout:
    """A rollout with its trial. Every change is stored with the unit of work, and so before any agent sees it."""

    def __init__(self, rollout: Rollout, trial: RolloutTrial, work: UnitOfWork) -> None:
        self.rollout = rollout
        self.trial = trial
        self._work = work
        self._held_sessions = trial.sessions.to_hold(trial.holdout)

    @property
    def lease(self) -> ScopedLease | None:
        """What guards are handed. A release has none."""
        rollout = self.rollout
        if not rollout.randomised:
            return None
        cure, params = changes.cure_of(rollout.change)
        lease = Lease(
            id=rollout.id,
            cure=cure.name,
            params=params,
            holdout=self.trial.holdout,
            keeps_sides=True,
            held_sessions=self._held_sessions,
            judge_share=(rollout.judge_share or 0.0) if rollout.state == "running" else 0.0,
            sample_level=self.trial.report_level(will_widen=rollout.share < PROVED_SHARE),
            seconds_left=0.0,
        )
        return ScopedLease(rollout.scope, lease, rollout.expires_at)

    def change(self, **fields: Any) -> None:
        """Change fields of the record."""
        self.rollout = replace(self.rollout, **fields)
        self._work.save_rollout(self.rollout)

    def set_share(self, share: float) -> None:
        """Treat this share of the sessions that begin from now on."""
        self.trial.holdout = holdout_at(share)
        self.change(share=share)
        self.hold_sessions()

    def hold_sessions(self) -> None:
        """Name in the lease the sessions that must stay in the control."""
        self.trial.has_session_to_hold = False
        self._held_sessions = self.trial.sessions.to_hold(self.trial.holdout)
        self.save_sessions()
        self.change()

    def save_sessions(self) -> None:
        """Store the sessions that have been seen. Those since are in the starts, which a restart reads again."""
        self._work.remember(SESSIONS + self.rollout.id, self.trial.sessions)

    def save(self, now: float) -> None:
        """Store the trial's counts, and bring the record's figures up to date."""
        self.trial.mark_saved(now)
        self._work.remember(COUNTS + self.rollout.id, self.trial.counts)
        self.rollout = with_figures(self.rollout, self.trial.counts, now)
        self.change()

    def record(self, summary: str, now: float, by: str = "reknit") -> None:
        """Add an entry to its history."""
        events = (*self.rollout.events, RolloutEvent(at=now, summary=summary, by=by))
        self.change(events=events if len(events) <= _MAX_EVENTS else (*events[:10], *events[11:]))

    def notify(self, text: str, now: float, severity: Severity = "info") -> None:
        """Record something, and send it as a notice."""
        self.record(text, now)
        rollout = self.rollout
        self._work.outbox.add_notification(
            "notice",
            about=rollout.id,
            key=f"{now:.3f}-{len(rollout.events)}",
            title=f"{rollout.scope}: rollout of {rollout.change.description}",
            text=f"{text}\nSee: reknit rollouts {rollout.id}",
            severity=severity,
            rollout={name: getattr(rollout, name) for name in ("id", "service", "environment", "state", "verdict")},
        )

    def end(self, because: str, now: float) -> None:
        """Take the change out of force. One that had no verdict is inconclusive."""
        if self.rollout.verdict is None:
            self.change(verdict="inconclusive", verdict_at=now, reason=f"It ended before a verdict: {because}.")
        self.change(state="ended", ended_at=now, ended_because=because)
        self.save(now)
        self._work.forget(COUNTS + self.rollout.id)
        self._work.forget(SESSIONS + self.rollout.id)


def holdout_at(share: float) -> float:
    """The share of new sessions that go to the control, as a round figure."""
    return round(1 - share, 6)
