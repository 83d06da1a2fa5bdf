"""Put a question to a person, and wait for the answer through outages and restarts."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Final

import msgspec

from reknit.common.background import Unreachable
from reknit.cures import cure_named
from reknit.guard.errors import PlanViolation
from reknit.guard.plans.entries import Answered, Asked, Became, Write
from reknit.guard.plans.spec import PlanSpec
from reknit.guard.plans.state import PlanState
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.protocol import plan_names
from reknit.protocol.approvals import Kind, Question, State
from reknit.protocol.leases import Lease

if TYPE_CHECKING:
    from reknit.guard.client.approvals import ApprovalsClient

_HOLD: Final = 2.0  # seconds of each request, and so the longest that a cancelled run's question stays open
_RETRY: Final = 0.5
_DECIDED: Final = ("approved", "rejected")


def asks(case: PlanState) -> bool:
    """Whether the run puts a doubtful call to a person, as its plan or a cure may ask."""
    if not case.live:
        return False
    return (case.plan is not None and case.plan.ask) or asking_lease(case) is not None


def asking_lease(case: PlanState) -> Lease | None:
    """The lease, if there is one, under which the run puts its violations to a person."""
    return next((lease for lease in case.run.cures() if cure_named(lease.cure).asks_person), None)


def question(case: PlanState, kind: Kind, tool: str, arguments: dict[str, Any], why: str, **more: Any) -> Question:
    run = case.run
    desk = case.run.guard.desk
    return Question(
        **{"timeout": (case.plan or PlanSpec).ask_timeout, **more},
        id=secrets.token_hex(6),
        kind=kind,
        service=desk.scope.service if desk else "",
        environment=desk.scope.environment if desk else "",
        run_id=run.id,
        run_name=run.name,
        trace_id=f"{run.span.trace_id:032x}",
        tool=tool,
        arguments=arguments,
        explanation=text(why),
        goal=text(case.plan.goal) if case.plan else None,
        steps=case.plan.in_words if case.plan else (),
    )


def consult(
    case: PlanState, subject: str, new: Callable[[], Question], cancelled: threading.Event | None = None
) -> Answered | None:
    """None if there is nobody to ask. A question that an earlier process asked is taken up, not asked again."""
    journal = case.journal
    desk = case.run.guard.desk
    asked = journal.questions.get(subject)
    answer = journal.answers.get(subject)
    if asked and answer and (answer.state in _DECIDED or (answer.state == "expired" and _is_call(asked))):
        return answer
    if not case.live:
        return None
    fresh = asked is None or answer is not None
    if asked is None or fresh:
        put = new()
        asked = Asked(subject, put, time.time() + put.timeout)
        case.note(asked)
    span = LiveSpan(
        plan_names.APPROVAL, {plan_names.APPROVAL_ID: asked.question.id, plan_names.APPROVAL_STATE: "pending"}
    )
    try:
        answer = _hear(desk, asked, 0)
        if case.host is not None and _open(answer) and time.time() < asked.deadline:
            case.host.pause(asked.question)
        if answer is None and (fresh or desk is None):
            span.attributes[plan_names.APPROVAL_STATE] = "nobody"
            case.note(Answered(subject, "withdrawn"))
            return None
        with case.run.waiting_for_person():
            answer = _wait(case, asked, answer, cancelled or case.closed)
        if answer is not None:
            span.attributes[plan_names.APPROVAL_STATE] = answer.state
            case.note(answer)
        return answer
    finally:
        case.emit(span)


def open_questions(case: PlanState) -> list[Asked]:
    journal = case.journal
    return [asked for subject, asked in journal.questions.items() if subject not in journal.answers]


def answer_here(case: PlanState, asked: Asked, state: State) -> None:
    """The application has the answer. One that the supervisor already has comes first, and so does the timeout."""
    answer = _hear(case.run.guard.desk, asked, 0)
    if answer is None or _open(answer):
        answer = Answered(asked.subject, state if time.time() < asked.deadline else "expired")
        _withdraw(case, asked, f"It was {answer.state} in the application.")
    case.note(answer)


def _open(answer: Answered | None) -> bool:
    return answer is None or answer.state == "pending"


def _wait(case: PlanState, asked: Asked, answer: Answered | None, cancelled: threading.Event) -> Answered | None:
    """None if the run is cut short. Its question then stays open, if another process can take the run up."""
    try:
        while _open(answer) and not (cancelled.is_set() or case.closed.is_set()):
            left = asked.deadline - time.time()
            if case.run.stop or (case.journal.rolling_back and _is_call(asked)):
                _withdraw(case, asked, "Another call has ended this attempt.")
                answer = Answered(asked.subject, "withdrawn")
            elif left <= (0 if answer is None else -_HOLD):  # the supervisor's own timeout comes first, if it can
                _withdraw(case, asked, "No answer came in time.")
                answer = Answered(asked.subject, "expired")
            elif answer is not None or not cancelled.wait(_RETRY):
                answer = _hear(case.run.guard.desk, asked, min(max(left, 0.1), _HOLD))
    finally:
        if _open(answer) and not case.resumable and case.host is None:
            _withdraw(case, asked, "The run no longer waits.")
    return None if _open(answer) or case.closed.is_set() else answer


def _is_call(asked: Asked) -> bool:
    return asked.question.kind == "call"


def _hear(desk: "ApprovalsClient | None", asked: Asked, wait: float) -> Answered | None:
    if desk is None:
        return None
    try:
        state, note, result = desk.ask(asked.question, wait)
        if state == "approved":
            desk.use(asked.question.id, "guard")  # the journal keeps it to one call, so a repeat here is harmless
    except Unreachable:
        return None
    return Answered(asked.subject, state, note, result)


def _withdraw(case: PlanState, asked: Asked, note: str) -> None:
    if (desk := case.run.guard.desk) is not None:
        with suppress(Unreachable):
            desk.withdraw(asked.question.id, note)


def outcome(answer: Answered | None) -> str:
    """Why a question brought no approval."""
    if answer is None or answer.state == "withdrawn":
        return "There was nobody to ask."
    return "A person rejected it." if answer.state == "rejected" else "No person approved it in time."


def about_write(case: PlanState, kind: Kind, call: Write, why: str) -> Answered | None:
    """A run that has not been told to wait for people, and cannot be resumed, only tells them which tool it was."""
    waits = asks(case) or case.key is not None or case.host is not None
    more = {} if waits else {"timeout": 0.0}
    arguments = call.arguments if waits or case.run.guard.settings.capture_content else {}
    return consult(case, f"{kind} {call.began.id}", lambda: question(case, kind, call.tool, arguments, why, **more))


def settle(case: PlanState, call: Write, context: str = "") -> None:
    """Have a person say whether a write of unknown outcome happened."""
    why = f"{context} A call of {call.tool} began, but whether it took effect is unknown.".lstrip()
    answer = about_write(case, "unknown_write", call, why)
    if answer is None or answer.state not in _DECIDED:
        raise case.stop(f"{why} The run cannot go on until a person says; see `reknit approvals --all`.")
    if answer.state == "approved":
        case.note(Became(call.began.id, "failed"))
    elif answer.result is None:
        case.note(Became(call.began.id, "presumed"))
    else:
        case.note(Became(call.began.id, "succeeded", msgspec.Raw(answer.result.encode())))


def not_repeated(tool: str) -> PlanViolation:
    return PlanViolation(f"{tool} was not called again: the same call may have been made, and its result is lost.")
