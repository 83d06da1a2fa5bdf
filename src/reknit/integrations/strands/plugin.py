"""The explicit adapter for Strands."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from strands.middleware import ExecuteToolStage, InvokeModelStage
from strands.plugins import Plugin

from reknit.integrations.adapters import ExplicitAdapter, checked_guard, within_run
from reknit.integrations.strands import PATCH
from reknit.integrations.strands.calls import guarded_events
from reknit.startup import Guard


class StrandsGuardPlugin(Plugin, ExplicitAdapter):  # type: ignore[misc]
    """A Strands plugin that guards an agent's tools, with no patch of Strands.

    With the `strands` patch off, open the run yourself.

    Args:
        guard: The guard that it serves; by default the active one.

    Example:
        agent = Agent(name="clerk", tools=[lookup_order], plugins=[StrandsGuardPlugin()])
        with reknit.run("clerk", budget_usd=0.50):
            agent("Where is order A17?")
    """

    name = "reknit"

    def __init__(self, guard: Guard | None = None) -> None:
        super().__init__()
        self.guard = checked_guard(guard)

    def init_agent(self, agent: Any) -> None:
        """Add the middleware."""
        agent.add_middleware(InvokeModelStage.Input, self._model_call)
        agent.add_middleware(ExecuteToolStage, self._tool_call)

    def _model_call(self, context: Any) -> Any:
        """Refuse it outside a run, if a budget is declared."""
        within_run(self.guard, "StrandsGuardPlugin")
        return context

    async def _tool_call(self, context: Any, proceed: Any) -> AsyncIterator[Any]:
        with within_run(self.guard, "StrandsGuardPlugin"):
            async with aclosing(proceed(context) if PATCH.in_force() else guarded_events(context, proceed)) as events:
                async for event in events:
                    yield event
