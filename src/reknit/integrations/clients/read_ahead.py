"""Read the start of a streamed response, and give its caller all of it as if none had been read."""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, aclosing
from functools import cache
from typing import Any, Generic, TypeVar

from reknit.guard.model_calls.stream_start import StreamStart

T = TypeVar("T")


class Replay(Generic[T]):
    """A stream's pieces: first those that were read ahead, and then the rest. `rest` is an iterator, sync or async."""

    def __init__(self, rest: Any) -> None:
        self._rest = rest
        self._recorded: list[T] = []

    def read_start(self, start: StreamStart, encode: Callable[[T], bytes], close: Callable[[], object]) -> None:
        """Feed `start` what it wants. A stream that fails there is closed, and only what was read of it is left."""
        with ExitStack() as on_failure:
            on_failure.callback(close)
            start.read(map(encode, self.record()))
            self._keep_unless_failed(start, on_failure)

    async def read_start_async(
        self, start: StreamStart, encode: Callable[[T], bytes], close: Callable[[], Awaitable[object]]
    ) -> None:
        """`read_start`, for pieces that are awaited."""
        async with AsyncExitStack() as on_failure:
            on_failure.push_async_callback(close)
            await start.read_async(encode(piece) async for piece in self.record_async())
            self._keep_unless_failed(start, on_failure)

    def _keep_unless_failed(self, start: StreamStart, on_failure: ExitStack | AsyncExitStack) -> None:
        if start.has_failed():
            self._rest = None
        else:
            on_failure.pop_all()

    def record(self) -> Iterator[T]:
        """The next pieces, each of which is kept."""
        for piece in self._rest:
            self._recorded.append(piece)
            yield piece

    async def record_async(self) -> AsyncIterator[T]:
        """`record`, for pieces that are awaited."""
        async for piece in self._rest:
            self._recorded.append(piece)
            yield piece

    def __iter__(self) -> Iterator[T]:
        yield from self._recorded
        if self._rest is not None:
            yield from self._rest

    async def __aiter__(self) -> AsyncIterator[T]:
        for piece in self._recorded:
            yield piece
        if self._rest is not None:
            async for piece in self._rest:
                yield piece


def read_start(response: Any, start: StreamStart) -> None:
    """Feed `start` what it wants of an httpx response. If that fails, the response is closed."""
    replay = _replay_for(type(response).__module__, "SyncByteStream")(response.stream, iter(response.stream))
    try:
        start.read(_decoding(response, replay.record()).iter_bytes())
    except BaseException:
        response.close()
        raise
    response.stream = replay


async def read_start_async(response: Any, start: StreamStart) -> None:
    """`read_start`, for a response whose bytes are awaited."""
    replay = _replay_for(type(response).__module__, "AsyncByteStream")(response.stream, aiter(response.stream))
    try:
        async with aclosing(_decoding(response, replay.record_async()).aiter_bytes()) as chunks:
            await start.read_async(chunks)
    except BaseException:
        await response.aclose()
        raise
    response.stream = replay


def _decoding(response: Any, chunks: object) -> Any:
    """A response of our own, which undoes the content encoding of these bytes."""
    encoding = response.headers.get("content-encoding", "identity")
    return type(response)(200, headers={"content-encoding": encoding}, content=chunks)


class _BodyReplay(Replay[bytes]):
    """The body of an httpx response."""

    def __init__(self, stream: Any, rest: Any) -> None:
        super().__init__(rest)
        self._stream = stream

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        await self._stream.aclose()


@cache
def _replay_for(module: str, base: str) -> type[_BodyReplay]:
    """httpx and httpx2 each read only streams of their own classes."""
    library = sys.modules[module.partition(".")[0]]
    return type("Replay", (_BodyReplay, getattr(library, base)), {})
