"""The course of a run that has a plan or a key: taken up, tried, rolled back, tried again, and stamped."""

from functools import partial
from typing import TYPE_CHECKING, cast

from reknit.core import names, plan_names
from reknit.core.plans import Plan
from reknit.guard.plans import entries, people, rollback
from reknit.guard.plans.case import Case, in_thread
from reknit.guard.plans.watch import Attempt
from reknit.guard.runs import Frame
from reknit.telemetry.spans import text

if TYPE_CHECKING:
    from reknit.guard.plans.files import LocalStore


class Course:
    """What `reknit.run` uses, and loads only when it is given a plan or a key."""

    def __init__(self, frame: Frame, plan: Plan | None, key: object) -> None:
        self.case = Case(frame.run, frame.span, plan, None if key is None else str(key))

    def attempt(self) -> Attempt:
        return Attempt(self.case)

    def begin(self) -> None:
        if self.case.resumable:
            _open_journal(self.case, rollback.on_a_new_loop)

    async def begin_async(self) -> None:
        if self.case.resumable:
            await in_thread(partial(_open_journal, self.case, rollback.on_the_runs_loop))

    @property
    def rollback_due(self) -> bool:
        """A thread's graph does its own."""
        return self.case.rollback_due and self.case.thread is None

    def roll_back(self) -> None:
        rollback.roll_back(self.case, rollback.on_a_new_loop)

    async def roll_back_async(self) -> None:
        await in_thread(partial(rollback.roll_back, self.case, rollback.on_the_runs_loop))

    def finish(self, *, failed: bool) -> None:
        _finish(self.case, failed)


def take_up(case: Case, wait_for: rollback.Waiter) -> None:
    """Before any new work: what an earlier process left unknown goes to a person, and its rollback is finished."""
    for call in case.journal.calls:
        if call.state == "unknown":
            people.settle(case, call)
    if case.journal.rolling_back is not None:
        rollback.roll_back(case, wait_for)


def _open_journal(case: Case, wait_for: rollback.Waiter) -> None:
    from reknit.guard.plans.files import InUse, LocalStore  # late: most runs keep no file

    assert case.key is not None
    run, desk = case.run, case.run.guard.desk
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
    take_up(case, wait_for)


def _finish(case: Case, failed: bool) -> None:
    """Stamp how the run kept to its plan. Only finishing well after a rollback is a recovery."""
    journal, run = case.journal, case.run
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
