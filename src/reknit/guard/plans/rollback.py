"""Undo the writes made since the last safe checkpoint, the latest first."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from typing import Any, Final

from reknit.common.coroutines import wait_for
from reknit.guard import outcomes
from reknit.guard.plans import approvals
from reknit.guard.plans.entries import CallChanged, Outcome, RolledBack, Write
from reknit.guard.plans.state import PlanState
from reknit.guard.telemetry.spans import LiveSpan
from reknit.protocol import names, plan_names
from reknit.protocol.approvals import Kind

OPEN_CALLS_TIMEOUT_SECONDS: Final = 30.0  # seconds for which a rollback waits for calls that are still under way

# A compensation may itself be a tool, and is in no plan.
compensating: ContextVar[bool] = ContextVar("reknit_compensating", default=False)


def roll_back(plan_state: PlanState) -> None:
    """Roll the run back, or raise if that is blocked. Each stage is journalled first, so a crash loses none."""
    journal = plan_state.journal
    host = plan_state.host
    span = LiveSpan(plan_names.CHECKPOINT_RESTORED, {})
    with plan_state.lock:
        plan_state.lock.wait_for(
            lambda: all(call.state != "begun" for call in journal.calls), OPEN_CALLS_TIMEOUT_SECONDS
        )
    saved = journal.last_safe()
    calls = journal.since(saved) if host is None else host.writes_to_undo(journal)
    for call in calls:
        if call.began.shared and call.state not in ("failed", "undone", "kept"):
            raise plan_state.stop(
                f"{_cause(plan_state)} A rollback cannot undo {call.tool}, as a run around this one or inside it"
                " has recorded that write too. Give the plan and the key to one run."
            )
    for call in calls:  # first, so that a rollback which a person refuses has undone nothing
        _settle_before_undo(plan_state, call)
    for call in reversed(calls):
        if call.state == "succeeded":
            _compensate(plan_state, call)
        if call.state == "undoing":
            why = f"The compensation of {call.tool} failed or was cut short, so the write may still stand."
            _ask(plan_state, "unknown_compensation", call, why, "undone")
    if host is not None:
        saved = host.restore()
    plan_state.note(RolledBack(plan_state.run.id, saved.id if saved else None))
    with plan_state.lock:
        journal.expect_again()
    plan_state.rolled_back_here = True
    plan_state.guide()
    plan_state.run.loops = None  # going over the same ground is now the point
    plan_state.emit_checkpoint(span, saved)


def _settle_before_undo(plan_state: PlanState, call: Write) -> None:
    if call.state in ("failed", "undone", "kept", "undoing"):
        return
    if call.began.read_only or (call.ending is not None and not call.ending.real):
        plan_state.note(CallChanged(call.began.id, "undone"))
        return
    if call.state in ("begun", "unknown"):
        approvals.settle(plan_state, call, f"{_cause(plan_state)} The run is being rolled back.")
    if call.state == "presumed" or (call.state == "succeeded" and _compensation(plan_state, call) is None):
        lack = (
            "has no compensation"
            if call.recorded or call.began.id in plan_state.originals
            else "left no result to undo"
        )
        _ask(plan_state, "no_compensation", call, f"A rollback must undo {call.tool}, which {lack}.", "kept")


def _cause(plan_state: PlanState) -> str:
    assert plan_state.journal.rolling_back is not None
    if not plan_state.exports_plan:
        return "A call broke the plan."
    return plan_state.journal.violations[plan_state.journal.rolling_back.violation].sentence


def _ask(plan_state: PlanState, kind: Kind, call: Write, why: str, if_approved: Outcome) -> None:
    why = f"{_cause(plan_state)} {why}"
    answer = approvals.about_write(plan_state, kind, call, why)
    if answer is None or answer.state != "approved":
        raise plan_state.stop(f"{why} The rollback is blocked, as no person has allowed it.")
    plan_state.note(CallChanged(call.began.id, if_approved))


def _compensation(plan_state: PlanState, call: Write) -> Callable[[], Any] | None:
    original = plan_state.originals.get(call.began.id)
    found = plan_state.run.guard.tool_options(call.tool)
    if original is not None:
        options, arguments, result = original
    elif call.recorded and found is not None:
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


def _compensate(plan_state: PlanState, call: Write) -> None:
    compensation = _compensation(plan_state, call)
    assert compensation is not None
    if plan_state.closed.is_set():
        raise plan_state.stop("The run ended during its rollback.")
    plan_state.note(CallChanged(call.began.id, "undoing"))
    span = LiveSpan(plan_names.COMPENSATION, {names.TOOL: call.tool})
    token = compensating.set(True)
    span.set_attribute(plan_names.STEP, plan_state.exported_step(call.began.step))
    span.activate()
    try:
        result = compensation()
        if inspect.isawaitable(result):
            wait_for(_awaited(result))
    except Exception as error:
        outcomes.record(span, error, content=plan_state.run.guard.settings.capture_content)
        return
    finally:
        compensating.reset(token)
        span.deactivate()
        plan_state.emit(span)
    plan_state.note(CallChanged(call.began.id, "undone"))


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    token = compensating.set(True)
    try:
        return await awaitable
    finally:
        compensating.reset(token)
