"""Show the guard the bodies that botocore and aiobotocore leave for their caller to read."""

import asyncio
import sys
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from io import BytesIO
from typing import Any

from reknit.guard.model_calls.stream_start import StreamStart
from reknit.guard.model_calls.streams import ResponseStream
from reknit.integrations.clients.read_ahead import Replay
from reknit.integrations.clients.streams import relayed, relayed_async


def read_ahead(body: Any) -> bytes:
    """Read a `StreamingBody`, and leave it as if it were unread."""
    content: bytes = body.read()
    body._raw_stream = BytesIO(content)
    body._amount_read = 0
    body.set_socket_timeout = lambda timeout: None  # there is nothing left to wait for
    return content


async def read_ahead_async(body: Any) -> bytes:
    """`read_ahead`, for aiobotocore's bodies on aiohttp and on httpx."""
    if hasattr(body, "_fill_buffer"):
        await body._fill_buffer(sys.maxsize)
        return bytes(body._buffer)
    content: bytes = await body.read()
    unread = asyncio.StreamReader()
    unread.feed_data(content)
    unread.feed_eof()
    body._raw_stream.content = unread
    body._amount_read = 0
    return content


def read_start(events: Any, start: StreamStart) -> None:
    """Feed `start` what it wants of an `EventStream`, and leave that as if it were unread."""
    response = _response_under(events)
    response.replay = Replay(response.chunks())
    response.replay.read_start(start, bytes, response.close)


async def read_start_async(events: Any, start: StreamStart) -> None:
    """`read_start`, for aiobotocore's."""
    response = _response_under(events)
    response.replay = Replay(response.chunks_async())
    await response.replay.read_start_async(start, bytes, response.close_async)


def follow(events: Any, stream: ResponseStream) -> None:
    """Feed the stream what an `EventStream` reads, and finish it when that ends, is closed or is dropped."""
    _response_under(events).followed = stream
    weakref.finalize(events, stream.finish).atexit = False


def _response_under(events: Any) -> "_FollowedResponse":
    if not isinstance(events._raw_stream, _FollowedResponse):
        events._raw_stream = _FollowedResponse(events._raw_stream)
    response: _FollowedResponse = events._raw_stream
    return response


class _FollowedResponse:
    """Stands for the HTTP response under an event stream: urllib3's `stream`, or aiohttp's `content.iter_chunks`."""

    replay: Replay[bytes] | None = None  # if its start was read ahead
    followed: ResponseStream | None = None

    def __init__(self, response: Any) -> None:
        self._response = response

    def __getattr__(self, name: str) -> Any:
        return getattr(self._response, name)

    def chunks(self) -> Iterable[bytes]:
        return self.replay or self._response.stream()

    def chunks_async(self) -> AsyncIterable[bytes]:
        return self.replay or self._response.content.iter_any()

    def stream(self) -> Iterator[bytes]:
        assert self.followed is not None
        return relayed(self.chunks(), self.followed)

    @property
    def content(self) -> "_FollowedResponse":
        return self

    async def iter_chunks(self) -> AsyncIterator[tuple[bytes, bool]]:
        assert self.followed is not None
        async for chunk in relayed_async(self.chunks_async(), self.followed):
            yield chunk, False

    def close(self) -> Any:
        if self.followed is not None:
            self.followed.abandon()
        return self._response.close()

    async def close_async(self) -> None:
        self.close()
