"""Follow a response that its caller reads later, without changing a byte or an object that it gets."""

import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from reknit.formats.wire import StreamReader
from reknit.guard.model_calls.call import ModelCall
from reknit.protocol import names


class Tap:
    """Settles the call when the response is read to its end, fails, is closed or is dropped."""

    _reading: bool  # a response closes itself just before it yields its last bytes

    def __init__(self, call: ModelCall, response: Any) -> None:
        self._call = call
        self._events = bool(call.body.get("stream")) and "json" not in response.headers.get("content-type", "")
        self._reader = StreamReader(call.endpoint.format, events=self._events)
        self._set_reading(False)

    def attach(self, response: Any) -> None:
        call = self._call
        if response.is_closed and not self._events:
            call.end(msgspec.json.decode(response.content))
            return
        call.span.deactivate()
        call.guard.streams[self] = self._closed
        if response.is_closed:
            self._feed(response.content)
            self._finish(None, whole=True)
            return
        # These refer to the response strongly: the collector clears weak references before a dropped reader closes it.
        kind = type(response)

        def close() -> None:
            self._closed()
            kind.close(response)

        async def aclose() -> None:
            self._closed()
            await kind.aclose(response)

        response.iter_bytes = lambda *args, **kwargs: self._follow(kind.iter_bytes(response, *args, **kwargs))
        response.aiter_bytes = lambda *args, **kwargs: self._afollow(kind.aiter_bytes(response, *args, **kwargs))
        response.close = close
        response.aclose = aclose
        weakref.finalize(response, self._finish, None).atexit = False

    def _follow(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        with self._to_the_end():
            for chunk in chunks:
                yield self._feed(chunk)
                self._set_reading(True)

    async def _afollow(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        with self._to_the_end():
            async for chunk in chunks:
                yield self._feed(chunk)
                self._set_reading(True)

    @contextmanager
    def _to_the_end(self) -> Iterator[None]:
        self._set_reading(True)
        try:
            yield
        except BaseException as error:
            self._finish(error)
            raise
        self._finish(None, whole=True)

    def _set_reading(self, reading: bool) -> None:
        self._reading = reading
        if (held := self._call.reservation) is not None:
            (held.awaits_provider if reading else held.awaits_reader)(self._call.guard.clock())

    def _feed(self, chunk: bytes) -> bytes:
        try:
            self._reader.feed(chunk)
        except Exception as error:
            self._call.guard.fault("reading a stream", error)
        self._set_reading(False)
        return chunk

    def _closed(self) -> None:
        if not self._reading:
            self._finish(None)

    def _finish(self, error: BaseException | None, *, whole: bool = False) -> None:
        call = self._call
        reader = self._reader
        usage = None
        if call.guard.streams.pop(self, None) is None:
            return
        try:
            usage = reader.close()
            if reader.error:
                call.note_error_event(reader.error)
            elif isinstance(error, Exception):
                call.note_error(error)
            elif not (whole or reader.complete):
                call.span.attributes[names.BLAMELESS] = "cancelled"
        except Exception as fault:
            call.guard.fault("reading a stream", fault)
        call.settle(usage or call.estimate(reader.output_estimate), reader.model)
