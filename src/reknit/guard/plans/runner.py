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
    """What `reknit.run` uses, and loads only when it is given a plan or a key."""

    def __init__(self, frame: Frame, plan: PlanSpec | None, key: object) -> None:
        self.case = PlanState(frame.run, frame.span, plan, None if key is None else str(key))

    def attempt(self) -> PlanAttempt:
        return PlanAttempt(self.case)

    def begin(self) -> Steps[None]:
        """Open the journal of a run that has a key, and take up what it holds."""
        if self.case.resumable:
            yield partial(_open_journal, self.case)

    @property
    def rollback_due(self) -> bool:
        """A thread's graph does its own."""
        return self.case.rollback_due and self.case.thread is None

    def roll_back(self) -> Steps[None]:
        """Undo the writes made since the last safe checkpoint."""
        yield partial(rollback.roll_back, self.case)

    def finish(self, *, failed: bool) -> None:
        _finish(self.case, failed)


def take_up(case: PlanState) -> None:
    """Before any new work: what an earlier process left unknown goes to a person, and its rollback is finished."""
    for call in case.journal.calls:
        if call.state == "unknown":
            approvals.settle(case, call)
    if case.journal.rolling_back is not None:
        rollback.roll_back(case)


def _open_journal(case: PlanState) -> None:
    from reknit.guard.plans.files import InUse, LocalStore  # late: most runs keep no file

    assert case.key is not None
    run = case.run
    desk = case.run.guard.desk
    try:
        store = LocalStore((*(desk.scope if desk else ()), case.span.name, case.key), run.id, shared=True)
    except InUse:
        raise case.stop(f"Another run of {case.span.name} with the same key is under way.") from None
    except Exception:
        with case.recording():
            raise
    try:
        with case.recording():
            case.take_up(store)
    finally:
        if case.closed.is_set() or case.journal.store is not store:
            store.close()
    take_up(case)


def _finish(case: PlanState, failed: bool) -> None:
    """Stamp how the run kept to its plan. Only finishing well after a rollback is a recovery."""
    journal = case.journal
    run = case.run
    case.closed.set()
    if case.plan is not None:
        in_doubt = any(call.state in ("begun", "unknown") for call in journal.calls)
        gave_up = bool(case.plan.steps) and journal.left_undone()
        ended_badly = failed or run.failure is not None or in_doubt or gave_up
        drifted = bool(journal.unforgiven) or bool(journal.rollbacks and ended_badly)
        if case.paused and not failed:  # the run that resumes it will tell how it kept to its plan
            case.span.attributes[plan_names.PAUSED] = True
        else:
            run.span.attributes[names.RUN_DRIFTED] = drifted or run.span.attributes.get(names.RUN_DRIFTED, False)
            if journal.rollbacks:
                case.span.attributes |= {plan_names.ROLLBACKS: journal.rollbacks, plan_names.RECOVERED: not drifted}
        case.span.attributes[plan_names.GOAL] = text(case.plan.goal)
    if journal.store is not None and journal.store.name == "local":
        try:
            with case.lock:
                journal.add(entries.Left())
                if dead := journal.without_dead_states():
                    cast("LocalStore", journal.store).rewrite(dead)
        except Exception as error:
            run.guard.fault("closing a journal", error)
        finally:
            journal.store.close()
