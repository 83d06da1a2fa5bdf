"""smolagents: `run` is a run, and a tool passes the gate whether the agent calls it or the agent's code does."""

import sys
from copy import copy
from functools import partial, wraps
from types import ModuleType
from typing import Any

from reknit.guard.active import active_guard
from reknit.guard.errors import ReknitError
from reknit.integrations.agent_methods import described, new_invocation
from reknit.integrations.overrides import Method, wrap_overrides
from reknit.integrations.patching import unless_refused
from reknit.integrations.smolagents import PATCH
from reknit.integrations.streamed_steps import StreamedInvocation
from reknit.integrations.tool_methods import ToolMethodCall, gated


def patch(module: ModuleType) -> None:
    """Patch `smolagents.agents`, its tools, and its models' retries."""
    agent = module.MultiStepAgent
    tool = sys.modules["smolagents.tools"].Tool
    retrying = sys.modules["smolagents.utils"].Retrying
    agent.run = _run(agent.run)
    retrying.__call__ = _sparing_refusals(retrying.__call__)
    wrap_overrides(tool, __call__=partial(gated, PATCH, _SmolToolCall))


class _AgentRun(StreamedInvocation):
    def is_answer(self, event: Any) -> bool:
        return type(event).__name__ == "FinalAnswerStep"


def _describe(agent: Any, /, *args: Any, **kwargs: Any) -> _AgentRun:
    executor = getattr(agent, "executor_type", "local")
    if executor != "local":
        active_guard().warn(f"no limit, plan or cure reaches the tools that smolagents runs in its {executor} executor")
    return new_invocation(_AgentRun, agent.name or type(agent).__name__)


def _run(original: Method) -> Method:
    @wraps(original)
    def run(*args: Any, **kwargs: Any) -> Any:
        block = described(PATCH, _describe, args, kwargs)
        if block is None:
            return original(*args, **kwargs)
        streams = args[2] if len(args) > 2 else kwargs.get("stream")
        if streams:
            return block.around(original(*args, **kwargs))
        with block:
            return original(*args, **kwargs)

    return run


def _sparing_refusals(original: Method) -> Method:
    """smolagents takes any message with "429" in it for a rate limit, and a budget's figures may have those digits."""

    @wraps(original)
    def call(retrying: Any, /, *args: Any, **kwargs: Any) -> Any:
        if PATCH.active() and retrying.retry_predicate is not None:
            retrying = copy(retrying)
            retrying.retry_predicate = unless_refused(PATCH, retrying.retry_predicate)
        return original(retrying, *args, **kwargs)

    return call


class _SmolToolCall(ToolMethodCall):
    def __init__(self, invoke: partial[Any]) -> None:
        super().__init__(invoke)
        inputs = self.tool.inputs
        positional = invoke.args[1:]
        named = dict(invoke.keywords)
        self._by_agent = named.pop("sanitize_inputs_outputs", False)  # rather than by code
        only = positional[0] if len(positional) == 1 and not named else None
        if isinstance(only, dict) and only.keys() <= inputs.keys():  # smolagents takes it for the arguments
            self.arguments = only
        else:
            self.arguments = {**dict(zip(inputs, positional, strict=False)), **named}
        self.name = self.tool.name
        self.function = self.tool.forward
        self.exempt = self.name == "final_answer"

    def refused(self, error: ReknitError) -> Any:
        """Code must not take a refusal for a result. An agent must, or it loses the results of the calls beside it."""
        if self._by_agent:
            return super().refused(error)
        raise error
