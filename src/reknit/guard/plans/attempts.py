"""See each tool call of a run that has a plan or a key, from the run's opening to its close."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any, Final, NamedTuple, cast

import msgspec

from reknit.common.coroutines import Steps
from reknit.guard.errors import ReknitError
from reknit.guard.large_values import is_large
from reknit.guard.limits.budgets import Budget, Limit, Need, Tally
from reknit.guard.plans import approvals, entries, rollback, rules
from reknit.guard.plans.entries import CallBegan, CallChanged, Outcome, ViolationResolved, Write
from reknit.guard.plans.failed_writes import may_have_happened
from reknit.guard.plans.rules import Action, Assessment
from reknit.guard.plans.sent_requests import SentRequests
from reknit.guard.plans.shown_arguments import with_objects
from reknit.guard.plans.state import PlanState
from reknit.guard.plans.violations import Violation, left_open
from reknit.guard.runs import Frame
from reknit.guard.telemetry.spans import LiveSpan
from reknit.guard.tool_calls.gate import Interceptor, ToolCall
from reknit.protocol import plan_names

_NOWHERE: Final = ("", "")
_NO_BUDGET: Final = Budget()


class _Proposed(NamedTuple):
    call: ToolCall
    arguments: msgspec.Raw
    assessment: Assessment
    where: tuple[str, str]


class PlanAttempt(Limit, Interceptor):
    """One try at the run's work.

    As a limit it reaches wherever budgets do: inner steps, threads, and tasks that outlive the run. Its refusal ends
    a try that has been rolled back, so that a task left over from it can make no call.
    """

    def __init__(self, plan_state: PlanState) -> None:
        super().__init__(_NO_BUDGET, Tally(), "the plan", 0.0, inner=True)
        self.plan_state = plan_state
        self._open: dict[ToolCall, int] = {}
        self._sent: dict[ToolCall, SentRequests] = {}

    def shortfall(self, need: Need | None, now: float, *, held: bool = False) -> None:
        """None: a plan limits no spending."""
        return

    def before(self, call: ToolCall) -> Steps[None]:
        """Check the call against the plan, and record durably that it begins."""
        violation = self._check(call)
        while violation is not None:
            try:
                action = yield violation.decide
            finally:
                violation.cancelled.set()  # an async caller may have left it running in its thread
            violation = self._conclude(violation, action)
        store = self.plan_state.journal.store
        if store is not None and store.behind:
            with self._unless_stored(call):
                yield store.flush
        if not call.options.read_only:
            self._sent[call] = SentRequests()

    def after(self, call: ToolCall, result: Any, error: BaseException | None) -> None:
        """Record in the journal how the call ended."""
        sent = self._sent.pop(call, None)
        if sent is not None:
            sent.is_open = False
        if (id := self._open.pop(call, None)) is None:
            return
        plan_state = self.plan_state
        outcome = _outcome(call, result, error, after_write=sent is not None and sent.may_have_written)
        if sent is not None and outcome != "failed":
            sent.note_write()  # for a tool that called this one
        entry = CallChanged(id, outcome, real=not call.answered)
        if outcome == "succeeded" and not call.options.read_only:
            plan_state.originals[id] = call.options, dict(call.arguments), result
            try:
                entry.recorded = plan_state.outlives_process or not is_large(result)
                entry.result = entries.data(result if entry.recorded else None)
            except Exception:
                entry.recorded = False
        with plan_state.lock:
            plan_state.lock.notify_all()
            if plan_state.journal.calls[id].state == "begun":  # or else a person has spoken for it
                plan_state.journal.add(entry)

    def _check(self, call: ToolCall) -> Violation | None:
        """Admits a call that is within the plan."""
        plan_state = self.plan_state
        plan = self.plan_state.plan
        read_only = call.options.read_only
        if (read_only and (plan is None or rules.is_free(plan, call.name, True))) or rollback.compensating.get():
            return None
        where = _NOWHERE if plan_state.host is None else plan_state.host.whereabouts()
        try:
            arguments = self._journalled(call)
        except Exception as error:
            raise plan_state.stop(f"The arguments of {call.name} cannot be read ({type(error).__name__}).") from error
        with plan_state.lock:
            self._check_not_stopped()
            if made := plan_state.journal.made_already(where[0], call.name, arguments):
                self._replay(call, made)
                return None
            assessment = rules.FREE
            if plan is not None:
                assessment = rules.assess(plan, plan_state.journal.progress, call.name, call.arguments, read_only)
                # A person's answer stands, even if the call has come within the plan while they thought.
                if assessment.broken or left_open(plan_state, where[0], call.name, arguments):
                    return Violation(plan_state, plan, call, arguments, assessment, where)
            self._admit(_Proposed(call, arguments, assessment, where))
        if assessment.step is not None:
            step = plan_state.exported_step(assessment.step)
            found = {plan_names.STEP: step, plan_names.SCORE: 0.0, plan_names.ACTION: "continue"}
            plan_state.emit(LiveSpan(plan_names.EVALUATION, found, call.span))
        return None

    def _journalled(self, call: ToolCall) -> msgspec.Raw:
        """The call's arguments. Large ones are written out only if a replay or a person may need them."""
        plan_state = self.plan_state
        arguments = dict(call.arguments)
        if not (plan_state.outlives_process or plan_state.callable_again or approvals.asks(plan_state)):
            arguments = {name: f"<{type(one).__name__}>" if is_large(one) else one for name, one in arguments.items()}
        return entries.canonical_json(arguments)

    def _check_not_stopped(self) -> None:
        if (refusal := self.plan_state.run.stop or self.refusal) is not None:
            raise copy(refusal)

    def _replay(self, call: ToolCall, made: Write) -> None:
        if made.began.read_only:
            return  # it runs again, on the step that it has used
        original = self.plan_state.originals.get(made.began.id)
        if made.state not in ("succeeded", "kept") or not (original or made.recorded):
            raise approvals.not_repeated(call.name)
        call.answer(original[2] if original else made.result)
        call.span.attributes[plan_names.REPLAYED] = True

    def _admit(self, proposed: _Proposed, approved: str | None = None) -> None:
        """Under the lock."""
        plan_state = self.plan_state
        call, arguments, assessment, where = proposed
        step, adds, _ = assessment
        task, place = where
        id = len(plan_state.journal.calls)
        read_only = call.options.read_only
        began = CallBegan(
            id, plan_state.run.id, call.name, arguments, step, dict(adds), read_only, approved, task, place
        )
        began.shown = None if read_only else with_objects(call.arguments, arguments)
        began.shared = not read_only and self._others_rely_on(call)
        try:
            plan_state.journal.add(began)
        except Exception:
            with plan_state.recording():
                raise
        self._open[call] = id
        if step is not None:
            call.span.attributes[plan_names.STEP] = plan_state.exported_step(step)

    def _others_rely_on(self, call: ToolCall) -> bool:
        """Were this run to undo the write, another could still replay its result, or undo it a second time."""
        outer = True
        for other in call.frame.limits:
            if other is self:
                outer = False
            elif isinstance(other, PlanAttempt):
                plan_state = other.plan_state
                if (
                    plan_state.key is not None
                    or plan_state.thread is not None
                    or (outer and plan_state.plan and plan_state.callable_again)
                ):
                    return True
        return False

    def _conclude(self, violation: Violation, action: Action) -> Violation | None:
        """Gives a new violation if other calls have meanwhile made this one break more of the plan."""
        plan_state = self.plan_state
        call = violation.call
        if action == "continue":
            if violation.approved and bytes(entries.canonical_json(dict(call.arguments))) != bytes(violation.arguments):
                raise plan_state.stop(f"The arguments of {call.name} changed while a person was approving them.")
            with plan_state.lock:
                self._check_not_stopped()
                plan = violation.plan
                arguments = violation.arguments
                where = violation.where
                now = rules.assess(plan, plan_state.journal.progress, call.name, call.arguments, call.options.read_only)
                if all(one.clause in violation.violated.clauses for one in now.broken):
                    self._admit(_Proposed(call, arguments, now, where), violation.approved)
                    return None
            plan_state.note(ViolationResolved(violation.violated.id, "overtaken"))
            return Violation(plan_state, plan, call, arguments, now, where)
        assert violation.refusal is not None
        if action == "roll_back":
            self.refusal = self.refusal or cast(Any, violation.refusal)
        else:
            plan_state.run.latch(violation.refusal)
        raise violation.refusal

    @contextmanager
    def _unless_stored(self, call: ToolCall) -> Iterator[None]:
        """A call whose beginning could not be made durable, or that was cancelled meanwhile, is never made."""
        with self.plan_state.recording():
            try:
                yield
            except BaseException:
                self.after(call, None, ReknitError())
                raise


def _outcome(call: ToolCall, result: Any, error: BaseException | None, *, after_write: bool) -> Outcome:
    if error is None and (call.span.error is None or call.only_looks_failed):
        return "succeeded"
    if call.options.read_only or not call.entered:
        return "failed"
    failure = next((one for one in (error, call.raised) if one is not None), result)
    try:
        return "unknown" if may_have_happened(failure, call.options.not_done_on, after_write=after_write) else "failed"
    except Exception:  # a failure that cannot be read
        return "unknown"


def attempt_in(frame: Frame | None) -> PlanAttempt | None:
    """The innermost attempt at a plan that binds the frame."""
    if frame is None:
        return None
    return next((limit for limit in reversed(frame.limits) if isinstance(limit, PlanAttempt)), None)
