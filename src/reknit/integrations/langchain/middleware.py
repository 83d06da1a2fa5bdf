"""The explicit adapter for LangChain's `create_agent`, and for LangGraph's `ToolNode`."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import wraps
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ToolCallRequest
from langchain_core.messages import ToolMessage
from langgraph.prebuilt.tool_node import msg_content_output
from langgraph.types import Command

from reknit.guard.errors import ReknitError
from reknit.guard.runs import open_frame
from reknit.guard.tool_calls.gate import ToolCall
from reknit.integrations import tool_calls
from reknit.integrations.adapters import checked_guard, within_run
from reknit.integrations.langchain import PATCH, results
from reknit.startup import Guard


class GuardMiddleware(AgentMiddleware[Any, Any]):
    """A LangChain middleware that puts an agent's tool calls under the guard, with no patch of LangChain.

    List it last, so that it sees each attempt of the other middleware, with the arguments that the tool will get.
    No middleware wraps a whole invocation, so with the `langgraph` patch off, open the run yourself.

    Args:
        guard: The guard that it serves; by default the active one.

    Example:
        agent = create_agent("openai:gpt-4o", [lookup_order], middleware=[GuardMiddleware()])
        with reknit.run("clerk", budget_usd=0.50):
            agent.invoke({"messages": "Where is order A17?"})
    """

    def __init__(self, guard: Guard | None = None) -> None:
        self._guard = checked_guard(guard)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]) -> Any:
        """Call the model, unless the run has been stopped."""
        with self._model_call():
            return handler(request)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[Any]]
    ) -> Any:
        """`wrap_model_call`, for an async invocation."""
        with self._model_call():
            return await handler(request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> Any:
        """Call the tool if the guard admits it; a refusal becomes its result."""
        with within_run(self._guard, "GuardMiddleware"):
            call = _read(request, handler)
            return handler(request) if call is None else tool_calls.guarded(call)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        """`wrap_tool_call`, for an async invocation."""
        with within_run(self._guard, "GuardMiddleware"):
            call = _read(request, handler)
            return await (handler(request) if call is None else tool_calls.guarded_async(call))

    @contextmanager
    def _model_call(self) -> Iterator[None]:
        """The client's patch counts the call. This keeps a stopped run from a fallback model that it does not see."""
        with within_run(self._guard, "GuardMiddleware"):
            frame = open_frame()
            stop = None if frame is None else frame.refusal()
            if stop is not None:
                raise copy(stop)
            yield


def _read(request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> "_MiddlewareCall | None":
    """None if the patch will count the call, or the model has named a tool that does not exist."""
    if PATCH.in_force() or request.tool is None:
        return None
    return tool_calls.read(_MiddlewareCall, request, handler)


class _MiddlewareCall(tool_calls.FrameworkToolCall):
    def __init__(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]) -> None:
        self._request = request
        self._handler = handler
        assert request.tool is not None
        self._tool: Any = request.tool
        self._returned: list[Any] = []  # the function's own result, before LangChain makes text of it
        self.name = self._tool.name
        self.id = request.tool_call["id"]
        self.arguments = request.tool_call["args"]
        self.function = getattr(self._tool, "func", None) or getattr(self._tool, "coroutine", None)

    def invoke(self) -> Any:
        functions = {name: getattr(self._tool, name, None) for name in ("func", "coroutine")}
        recording = {name: _recording(one, self._returned) for name, one in functions.items() if one is not None}
        if not recording:
            return self._handler(self._request)
        return self._handler(self._request.override(tool=self._tool.model_copy(update=recording)))

    def fallback_arguments(self, fallback: Callable[..., Any]) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        schema = self._tool.tool_call_schema
        arguments = dict(schema(**self.arguments) if isinstance(schema, type) else self.arguments)
        runtime = self._request.runtime
        offered = {"runtime": runtime, "config": runtime.config, "tool_call_id": self.id}
        wanted = inspect.signature(fallback).parameters
        return (), {name: value for name, value in offered.items() if name in wanted} | arguments

    def output(self, result: Any) -> Any:
        content, artifact = results.content_and_artifact(self._tool, result)
        if isinstance(content, ToolMessage | Command):
            return content
        text: Any = msg_content_output(content)
        return ToolMessage(text, artifact=artifact, tool_call_id=self.id, name=self.name)

    def refused(self, error: ReknitError) -> Any:
        return ToolMessage(tool_calls.refusal_text(error), tool_call_id=self.id, name=self.name, status="error")

    def end(self, call: ToolCall, output: Any) -> None:
        result = output.content if isinstance(output, ToolMessage) else output
        if self._returned:
            result, _ = results.content_and_artifact(self._tool, self._returned[-1])
        results.end_call(call, result, getattr(output, "status", None))


@contextmanager
def _noting_error() -> Iterator[None]:
    """LangChain may make a message of what a tool raises, and a plan must know that the tool was entered."""
    try:
        yield
    except Exception as error:
        tool_calls.note_raised(error)
        raise


def _recording(function: Callable[..., Any], returned: list[Any]) -> Callable[..., Any]:
    """Wrap a tool's function to keep its result, which `failed_if` and `compensate` are given."""

    def record(result: Any) -> Any:
        returned.append(result)
        return result

    async def record_later(pending: Awaitable[Any]) -> Any:
        with _noting_error():
            return record(await pending)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _noting_error():
            result = function(*args, **kwargs)
        return record_later(result) if inspect.iscoroutine(result) else record(result)

    return call
