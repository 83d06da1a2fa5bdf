"""Show the guard an HTTP response that its caller reads later, without changing a byte or an object that it gets."""

import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from reknit.guard.model_calls.streams import ResponseStream


def follow(response: Any, stream: ResponseStream) -> None:
    """Feed the stream what is read from an httpx response, and finish it when that ends, is closed or is dropped."""
    # These refer to the response strongly: the collector clears weak references before a dropped reader closes it.
    kind = type(response)

    def iter_bytes(*args: Any, **kwargs: Any) -> Iterator[bytes]:
        with _reading_to_the_end(stream):
            for chunk in kind.iter_bytes(response, *args, **kwargs):
                stream.feed(chunk)
                yield chunk
                stream.awaits_provider()

    async def aiter_bytes(*args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
        with _reading_to_the_end(stream):
            async for chunk in kind.aiter_bytes(response, *args, **kwargs):
                stream.feed(chunk)
                yield chunk
                stream.awaits_provider()

    def close() -> None:
        stream.abandon()
        kind.close(response)

    async def aclose() -> None:
        stream.abandon()
        await kind.aclose(response)

    response.iter_bytes = iter_bytes
    response.aiter_bytes = aiter_bytes
    response.close = close
    response.aclose = aclose
    weakref.finalize(response, stream.finish).atexit = False


@contextmanager
def _reading_to_the_end(stream: ResponseStream) -> Iterator[None]:
    stream.awaits_provider()
    try:
        yield
    except BaseException as error:
        stream.finish(error)
        raise
    stream.finish(whole=True)
