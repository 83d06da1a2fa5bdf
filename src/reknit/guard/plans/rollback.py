"""Undo the writes made since the last safe checkpoint, the latest first."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any, Final

from reknit.common.coroutines import wait_for
from reknit.guard import outcomes
from reknit.guard.plans import approvals
from reknit.guard.plans.entries import Became, Outcome, RolledBack, Write
from reknit.guard.plans.state import PlanState
from reknit.guard.telemetry.spans import LiveSpan
from reknit.protocol import names, plan_names
from reknit.protocol.approvals import Kind

STRAGGLERS: Final = 30.0  # seconds for which a rollback waits for calls that are still under way

# A compensation may itself be a tool, and is in no plan.
compensating: ContextVar[bool] = ContextVar("reknit_compensating", default=False)


def roll_back(case: PlanState) -> None:
    """Every stage is journalled first, so after a crash it carries on where it was. Raises if it is blocked."""
    journal = case.journal
    host = case.host
    span = LiveSpan(plan_names.CHECKPOINT_RESTORED, {})
    with case.lock:
        case.lock.wait_for(lambda: all(call.state != "begun" for call in journal.calls), STRAGGLERS)
    saved = journal.last_safe()
    calls = journal.since(saved) if host is None else host.writes_to_undo(journal)
    for call in calls:
        if call.began.shared and call.state not in ("failed", "undone", "kept"):
            raise case.stop(
                f"{_cause(case)} A rollback cannot undo {call.tool}, as a run around this one or inside it has recorded"
                " that write too. Give the plan and the key to one run."
            )
    for call in calls:  # first, so that a rollback which a person refuses has undone nothing
        _clear_the_way(case, call)
    for call in reversed(calls):
        if call.state == "succeeded":
            _compensate(case, call)
        if call.state == "undoing":
            why = f"The compensation of {call.tool} failed or was cut short, so the write may still stand."
            _ask(case, "unknown_compensation", call, why, "undone")
    if host is not None:
        saved = host.restore()
    case.note(RolledBack(case.run.id, saved.id if saved else None))
    with case.lock:
        journal.expect_again()
    case.rolled_back_here = True
    case.guide()
    case.run.loops = None  # going over the same ground is now the point
    case.emit_checkpoint(span, saved)


def _clear_the_way(case: PlanState, call: Write) -> None:
    if call.state in ("failed", "undone", "kept", "undoing"):
        return
    if call.began.read_only or (call.ending is not None and not call.ending.real):
        case.note(Became(call.began.id, "undone"))
        return
    if call.state in ("begun", "unknown"):
        approvals.settle(case, call, f"{_cause(case)} The run is being rolled back.")
    if call.state == "presumed" or (call.state == "succeeded" and _compensation(case, call) is None):
        lack = "has no compensation" if call.recorded or call.began.id in case.originals else "left no result to undo"
        _ask(case, "no_compensation", call, f"A rollback must undo {call.tool}, which {lack}.", "kept")


def _cause(case: PlanState) -> str:
    assert case.journal.rolling_back is not None
    return case.journal.violations[case.journal.rolling_back.violation].sentence


def _ask(case: PlanState, kind: Kind, call: Write, why: str, if_approved: Outcome) -> None:
    why = f"{_cause(case)} {why}"
    answer = approvals.about_write(case, kind, call, why)
    if answer is None or answer.state != "approved":
        raise case.stop(f"{why} The rollback is blocked, as no person has allowed it.")
    case.note(Became(call.began.id, if_approved))


def _compensation(case: PlanState, call: Write) -> Callable[[], Any] | None:
    if original := case.originals.get(call.began.id):
        options, arguments, result = original
    elif call.recorded and (found := case.run.guard.tool_options(call.tool)):
        options = found
        arguments = call.arguments
        result = call.result
    else:
        return None
    compensate = options.compensate
    return compensate and (lambda: _call(compensate, arguments, result))


def _call(compensate: Callable[..., Any], arguments: Mapping[str, Any], result: Any) -> Any:
    """It gets the call's arguments that it names, and the result in the parameter that is left."""
    args = []
    parameters = inspect.signature(compensate).parameters
    kwargs: dict[str, Any] = {}
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            kwargs |= {key: value for key, value in arguments.items() if key not in parameters}
        elif parameter.kind is parameter.VAR_POSITIONAL:
            continue
        elif name in arguments or name == "result" or parameter.default is parameter.empty:
            value = arguments.get(name, result)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                args.append(value)
            else:
                kwargs[name] = value
    return compensate(*args, **kwargs)


def _compensate(case: PlanState, call: Write) -> None:
    compensation = _compensation(case, call)
    assert compensation is not None
    if case.closed.is_set():
        raise case.stop("The run ended during its rollback.")
    case.note(Became(call.began.id, "undoing"))
    span = LiveSpan(plan_names.COMPENSATION, {names.TOOL: call.tool})
    token = compensating.set(True)
    span.set_attribute(plan_names.STEP, call.began.step)
    span.activate()
    try:
        if inspect.isawaitable(result := compensation()):
            wait_for(_awaited(result))
    except Exception as error:
        outcomes.record(span, error, content=case.run.guard.settings.capture_content)
        return
    finally:
        compensating.reset(token)
        span.deactivate()
        case.emit(span)
    case.note(Became(call.began.id, "undone"))


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    token = compensating.set(True)
    try:
        return await awaitable
    finally:
        compensating.reset(token)
