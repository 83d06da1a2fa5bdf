"""Show the guard a stream that its client has already split into events, and hand on those that the guard passes."""

from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import Generic, TypeVar

from reknit.formats.streams import as_event
from reknit.guard.model_calls.streams import ResponseStream
from reknit.integrations.clients.streams import reading

T = TypeVar("T")


class ParsedStream(Generic[T]):
    """Follows a client's events, each of which `encode` turns into the JSON that the provider sent."""

    def __init__(self, stream: ResponseStream, encode: Callable[[T], bytes]) -> None:
        self._stream = stream
        self._encode = encode
        self._held: deque[T] = deque()

    def follow(self, events: Iterable[T]) -> Iterator[T]:
        """The events for the caller. The call is settled when they end."""
        stream = self._stream
        with reading(stream):
            for event in events:
                yield from self._passed(event)
                if stream.is_cut():
                    break
                stream.awaits_provider()
        yield from self._rest()

    async def follow_async(self, events: AsyncIterable[T]) -> AsyncIterator[T]:
        """`follow`, for a client that is awaited."""
        stream = self._stream
        with reading(stream):
            async for event in events:
                for passed in self._passed(event):
                    yield passed
                if stream.is_cut():
                    break
                stream.awaits_provider()
        for passed in self._rest():
            yield passed

    def _passed(self, event: T) -> list[T]:
        self._held.append(event)
        content = self._stream.feed(as_event(self._encode(event)))
        return [self._held.popleft() for _ in range(content.count(b"\n\n"))]

    def _rest(self) -> Iterable[T]:
        self._stream.end()
        return self._held
