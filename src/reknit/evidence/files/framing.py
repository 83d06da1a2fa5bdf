"""A stream cut into its JSON documents or protobuf messages, without holding more than one at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any, Final, NamedTuple

MAX_DOCUMENT: Final = 2**30  # characters or bytes, unpacked
_CHUNK: Final = 2**20
_BLANK: Final = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte order marks
_DECODE: Final = json.JSONDecoder().raw_decode
_CUT_SHORT: Final = "the file ends in the middle of this record; it is cut short, or still being written"


class FramingError(Exception):
    """A place in a file that cannot be read, and the cause."""

    def __init__(self, place: str, cause: str) -> None:
        super().__init__(f"{place}: {cause}")


class JsonDocument(NamedTuple):
    """One JSON document of a stream, with the line on which it begins."""

    line: int
    value: Any  # or, for a line that is not JSON, a FramingError that the caller may pass over


def documents(stream: IO[str]) -> Iterator[JsonDocument]:
    """The documents of a stream: JSON Lines, one document, or several printed one after another."""
    text = ""
    at = 0
    line = 1
    counted = 0
    while True:
        at = _BLANK.match(text, at).end()  # type: ignore[union-attr]  # it matches the empty string
        line += text.count("\n", counted, at)
        counted = at
        if at == len(text):
            text = _whole_lines(stream, _CHUNK, line)
            at = 0
            counted = 0
            if not text:
                return
            continue
        try:
            if text[at] not in "{[":
                raise json.JSONDecodeError("Expecting { or [", text[at : at + 1], 0)
            value, at = _DECODE(text, at)
        except json.JSONDecodeError as error:
            wrong = error.pos if error.doc is text else at
            if wrong == len(text) and (more := _whole_lines(stream, max(_CHUNK, 3 * (len(text) - at)), line)):
                text = text[at:] + more
                at = 0
                counted = 0
                _check_size(len(text), f"line {line}")
                continue
            end = text.find("\n", at) + 1 or len(text)
            if wrong == len(text) or error.msg.startswith("Unterminated"):
                raise FramingError(f"line {line}", _CUT_SHORT) from None
            place = f"line {line + text.count(chr(10), at, wrong)}, column {wrong - text.rfind(chr(10), 0, wrong)}"
            value = FramingError(place, f"this is not JSON ({error.msg.removesuffix(' at').lower()})")
            if wrong >= end:
                raise value from None
            at = end - 2 if text.endswith("{\n", at + 1, end) else end  # a span may be printed after other output
        except (RecursionError, ValueError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else "a number has too many digits"
            raise FramingError(f"line {line}", cause) from None
        yield JsonDocument(line, value)


def _whole_lines(stream: IO[str], size: int, line: int) -> str:
    """No JSON token spans lines, so a document that fails exactly at the end of these is only incomplete."""
    text = stream.read(min(size, MAX_DOCUMENT))
    text += stream.readline(MAX_DOCUMENT + 1 - len(text))
    _check_size(len(text), f"line {line}")
    return text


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
