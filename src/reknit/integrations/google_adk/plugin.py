"""The explicit adapter for Google's ADK."""

from functools import partial
from typing import Any, Final
from weakref import WeakKeyDictionary

from google.adk.plugins import BasePlugin

from reknit.integrations import tool_calls
from reknit.integrations.adapters import ExplicitAdapter, checked_guard, within_run
from reknit.integrations.google_adk import PATCH
from reknit.integrations.google_adk.calls import AdkToolCall
from reknit.startup import Guard

# The context of each call that a plugin has seen, with the guard that the plugin serves.
_announced: Final[WeakKeyDictionary[Any, Guard | None]] = WeakKeyDictionary()


class AdkGuardPlugin(BasePlugin, ExplicitAdapter):  # type: ignore[misc]
    """An ADK plugin that guards the tools of every agent of a runner, with no patch of ADK's classes.

    With the `google-adk` patch off, open the run yourself.

    Args:
        guard: The guard that it serves; by default the active one.

    Example:
        runner = InMemoryRunner(app=App(name="shop", root_agent=agent, plugins=[AdkGuardPlugin()]))
        with reknit.run("clerk", budget_usd=0.50):
            events = list(runner.run(user_id="ann", session_id="chat-17", new_message=question))
    """

    def __init__(self, guard: Guard | None = None) -> None:
        super().__init__(name="reknit")
        self.guard = checked_guard(guard)

    async def before_model_callback(self, *, callback_context: Any, llm_request: Any) -> None:
        """Refuse a model call outside a run, if a budget is declared."""
        within_run(self.guard, "AdkGuardPlugin")

    async def before_tool_callback(self, *, tool: Any, tool_args: dict[str, Any], tool_context: Any) -> None:
        """Put the gate in front of the tool object itself, since later callbacks may still change or skip the call."""
        if PATCH.in_force():
            return
        _announced[tool_context] = self.guard
        if getattr(tool.run_async, "func", None) is not _run_tool:
            tool.run_async = partial(_run_tool, tool)


async def _run_tool(tool: Any, *, args: dict[str, Any], tool_context: Any) -> Any:
    invoke = partial(type(tool).run_async, tool, args=args, tool_context=tool_context)
    if tool_context not in _announced:  # another runner's call of the same tool
        return await invoke()
    with within_run(_announced[tool_context], "AdkGuardPlugin"):
        request = tool_calls.read(AdkToolCall, invoke)
        if request is None or not request.needs_gate():
            return await invoke()
        return await tool_calls.guarded_async(request)
