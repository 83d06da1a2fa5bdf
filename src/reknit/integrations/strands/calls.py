"""A tool call of Strands, as middleware, for the patch and the plugin alike."""

import asyncio
import inspect
import sys
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from copy import copy
from functools import cached_property
from typing import Any, Final

import msgspec

from reknit.guard import outcomes
from reknit.guard.errors import ReknitError
from reknit.guard.tool_calls.gate import ToolCall
from reknit.integrations import tool_calls
from reknit.integrations.tool_methods import ToolPaused

_INTERRUPT: Final = "tool_interrupt_event"
_UNSEEN: Final = object()

outcomes.NOT_FAILURES["InterruptException"] = "interrupt"


async def guarded_events(context: Any, proceed: Callable[[Any], Any]) -> AsyncGenerator[Any, None]:
    """Middleware of `ExecuteToolStage`: the tool's events if the gate admits the call, and then its result."""
    request = None if context.tool is None else tool_calls.read(_StrandsToolCall, context, proceed)
    if request is None or request.exempt:
        async for event in proceed(context):
            yield event
        return
    if not request.streams:
        last = await tool_calls.guarded_async(request)
        for event in request.early_events:
            yield event
        yield last
        return
    # In a task, since the call's context must not be that of whichever code reads the next event.
    call = asyncio.create_task(tool_calls.guarded_async(request))
    call.add_done_callback(lambda _: request.progress.put_nowait(None))
    try:
        while (event := await request.progress.get()) is not None:
            yield event
            request.progress.task_done()
    finally:
        if call.cancel():
            await asyncio.wait([call])
    yield call.result()


class _StrandsToolCall(tool_calls.FrameworkToolCall):
    exempt = False  # Strands' own control flow, or a call that it will reject without running the tool
    streams = True  # it may report progress, which its reader must get while it runs
    _returned: Any = _UNSEEN  # by the function, before Strands made text of it

    def __init__(self, context: Any, proceed: Callable[[Any], Any]) -> None:
        tool = context.tool
        self._context = context
        self._proceed = proceed
        self._result_event = sys.modules["strands.middleware"].ToolResultEvent
        self.early_events: list[Any] = []  # of a plain function that returned a generator
        self.name = tool.tool_name
        self.id = context.tool_use["toolUseId"]
        self.function = getattr(tool, "__wrapped__", None)
        given = context.tool_use.get("input", {})
        self.arguments = given if isinstance(given, Mapping) else {"input": given}
        hands_over = getattr(self.function, "__module__", None) == "strands.multiagent.swarm"
        self.exempt = hands_over or tool.tool_type == "structured_output"
        if type(tool).__module__ == "strands.tools.decorator":
            self._watch_function(tool, given)

    @cached_property
    def progress(self) -> "asyncio.Queue[Any]":
        """The events of a tool that streams, and then None."""
        return asyncio.Queue()

    def _watch_function(self, tool: Any, given: Any) -> None:
        """Plans, `failed_if` and `compensate` need the function's own arguments and result, not the model's text."""
        try:
            self.arguments = tool._metadata.validate_input(given)
        except ValueError:
            self.exempt = True
        self.streams = inspect.isasyncgenfunction(inspect.unwrap(tool))
        wrap_result = tool._wrap_tool_result

        def note(call_id: str, result: Any, exception: Exception | None = None) -> Any:
            self._returned = result
            return wrap_result(call_id, result, exception)

        watched = copy(tool)
        watched._wrap_tool_result = note
        self._context = self._context.replace(tool=watched)

    async def invoke(self) -> Any:
        """Pass on the tool's progress, at the reader's pace, and give its result or its interrupt."""
        last = None
        async with aclosing(self._proceed(self._context)) as events:
            async for event in events:
                if isinstance(event, self._result_event) or _INTERRUPT in event:
                    last = event
                elif self.streams:
                    self.progress.put_nowait(event)
                    await self.progress.join()
                else:
                    self.early_events.append(event)
        if last is None:
            raise RuntimeError("a middleware inside the guard's gave no result for the tool call")
        return last

    def output(self, result: Any) -> Any:
        if isinstance(result, dict) and result.keys() >= {"status", "content"}:
            return self._result_event({**result, "toolUseId": self.id})
        said = result if isinstance(result, str) else msgspec.json.encode(result, enc_hook=_plain).decode()
        return self._result_event({"toolUseId": self.id, "status": "success", "content": [{"text": said}]})

    def refused(self, error: ReknitError) -> Any:
        return self.output({"status": "error", "content": [{"text": tool_calls.refusal_text(error)}]})

    def end(self, call: ToolCall, output: Any) -> None:
        if _INTERRUPT in output:
            call.fail(ToolPaused())
            return
        result = output.tool_result
        call.news = result.get("content")  # without the call's id
        if self._returned is not _UNSEEN:
            result = self._returned
        if output.exception is not None:
            call.fail(output.exception)
        elif output.tool_result.get("status") == "error":
            if self._returned is _UNSEEN and not outcomes.is_mcp_error(result):
                # Strands words a timeout or a lost connection so too, and then a write may have been made.
                call.raised = RuntimeError("the tool's client gave no answer of the tool's own")
            tool_calls.end_failed(call, result)
        else:
            call.end(result)


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)
