"""Show the guard a stream of LiteLLM's, and leave its caller the same object."""

import weakref
from collections.abc import AsyncIterator, Iterator
from functools import cache
from typing import Any

import msgspec

from reknit.formats.members import members_of
from reknit.formats.streams import as_event
from reknit.guard.model_calls.stream_start import StreamStart
from reknit.guard.model_calls.streams import ResponseStream
from reknit.integrations.clients.parsed_streams import ParsedStream
from reknit.integrations.clients.read_ahead import Replay

_encode = msgspec.json.Encoder(enc_hook=members_of).encode


def is_unopened(result: Any) -> bool:
    """Whether it is a stream whose request is sent only at its first read, which is too late to send it again."""
    return getattr(result, "make_call", None) is not None and result.completion_stream is None


def is_cached(result: Any) -> bool:
    """Whether it came from LiteLLM's own cache, at no cost."""
    if getattr(result, "custom_llm_provider", None) == "cached_response":
        return True
    return members_of(getattr(result, "_hidden_params", None)).get("cache_hit") is True


def hide_usage(result: Any, options: Any) -> None:
    """Have a stream yield what it would under the caller's own `stream_options`."""
    result.stream_options = options
    result.send_stream_usage = False


@cache
def _followed(kind: Any) -> type:
    def close(self: Any) -> Any:
        self._reknit_follower.stream.abandon()
        return kind.close(self)

    async def aclose(self: Any) -> Any:
        self._reknit_follower.stream.abandon()
        return await kind.aclose(self)

    methods = {
        "__next__": lambda self: next(self._reknit_follower.events),
        "__anext__": lambda self: anext(self._reknit_follower.async_events),
        "close": close,
        "aclose": aclose,
    }
    return type(kind.__name__, (kind,), {name: method for name, method in methods.items() if hasattr(kind, name)})


class Follower:
    """Reads a stream by its own class's methods, and writes each chunk as the provider's event."""

    stream: ResponseStream
    _replay: Replay[Any] | None = None  # if its start was read ahead

    def __init__(self, result: Any, prefix: str) -> None:
        self._result = result
        self._kind: Any = type(result)
        self._prefix = prefix
        self._finished = False
        self._chunks_read = 0
        self._counts: dict[str, Any] = {}

    def read_start(self, start: StreamStart) -> None:
        """Feed `start` what it wants, and keep those chunks for the caller."""
        self._replay = Replay(self._chunks())
        self._replay.read_start(start, self._as_first_event, self._close)

    async def read_start_async(self, start: StreamStart) -> None:
        """`read_start`, for chunks that are awaited."""
        self._replay = Replay(self._chunks_async())
        await self._replay.read_start_async(start, self._as_first_event, self._close_async)

    def follow(self, stream: ResponseStream) -> None:
        """Feed the stream what is read from LiteLLM's, and finish it when that ends, is closed or is dropped."""
        self.stream = stream
        parsed = ParsedStream[Any](stream, self._as_json)
        self.events = parsed.follow(self._read())
        self.async_events = parsed.follow_async(self._read_async())
        self._result._reknit_follower = self
        self._result.__class__ = _followed(self._kind)
        weakref.finalize(self._result, stream.finish).atexit = False

    def _close(self) -> None:
        if hasattr(self._kind, "close"):
            self._kind.close(self._result)

    async def _close_async(self) -> None:
        if hasattr(self._kind, "aclose"):
            await self._kind.aclose(self._result)

    def _chunks(self) -> Iterator[Any]:
        return iter(lambda: self._kind.__next__(self._result), None)

    async def _chunks_async(self) -> AsyncIterator[Any]:
        while True:
            try:
                chunk = await self._kind.__anext__(self._result)
            except StopAsyncIteration:
                return
            yield chunk

    def _read(self) -> Iterator[Any]:
        yield from self._replay or self._chunks()
        self._feed_usage()

    async def _read_async(self) -> AsyncIterator[Any]:
        async for chunk in self._replay or self._chunks_async():
            yield chunk
        self._feed_usage()

    def _as_first_event(self, chunk: Any) -> bytes:
        """LiteLLM makes up the end of a stream that stops with none, which must not pass as an empty answer."""
        members = members_of(chunk)
        choices = members.get("choices")
        if choices and not (self._result.received_finish_reason or self._result.intermittent_finish_reason):
            choices = [{"delta": choice.delta} for choice in choices]
        return as_event(_encode(members if choices is None else {"choices": choices}))

    def _as_json(self, chunk: Any) -> bytes:
        members = members_of(chunk)
        choices = members.get("choices")
        if choices is None:  # an event of the Responses API, which carries its own usage
            return _encode(members)
        self._finished |= any(choice.finish_reason for choice in choices)
        model = (members.get("model") or "").removeprefix(self._prefix)
        return _encode({"model": model, "choices": choices, "usage": self._usage() if self._finished else None})

    def _feed_usage(self) -> None:
        """Most providers send it after the last chunk that LiteLLM yields."""
        if usage := self._usage():
            self.stream.feed(b"data:" + _encode({"usage": usage}) + b"\n")

    def _usage(self) -> dict[str, Any] | None:
        """The provider's own counts, from the chunks that LiteLLM keeps. Where there are none it yields a guess."""
        chunks = getattr(self._result, "chunks", ())
        for chunk in chunks[self._chunks_read :]:
            counts = members_of(members_of(chunk).get("usage"))
            self._counts.update({key: value for key, value in counts.items() if value})
        self._chunks_read = len(chunks)
        return {"completion_tokens": 0, **self._counts} if self._counts else None
