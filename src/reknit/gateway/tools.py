"""Tool calls, as seen in a conversation: the call in one answer, and its result in the next request."""

from collections.abc import Collection, Sequence
from typing import Final, NamedTuple

from reknit.formats.answers import ToolUse
from reknit.formats.turns import ToolResult
from reknit.gateway.conversations import arguments_of
from reknit.guard.runs import Frame
from reknit.guard.telemetry.spans import text
from reknit.guard.tool_calls.observed import observe

_MOST_TOOLS: Final = 1000


class AwaitedCalls(NamedTuple):
    """The tool calls of one answer."""

    calls: Sequence[ToolUse]
    since: int | None  # when the answer ended, in nanoseconds; None if another process passed it on
    undeclared: Collection[str] = ()  # names that the model made up, which may hold a user's words


class SeenTools:
    """Records one service's tool calls, and learns which tools are only a form for the final answer."""

    def __init__(self) -> None:
        self._gives_results: dict[str, bool] = {}

    def record(self, frame: Frame, awaited: AwaitedCalls, results: Sequence[ToolResult]) -> None:
        """Put each call that has a result through the gate. That may stop the run, or leave a note for the model."""
        left = list(awaited.calls)
        for result in results:
            call = _call_for(result, left)
            if call is not None:
                left.remove(call)
                self._learn(call.name, gives_results=True)
                name = text(call.name) if call.name and call.name not in awaited.undeclared else "unknown"
                observe(name, arguments_of(call), result.content, frame, awaited.since, failed=result.failed)

    def are_final(self, calls: Sequence[ToolUse]) -> bool:
        """Whether these tools have been seen to end runs, and never to give a result."""
        return all(self._gives_results.get(call.name) is False for call in calls)

    def were_abandoned(self, calls: Sequence[ToolUse]) -> bool:
        """Note that no result came for these calls. True if one was to be expected."""
        for call in calls:
            if call.name not in self._gives_results:
                self._learn(call.name, gives_results=False)
        return any(self._gives_results.get(call.name) for call in calls)

    def _learn(self, tool: str, *, gives_results: bool) -> None:
        if tool in self._gives_results or len(self._gives_results) < _MOST_TOOLS:
            self._gives_results[tool] = gives_results


def _call_for(result: ToolResult, calls: Sequence[ToolUse]) -> ToolUse | None:
    """The call with the result's id, or else the first of its tool. Some clients make up ids of their own."""
    by_id = (call for call in calls if call.id and call.id == result.call_id)
    in_order = (call for call in calls if result.tool in (None, call.name))
    return next(by_id, None) or next(in_order, None)
