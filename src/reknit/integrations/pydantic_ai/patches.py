"""Pydantic AI: every way of running an agent opens a prepared run, and every toolset's calls pass one method."""

import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from functools import partial, wraps
from types import ModuleType
from typing import Any

from reknit.guard.active import active_guard
from reknit.guard.errors import ReknitError
from reknit.guard.runs import Frame, open_frame
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.integrations import tool_calls
from reknit.integrations.adapters import ExplicitAdapter, invocation, state_of
from reknit.integrations.patching import require
from reknit.integrations.pydantic_ai import PATCH
from reknit.integrations.pydantic_ai.calls import ToolsetCall
from reknit.integrations.steps import FrameworkStep, Invocation
from reknit.startup import Guard


def patch(module: ModuleType) -> None:
    """Patch `pydantic_ai.agent` and its tool manager."""
    prepared = module._PreparedAgentRun
    manager = sys.modules["pydantic_ai.tool_manager"].ToolManager
    require(manager, "_wrap_error_as_failed")
    request_node = module.ModelRequestNode
    tools_node = module.CallToolsNode
    changes = [  # all found before any is made
        (request_node, "run", _node(request_node.run)),
        (request_node, "stream", _streamed(request_node.stream)),
        (tools_node, "stream", _streamed(tools_node.stream)),
        (prepared, "open", _run(prepared.open)),
        (manager, "_raw_execute", _tool(manager._raw_execute)),
    ]
    for owner, name, wrapper in changes:
        setattr(owner, name, wrapper)


def _run(original: Callable[..., Any]) -> Callable[..., Any]:
    @asynccontextmanager
    async def guarded(block: Invocation, opening: Any) -> AsyncIterator[Any]:
        async with block, opening as run:
            yield run

    @wraps(original)
    def open(self: Any, *args: Any, **kwargs: Any) -> Any:
        opening = original(self, *args, **kwargs)
        if not PATCH.enabled:
            return opening
        try:
            guard = _chosen_guard(self.run_capability)
            if not state_of(guard).on:
                return opening
            session = text(self.state.conversation_id) if self.state.conversation_id else None
            return guarded(invocation(guard, text(self.agent_name), session), opening)
        except Exception as error:
            active_guard().fault("opening a run of Pydantic AI", error)
            return opening

    return open


def _chosen_guard(capability: Any) -> Guard | None:
    """The guard that the agent's `GuardCapability` names, if it has one."""
    leaves: list[object] = []
    capability.apply(leaves.append)
    return next((leaf.guard for leaf in leaves if isinstance(leaf, ExplicitAdapter)), None)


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
    outer = open_frame()
    if outer is None or not PATCH.active() or "_reknit_seen" in vars(node):
        return nullcontext()
    node._reknit_seen = True
    return FrameworkStep(Frame(outer.run, LiveSpan(type(node).__name__, {}), outer.agent, outer.tallies, outer.limits))


def _tool(original: Callable[..., Any]) -> Callable[..., Any]:
    """Below the agent's own hooks, so that the gate sees the arguments that the tool will get."""

    @wraps(original)
    async def execute(self: Any, validated: Any, **kwargs: Any) -> Any:
        invoke = partial(original, self, validated, **kwargs)
        request = tool_calls.read(_ManagedCall, invoke) if PATCH.enabled else None
        if request is None or request.gives_output:
            return await invoke()
        return await tool_calls.guarded_async(request)

    return execute


class _ManagedCall(ToolsetCall):
    """A call caught in the tool manager, above the place where it turns a failure into a message."""

    def __init__(self, invoke: partial[Any]) -> None:
        self._manager, validated = invoke.args
        self._call = validated.call
        self._wraps_errors = invoke.keywords.get("wrap_validation_errors", True)
        super().__init__(invoke, self._call.tool_name, validated.validated_args, validated.ctx, validated.tool)
        self.id = self._call.tool_call_id
        self.gives_output = validated.tool.tool_def.kind == "output"

    def failure(self, error: ReknitError) -> Exception:
        failed = super().failure(error)
        if self._wraps_errors:
            failed = self._manager._wrap_error_as_failed(self.name, self._call, failed)
        return failed
