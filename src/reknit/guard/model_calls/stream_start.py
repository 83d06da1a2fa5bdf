"""The start of a stream, read before its caller has any of it, so that a failure there can still fail over."""

import re
from collections.abc import AsyncIterable, Iterable
from typing import Any, Final

from reknit.formats import WireFormat
from reknit.guard.model_calls.streams import reader_for
from reknit.guard.state import GuardState

_LONGEST_HOLD_SECONDS: Final = 10.0  # a model may think for minutes, and its caller must hear that it is alive
_MOST_BYTES: Final = 2**20
_ID: Final = re.compile(rb'"id"\s*:\s*"([\w.:=-]{1,500})"')


class StreamStart:
    """The bytes of a streamed response, up to the first of its answer.

    While it `wants_more`, `feed` it the next bytes, or none at the response's end. Then report it to the exchange.
    """

    wants_more = True
    is_empty = False  # the response ended with no answer

    def __init__(self, guard: GuardState, format: WireFormat, *, events: bool) -> None:
        self.events = events
        self.content = b""
        self._guard = guard
        self._reader = reader_for(format, events=events)
        self._until = guard.clock() + _LONGEST_HOLD_SECONDS

    def feed(self, chunk: bytes) -> None:
        """Read the next bytes, with any content encoding undone."""
        reader = self._reader
        self.content += chunk
        try:
            if chunk:
                reader.feed(chunk)
            else:
                reader.close()
        except Exception as error:
            self._guard.fault("reading a stream", error)
            self.wants_more = False
            return
        has_begun = bool(reader.output_estimate or reader.complete or reader.error)
        is_overdue = len(self.content) > _MOST_BYTES or self._guard.clock() > self._until
        self.is_empty = not (chunk or has_begun)
        self.wants_more = not (has_begun or is_overdue or self.is_empty)

    def read(self, chunks: Iterable[bytes]) -> None:
        """Take as many of a response's chunks as it wants."""
        for chunk in chunks:
            self.feed(chunk)
            if not self.wants_more:
                return
        self.feed(b"")

    async def read_async(self, chunks: AsyncIterable[bytes]) -> None:
        """`read`, for chunks that are awaited."""
        async for chunk in chunks:
            self.feed(chunk)
            if not self.wants_more:
                return
        self.feed(b"")

    def has_failed(self) -> bool:
        """Whether the stream has ended, or sent an error, before any of its answer."""
        return self.is_empty or bool(self.error())

    def error(self) -> Any:
        """The error that the provider sent in place of an answer, if it did."""
        return None if self._reader.output_estimate else self._reader.error

    def response_id(self) -> str | None:
        """The id that the first event gives the response."""
        found = _ID.search(self.content)
        return found[1].decode() if found else None
