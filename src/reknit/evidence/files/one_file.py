"""One file: unpacking it, handing each document to the reader that claims it, and saying where it is broken."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any, Final

import msgspec

from reknit.evidence.files import framing, tables, unread
from reknit.evidence.files.base import FileReader, Json, Place
from reknit.evidence.files.framing import FramingError, JsonDocument
from reknit.evidence.files.readers import otlp
from reknit.protocol.records import Log, Span

_HEAD: Final = 512
_START: Final = 2**16  # characters in which a table's header is sought
_BINARY: Final = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_PACKED: Final = {b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip", b"BZh": "bzip2", b"\xfd7zX": "xz"}
_WRAPPERS: Final = (
    *("data", "result", "results", "rows", "trace", "traces", "spans", "runs", "items", "events", "logs"),
    *("record", "request", "body"),
)
_DEEPEST: Final = 10


class Unreadable(Exception):
    """A file that cannot be read. The message names the file, the place and the cause."""


class NoCalls(Unreadable):
    """A file of no known format, in which nothing looks like a call."""


class FileReading:
    """The reading of one file."""

    def __init__(self, path: Path, readers: Sequence[FileReader], *, is_forced: bool) -> None:
        self.printed_lines = 0  # that the program printed among its spans
        self._path = path
        self._readers = readers
        self._tests = [(reader.accepts if is_forced else reader.claims, reader) for reader in readers]
        self._expected = f"the format {readers[0].name}" if is_forced else "a format that Reknit reads"
        self._line = 0
        self._claimants: list[FileReader] = []
        # Of what no reader claimed. Whether that may be passed over depends on who claims the rest.
        self._first_document: FramingError | None = None
        self._first_text: FramingError | None = None
        self._first_call: FramingError | None = None
        self._other_documents = 0

    def records(self, progress: Callable[[int], None]) -> Iterator[Span | Log]:
        """The file's spans and log records. `progress` is told how many of its bytes have been read."""
        try:
            with self._path.open("rb") as file:
                counted = io.BufferedReader(_Counting(file, progress), _START)
                packed = counted.peek(2).startswith(b"\x1f\x8b")
                yield from self._read(io.BufferedReader(gzip.GzipFile(fileobj=counted)) if packed else counted)
        except FramingError as error:
            raise Unreadable(f"{self._path}, {error}.") from None
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise Unreadable(f"{self._path}: its gzip data is damaged or cut short ({error}).") from None
        except OSError as error:
            raise Unreadable(f"{self._path}: {error.strerror or error}.") from None

    def _read(self, stream: "io.BufferedReader[Any]") -> Iterator[Span | Log]:
        head = stream.peek(_HEAD)[:_HEAD]
        for magic, packing in _PACKED.items():
            if head.startswith(magic) or (head.startswith(b"\0") and head[4:].startswith(magic)):
                raise FramingError("byte 0", f"it is packed with {packing}; give it unpacked, or gzipped")
        if head.startswith(b"PAR1"):
            raise FramingError("byte 0", "it is Parquet; save it as JSON Lines or CSV")
        if head[4:5] == b"\n" and head[0] < 9:
            return self._protobuf(framing.framed_messages(stream))
        if head.startswith(b"\n") and _BINARY.search(head):
            return self._protobuf(framing.bare_messages(stream))
        encoding = json.detect_encoding(head)
        if encoding == "utf-8" and b"\0\0" in head and not head.lstrip().startswith((b"{", b"[")):
            raise NoCalls(f"{self._path}, byte 0: it is neither text nor OTLP protobuf.")
        # A byte that is not text can only be in a prompt or a result, where it changes no count.
        return self._text(io.TextIOWrapper(stream, encoding, errors="backslashreplace"))

    def _protobuf(self, messages: Iterator[tuple[str, bytes]]) -> Iterator[Span]:
        if not any(isinstance(reader, otlp.Otlp) for reader in self._readers):
            raise FramingError("byte 0", f"expected {self._expected}, but found OTLP protobuf")
        for place, message in messages:
            try:
                yield from otlp.read_protobuf(message)
            except ValueError as error:
                raise FramingError(place, str(error)) from None

    def _text(self, stream: IO[str]) -> Iterator[Span | Log]:
        start = stream.read(_START)
        header = tables.find_header(start, self._readers)
        if header:
            documents = tables.rows(chain(io.StringIO(start + stream.readline()), stream), header)
        else:
            documents = iter(framing.JsonStream(stream, start))
        try:
            yield from self._documents(documents)
        except FramingError as error:
            if self._claimants or header or not error.text or unread.names_calls(error.text):
                raise
            self._pass_over_text(error)
        self._check_passed_over()
        if not self._claimants:
            errors = (self._first_document, self._first_text, "line 1: the file is empty")
            raise NoCalls(f"{self._path}, {next(filter(None, errors))}.")
        self.printed_lines += self._other_documents * any(reader.has_other_text for reader in self._claimants)

    def _documents(self, documents: Iterator[JsonDocument]) -> Iterator[Span | Log]:
        try:
            for self._line, value in documents:
                if value is framing.END_OF_LIST:
                    yield from self._end_list()
                elif isinstance(value, FramingError):
                    self._pass_over_text(value)
                else:
                    yield from self._within(value, 0, {})
                if self._claimants and (self._first_document or self._first_text):
                    self._check_passed_over()
            yield from self._end_list()
        except (ValueError, msgspec.ValidationError) as error:
            raise FramingError(f"line {self._line}", str(error)[:300]) from None
        except RecursionError:
            raise FramingError(f"line {self._line}", "it is nested too deeply") from None

    def _end_list(self) -> Iterator[Span | Log]:
        for reader in self._claimants:
            yield from reader.end_list()

    def _within(self, value: Any, depth: int, outer: Json) -> Iterator[Span | Log]:
        if isinstance(value, list) and depth < _DEEPEST:
            for item in value:
                yield from self._within(item, depth + 1, {})
            yield from self._end_list()
        elif not isinstance(value, dict):
            self._pass_over_document(value)
        elif reader := self._claimant(value):
            yield from reader.read(value, Place(self._path, self._line, outer))
        elif depth < _DEEPEST and (keys := _wrapping_keys(value)):
            for key in keys:
                yield from self._within(value[key], depth + 1, value)
        else:
            self._pass_over_document(value)

    def _claimant(self, document: Json) -> FileReader | None:
        for claims, reader in self._tests:
            if claims(document):
                if reader not in self._claimants:
                    self._claimants.append(reader)
                    if not reader.is_general:  # it will most likely claim the next one too
                        self._tests.insert(0, (claims, reader))
                return reader
        return None

    def _pass_over_document(self, value: Any) -> None:
        found = f"an object with the keys {str(list(value)[:6])[:200]}" if isinstance(value, dict) else "no object"
        error = FramingError(f"line {self._line}", f"expected {self._expected}, but found {found}")
        self._other_documents += 1
        self._first_document = self._first_document or error
        if unread.holds_calls(value):
            if unread.names_span(json.dumps(value)):
                raise error
            self._first_call = self._first_call or error

    def _pass_over_text(self, error: FramingError) -> None:
        self.printed_lines += 1
        self._first_text = self._first_text or error
        if error.text.startswith(("{", "[")) and unread.names_calls(error.text):
            self._first_call = self._first_call or error
        if unread.names_span(error.text):
            error.text = ""  # it may not be passed over
            raise error

    def _check_passed_over(self) -> None:
        """Refuse what was passed over, unless the file's own format has room for it."""
        if self._claimants and all(reader.has_other_text for reader in self._claimants):
            return
        errors = [self._first_call]
        if self._claimants:
            errors.append(self._first_text)
        if not all(reader.has_other_documents for reader in self._claimants):
            errors.append(self._first_document)
        for error in filter(None, errors):
            raise error


def _wrapping_keys(document: Json) -> list[str]:
    """The members that may hold what a reader would claim: all of them that hold calls, or else the first."""
    keys = [key for key in _WRAPPERS if isinstance(document.get(key), dict | list)]
    if not keys:
        return []
    beside = [key for key, value in document.items() if key != keys[0] and unread.holds_calls(value)]
    beside = [key for key in beside if key in keys or isinstance(document[key], list)]
    return [keys[0], *beside] if not beside or unread.holds_calls(document[keys[0]]) else beside


class _Counting(io.RawIOBase):
    """Counts what is read, since a pipe cannot tell its position."""

    def __init__(self, file: io.BufferedIOBase, progress: Callable[[int], None]) -> None:
        self._file = file
        self._progress = progress
        self._done = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._file.readinto(buffer)
        self._done += size
        self._progress(self._done)
        return size
