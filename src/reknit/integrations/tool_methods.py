"""Wrappers that put a framework's own method for calling a tool through the gate."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from reknit.guard import outcomes
from reknit.guard.runs import open_frame
from reknit.guard.tool_calls.gate import ToolCall, adapted
from reknit.integrations import tool_calls
from reknit.integrations.overrides import Method
from reknit.integrations.patching import Patch


class ToolPaused(Exception):
    """Ends a call that waits for a person, in a framework which says so with no exception of its own."""


outcomes.NOT_FAILURES[ToolPaused.__name__] = "interrupt"


class ToolMethodCall(tool_calls.FrameworkToolCall):
    """A call of a tool object's method. `invoke` is that method, with the tool and the caller's arguments."""

    # The framework's own control flow, or a call that it will reject for its arguments without running the tool.
    exempt = False

    def __init__(self, invoke: partial[Any]) -> None:
        self._invoke = invoke
        self.tool = invoke.args[0]

    def invoke(self) -> Any:
        """Have the framework run the tool."""
        return self._invoke()

    def needs_gate(self) -> bool:
        """False if it is exempt, or if an override or a wrapper of the same tool has put it through already."""
        if self.exempt:
            return False
        outer = adapted.get()
        call = None if outer is None else outer[1]
        if not isinstance(call, ToolCall) or call.ended or call.name != self.name:
            return True
        frame = open_frame()
        return frame is not None and frame is not call.frame  # an agent inside the tool has a tool of the same name


def gated(patch: Patch, kind: Callable[[partial[Any]], ToolMethodCall], original: Method) -> Method:
    """Wrap a tool's plain method, whose calls `kind` reads."""

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        invoke = partial(original, *args, **kwargs)
        request = tool_calls.read(kind, invoke) if patch.enabled else None
        if request is None or not request.needs_gate():
            return invoke()
        return tool_calls.guarded(request)

    return call


def gated_async(patch: Patch, kind: Callable[[partial[Any]], ToolMethodCall], original: Method) -> Method:
    """`gated`, for a method that is awaited."""

    @wraps(original)
    async def call(*args: Any, **kwargs: Any) -> Any:
        invoke = partial(original, *args, **kwargs)
        request = tool_calls.read(kind, invoke) if patch.enabled else None
        if request is None or not request.needs_gate():
            return await invoke()
        return await tool_calls.guarded_async(request)

    return call
