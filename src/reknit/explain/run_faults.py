"""The faults of one recorded run, counted, with what the recording does not show."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from reknit.evidence.attributes import ARGUMENTS, RESULT, UNENDED, UNSEEN_CALLS, is_embedding
from reknit.guard.limits.loops import replay
from reknit.protocol import names, signs
from reknit.protocol.records import Span

KEYS: Final = (signs.ANSWER, signs.FINISH, names.RUN_LOOPED, UNENDED)  # that are read, besides those of totals
_OWN_FAULTS: Final = (None, "bad_request", "overflow")  # the model is not to blame for those two, but the agent is


@dataclass(slots=True, kw_only=True)
class RunFaults:
    """What went wrong in a run. A call that was cancelled, or that the guard refused, has not failed."""

    failed_model_calls: int = 0
    failed_tool_calls: int = 0
    unended_model_calls: int = 0  # whether these failed is not known
    unended_tool_calls: int = 0
    answers: int = 0  # model calls that answered,
    bad_answers: int = 0
    unread_answers: int = 0  # and of which the recording does not show how
    lacks_tool_calls: bool = False  # the model asked for tools, and no call of one was recorded
    has_unseen_calls: bool = False  # its log tells of calls that it does not hold
    is_agent_run: bool = False  # some span says so, though it may have made no call
    looped: bool | None = False  # None if calls without content could have made a loop


def faults_of(spans: Sequence[Span], calls: Sequence[Span], tools: Sequence[Span], *, looped: bool) -> RunFaults:
    """Count a run's faults, given its spans, those that are calls, and those that are tool calls."""
    faults = RunFaults(
        looped=looped or _looped(spans, tools),
        has_unseen_calls=any(UNSEEN_CALLS in span.attributes for span in spans),
        is_agent_run=any(span.kind for span in spans),
    )
    for call in calls:
        attributes = call.attributes
        failed = call.error and attributes.get(names.BLAMELESS) in _OWN_FAULTS
        unended = UNENDED in attributes and not call.error
        if attributes[names.KIND] == names.TOOL_CALL:
            faults.failed_tool_calls += failed
            faults.unended_tool_calls += unended
            continue
        faults.failed_model_calls += failed
        faults.unended_model_calls += unended
        faults.lacks_tool_calls |= not tools and attributes.get(signs.FINISH) == signs.TOOL_CALLS
        sign = attributes.get(signs.ANSWER)
        if sign is not None or not (call.error or names.BLAMELESS in attributes or is_embedding(call)):
            faults.answers += 1
            faults.unread_answers += sign is None
            faults.bad_answers += sign in signs.BAD_ANSWERS
    return faults


def _looped(spans: Sequence[Span], tools: Sequence[Span]) -> bool | None:
    if all(RESULT in tool.attributes for tool in tools):
        return False
    if all(names.RUN_ID in tool.attributes for tool in tools):  # the guard saw the content, and has said
        return any(span.attributes.get(names.RUN_LOOPED) is True for span in spans)
    return None if next(replay(_at_worst(tools)), None) else False


def _at_worst(tools: Sequence[Span]) -> Iterator[tuple[str, Mapping[str, Any], Any]]:
    """The calls, if each one without content repeated the last call of its tool."""
    last: dict[str, tuple[Mapping[str, Any], Any]] = {}
    for tool in tools:
        attributes = tool.attributes
        name = str(attributes.get(names.TOOL))
        if RESULT in attributes:
            last[name] = attributes[ARGUMENTS], attributes[RESULT]
        yield name, *last.setdefault(name, ({}, 0))
