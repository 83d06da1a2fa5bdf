"""CrewAI's `LiteAgent`, whose async kickoffs call the plain one in a thread."""

from types import ModuleType
from typing import Any

from reknit.integrations.agent_methods import invoked, new_invocation
from reknit.integrations.crewai import PATCH
from reknit.integrations.steps import Invocation


def patch(module: ModuleType) -> None:
    """Patch `crewai.lite_agent`."""
    module.LiteAgent.kickoff = invoked(PATCH, _agent, module.LiteAgent.kickoff)


def _agent(agent: Any, /, *args: Any, **kwargs: Any) -> Invocation:
    return new_invocation(Invocation, agent.role.strip() or "agent")
