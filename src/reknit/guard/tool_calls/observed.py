"""A tool call that the guard hears of only once it has been made, as a proxy does."""

from collections.abc import Mapping
from typing import Any, Final

from reknit.guard import outcomes
from reknit.guard.errors import LoopDetected, ReknitError
from reknit.guard.runs import Frame
from reknit.guard.tool_calls.gate import ToolCall, way_out

UNTIMED: Final = "reknit.tool.untimed"  # on its span: when it began is not known


class _ObservedCall(ToolCall):
    """The gate's rules all apply. It is too late to refuse the call, so a refusal falls on the next model call."""

    entered = True
    _ran = True

    def __init__(self, name: str, arguments: Mapping[str, Any], frame: Frame) -> None:
        try:
            super().__init__(frame.run.guard, name, arguments, None, frame)
        except LoopDetected:
            frame.run.note = way_out(name)
        except ReknitError:
            pass  # the run has been stopped

    def fail(self, error: BaseException) -> None:
        """Leave the call to end with its result."""


def observe(
    name: str, arguments: Mapping[str, Any], result: Any, frame: Frame, began: int | None, *, failed: bool = False
) -> None:
    """Record a call that has ended just now. `began` is in nanoseconds, and `failed` is its framework's flag."""
    call = _ObservedCall(name, arguments, frame)
    if began is None:
        call.span.attributes[UNTIMED] = True
    else:
        call.span.started = began
    if failed:
        outcomes.mark_failed(call.span, "failed_result", "the tool's result says that it failed")
    call.end(result)
