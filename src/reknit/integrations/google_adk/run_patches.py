"""Google's ADK: what a `Runner` starts is a run, and each agent that takes part is a step of it."""

from types import ModuleType
from typing import Any

from reknit.guard import outcomes
from reknit.integrations.agent_methods import new_invocation, streamed
from reknit.integrations.google_adk import PATCH
from reknit.integrations.patching import unless_refused
from reknit.integrations.streamed_steps import StreamedInvocation


def patch(module: ModuleType) -> None:
    """Patch the module of `Runner`, of `BaseAgent` or of `RetryConfig`."""
    if module.__name__.endswith("retry_config"):
        module.RetryConfig.should_retry = unless_refused(PATCH, module.RetryConfig.should_retry)
        return
    is_runner = module.__name__.endswith("runners")
    owner = module.Runner if is_runner else module.BaseAgent
    describe = _runner if is_runner else _agent
    wrappers = {name: streamed(PATCH, describe, getattr(owner, name)) for name in ("run_async", "run_live")}
    for name, wrapper in wrappers.items():
        setattr(owner, name, wrapper)
    outcomes.NOT_FAILURES["NodeInterruptedError"] = "interrupt"


class _EventStream(StreamedInvocation):
    def is_answer(self, event: Any) -> bool:
        return bool(event.is_final_response())


class _AgentTurn(_EventStream):
    def is_answer(self, event: Any) -> bool:
        """ADK itself stops reading an agent that has handed over."""
        return super().is_answer(event) or bool(event.actions.transfer_to_agent or event.actions.escalate)


def _runner(runner: Any, /, *args: Any, session_id: str | None = None, **kwargs: Any) -> _EventStream:
    session = session_id or getattr(kwargs.get("session"), "id", None)
    return new_invocation(_EventStream, runner.agent.name, session)


def _agent(agent: Any, /, *args: Any, **kwargs: Any) -> _AgentTurn:
    return new_invocation(_AgentTurn, agent.name)
