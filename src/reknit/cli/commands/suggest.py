"""`reknit suggest`"""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from reknit.cli.common import AsJson, Url, fail, plain, print_json
from reknit.cli.files import FileFormat
from reknit.cli.progress import progress_bar
from reknit.cli.recordings import Files, Since, recorded


def suggest(
    files: Files = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="A new file, or - for none.", show_default="reknit.yaml"),
    ] = None,
    format: FileFormat = None,
    since: Since = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Write and print a commented reknit.yaml that fits recorded telemetry. No file is ever overwritten."""
    from reknit.client.codec import to_json
    from reknit.config.load import DEFAULT_FILE
    from reknit.config.model import Config
    from reknit.suggest import document, suggestion

    only_print = output == Path("-")
    if output and not only_print and os.path.lexists(output):
        fail(plain(f"{output} exists, and nothing is overwritten. Give another name."))
    with (
        recorded(files, format, since, url, Config(), keeps_runs=True) as recording,
        progress_bar("Replaying") as progress,
    ):
        services = suggestion.suggest(recording, progress)
    if not services:
        fail("The telemetry has no model call or tool call, so there is nothing to suggest.")
    text = document.as_yaml(services)
    path = output or DEFAULT_FILE
    written = not only_print and _write_new(path, text)
    if as_json:
        print_json({"path": str(path) if written else None, "yaml": text, "services": to_json(services)})
    else:
        typer.echo(text, nl=False)
    if written:
        typer.echo(plain(f"Wrote {path}. Next, try it on the same telemetry with `reknit backtest`."), err=True)
    elif not only_print and not _is_standard_output(path):
        typer.echo(plain(f"{path} exists, and was left as it is. To save this, give --output FILE."), err=True)


def _write_new(path: Path, text: str) -> bool:
    """False if the file exists."""
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    except OSError as error:
        fail(plain(f"Cannot write {path}: {error.strerror}. Give --output FILE, or --output - to only print."))
    return True


def _is_standard_output(path: Path) -> bool:
    """As after `reknit suggest > reknit.yaml`."""
    with suppress(OSError):
        return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    return False
