"""What an operator can do with rollouts. Each action is recorded with who did it."""

from typing import Final

from reknit.common.time import format_duration
from reknit.evidence.attributes import label
from reknit.store.incidents import Action
from reknit.store.rollouts import DEFAULT_MARGIN, Rollout, RolloutChange
from reknit.supervisor.actor import Actor, on_leader
from reknit.supervisor.errors import Refused, UnknownTarget
from reknit.supervisor.inventory.record import Inventory
from reknit.supervisor.loop import LeaderLoop
from reknit.supervisor.outbox.unit_of_work import UnitOfWork
from reknit.supervisor.rollouts import checks
from reknit.supervisor.rollouts.active import ActiveRollout
from reknit.supervisor.rollouts.lifecycle import HOLD, ServiceRollouts

_JUST_ENDED: Final = 300.0


class RolloutControls(Actor):
    """An operator's actions on rollouts. They need no live policy, and each is safe to repeat."""

    @on_leader
    def start(
        self,
        change: RolloutChange,
        *,
        service: str,
        environment: str | None = None,
        margin: float = DEFAULT_MARGIN,
        goal: str | None = None,
        judge_share: float | None = None,
        seconds: float | None = None,
        dry_run: bool = False,
        reuse: bool = False,
    ) -> Rollout:
        """Start a rollout, or give the same one if it is under way or, with `reuse`, has just ended.

        A dry run gives its estimate, and starts nothing.
        """
        with self._supervisor.leader_transaction() as (loop, now):
            scope = checks.find_scope(service, environment, loop.monitors)
            monitor = loop.monitors[scope]
            situation = monitor.situation(now)
            recent = list(monitor.aggregator.recent)
            checks.check_guard(change, scope, situation, monitor.presence)
            change = checks.completed(change, loop.inventories.by_scope.get(scope) or Inventory(scope, now), recent)
            ended = [one for one in monitor.rollouts.ended if reuse and (one.ended_at or 0) > now - _JUST_ENDED]
            for other in [*(active.rollout for active in monitor.rollouts.active.values()), *reversed(ended)]:
                if (other.change, other.margin, other.goal, other.judge_share) == (change, margin, goal, judge_share):
                    return other
            checks.check_goal(goal, judge_share is not None, monitor.learned.baseline, recent)
            checks.check_free(change, situation)
            active = monitor.rollouts.draft(
                change,
                margin=margin,
                goal=goal,
                judge_share=judge_share,
                seconds=seconds,
                by=self._by,
                work=UnitOfWork(()) if dry_run else loop.work,
                now=now,
            )
            if not dry_run:
                monitor.rollouts.active[active.rollout.id] = active
                self._record(loop, "start-rollout", f"Started {_named(active.rollout)}.", now)
            return active.rollout

    @on_leader
    def stop(self, id: str) -> Rollout:
        """End a rollout, so that every session is back on the old side."""
        with self._supervisor.leader_transaction() as (loop, now):
            if (found := _find_active(loop, id)) is None:
                return self._ended(id)
            rollouts, active = found
            rollouts.stop(active, f"{self._by} stopped it", now, self._by)
            self._record(loop, "stop-rollout", f"Stopped {_named(active.rollout)}.", now)
            return active.rollout

    @on_leader
    def extend(self, id: str, seconds: float | None = None) -> Rollout:
        """Give a rollout at least this long from now: for its verdict or, once it is proved, before it lapses."""
        with self._supervisor.leader_transaction() as (loop, now):
            if (found := _find_active(loop, id)) is None:
                raise Refused(f"rollout {id} has ended, since {self._ended(id).ended_because}; start it again")
            rollouts, active = found
            rollouts.extend(active, seconds or HOLD, now, self._by)
            left = format_duration(active.rollout.deadline - now)
            self._record(loop, "extend-rollout", f"Extended {_named(active.rollout)} to {left}.", now)
            return active.rollout

    def _ended(self, id: str) -> Rollout:
        if rollout := self._supervisor.state_store.rollout(label(id)):
            return rollout
        raise UnknownTarget(f"there is no rollout {label(id)!r}; `reknit rollouts` lists them")

    def _record(self, loop: LeaderLoop, action: str, detail: str, now: float) -> None:
        loop.work.record(Action(at=now, by=self._by, action=action, detail=detail))


def _find_active(loop: LeaderLoop, id: str) -> tuple[ServiceRollouts, ActiveRollout] | None:
    for monitor in loop.monitors.values():
        if active := monitor.rollouts.active.get(id):
            return monitor.rollouts, active
    return None


def _named(rollout: Rollout) -> str:
    return f"rollout {rollout.id} of {rollout.change.description} in {rollout.scope}"
