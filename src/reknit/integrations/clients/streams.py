"""Show the guard an HTTP response that its caller reads later, and hand the caller what the guard passes on."""

import weakref
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from reknit.guard.model_calls.streams import ResponseStream


def follow(response: Any, stream: ResponseStream) -> None:
    """Feed the stream what is read from an httpx response, and finish it when that ends, is closed or is dropped."""
    # These refer to the response strongly: the collector clears weak references before a dropped reader closes it.
    kind = type(response)

    def iter_bytes(*args: Any, **kwargs: Any) -> Iterator[bytes]:
        return relayed(kind.iter_bytes(response, *args, **kwargs), stream)

    def aiter_bytes(*args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
        return relayed_async(kind.aiter_bytes(response, *args, **kwargs), stream)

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


def relayed(chunks: Iterable[bytes], stream: ResponseStream) -> Iterator[bytes]:
    """The bytes that the guard passes on, as it reads these. The call is settled when they end."""
    with reading(stream):
        for chunk in chunks:
            if passed := stream.feed(chunk):
                yield passed
            if stream.is_cut():
                break
            stream.awaits_provider()
    if rest := stream.end():
        yield rest


async def relayed_async(chunks: AsyncIterable[bytes], stream: ResponseStream) -> AsyncIterator[bytes]:
    """`relayed`, for bytes that are awaited."""
    with reading(stream):
        async for chunk in chunks:
            if passed := stream.feed(chunk):
                yield passed
            if stream.is_cut():
                break
            stream.awaits_provider()
    if rest := stream.end():
        yield rest


@contextmanager
def reading(stream: ResponseStream) -> Iterator[None]:
    """A block that reads a response, and settles its call if that is broken off."""
    stream.awaits_provider()
    try:
        yield
    except BaseException as error:
        stream.finish(error)
        raise
