"""From files and folders to their records."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Final

from reknit.common.figures import counted
from reknit.evidence.files.base import FileReader
from reknit.evidence.files.one_file import FileReading, NoCalls, Unreadable
from reknit.evidence.files.readers import READERS
from reknit.protocol.records import Log, Span

# What coding agents keep beside their logs. It may quote anything, or hold a second copy of the same calls.
_NOT_LOGS: Final = re.compile(
    r"\.git|node_modules|tool-results|tool-outputs|file-history|llm_completions|checkpoints|checkpoint-.*\.json"
    r"|.*\.(md|py|ya?ml|toml|html|patch|diff|pred|(debug|info|trace)\.log)"
)
_DIGITS: Final = re.compile(r"(\d+)", re.ASCII)


def read_records(
    paths: Iterable[Path],
    *,
    format: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    note: Callable[[str], None] = lambda words: None,
) -> Iterator[Span | Log]:
    """The spans and log records of files and folders, as they are read and not yet translated.

    Args:
        paths: Files and folders. A folder is read whole, less its files that hold no calls.
        format: The name of the reader for all of them. By default each document is told by its content.
        progress: Is told how many of all the bytes have been read.
        note: Is told what was passed over.

    Raises:
        Unreadable: If anything that holds calls cannot be read.
    """
    readers = _readers(format, note)
    passed_over: list[Path] = []
    files = _files(paths, passed_over)
    sizes = [os.path.getsize(file) if os.path.isfile(file) else 0 for file in files]
    total = sum(sizes)
    before = 0

    def advance(done: int) -> None:
        progress(before + done, total)

    for (file, is_named), size in zip(files.items(), sizes, strict=True):
        reading = FileReading(file, readers, is_forced=format is not None)
        try:
            yield from reading.records(advance)
        except NoCalls:
            if is_named:
                raise
            passed_over.append(file)
        else:
            if reading.printed_lines:
                note(f"{file}: passed over {counted(reading.printed_lines, 'line')} of other output.")
        before += size
    for reader in readers:
        yield from reader.end()
    if passed_over:
        note(f"Passed over {counted(len(passed_over), 'path')} with no traces or logs, such as {passed_over[0]}.")


def _readers(format: str | None, note: Callable[[str], None]) -> list[FileReader]:
    readers = [reader(note) for reader in READERS if format is None or reader.name == format.lower()]
    if not readers:
        known = ", ".join(sorted(reader.name for reader in READERS))
        raise Unreadable(f"There is no format called {format!r}. There are: {known}.")
    return readers


def _files(paths: Iterable[Path], passed_over: list[Path]) -> dict[Path, bool]:
    """Each file once, however many ways lead to it, and whether the user named it."""
    found: dict[str, tuple[Path, bool]] = {}
    for path in paths:
        if os.path.isdir(path):
            for file in _walk(path, set(), passed_over):
                found.setdefault(os.path.realpath(file), (file, False))
        else:
            found[os.path.realpath(path)] = (path, True)
    return dict(found.values())


def _walk(folder: Path, visited: set[str], passed_over: list[Path]) -> Iterator[Path]:
    if (real := os.path.realpath(folder)) in visited:
        return
    visited.add(real)
    try:
        entries = sorted(folder.iterdir(), key=_in_order_of_numbers)
    except OSError as error:
        raise Unreadable(f"{folder}: {error.strerror or error}.") from None
    passed_over += (entry for entry in entries if _NOT_LOGS.fullmatch(entry.name))
    entries = [entry for entry in entries if not _NOT_LOGS.fullmatch(entry.name)]
    yield from filter(os.path.isfile, entries)
    for entry in filter(os.path.isdir, entries):
        yield from _walk(entry, visited, passed_over)


def _in_order_of_numbers(path: Path) -> str:
    return _DIGITS.sub(lambda number: number[0].zfill(20), path.name)
