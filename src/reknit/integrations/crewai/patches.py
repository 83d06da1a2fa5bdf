"""CrewAI: the kickoff of a crew, a flow or an agent is a run, and an agent's work on a task is a step."""

import asyncio
from copy import copy
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any, Final

from reknit.guard import outcomes
from reknit.guard.runs import open_frame
from reknit.integrations.agent_methods import invoked, invoked_async, new_invocation
from reknit.integrations.crewai import PATCH
from reknit.integrations.crewai.calls import BaseToolRun, StructuredToolInvoke
from reknit.integrations.overrides import Method, wrap_overrides
from reknit.integrations.patching import require
from reknit.integrations.steps import Invocation
from reknit.integrations.tool_methods import gated, gated_async

_INTERNAL_FLOWS: Final = ("crewai.agents.", "crewai.memory.")  # an agent's own loop is a flow


def patch(module: ModuleType) -> None:
    """Patch the public methods of crews, flows, agents and tools."""
    crew = module.Crew
    agent = module.Agent
    flow = import_module("crewai.flow.runtime").Flow
    tool = import_module("crewai.tools.base_tool").BaseTool
    structured = import_module("crewai.tools.structured_tool").CrewStructuredTool
    require(tool, "run", "arun", "_validate_kwargs")
    require(structured, "_parse_args")
    changes = [  # all found before any is made
        (crew, "kickoff", invoked(PATCH, _crew, crew.kickoff)),
        (crew, "akickoff", invoked_async(PATCH, _crew, crew.akickoff)),
        (flow, "kickoff_async", invoked_async(PATCH, _flow, flow.kickoff_async)),
        (flow, "resume_async", invoked_async(PATCH, _resumed_flow, flow.resume_async)),
        (agent, "kickoff", invoked(PATCH, _agent_outside_loop, agent.kickoff)),
        (agent, "kickoff_async", invoked_async(PATCH, _agent, agent.kickoff_async)),
        (agent, "execute_task", _unless_stopped(invoked(PATCH, _agent, agent.execute_task))),
        (agent, "aexecute_task", _unless_stopped_async(invoked_async(PATCH, _agent, agent.aexecute_task))),
        (structured, "invoke", gated(PATCH, StructuredToolInvoke, structured.invoke)),
        (structured, "ainvoke", gated_async(PATCH, StructuredToolInvoke, structured.ainvoke)),
    ]
    for owner, name, wrapper in changes:
        setattr(owner, name, wrapper)
    wrap_overrides(tool, run=partial(gated, PATCH, BaseToolRun), arun=partial(gated_async, PATCH, BaseToolRun))
    outcomes.NOT_FAILURES["HumanFeedbackPending"] = "interrupt"


def _crew(crew: Any, /, *args: Any, **kwargs: Any) -> Invocation | None:
    """A crew that streams does no work in this call: once its stream is read, it calls itself with `stream` off."""
    return None if crew.stream else new_invocation(Invocation, crew.name or "crew")


def _flow(flow: Any, /, *args: Any, **kwargs: Any) -> Invocation | None:
    if flow.stream or type(flow).__module__.startswith(_INTERNAL_FLOWS):
        return None
    return _resumed_flow(flow)


def _resumed_flow(flow: Any, /, *args: Any, **kwargs: Any) -> Invocation:
    return new_invocation(Invocation, flow.name or type(flow).__name__)


def _agent(agent: Any, /, *args: Any, **kwargs: Any) -> Invocation:
    """Named for its role as written, since the inputs that are filled into it are users' text."""
    return new_invocation(Invocation, (agent._original_role or agent.role).strip() or "agent")


def _agent_outside_loop(agent: Any, /, *args: Any, **kwargs: Any) -> Invocation | None:
    """In an event loop, `kickoff` only returns the coroutine of `kickoff_async`."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return _agent(agent)
    return None


def _raise_stop() -> None:
    """An agent answers any error by starting its task again, with the searches of memory that come first."""
    frame = open_frame()
    stop = None if frame is None else frame.refusal()
    if stop is not None and PATCH.active():
        raise copy(stop)


def _unless_stopped(original: Method) -> Method:
    @wraps(original)
    def execute(*args: Any, **kwargs: Any) -> Any:
        _raise_stop()
        return original(*args, **kwargs)

    return execute


def _unless_stopped_async(original: Method) -> Method:
    @wraps(original)
    async def execute(*args: Any, **kwargs: Any) -> Any:
        _raise_stop()
        return await original(*args, **kwargs)

    return execute
