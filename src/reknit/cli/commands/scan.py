"""`reknit scan`"""

import gc
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final

import typer

from reknit.cli.common import AsJson, fail, plain

if TYPE_CHECKING:
    from reknit.protocol.records import Log, Span

_LONG: Final = 2_000_000  # bytes on disk, which take about a quarter of a second


def scan(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Traces or transcripts, gzipped or not.")],
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Rows in each table; --json has all.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Report runs, spend, failing tools and loops in files of traces or transcripts. Needs no server."""
    import msgspec

    from reknit.cli.views.scan import show_scan
    from reknit.explain import scan as scanning

    gc.disable()  # millions of objects and no cycles: the collector would only walk them again and again
    try:
        found = scanning.scan(read_files(files))
    finally:
        gc.freeze()
        gc.enable()
    if not found.runs:
        fail(f"There are no spans or transcripts in {', '.join(map(str, files))}.")
    if as_json:
        from reknit.common.time import rfc3339

        document = msgspec.to_builtins(found)
        for run in document["runs"]:
            run["started_at"] = rfc3339(run["started_at"])
            if not run.pop("timed"):
                run.update(started_at=None, duration=None)
        # Python indents slowly, and this may be tens of megabytes.
        typer.echo(json.dumps(document))
    else:
        show_scan(found, limit)


def read_files(files: list[Path]) -> Iterator["Span | Log"]:
    """The files' spans and logs, read with a progress bar on a terminal. An unreadable file ends the command."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    from reknit.evidence.files import Reader, Unreadable

    sizes = [file.stat().st_size if file.is_file() else 0 for file in files]
    quiet = not sys.stderr.isatty() or sum(sizes) < _LONG
    columns = ("Reading", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    try:
        with Progress(*columns, console=Console(stderr=True), transient=True, disable=quiet) as bar:
            task = bar.add_task("", total=sum(sizes))
            before = 0
            reader = Reader()

            def advance(done: int) -> None:
                if not quiet:
                    bar.update(task, completed=before + done)

            for file, size in zip(files, sizes, strict=True):
                yield from reader.records(file, advance)
                before += size
                if reader.skipped:
                    typer.echo(plain(f"{file}: passed over {reader.skipped} lines of other output."), err=True)
    except Unreadable as error:
        fail(error)
