"""Pydantic AI: every way of running an agent opens a prepared run, and every toolset's calls pass one method."""

import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from functools import partial, wraps
from types import ModuleType
from typing import Any

from reknit.guard import outcomes
from reknit.guard.active import active_guard
from reknit.guard.errors import ReknitError
from reknit.guard.runs import Frame, open_frame
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.integrations import tooling
from reknit.integrations.steps import FrameworkStep, Invocation


def patch(module: ModuleType) -> None:
    prepared = module._PreparedAgentRun
    manager = sys.modules["pydantic_ai.tool_manager"].ToolManager
    tooling.require(manager, "_wrap_error_as_failed")
    failure = sys.modules["pydantic_ai.exceptions"].ToolFailed
    asking = module.ModelRequestNode
    acting = module.CallToolsNode
    asking.run = _node(asking.run)
    asking.stream = _streamed(asking.stream)
    acting.stream = _streamed(acting.stream)
    prepared.open = _run(prepared.open)
    manager._raw_execute = _tool(manager._raw_execute, failure)
    outcomes.NOT_FAILURES.update(ApprovalRequired="interrupt", CallDeferred="interrupt")


def _run(original: Callable[..., Any]) -> Callable[..., Any]:
    @asynccontextmanager
    async def guarded(block: Invocation, opening: Any) -> AsyncIterator[Any]:
        async with block, opening as run:
            yield run

    @wraps(original)
    def open(self: Any, *args: Any, **kwargs: Any) -> Any:
        opening = original(self, *args, **kwargs)
        if not active_guard().on:
            return opening
        try:
            session = self.state.conversation_id if open_frame() is None else None
            return guarded(Invocation(text(self.agent_name), session=text(session) if session else None), opening)
        except Exception as error:
            active_guard().fault("opening a run of Pydantic AI", error)
            return opening

    return open


def _node(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    async def run(node: Any, *args: Any, **kwargs: Any) -> Any:
        with _step(node):
            return await original(node, *args, **kwargs)

    return run


def _streamed(original: Callable[..., Any]) -> Callable[..., Any]:
    """The node that calls tools streams even when it is simply run."""

    @wraps(original)
    @asynccontextmanager
    async def stream(node: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        with _step(node):
            async with original(node, *args, **kwargs) as events:
                yield events

    return stream


def _step(node: Any) -> AbstractContextManager[None]:
    """A node that was streamed is then run as well, only to give its result."""
    if not active_guard().on or (outer := open_frame()) is None or "_reknit_seen" in vars(node):
        return nullcontext()
    node._reknit_seen = True
    return FrameworkStep(Frame(outer.run, LiveSpan(type(node).__name__, {}), outer.agent, outer.tallies, outer.limits))


def _tool(original: Callable[..., Any], failure: Callable[[str], Exception]) -> Callable[..., Any]:
    """Below the agent's own hooks, so that the gate sees the arguments that the tool will get."""

    @wraps(original)
    async def execute(self: Any, validated: Any, **kwargs: Any) -> Any:
        invoke = partial(original, self, validated, **kwargs)
        use = tooling.read(_Use, invoke, failure)
        return await (invoke() if use is None or use.gives_output else tooling.guarded_async(use))

    return execute


class _Use(tooling.FrameworkToolCall):
    def __init__(self, invoke: partial[Any], failure: Callable[[str], Exception]) -> None:
        self._invoke = invoke
        self._failure = failure
        self._manager, self._validated = invoke.args
        call = self._validated.call
        tool = self._validated.tool
        self.name = call.tool_name
        self.id = call.tool_call_id
        self.arguments = self._validated.validated_args
        self.gives_output = tool.tool_def.kind == "output"
        while hasattr(tool, "source_tool"):
            tool = tool.source_tool
        self.function = getattr(getattr(getattr(tool, "call_func", None), "__self__", None), "function", None)

    def invoke(self) -> Any:
        return self._invoke()

    def fallback_arguments(self, fallback: Callable[..., Any]) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        known = {*self.arguments, *self._validated.tool.tool_def.parameters_json_schema.get("properties", ())}
        return tooling.context_for(fallback, self._validated.ctx, known), self.arguments

    def refused(self, error: ReknitError) -> Any:
        """As a failure, not a retry: the tool's few retries would run out and end the run."""
        failed = self._failure(tooling.told(error))
        if self._invoke.keywords.get("wrap_validation_errors", True):
            raise self._manager._wrap_error_as_failed(self.name, self._validated.call, failed) from error
        raise failed from error
