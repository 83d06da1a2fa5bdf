"""LlamaIndex's `AgentWorkflow`: each agent's model calls and tool calls are steps that carry its name."""

from functools import wraps
from types import ModuleType
from typing import Any

from reknit.guard.runs import Frame, open_frame
from reknit.guard.telemetry.spans import LiveSpan, text
from reknit.integrations.llama_index import PATCH
from reknit.integrations.overrides import Method
from reknit.integrations.steps import FrameworkStep


def patch(module: ModuleType) -> None:
    """Patch `llama_index.core.agent.workflow.multi_agent_workflow`."""
    workflow = module.AgentWorkflow
    steps = {name: _by_current_agent(getattr(workflow, name)) for name in ("run_agent_step", "call_tool")}
    for name, step in steps.items():
        setattr(workflow, name, step)


def _by_current_agent(original: Method) -> Method:
    @wraps(original)
    async def step(workflow: Any, ctx: Any, ev: Any) -> Any:
        outer = open_frame()
        if outer is None or not PATCH.active():
            return await original(workflow, ctx, ev)
        agent = text(await ctx.store.get("current_agent_name", default=outer.agent))
        with FrameworkStep(Frame(outer.run, LiveSpan(agent, {}), agent, outer.tallies, outer.limits)):
            return await original(workflow, ctx, ev)

    return step
