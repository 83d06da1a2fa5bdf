"""Show the guard the bodies that botocore and aiobotocore leave for their caller to read."""

import asyncio
import sys
import weakref
from collections.abc import AsyncIterator, Iterator
from io import BytesIO
from typing import Any

from reknit.guard.model_calls.streams import ResponseStream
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


def follow(events: Any, stream: ResponseStream) -> None:
    """Feed the stream what an `EventStream` reads, and finish it when that ends, is closed or is dropped."""
    events._raw_stream = _FollowedResponse(events._raw_stream, stream)
    weakref.finalize(events, stream.finish).atexit = False


class _FollowedResponse:
    """Stands for the HTTP response under an event stream: urllib3's `stream`, or aiohttp's `content.iter_chunks`."""

    def __init__(self, response: Any, stream: ResponseStream) -> None:
        self._response = response
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._response, name)

    def stream(self) -> Iterator[bytes]:
        return relayed(self._response.stream(), self._stream)

    @property
    def content(self) -> "_FollowedResponse":
        return self

    async def iter_chunks(self) -> AsyncIterator[tuple[bytes, bool]]:
        async for chunk in relayed_async(self._response.content.iter_any(), self._stream):
            yield chunk, False

    def close(self) -> Any:
        self._stream.abandon()
        return self._response.close()
