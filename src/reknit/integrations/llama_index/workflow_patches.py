"""LlamaIndex's workflows, which its agents are too: `run` starts a run that lasts until its handler has a result."""

import asyncio
from contextlib import suppress
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from reknit.guard import outcomes
from reknit.guard.active import active_guard
from reknit.guard.errors import ReknitError
from reknit.integrations.agent_methods import described, new_invocation
from reknit.integrations.llama_index import PATCH
from reknit.integrations.overrides import Method
from reknit.integrations.steps import Invocation


def patch(module: ModuleType) -> None:
    """Patch the `workflows` package."""
    runner: Any = import_module("workflows.runtime.control_loop.runner")
    run = _run(module.Workflow.run)
    runner._decide_retry_delay = _sparing_refusals(runner._decide_retry_delay)
    module.Workflow.run = run
    outcomes.NOT_FAILURES.update(WaitingForEvent="interrupt", WorkflowCancelledByUser="cancelled")


def _describe(workflow: Any, /, *args: Any, **kwargs: Any) -> Invocation:
    name = getattr(workflow, "name", None) or getattr(workflow, "root_agent", None)
    return new_invocation(Invocation, name if isinstance(name, str) else type(workflow).__name__)


def _run(original: Method) -> Method:
    @wraps(original)
    def run(*args: Any, **kwargs: Any) -> Any:
        block = described(PATCH, _describe, args, kwargs)
        if block is None:
            return original(*args, **kwargs)
        block.open()
        try:
            handler = original(*args, **kwargs)  # whose tasks take a copy of the context
        except BaseException as error:
            block.close(error)
            raise
        block.suspend()
        try:
            handler._result_task = _BlockUntilDone(block, handler._result_task).task
        except Exception as error:
            active_guard().fault("following a workflow of LlamaIndex", error)
            block.close()
        return handler

    return run


class _BlockUntilDone:
    """Closes a block when a task ends. Its own `task` has the same outcome, or else the stop that was swallowed."""

    def __init__(self, block: Invocation, work: "asyncio.Future[Any]") -> None:
        self._block = block
        self._started = False
        self.task = asyncio.create_task(self._wait(work))
        self.task.add_done_callback(partial(self._done, work))

    async def _wait(self, work: "asyncio.Future[Any]") -> Any:
        self._started = True
        try:
            result = await work
        except BaseException as error:
            self._block.close(error)
            raise
        self._block.close()
        return result

    def _done(self, work: "asyncio.Future[Any]", task: "asyncio.Task[Any]") -> None:
        if not self._started:  # it was cancelled first
            work.cancel()
            self._block.close(asyncio.CancelledError())
        with suppress(asyncio.CancelledError):
            task.exception()  # as the handler does, since its user may only read the stream


def _sparing_refusals(original: Method) -> Method:
    @wraps(original)
    def delay(*args: Any, **kwargs: Any) -> Any:
        if PATCH.enabled and isinstance(kwargs.get("exception"), ReknitError):
            return None
        return original(*args, **kwargs)

    return delay
