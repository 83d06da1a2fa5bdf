"""`reknit scan`"""

import gc
import json
from pathlib import Path
from typing import Annotated

import typer

from reknit.cli.common import AsJson, fail
from reknit.cli.files import FileFormat, read_files


def scan(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Traces, logs or transcripts, or folders.")],
    format: FileFormat = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Rows in each table; --json has all.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Report runs, spend, failing tools and loops in files of traces or transcripts. Needs no server."""
    import msgspec

    from reknit.cli.views.scan import show_scan
    from reknit.explain import scan as scanning

    gc.disable()  # millions of objects and no cycles: the collector would only walk them again and again
    try:
        found = scanning.scan(read_files(files, format))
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
