"""Put a question to a person, and wait for the answer through outages and restarts."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Final

import msgspec

from reknit.common.background import Unreachable
from reknit.cures import cure_named
from reknit.guard.errors import PlanViolation
from reknit.guard.plans import rules
from reknit.guard.plans.entries import CallChanged, QuestionAnswered, QuestionAsked, Write
from reknit.guard.plans.spec import PlanSpec
from reknit.guard.plans.state import PlanState
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.protocol import plan_names
from reknit.protocol.approvals import Kind, Question, State
from reknit.protocol.leases import Lease

_HOLD: Final = 2.0  # seconds of each request, and so the longest that a cancelled run's question stays open
_RETRY: Final = 0.5
_DECIDED: Final = ("approved", "rejected")


def asks(plan_state: PlanState) -> bool:
    """Whether the run puts a doubtful call to a person, as its plan or a cure may ask."""
    if not plan_state.live:
        return False
    return (plan_state.plan is not None and plan_state.plan.ask) or asking_lease(plan_state) is not None


def asking_lease(plan_state: PlanState) -> Lease | None:
    """The lease, if there is one, under which the run puts its violations to a person."""
    return next((lease for lease in plan_state.run.cures() if cure_named(lease.cure).asks_person), None)


def question(
    plan_state: PlanState, kind: Kind, tool: str, arguments: dict[str, Any], why: str, **more: Any
) -> Question:
    """A new question about a call of this run."""
    run = plan_state.run
    approvals_client = plan_state.run.guard.approvals_client
    return Question(
        **{"timeout": (plan_state.plan or PlanSpec).ask_timeout, **more},
        id=secrets.token_hex(6),
        kind=kind,
        service=approvals_client.scope.service if approvals_client else "",
        environment=approvals_client.scope.environment if approvals_client else "",
        run_id=run.id,
        run_name=run.name,
        trace_id=f"{run.span.trace_id:032x}",
        session=run.session,
        resumable=plan_state.outlives_process,
        tool=tool,
        arguments=arguments,
        explanation=text(why),
        goal=text(plan_state.plan.goal) if plan_state.plan else None,
        steps=plan_state.plan.in_words if plan_state.plan else (),
    )


def consult(
    plan_state: PlanState, subject: str, new: Callable[[], Question], cancelled: threading.Event | None = None
) -> QuestionAnswered | None:
    """Put a question to a person and wait. Gives None if there is nobody to ask.

    A question that an earlier process asked is taken up, not asked again.
    """
    journal = plan_state.journal
    approvals_client = plan_state.run.guard.approvals_client
    asked = journal.questions.get(subject)
    answer = journal.answers.get(subject)
    if asked and answer and (answer.state in _DECIDED or (answer.state == "expired" and _is_call(asked))):
        return answer
    if not plan_state.live:
        return None
    fresh = asked is None or answer is not None
    if asked is None or fresh:
        put = new()
        asked = QuestionAsked(subject, put, time.time() + put.timeout)
        plan_state.note(asked)
    span = LiveSpan(
        plan_names.APPROVAL, {plan_names.APPROVAL_ID: asked.question.id, plan_names.APPROVAL_STATE: "pending"}
    )
    try:
        answer = _fetch_answer(plan_state, asked, 0)
        if plan_state.host is not None and _open(answer) and time.time() < asked.deadline:
            plan_state.host.pause(asked.question)
        if answer is None and (fresh or approvals_client is None):
            span.attributes[plan_names.APPROVAL_STATE] = "nobody"
            plan_state.note(QuestionAnswered(subject, "withdrawn"))
            return None
        with plan_state.run.waiting_for_person():
            answer = _wait(plan_state, asked, answer, cancelled or plan_state.closed)
        if answer is not None:
            span.attributes[plan_names.APPROVAL_STATE] = answer.state
            plan_state.note(answer)
        return answer
    finally:
        plan_state.emit(span)


def open_questions(plan_state: PlanState) -> list[QuestionAsked]:
    """The run's questions that have no answer yet."""
    journal = plan_state.journal
    return [asked for subject, asked in journal.questions.items() if subject not in journal.answers]


def answer_here(plan_state: PlanState, asked: QuestionAsked, state: State) -> None:
    """Record the application's own answer. One that the supervisor has comes first, and so does the timeout."""
    answer = _fetch_answer(plan_state, asked, 0)
    if answer is None or _open(answer):
        answer = QuestionAnswered(asked.subject, state if time.time() < asked.deadline else "expired")
        _withdraw(plan_state, asked, f"It was {answer.state} in the application.")
    plan_state.note(answer)


def _open(answer: QuestionAnswered | None) -> bool:
    return answer is None or answer.state == "pending"


def _wait(
    plan_state: PlanState, asked: QuestionAsked, answer: QuestionAnswered | None, cancelled: threading.Event
) -> QuestionAnswered | None:
    """None if the run is cut short. Its question then stays open, if another process can take the run up."""
    try:
        while _open(answer) and not (cancelled.is_set() or plan_state.closed.is_set()):
            left = asked.deadline - time.time()
            if plan_state.run.stop or (plan_state.journal.rolling_back and _is_call(asked)):
                _withdraw(plan_state, asked, "Another call has ended this attempt.")
                answer = QuestionAnswered(asked.subject, "withdrawn")
            elif left <= (0 if answer is None else -_HOLD):  # the supervisor's own timeout comes first, if it can
                _withdraw(plan_state, asked, "No answer came in time.")
                answer = QuestionAnswered(asked.subject, "expired")
            elif answer is not None or not cancelled.wait(_RETRY):
                answer = _fetch_answer(plan_state, asked, min(max(left, 0.1), _HOLD))
    finally:
        if _open(answer) and not plan_state.resumable and plan_state.host is None:
            _withdraw(plan_state, asked, "The run no longer waits.")
    return None if _open(answer) or plan_state.closed.is_set() else answer


def _is_call(asked: QuestionAsked) -> bool:
    return asked.question.kind == "call"


def _exported(plan_state: PlanState, question: Question) -> Question:
    """The question as the supervisor gets it. Only the application's own code can choose to send a user's text."""
    if plan_state.run.guard.settings.capture_content:
        return question
    if not plan_state.exports_plan:
        question = replace(question, goal=None, steps=())
        if question.kind == "call":
            question = replace(question, explanation=rules.explain_without_text(question.tool))
    chose_to_ask = plan_state.plan is not None and plan_state.plan.ask
    if chose_to_ask or (question.kind != "call" and plan_state.outlives_process):
        return question
    return replace(question, arguments={name: _without_text(value) for name, value in question.arguments.items()})


def _without_text(value: Any) -> Any:
    if isinstance(value, str):
        return f"<{len(value)} characters>"
    return f"<{len(value)} items>" if isinstance(value, list | dict) else value


def _fetch_answer(plan_state: PlanState, asked: QuestionAsked, wait: float) -> QuestionAnswered | None:
    approvals_client = plan_state.run.guard.approvals_client
    if approvals_client is None:
        return None
    try:
        state, note, result = approvals_client.ask(_exported(plan_state, asked.question), wait)
        if state == "approved":
            # The journal keeps it to one call, so a repeat here is harmless.
            approvals_client.use(asked.question.id, "guard")
    except Unreachable:
        return None
    return QuestionAnswered(asked.subject, state, note, result)


def _withdraw(plan_state: PlanState, asked: QuestionAsked, note: str) -> None:
    if (approvals_client := plan_state.run.guard.approvals_client) is not None:
        with suppress(Unreachable):
            approvals_client.withdraw(asked.question.id, note)


def outcome(answer: QuestionAnswered | None) -> str:
    """Why a question brought no approval."""
    if answer is None or answer.state == "withdrawn":
        return "There was nobody to ask."
    return "A person rejected it." if answer.state == "rejected" else "No person approved it in time."


def about_write(plan_state: PlanState, kind: Kind, call: Write, why: str) -> QuestionAnswered | None:
    """Ask a person about a write that was made, or may have been.

    A run that has not been told to wait for people, and cannot be resumed, only tells them which tool it was.
    """
    waits = asks(plan_state) or plan_state.key is not None or plan_state.host is not None
    more = {} if waits else {"timeout": 0.0}
    may_show = waits or plan_state.run.guard.settings.capture_content
    arguments = (call.began.shown or call.arguments) if may_show else {}
    return consult(
        plan_state, f"{kind} {call.began.id}", lambda: question(plan_state, kind, call.tool, arguments, why, **more)
    )


def settle(plan_state: PlanState, call: Write, context: str = "") -> None:
    """Have a person say whether a write of unknown outcome happened."""
    why = f"{context} A call of {call.tool} began, but whether it took effect is unknown.".lstrip()
    answer = about_write(plan_state, "unknown_write", call, why)
    if answer is None or answer.state not in _DECIDED:
        raise plan_state.stop(f"{why} The run cannot go on until a person says; see `reknit approvals --all`.")
    if answer.state == "approved":
        plan_state.note(CallChanged(call.began.id, "failed"))
    elif answer.result is None:
        plan_state.note(CallChanged(call.began.id, "presumed"))
    else:
        plan_state.note(CallChanged(call.began.id, "succeeded", msgspec.Raw(answer.result.encode())))


def not_repeated(tool: str) -> PlanViolation:
    """The error for a call that may have been made already, and whose result is lost."""
    return PlanViolation(f"{tool} was not called again: the same call may have been made, and its result is lost.")
