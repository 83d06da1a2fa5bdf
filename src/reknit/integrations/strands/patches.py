"""Strands: every way of invoking an agent, a graph or a swarm reads its `stream_async`."""

import sys
from collections.abc import AsyncIterator
from types import ModuleType
from typing import Any

from reknit.integrations.agent_methods import invoked_async, new_invocation, streamed
from reknit.integrations.patching import require
from reknit.integrations.strands import PATCH
from reknit.integrations.strands.calls import guarded_events
from reknit.integrations.streamed_steps import StreamedInvocation


def patch(module: ModuleType) -> None:
    """Patch the module of `Agent`, of `Graph` or of `Swarm`."""
    if module.__name__.startswith("strands.multiagent"):
        team = module.Graph if module.__name__.endswith("graph") else module.Swarm
        team.stream_async = streamed(PATCH, _team, team.stream_async)
        return
    agent = module.Agent
    require(agent, "add_middleware")
    require(sys.modules["strands.middleware"], "ExecuteToolStage", "ToolResultEvent")
    changes = {  # all found before any is made
        "stream_async": streamed(PATCH, _agent, agent.stream_async),
        "structured_output_async": invoked_async(PATCH, _agent, agent.structured_output_async),
        "tool": _direct_calls(agent.tool),
    }
    for name, wrapper in changes.items():
        setattr(agent, name, wrapper)


class _EventStream(StreamedInvocation):
    def is_answer(self, event: Any) -> bool:
        return "result" in event


def _agent(agent: Any, /, *args: Any, **kwargs: Any) -> _EventStream:
    _add_middleware(agent)
    # Without a manager the id is made up, and one agent that served everybody would make them all one session.
    session = agent.session_id if getattr(agent, "_session_manager", None) else None
    return new_invocation(_EventStream, agent.name, session)


def _team(team: Any, /, *args: Any, **kwargs: Any) -> _EventStream:
    return new_invocation(_EventStream, team.id, getattr(team.session_manager, "session_id", None))


def _direct_calls(original: property) -> property:
    """`agent.tool.search(...)` may come before any invocation."""

    def tool(agent: Any) -> Any:
        if PATCH.active():
            _add_middleware(agent)
        return original.__get__(agent)

    return property(tool, doc=original.__doc__)


def _add_middleware(agent: Any) -> None:
    """At the agent's first use, so that the gate is inside the user's middleware and sees what the tool will get."""
    if "_reknit_guarded" not in vars(agent):
        agent._reknit_guarded = True
        agent.add_middleware(sys.modules["strands.middleware"].ExecuteToolStage, _tool_middleware)


def _tool_middleware(context: Any, proceed: Any) -> AsyncIterator[Any]:
    events: AsyncIterator[Any] = guarded_events(context, proceed) if PATCH.active() else proceed(context)
    return events
