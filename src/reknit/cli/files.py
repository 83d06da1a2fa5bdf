"""The arguments of the commands that read files, and their reading."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final

import typer

from reknit.cli.common import fail, plain

if TYPE_CHECKING:
    from reknit.protocol.records import Log, Span

FileFormat = Annotated[
    str | None,
    typer.Option("--format", metavar="NAME", help="Read every file as this.", show_default="told from the content"),
]

_LONG: Final = 2_000_000  # bytes on disk, which take about a quarter of a second


def read_files(paths: Sequence[Path], format: str | None = None) -> Iterator["Span | Log"]:
    """The spans and logs of files and folders, with a progress bar on a terminal.

    An unreadable file ends the command.
    """
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    from reknit.evidence.files import Unreadable, read_records

    columns = ("Reading", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task("")
    on_terminal = sys.stderr.isatty()

    def advance(done: int, total: int) -> None:
        if on_terminal and total >= _LONG:
            bar.update(task, completed=done, total=total)
            bar.start()

    def note(words: str) -> None:
        print(plain(words), file=sys.stderr)  # the bar stands in for standard error while it shows

    try:
        try:
            yield from read_records(paths, format=format, progress=advance, note=note)
        finally:
            if bar.live.is_started:
                bar.stop()
    except Unreadable as error:
        fail(plain(error))
