"""An invocation that a framework gives its caller as a generator of events."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any

from opentelemetry import context

from reknit.guard import outcomes
from reknit.guard.generators import bracket_async_generator, bracket_generator
from reknit.guard.runs import current
from reknit.integrations.steps import Invocation


class StreamedInvocation(Invocation):
    """A block that is open while its events are read. Each framework's subclass knows which event is the answer."""

    _last_event: Any = None

    def is_answer(self, event: Any) -> bool:
        """Whether a caller that stops reading after this event has had what it asked for."""
        raise NotImplementedError

    def around(self, events: Iterator[Any]) -> Any:
        """A generator of the same events, which are made inside the block."""
        return bracket_generator(lambda: _Bracket(self), self._follow)(events)

    def around_async(self, events: AsyncIterator[Any]) -> Any:
        """`around`, for an async generator."""
        return bracket_async_generator(lambda: _Bracket(self), self._follow_async)(events)

    def close(self, error: BaseException | None = None) -> None:
        """End the block. It was not cancelled if its caller left once the answer had come."""
        assert self.frame is not None
        left = error is not None and outcomes.control_flow(error) == "cancelled" and self.frame.refusal() is None
        answered = left and self._last_event is not None and self.is_answer(self._last_event)
        super().close(None if answered else error)

    def _follow(self, events: Iterator[Any]) -> Iterator[Any]:
        # Closing is not passed on: smolagents yields in a `finally`, which would make it an error of the run.
        for event in events:
            self._last_event = event
            yield event

    async def _follow_async(self, events: Any) -> AsyncIterator[Any]:
        async with aclosing(events):
            async for event in events:
                self._last_event = event
                yield event


class _Bracket:
    """Swaps the generator's frame and span for its reader's at each event.

    A block's own `suspend` would not do: these frameworks hold spans of their own open over a `yield`.
    """

    def __init__(self, block: Invocation) -> None:
        self._block = block
        self._other_frame = current.get()
        self._other_spans = context.get_current()

    def _swap(self) -> None:
        frame = current.get()
        spans = context.get_current()
        current.set(self._other_frame)
        context.attach(self._other_spans)
        self._other_frame = frame
        self._other_spans = spans

    suspend = resume = _swap

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._block.close(error)
        finally:
            self._swap()

    async def __aenter__(self) -> None:
        await self._block.__aenter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)
