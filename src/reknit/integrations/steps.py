"""A framework's invocation, and the steps that it takes inside: a graph's nodes, an agent's turns."""

from contextlib import AbstractContextManager
from time import time_ns

from opentelemetry import trace

from reknit.guard import outcomes
from reknit.guard.blocks import Block
from reknit.guard.runs import Frame, RunState, current
from reknit.protocol import names


class Invocation(Block):
    """One invocation of a framework's agent or graph: a run or, inside one, a step."""

    def open(self) -> RunState:
        """Open the block, and name its run on another instrumentor's span of the same invocation."""
        around = trace.get_current_span()
        run = super().open()
        # An instrumentor that wrapped the same method after us has its own span of this invocation around ours.
        theirs = getattr(around, "attributes", None) or {}
        if theirs.get(names.OPERATION) == "invoke_agent" and names.RUN_ID not in theirs and around.is_recording():
            around.set_attribute(names.RUN_ID, run.id)
        return run


class FrameworkStep(AbstractContextManager[None]):
    """One step of a framework inside a run, such as a node or a turn.

    Unlike a block, it raises no stop as it ends: the framework must first save the tools' results.
    """

    def __init__(self, frame: Frame) -> None:
        self.frame = frame

    def __enter__(self) -> None:
        self._outer = current.get()
        current.set(self.frame)
        self.frame.span.activate()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        span = self.frame.span
        run = self.frame.run
        span.deactivate()
        if current.get() is self.frame:  # not so for a coroutine that was dropped
            current.set(self._outer)
        if error is not None:
            outcomes.record(span, error, content=run.guard.settings.capture_content)
        span.attributes.update(run.stamps)
        span.attributes[names.KIND] = names.STEP
        span.set_attribute(names.AGENT, self.frame.agent)
        span.ended = time_ns()
        run.guard.emit(span)
