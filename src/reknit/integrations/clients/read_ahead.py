"""Read the start of a streamed httpx response, and leave the response as if none of it had been read."""

import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from functools import cache
from typing import Any

from reknit.guard.model_calls.stream_start import StreamStart


def read_start(response: Any, start: StreamStart) -> None:
    """Feed `start` what it wants of a response. If that fails, the response is closed."""
    replay = _replay_for(type(response).__module__, "SyncByteStream")(response.stream, iter(response.stream))
    try:
        for chunk in _decoding(response, replay.record()).iter_bytes():
            start.feed(chunk)
            if not start.wants_more:
                break
        else:
            start.feed(b"")
    except BaseException:
        response.close()
        raise
    response.stream = replay


async def read_start_async(response: Any, start: StreamStart) -> None:
    """`read_start`, for a response whose bytes are awaited."""
    replay = _replay_for(type(response).__module__, "AsyncByteStream")(response.stream, aiter(response.stream))
    try:
        async with aclosing(_decoding(response, replay.record_async()).aiter_bytes()) as chunks:
            async for chunk in chunks:
                start.feed(chunk)
                if not start.wants_more:
                    break
            else:
                start.feed(b"")
    except BaseException:
        await response.aclose()
        raise
    response.stream = replay


def _decoding(response: Any, chunks: object) -> Any:
    """A response of our own, which undoes the content encoding of these bytes."""
    encoding = response.headers.get("content-encoding", "identity")
    return type(response)(200, headers={"content-encoding": encoding}, content=chunks)


class _Replay:
    """A response's body: first the chunks that were recorded, and then the rest."""

    def __init__(self, stream: Any, rest: Any) -> None:
        self._stream = stream
        self._rest = rest
        self._recorded: list[bytes] = []

    def record(self) -> Iterator[bytes]:
        for chunk in self._rest:
            self._recorded.append(chunk)
            yield chunk

    async def record_async(self) -> AsyncIterator[bytes]:
        async for chunk in self._rest:
            self._recorded.append(chunk)
            yield chunk

    def __iter__(self) -> Iterator[bytes]:
        yield from self._recorded
        yield from self._rest

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._recorded:
            yield chunk
        async for chunk in self._rest:
            yield chunk

    def close(self) -> None:
        self._stream.close()

    async def aclose(self) -> None:
        await self._stream.aclose()


@cache
def _replay_for(module: str, base: str) -> type[_Replay]:
    """httpx and httpx2 each read only streams of their own classes."""
    library = sys.modules[module.partition(".")[0]]
    return type("Replay", (_Replay, getattr(library, base)), {})
