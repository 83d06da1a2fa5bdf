"""`reknit scan`"""

import gc
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final

import typer

from reknit.cli.common import AsJson, fail, plain
from reknit.cli.files import FileFormat, read_files

if TYPE_CHECKING:
    from reknit.explain.gate.decision import GateDecision
    from reknit.explain.gate.limits import GateLimit
    from reknit.explain.gate.metrics import GatedRun
    from reknit.explain.scan import Scan

_EXIT_STATUS: Final = {"passed": 0, "failed": 3, "unknown": 4}  # 1 is an unreadable file, and 2 a wrong option
_FAIL_ON: Final = "Exit with 3 over a limit, as in errors=5%, loops, bad_answers=2 or cost=2.50; with 4 if unknown."
_AGAINST: Final = "Exit with 3 if worse, beyond chance, than this file, folder or saved --json."


def scan(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Traces, logs or transcripts, or folders.")],
    format: FileFormat = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Rows in each table; --json has all.")] = 10,
    fail_on: Annotated[list[str] | None, typer.Option(metavar="NAME[=LIMIT]", help=_FAIL_ON)] = None,
    against: Annotated[list[Path] | None, typer.Option(metavar="BASELINE", help=_AGAINST)] = None,
    as_json: AsJson = False,
) -> None:
    """Report runs, spend, failing tools and loops in files of traces or transcripts. Needs no server."""
    from reknit.cli.views.scan import show_scan

    limits = _limits(fail_on) if fail_on else []
    baseline = _baseline(against, format) if against else None
    found = _scan(files, format)
    decision = None
    if limits or baseline is not None:
        from reknit.explain.gate.decision import decide, gated_runs

        decision = decide(gated_runs(found), limits, baseline)
    if as_json:
        _print_json(found, decision)
    else:
        show_scan(found, limit)
    if decision is None:
        return
    if not as_json:
        from reknit.cli.views.gate import show_gate

        show_gate(decision)
    raise typer.Exit(_EXIT_STATUS[decision.result])


def _scan(files: Sequence[Path], format: str | None) -> "Scan":
    from reknit.explain import scan as scanning

    gc.disable()  # millions of objects and no cycles: the collector would only walk them again and again
    try:
        found = scanning.scan(read_files(files, format))
    finally:
        gc.freeze()
        gc.enable()
    if not found.runs:
        fail(plain(f"There are no spans or transcripts in {', '.join(map(str, files))}."))
    return found


def _limits(written: Sequence[str]) -> list["GateLimit"]:
    from reknit.explain.gate.limits import parse_limits

    try:
        return parse_limits(written)
    except ValueError as error:
        raise typer.BadParameter(plain(error), param_hint="--fail-on") from None


def _baseline(paths: Sequence[Path], format: str | None) -> list["GatedRun"]:
    from reknit.explain.gate.decision import gated_runs, saved_runs

    try:
        saved = {path: saved_runs(path) for path in paths}
    except ValueError as error:
        fail(plain(error))
    runs = [run for found in saved.values() for run in found or ()]
    recorded = [path for path, found in saved.items() if found is None]
    return runs + gated_runs(_scan(recorded, format)) if recorded else runs


def _print_json(found: "Scan", decision: "GateDecision | None") -> None:
    import msgspec

    from reknit.common.time import rfc3339

    document = msgspec.to_builtins(found)
    for run in document["runs"]:
        run["started_at"] = rfc3339(run["started_at"])
        if not run.pop("timed"):
            run.update(started_at=None, duration=None)
    if decision:
        document["gate"] = msgspec.to_builtins(decision)
    # Python indents slowly, and this may be tens of megabytes.
    typer.echo(json.dumps(document))
