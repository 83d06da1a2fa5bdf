"""From a file to its records: unpacking, telling the format, and saying where it is broken."""

import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Final

import msgspec

from reknit.evidence.files import exports, framing, transcripts
from reknit.evidence.files.framing import FramingError
from reknit.evidence.otlp import decoding
from reknit.protocol.records import Log, Span

_HEAD: Final = 512
_BINARY: Final = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_PACKED: Final = {b"\x28\xb5\x2f\xfd": "zstd", b"PK\x03\x04": "zip", b"BZh": "bzip2", b"\xfd7zX": "xz"}
_WRAPPERS: Final = ("data", "result", "trace", "traces", "spans", "record", "request", "body")
_DEEPEST: Final = 6
_MAX_LEADING_LINES: Final = 10_000  # lines of other output before the first span
_KNOWN: Final = 'OTLP, a Jaeger, Tempo or Langfuse export, the Python SDK\'s console output, or {"messages": [...]}'


class Unreadable(Exception):
    """A file that cannot be read. The message names the file, the place and the cause."""


class _Unknown(ValueError):
    """JSON of no known format."""


def read_records(
    paths: Iterable[Path],
    *,
    format: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    note: Callable[[str], None] = lambda words: None,
) -> Iterator[Span | Log]:
    """The spans and log records of files and folders, in the files' order and not yet translated."""
    if format is not None:
        raise Unreadable(f"There is no format called {format!r}.")
    files = [file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    sizes = {file: file.stat().st_size if file.is_file() else 0 for file in files if not file.is_dir()}
    total = sum(sizes.values())
    reader = Reader()
    before = 0

    def advance(done: int) -> None:
        progress(before + done, total)

    for file, size in sizes.items():
        yield from reader.records(file, advance)
        before += size
        if reader.skipped:
            note(f"{file}: passed over {reader.skipped} lines of other output.")


class Reader:
    """Reads files one after another."""

    def __init__(self) -> None:
        self._transcripts = Counter[bytes]()
        self.skipped = 0  # lines that a program printed among the last file's spans

    def records(self, path: Path, progress: Callable[[int], None] = lambda done: None) -> Iterator[Span | Log]:
        """The spans and log records of a file.

        In the file's order, and not yet translated. `progress` is told how many of its bytes have been read.
        """
        self._name = path.name.partition(".")[0]
        self._line = 0
        self.skipped = 0
        self._printed = False  # it holds the SDK's console output
        self._exported = False  # it holds any other format
        try:
            with path.open("rb") as file:
                counted = io.BufferedReader(_Counting(file, progress))
                packed = counted.peek(2).startswith(b"\x1f\x8b")
                yield from self._read(io.BufferedReader(gzip.GzipFile(fileobj=counted)) if packed else counted)
        except FramingError as error:
            raise Unreadable(f"{path}, {error}.") from None
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise Unreadable(f"{path}: its gzip data is damaged or cut short ({error}).") from None
        except OSError as error:
            raise Unreadable(f"{path}: {error.strerror or error}.") from None

    def _read(self, stream: "io.BufferedReader[Any]") -> Iterator[Span | Log]:
        head = stream.peek(_HEAD)[:_HEAD]
        for magic, packing in _PACKED.items():
            if head.startswith(magic) or (head.startswith(b"\0") and head[4:].startswith(magic)):
                raise FramingError("byte 0", f"it is packed with {packing}; give it unpacked, or gzipped")
        if head[4:5] == b"\n" and head[0] < 9:
            return _protobuf(framing.framed_messages(stream))
        if head.startswith(b"\n") and _BINARY.search(head):
            return _protobuf(framing.bare_messages(stream))
        # A byte that is not text can only be in a prompt or a result, where it changes no count.
        return self._json(io.TextIOWrapper(stream, json.detect_encoding(head), errors="backslashreplace"))

    def _json(self, stream: IO[str]) -> Iterator[Span | Log]:
        first_error: FramingError | None = None
        for self._line, value in framing.documents(stream):
            try:
                if not isinstance(value, FramingError):
                    yield from self._within(value, 0, {})
            except _Unknown as error:
                value = FramingError(f"line {self._line}", str(error))
            except (ValueError, msgspec.ValidationError) as error:
                raise FramingError(f"line {self._line}", str(error)[:300]) from None
            except RecursionError:
                raise FramingError(f"line {self._line}", "it is nested too deeply") from None
            # Only the console's output is expected to be mixed with other text.
            if isinstance(value, FramingError):
                first_error = first_error or value
                self.skipped += 1
            if first_error and (self._exported or (self.skipped > _MAX_LEADING_LINES and not self._printed)):
                raise first_error
        if first_error and not self._printed:
            raise first_error
        if not self._line:
            raise FramingError("line 1", "the file is empty")

    def _within(self, value: Any, depth: int, outer: dict[str, Any]) -> Iterator[Span | Log]:
        if isinstance(value, list) and transcripts.are_messages(value):
            value = {"messages": value}
        if isinstance(value, list) and depth < _DEEPEST:
            for item in value:
                yield from self._within(item, depth + 1, {})
        elif not isinstance(value, dict):
            raise _Unknown(f"expected {_KNOWN}")
        elif exports.is_printed(value):
            self._printed = True
            yield from exports.printed(value)
        elif (found := exports.exported(value)) is not None:
            self._exported = True
            yield from found
        elif transcripts.is_transcript(value):
            self._exported = True
            yield from transcripts.read({**outer, **value}, self._name, self._line, self._transcripts)
        elif depth < _DEEPEST and (key := _wrapper_key(value)):
            yield from self._within(value[key], depth + 1, value)
        else:
            raise _Unknown(f"expected {_KNOWN}, but found an object with the keys {str(list(value)[:6])[:200]}")


def _wrapper_key(document: dict[str, Any]) -> str | None:
    return next((key for key in _WRAPPERS if isinstance(document.get(key), dict | list)), None)


def _protobuf(messages: Iterator[tuple[str, bytes]]) -> Iterator[Span]:
    for place, message in messages:
        try:
            yield from exports.whole(decoding.read_traces(message))
        except ValueError as error:
            raise FramingError(place, str(error)) from None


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
