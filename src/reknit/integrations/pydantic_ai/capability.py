"""The explicit adapter for Pydantic AI."""

from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic_ai import AgentRunResult, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapRunHandler
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

from reknit.guard.runs import open_frame
from reknit.guard.telemetry.spans import text
from reknit.integrations import tool_calls
from reknit.integrations.adapters import ExplicitAdapter, checked_guard, invocation, state_of
from reknit.integrations.pydantic_ai import PATCH
from reknit.integrations.pydantic_ai.calls import ToolsetCall
from reknit.startup import Guard


@dataclass
class GuardCapability(AbstractCapability[Any], ExplicitAdapter):
    """A Pydantic AI capability that makes each invocation a run and guards its tools, with no patch of Pydantic AI.

    Args:
        guard: The guard that it serves; by default the active one.

    Example:
        agent = Agent("openai:gpt-4o", name="clerk", tools=[lookup_order], capabilities=[GuardCapability()])
    """

    guard: Guard | None = None

    def __post_init__(self) -> None:
        checked_guard(self.guard)

    @classmethod
    def get_serialization_name(cls) -> str | None:
        """None, since a guard cannot be written in an agent's spec."""
        return None

    def get_ordering(self) -> CapabilityOrdering:
        """Outermost, so that the calls of other capabilities are inside the run."""
        return CapabilityOrdering(position="outermost")

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        """Guard the tools in their toolset, below every hook that may still change their arguments."""
        return _GuardedToolset(toolset)

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        """Open the run, unless the patch has."""
        if PATCH.in_force() or not state_of(self.guard).on:
            return await handler()
        name = text(getattr(ctx.agent, "name", None) or "agent")
        session = text(ctx.conversation_id) if ctx.conversation_id else None
        async with invocation(self.guard, name, session):
            return await handler()

    async def on_run_error(self, ctx: RunContext[Any], *, error: BaseException) -> AgentRunResult[Any]:
        """Raise the run's stop in place of an error that hides it, which `wrap_run` is not allowed to do."""
        frame = open_frame()
        stop = None if frame is None else frame.refusal()
        if stop is not None and isinstance(error, Exception) and type(error) is not type(stop):
            raise copy(stop) from error
        raise error


class _GuardedToolset(WrapperToolset[Any]):
    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        invoke = partial(self.wrapped.call_tool, name, tool_args, ctx, tool)
        call = None if PATCH.in_force() else tool_calls.read(ToolsetCall, invoke, name, tool_args, ctx, tool)
        return await (invoke() if call is None else tool_calls.guarded_async(call))
