"""The arguments of the commands that read files, and their reading."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from reknit.cli.common import fail, plain
from reknit.cli.progress import progress_bar

if TYPE_CHECKING:
    from reknit.protocol.records import Log, Span

FileFormat = Annotated[
    str | None,
    typer.Option("--format", metavar="NAME", help="Read every file as this.", show_default="told from the content"),
]


def read_files(paths: Sequence[Path], format: str | None = None) -> Iterator["Span | Log"]:
    """The spans and logs of files and folders, with a progress bar on a terminal.

    An unreadable file ends the command.
    """
    from reknit.evidence.files import Unreadable, read_records

    def note(words: str) -> None:
        print(plain(words), file=sys.stderr)  # the bar stands in for standard error while it shows

    try:
        with progress_bar("Reading", in_bytes=True) as advance:
            yield from read_records(paths, format=format, progress=advance, note=note)
    except Unreadable as error:
        fail(plain(error))
