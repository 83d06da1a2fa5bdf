"""A stream cut into its JSON documents or protobuf messages, without holding more than one at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any, Final, NamedTuple

from reknit.evidence.files import node_objects

MAX_DOCUMENT: Final = 2**30  # characters or bytes, unpacked
END_OF_LIST: Final = object()
_CHUNK: Final = 2**20
# Files that were joined keep their byte order marks, and some exporters escape their line ends.
_BLANK: Final = re.compile(r"(?:[\s\ufeff]+|\\[rn])*+")
_LIST_OF_OBJECTS: Final = re.compile(r'\[\s*\{\s*"')
_PART_OF_A_WORD: Final = re.compile(r"(t|tr|tru|f|fa|fal|fals|n|nu|nul|[-.])?")
_DECODE: Final = json.JSONDecoder().raw_decode
_CUT_SHORT: Final = "the file ends in the middle of this record; it is cut short, or still being written"


class FramingError(Exception):
    """A place in a file that cannot be read, and the cause."""

    def __init__(self, place: str, cause: str, text: str = "") -> None:
        super().__init__(f"{place}: {cause}")
        self.text = text  # what stands there


class JsonDocument(NamedTuple):
    """One JSON document of a stream, or one item of its outermost list, with the line on which it begins."""

    line: int
    value: Any  # or END_OF_LIST; or, for a line that is not JSON, a FramingError that the caller may pass over


class JsonStream:
    """The documents of a text: JSON Lines, one document, or several printed one after another.

    A list of objects comes item by item, so that it need not fit in memory.
    """

    def __init__(self, stream: IO[str], text: str = "") -> None:
        self._stream = stream
        self._text = text
        self._at = 0
        self._line = 1
        self._counted = 0  # the place up to which lines have been counted
        self._column = 0  # of the text's first character, from 0

    def __iter__(self) -> Iterator[JsonDocument]:
        while self._next_character():
            if _LIST_OF_OBJECTS.match(self._text, self._at):
                yield from self._items()
            else:
                yield JsonDocument(self._line, self._value())

    def _items(self) -> Iterator[JsonDocument]:
        self._at += 1
        while (character := self._next_character()) != "]":
            if not character:
                raise FramingError(f"line {self._line}", _CUT_SHORT)
            if character == ",":
                self._at += 1
                continue
            value = self._value()
            if isinstance(value, FramingError):
                raise value
            yield JsonDocument(self._line, value)
        self._at += 1
        yield JsonDocument(self._line, END_OF_LIST)

    def _next_character(self) -> str:
        """Move to the next character that is not blank, and give it; or nothing at the end."""
        while True:
            self._at = _BLANK.match(self._text, self._at).end()  # type: ignore[union-attr]  # it may match nothing
            self._line += self._text.count("\n", self._counted, self._at)
            self._counted = self._at
            if len(self._text) - self._at > 1 or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _read_more(self) -> bool:
        kept = len(self._text) - self._at
        _check_size(kept, f"line {self._line}")
        more = self._stream.read(min(max(_CHUNK, 3 * kept), MAX_DOCUMENT + 1 - kept))
        if more:
            self._column = self._column_at(self._at) - 1
            self._text = self._text[self._at :] + more
            self._at = 0
            self._counted = 0
        return bool(more)

    def _column_at(self, place: int) -> int:
        start = self._text.rfind("\n", 0, place)
        return place - start + (self._column if start < 0 else 0)

    def _value(self) -> Any:
        while True:
            wrong = self._at
            cause = "expecting { or ["
            try:
                if self._text[self._at] in "{[":
                    value, self._at = _DECODE(self._text, self._at)
                    return value
            except json.JSONDecodeError as error:
                wrong = error.pos
                cause = error.msg.removesuffix(" at").lower()
            except RecursionError:
                raise FramingError(f"line {self._line}", "it is nested too deeply") from None
            except ValueError:
                raise FramingError(f"line {self._line}", "a number has too many digits") from None
            # No JSON token spans lines, so a document is only known to be wrong once that line is whole.
            if self._text.find("\n", wrong) >= 0 or not self._read_more():
                return self._not_json(wrong, cause)

    def _not_json(self, wrong: int, cause: str) -> Any:
        if node_objects.START.match(self._text, self._at):
            return self._node_object()
        text = self._text
        start = self._at
        end = text.find("\n", start) + 1 or len(text)
        if (wrong > start and _PART_OF_A_WORD.fullmatch(text, wrong)) or cause.startswith("unterminated"):
            raise FramingError(f"line {self._line}", _CUT_SHORT, text[start:])
        place = f"line {self._line + text.count(chr(10), start, wrong)}, column {self._column_at(wrong)}"
        error = FramingError(place, f"this is not JSON ({cause})", text[start : max(end, wrong)])
        if wrong >= end:
            raise error
        self._at = end - 2 if text.endswith("{\n", start + 1, end) else end  # a span may be printed after other output
        return error

    def _node_object(self) -> Any:
        while (end := self._text.find("\n}", self._at)) < 0:
            if not self._read_more():
                raise FramingError(f"line {self._line}", _CUT_SHORT, self._text[self._at :])
        printed = self._text[self._at : end + 2]
        self._at = end + 2
        try:
            return node_objects.parse(printed)
        except (ValueError, RecursionError):
            return FramingError(f"line {self._line}", "this is neither JSON nor a span as Node.js prints it", printed)


def framed_messages(stream: IO[bytes]) -> Iterator[tuple[str, bytes]]:
    """The messages that the Collector's file exporter writes, each after four bytes that give its length."""
    offset = 0
    while prefix := stream.read(4):
        size = int.from_bytes(prefix) if len(prefix) == 4 else 1
        yield f"byte {offset}", _exactly(stream, size, f"byte {offset}")
        offset += 4 + size


def bare_messages(stream: IO[bytes]) -> Iterator[tuple[str, bytes]]:
    """The resources of an export request, or of several joined. Each is a whole request too."""
    offset = 0
    while head := stream.read(1):
        place = f"byte {offset}"
        size = 0
        if head != b"\n":
            raise FramingError(place, "this is not OTLP protobuf")
        for shift in range(0, 42, 7):
            head += _exactly(stream, 1, place)
            size |= (head[-1] & 0x7F) << shift
            if head[-1] < 0x80:
                break
        yield place, head + _exactly(stream, size, place)
        offset += len(head) + size


def _exactly(stream: IO[bytes], size: int, place: str) -> bytes:
    _check_size(size, place)
    if len(found := stream.read(size)) < size:
        raise FramingError(place, _CUT_SHORT)
    return found


def _check_size(size: int, place: str) -> None:
    if size > MAX_DOCUMENT:
        raise FramingError(place, f"one record may take {MAX_DOCUMENT >> 20} MB; export it in batches, one a line")
