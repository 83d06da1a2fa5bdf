"""The explicit adapter for the OpenAI Agents SDK, whose public hooks can watch a tool but not stand in for one."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, TypeVar, cast

from agents import RunContextWrapper

from reknit.integrations import tool_calls
from reknit.integrations.adapters import checked_guard, within_run
from reknit.integrations.openai_agents import PATCH
from reknit.startup import Guard

F = TypeVar("F", bound=Callable[..., Any])


def guard_tool(function: F, guard: Guard | None = None) -> F:
    """Put a function under the guard before `function_tool` makes a tool of it, with no patch of the SDK.

    A refusal becomes the tool's result. With the `openai-agents` patch off, open the run yourself.

    Args:
        function: The tool's function, plain or async.
        guard: The guard that it serves; by default the active one.

    Example:
        agent = Agent("clerk", tools=[function_tool(guard_tool(lookup_order))])
        with reknit.run("clerk", budget_usd=0.50):
            Runner.run_sync(agent, "Where is order A17?")
    """
    if not inspect.isroutine(function):
        raise TypeError("guard_tool takes a function, as in function_tool(guard_tool(lookup_order))")
    checked_guard(guard)
    signature = inspect.signature(function)

    def read(invoke: partial[Any]) -> _FunctionCall | None:
        return None if PATCH.in_force() else tool_calls.read(_FunctionCall, function, signature, invoke)

    def call(*args: Any, **kwargs: Any) -> Any:
        invoke = partial(function, *args, **kwargs)
        with within_run(guard, "guard_tool"):
            request = read(invoke)
            return invoke() if request is None else tool_calls.guarded(request)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        invoke = partial(function, *args, **kwargs)
        with within_run(guard, "guard_tool"):
            request = read(invoke)
            return await (invoke() if request is None else tool_calls.guarded_async(request))

    return cast(F, wraps(function)(call_async if inspect.iscoroutinefunction(function) else call))


class _FunctionCall(tool_calls.FrameworkToolCall):
    _context: RunContextWrapper[Any] | None = None  # the SDK passes it only to a function that asks for it

    def __init__(self, function: Callable[..., Any], signature: inspect.Signature, invoke: partial[Any]) -> None:
        self._invoke = invoke
        arguments = signature.bind(*invoke.args, **invoke.keywords).arguments
        if invoke.args and isinstance(invoke.args[0], RunContextWrapper):
            self._context = arguments.pop(next(iter(arguments)))
        self.name = getattr(self._context, "tool_name", function.__name__)
        self.id = getattr(self._context, "tool_call_id", None)
        self.arguments = arguments
        self.function = function

    def invoke(self) -> Any:
        return self._invoke()

    def fallback_arguments(self, fallback: Callable[..., Any]) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        if self._context is None:
            return (), self.arguments
        return tool_calls.context_for(fallback, self._context, self.arguments), self.arguments
