"""The life of a run that has a plan or a key: taken up, tried, rolled back, tried again, and stamped."""

from functools import partial
from typing import TYPE_CHECKING, cast

from reknit.common.coroutines import Steps
from reknit.guard.plans import approvals, entries, rollback
from reknit.guard.plans.attempts import PlanAttempt
from reknit.guard.plans.spec import PlanSpec
from reknit.guard.plans.state import PlanState
from reknit.guard.runs import Frame
from reknit.guard.telemetry.spans import text
from reknit.protocol import names, plan_names

if TYPE_CHECKING:
    from reknit.guard.plans.files import LocalStore


class PlanRunner:
    """Takes one block through its plan. `reknit.run` loads it only when it is given a plan or a key."""

    def __init__(self, frame: Frame, plan: PlanSpec | None, key: object) -> None:
        self.plan_state = PlanState(frame.run, frame.span, plan, None if key is None else str(key))

    def attempt(self) -> PlanAttempt:
        """A new try at the work, to go among the block's limits."""
        return PlanAttempt(self.plan_state)

    def begin(self) -> Steps[None]:
        """Open the journal of a run that has a key, and take up what it holds."""
        if self.plan_state.resumable:
            yield partial(_open_journal, self.plan_state)

    @property
    def rollback_due(self) -> bool:
        """Whether the block must roll back. A thread's graph does its own."""
        return self.plan_state.rollback_due and self.plan_state.thread is None

    def roll_back(self) -> Steps[None]:
        """Undo the writes made since the last safe checkpoint."""
        yield partial(rollback.roll_back, self.plan_state)

    def finish(self, *, failed: bool) -> None:
        """Stamp how the run kept to its plan, and close its journal."""
        _finish(self.plan_state, failed)


def take_up(plan_state: PlanState) -> None:
    """Finish what an earlier process left: put its unknown writes to a person, and complete its rollback."""
    for call in plan_state.journal.calls:
        if call.state == "unknown":
            approvals.settle(plan_state, call)
    if plan_state.journal.rolling_back is not None:
        rollback.roll_back(plan_state)


def _open_journal(plan_state: PlanState) -> None:
    from reknit.guard.plans.files import InUse, LocalStore  # late: most runs keep no file

    assert plan_state.key is not None
    run = plan_state.run
    try:
        store = LocalStore((*(run.guard.scope or ()), plan_state.span.name, plan_state.key), run.id, shared=True)
    except InUse:
        raise plan_state.stop(f"Another run of {plan_state.span.name} with the same key is under way.") from None
    except Exception:
        with plan_state.recording():
            raise
    try:
        with plan_state.recording():
            plan_state.take_up(store)
    finally:
        if plan_state.closed.is_set() or plan_state.journal.store is not store:
            store.close()
    take_up(plan_state)


def _finish(plan_state: PlanState, failed: bool) -> None:
    """Stamp how the run kept to its plan. Only finishing well after a rollback is a recovery."""
    journal = plan_state.journal
    run = plan_state.run
    plan_state.closed.set()
    if plan_state.plan is not None:
        with plan_state.lock:  # a thread of the run may still be making calls
            in_doubt = any(call.state in ("begun", "unknown") for call in journal.calls)
            gave_up = bool(plan_state.plan.steps) and journal.left_undone()
        ended_badly = failed or run.failure is not None or in_doubt or gave_up
        drifted = bool(journal.unresolved) or bool(journal.rollbacks and ended_badly)
        if plan_state.paused and not failed:  # the run that resumes it will tell how it kept to its plan
            plan_state.span.attributes[plan_names.PAUSED] = True
        else:
            run.span.attributes[names.RUN_DRIFTED] = drifted or run.span.attributes.get(names.RUN_DRIFTED, False)
            if journal.rollbacks:
                plan_state.span.attributes |= {
                    plan_names.ROLLBACKS: journal.rollbacks,
                    plan_names.RECOVERED: not drifted,
                }
        if plan_state.exports_plan:
            plan_state.span.attributes[plan_names.GOAL] = text(plan_state.plan.goal)
    if journal.store is not None and journal.store.name == "local":
        try:
            with plan_state.lock:
                journal.add(entries.ProcessLeft())
                if dead := journal.without_dead_states():
                    cast("LocalStore", journal.store).rewrite(dead)
        except Exception as error:
            run.guard.fault("closing a journal", error)
        finally:
            journal.store.close()
