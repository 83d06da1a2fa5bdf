"""Read a streamed response from its bytes, keeping only what the bill and the signs need."""

import re
from abc import ABC, abstractmethod
from typing import Any, Final

from reknit.formats.answers import Answer
from reknit.formats.usage import Usage

_EVENT_END: Final = re.compile(rb"\r?\n\r?\n")


class StreamReader(ABC):
    """Follows one response's bytes, however they are split."""

    model: str | None = None  # the one that answered
    error: Any = None  # one that the provider reported inside the stream
    complete = False  # the provider has said that the answer is over
    over = False  # and nothing more will come, not even the usage
    answer: Answer | None = None  # as far as it has come
    output_estimate = 0  # the tokens seen so far

    @abstractmethod
    def feed(self, chunk: bytes) -> None:
        """Read the next bytes."""

    @abstractmethod
    def close(self) -> Usage | None:
        """Read what is left, and return the usage if the provider reported it."""

    def event_end(self, content: bytearray, start: int) -> int | None:
        """Where the first event that ends after `start` does so; None if none does."""
        found = _EVENT_END.search(content, max(start - 3, 0))
        return found.end() if found else None

    def without_usage(self, event: bytes) -> bytes:
        """One whole event as it would have come had the guard not asked for the usage."""
        return event


def as_event(document: bytes) -> bytes:
    """A JSON document as one server-sent event. Its line breaks can only be blank space."""
    return b"data:" + document.replace(b"\n", b" ") + b"\n\n"


class ServerSentEvents:
    """Splits the bytes of a `text/event-stream` into the contents of its `data:` lines."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, chunk: bytes) -> list[bytearray]:
        """The data of the lines that this chunk completes."""
        self._unread += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._unread = self._unread.split(b"\n")
        return [line[5:] for line in lines if line.startswith(b"data:")]

    def close(self) -> list[bytearray]:
        """The data of a last line that has no end."""
        return self.feed(b"\n")
