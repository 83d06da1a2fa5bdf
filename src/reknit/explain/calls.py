"""What a tool was given and what it gave back, from any instrumentor's span."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

from reknit.evidence.dialects import TOOL_ARGUMENTS, TOOL_RESULTS, found_in
from reknit.evidence.recorded_signs import HIDDEN, parsed, without_message
from reknit.guard.limits.loops import Action, Failure, failure, replay
from reknit.protocol import names
from reknit.protocol.records import Span

# The guard's own account of a loop, which holds even where it exported no content.
_GUARD_EVENTS: Final = ("reknit.loop", "reknit.would")
_ACTION: Final = "reknit.action"
_ACTIONS: Final[tuple[Action, ...]] = ("nudge", "block", "stop")


def arguments_of(span: Span) -> Mapping[str, Any] | None:
    """A tool call's arguments, or None if they were not recorded."""
    given = parsed(found_in(span, TOOL_ARGUMENTS))
    if given is None or given in HIDDEN:
        return None
    if not isinstance(given, dict):
        return {"input": given}
    if "input_str" in given:  # OpenLLMetry around LangChain, with the run's own bookkeeping beside
        given = given.get("inputs") or {"input": given["input_str"]}
    elif given.keys() == {"args", "kwargs"} and isinstance(given["kwargs"], dict):
        given = {"args": given["args"], **given["kwargs"]}
    return given if isinstance(given, dict) else {"input": given}


def result_of(span: Span) -> Any:
    """A tool call's result, or None if it was not recorded. For a call that raised, the error's text."""
    result = without_message(found_in(span, TOOL_RESULTS))
    if result is None and span.error:
        return failure_of(span)
    return None if result in HIDDEN else result


def failure_of(span: Span) -> str:
    """A span's error as text, with its type where the message does not give it."""
    raised = next((event.attributes for event in span.events if event.name == "exception"), {})
    kind = str(raised.get("exception.type") or span.attributes.get(names.ERROR_TYPE) or "")
    message = span.message or str(raised.get("exception.message") or "")
    return message if kind.rpartition(".")[2] in message else f"{kind}: {message}".removesuffix(": ")


def loop_actions(tools: Sequence[Span]) -> list[tuple[int, Action]]:
    """What the guard did, or would have done, at which of a run's tool calls, from 1."""
    recorded = [
        (step, event.attributes[_ACTION])
        for step, span in enumerate(tools, 1)
        for event in span.events
        if event.name in _GUARD_EVENTS and event.attributes.get(_ACTION) in _ACTIONS
    ]
    return recorded or list(replay(_comparable(tools)))


def _comparable(tools: Sequence[Span]) -> Iterator[tuple[str, Mapping[str, Any], Any]]:
    for step, span in enumerate(tools):
        tool = str(span.attributes.get(names.TOOL))
        arguments = arguments_of(span)
        result = result_of(span)
        if span.error and result is not None and not isinstance(result, Failure):
            result = failure(result)
        # What was not recorded is never taken for a repeat.
        yield (tool, {"id": step}, step) if arguments is None or result is None else (tool, arguments, result)
