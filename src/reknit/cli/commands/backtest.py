"""`reknit backtest`"""

from pathlib import Path
from typing import Annotated

import typer

from reknit.cli.common import AsJson, Url, fail, print_record
from reknit.cli.files import FileFormat
from reknit.cli.progress import progress_bar
from reknit.cli.recordings import Files, Since, recorded


def backtest(
    files: Files = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The configuration.", show_default="reknit.yaml, if present")
    ] = None,
    format: FileFormat = None,
    since: Since = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Incidents to show; --json has all.")] = 20,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List the incidents, pages and cures that a configuration would have given on recorded telemetry."""
    from reknit.backtest.replay import Replay
    from reknit.config.load import DEFAULT_FILE, ConfigError, load_config

    path = config or (DEFAULT_FILE if DEFAULT_FILE.exists() else None)
    try:
        settings = load_config(path)
    except ConfigError as error:
        fail(error)
    with (
        recorded(files, format, since, url, settings, keeps_runs=False) as recording,
        progress_bar("Replaying") as progress,
    ):
        if not (recording.spans or recording.logs):
            fail("These transcripts have no times, so they cannot be replayed. `reknit scan` reports on them.")
        report = Replay(recording, settings, progress).run()
    if as_json:
        print_record(report)
    else:
        from reknit.cli.views.backtest import show_backtest

        show_backtest(report, str(path or "the default configuration"), limit)
