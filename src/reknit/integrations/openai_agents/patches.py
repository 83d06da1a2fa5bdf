"""The OpenAI Agents SDK: what a `Runner` starts is a run, and each agent's turn a step of it."""

import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial, wraps
from types import ModuleType
from typing import Any

import msgspec

from reknit.guard import outcomes
from reknit.guard.active import active_guard
from reknit.guard.errors import ReknitError
from reknit.guard.runs import Frame, open_frame
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.guard.tool_calls.gate import ToolCall
from reknit.integrations import tool_calls
from reknit.integrations.openai_agents import PATCH
from reknit.integrations.steps import FrameworkStep, Invocation

_current_call: ContextVar["_FunctionToolCall | None"] = ContextVar("reknit_agents_call", default=None)


def patch(module: ModuleType) -> None:
    """Patch `agents.run`, and the modules that run its turns and tools."""
    tools = sys.modules["agents.tool"]
    mcp = sys.modules["agents.mcp.util"].MCPUtil
    loop = sys.modules["agents.run_internal.run_loop"]
    execution = sys.modules["agents.run_internal.tool_execution"]
    invoke = "_invoke_function_tool_with_metadata"
    handle = "maybe_invoke_function_tool_failure_error_function"
    changes = [  # all found before any is made
        (module.AgentRunner, "run", _run(module.AgentRunner.run)),
        (module, "start_streaming", _run(module.start_streaming)),
        (module, "run_single_turn", _turn(module.run_single_turn)),
        (loop, "run_single_turn_streamed", _turn(loop.run_single_turn_streamed)),
        (execution, invoke, _tool(getattr(execution, invoke), tools._FunctionToolInvocationResult)),
        (tools, handle, _noting_error(getattr(tools, handle))),
        (mcp, "_extract_custom_data", staticmethod(_noting_result(mcp._extract_custom_data))),
    ]
    for owner, name, wrapper in changes:
        setattr(owner, name, wrapper)


def _run(original: Callable[..., Any]) -> Callable[..., Any]:
    """`run_sync` comes through `run`, and `run_streamed` runs `start_streaming` in a task."""

    @wraps(original)
    async def run(*args: Any, **kwargs: Any) -> Any:
        if not PATCH.active():
            return await original(*args, **kwargs)
        async with _block(args, kwargs):
            return await original(*args, **kwargs)

    return run


def _block(args: tuple[Any, ...], options: Mapping[str, Any]) -> Invocation:
    agent = options.get("starting_agent")
    if agent is None and len(args) > 1:
        agent = args[1]
    config = options.get("run_config")
    group = config.get("group_id") if isinstance(config, Mapping) else getattr(config, "group_id", None)
    session = getattr(options.get("session"), "session_id", None) or options.get("conversation_id") or group
    own = text(session) if session and open_frame() is None else None
    return Invocation(text(getattr(agent, "name", None) or "agent"), session=own)


def _turn(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    async def turn(*args: Any, **kwargs: Any) -> Any:
        outer = open_frame()
        if outer is None or not PATCH.active():
            return await original(*args, **kwargs)
        try:
            agent = text((kwargs.get("bindings") or args[1]).public_agent.name)
        except Exception as error:
            active_guard().fault("reading whose turn it is", error)
            return await original(*args, **kwargs)
        with FrameworkStep(Frame(outer.run, LiveSpan(agent, {}), agent, outer.tallies, outer.limits)):
            return await original(*args, **kwargs)

    return turn


def _tool(original: Callable[..., Any], result: Callable[..., Any]) -> Callable[..., Any]:
    """Above the SDK's handler, which would swallow a refusal."""

    @wraps(original)
    async def invoke(**kwargs: Any) -> Any:
        request = tool_calls.read(_FunctionToolCall, partial(original, **kwargs), result) if PATCH.enabled else None
        _current_call.set(request)  # each call has a task of its own
        if request is None:
            return await original(**kwargs)
        return await tool_calls.guarded_async(request)

    return invoke


def _noting_error(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    async def handle(**kwargs: Any) -> Any:
        request = _current_call.get()
        if request is not None:
            request.error = kwargs.get("error")
        return await original(**kwargs)

    return handle


def _noting_result(original: Callable[..., Any]) -> Callable[..., Any]:
    """The one place that sees an MCP result whole: the model gets its text, without `isError`."""

    @wraps(original)
    async def extract(**kwargs: Any) -> Any:
        request = _current_call.get()
        if request is not None:
            request.failed = outcomes.is_mcp_error(kwargs.get("result"))
        return await original(**kwargs)

    return extract


class _FunctionToolCall(tool_calls.FrameworkToolCall):
    error: BaseException | None = None  # that the SDK turned into a message
    failed = False

    def __init__(self, invoke: partial[Any], result: Callable[..., Any]) -> None:
        self._invoke = invoke
        self._result = result
        self._tool = invoke.keywords["function_tool"]
        self._context = invoke.keywords["context"]
        self._json = invoke.keywords["arguments"]
        self.name = self._tool.name
        self.id = self._context.tool_call_id
        self.agent = getattr(self._context.agent, "name", None)  # a call that resumes is in no turn
        self.function = getattr(self._tool, "__wrapped__", None)
        self.arguments = {"input": self._json}
        with suppress(ValueError):  # the SDK tells the model of its mistake
            self.arguments = msgspec.json.decode(self._json or "{}", type=dict[str, Any])

    async def invoke(self) -> Any:
        began = time.monotonic()
        output = await self._invoke()
        if isinstance(self.error, ReknitError):
            raise self.error
        # A tool's own handler of timeouts leaves no other sign.
        timeout = self._tool.timeout_seconds
        if timeout is not None and time.monotonic() - began >= timeout:
            self.failed = True
            tool_calls.note_raised(TimeoutError())
        return output

    def fallback_arguments(self, fallback: Callable[..., Any]) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        known = self._tool.params_json_schema.get("properties", {})
        arguments = self.arguments
        prepare = getattr(self._tool.on_invoke_tool, "prepare_arguments", None)
        prepared = None if prepare is None else prepare(self._json, self.name)
        if prepared is not None:
            arguments = {**dict(zip(known, prepared.args, strict=False)), **prepared.kwargs}
        return tool_calls.context_for(fallback, self._context, known), arguments

    def output(self, result: Any) -> Any:
        return self._result(result)

    def refused(self, error: ReknitError) -> Any:
        return replace(self.output(tool_calls.refusal_text(error)), is_sdk_generated_error=True)

    def end(self, call: ToolCall, output: Any) -> None:
        if self.error is not None:
            call.fail(self.error)
        elif self.failed or output.is_sdk_generated_error:
            tool_calls.end_failed(call, output.output)
        else:
            call.end(output.output)
