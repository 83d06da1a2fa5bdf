"""The telemetry that `suggest` and `backtest` work on: from files, or else from the running supervisor."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final

import typer

from reknit.cli.common import connected, fail
from reknit.cli.files import read_files
from reknit.cli.progress import progress_bar

if TYPE_CHECKING:
    from reknit.backtest.recording import Recording
    from reknit.config.model import Config

_DEFAULT_SINCE: Final = "1d"

Files = Annotated[
    list[Path] | None,
    typer.Argument(metavar="[FILE]...", help="Traces or logs, or folders.", show_default="the supervisor's evidence"),
]
Since = Annotated[
    str | None,
    typer.Option(metavar="DURATION", help="How much of the supervisor's evidence.", show_default=_DEFAULT_SINCE),
]


@contextmanager
def recorded(
    files: Sequence[Path] | None,
    format: str | None,
    since: str | None,
    url: str | None,
    config: "Config",
    *,
    keeps_runs: bool,
) -> Iterator["Recording"]:
    """The recording that the arguments name. Whatever keeps it from being whole ends the command."""
    from reknit.backtest.recording import Recording, RecordingError

    if files and (since or url):
        raise typer.BadParameter("it is for the supervisor's evidence, so give no file.", param_hint="--since or --url")
    if format and not files:
        raise typer.BadParameter("it is for files, and none is given.", param_hint="--format")
    seconds = _seconds(since or _DEFAULT_SINCE)
    with ExitStack() as stack:
        if files:
            records = read_files(files, format)
            nothing = f"There are no spans or transcripts in {', '.join(map(str, files))}."
        else:
            api = stack.enter_context(connected(url))
            records = api.history(seconds, _own_modes(config))
            nothing = f"{api.url} has no telemetry of the last {since or _DEFAULT_SINCE}. Give files, or try --since."
        try:
            with progress_bar("Sorting") as progress:
                recording = Recording(
                    records, config.all_measures(), has_totals=not files, keeps_runs=keeps_runs, progress=progress
                )
            with closing(recording):
                if not (recording.spans or recording.logs or recording.untimed_runs):
                    fail(nothing)
                yield recording
        except RecordingError as error:
            fail(error)


def _seconds(duration: str) -> float:
    from reknit.config.units import seconds

    try:
        length = seconds(duration)
    except ValueError as error:
        raise typer.BadParameter(f"{error}.", param_hint="--since") from None
    if length <= 0:
        raise typer.BadParameter("it must be longer than nothing, such as 2h.", param_hint="--since")
    return length


def _own_modes(config: "Config") -> list[dict[str, object]]:
    """What the user's own modes look at, so that SigNoz is asked for it. Their cures, which may hold secrets, stay."""
    from reknit.protocol.records import Scope

    scopes = [None, *(Scope(name, service.environment or "") for name, service in config.services.items())]
    failures = (failure for scope in scopes for failure in config.rules(scope).failures.values() if failure.bad)
    return [one.model_dump(include={"signal", "events", "bad", "target"}, exclude_none=True) for one in failures]
