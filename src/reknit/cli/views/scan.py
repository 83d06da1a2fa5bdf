"""A scan in the terminal."""

from collections.abc import Sequence

from reknit.cli.views.screen import Screen, short, text
from reknit.common.figures import counted, dollars, elapsed, percent
from reknit.explain.scan import LOOP, Scan, ScannedRun, ScanTotals


def show_scan(found: Scan, limit: int) -> None:
    """Print a scan, with at most `limit` rows in each table."""
    screen = Screen()
    total = found.total
    runs = found.runs

    def section(title: str, headers: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        if rows:
            screen.heading(title + (f" ({limit} of {len(rows):,})" if len(rows) > limit else ""))
            screen.table(headers, rows[:limit])

    failed = sum(run.status == "failed" for run in runs)
    screen.line(
        text(counted(len(runs), "run"), "bold"),
        f" in {counted(sum(run.spans for run in runs), 'span')}",
        f", {failed:,} failed" if failed else "",
        f": {_use(total)}.",
    )
    section(
        "Runs, the troubled and the costly first",
        ("ID", "Name", "Status", ">Time?", ">Calls?", ">Tools?", ">Tokens?", ">Cost"),
        [_row(run) for run in sorted(runs, key=_interest, reverse=True)],
    )
    section(
        "Spend",
        ("Model", ">Calls", ">Failed?", ">In?", ">Out?", ">Cost"),
        [
            (
                name,
                f"{use.model_calls:,}",
                use.failed_calls,
                _tokens(use.input_tokens, use),
                _tokens(use.output_tokens, use),
                use.cost,
            )
            for name, use in sorted(found.models.items(), key=lambda item: (-item[1].priced_usd, -item[1].model_calls))
        ],
    )
    errors = {one.target: one.detail for run in runs for one in run.findings if one.failure == "tool_errors"}
    section(
        "Failing tools",
        ("Tool", ">Calls", ">Failed", ">Share", "Last error?"),
        [
            (
                name,
                f"{use.tool_calls:,}",
                use.failed_calls,
                percent(use.failed_calls / use.tool_calls),
                short(errors[name], 70),
            )
            for name, use in sorted(found.tools.items(), key=lambda item: -item[1].failed_calls)
            if name in errors
        ],
    )
    loops = [_loop(run) for run in runs if _loops(run)]
    section(
        "Loops, and the tool call at which the guard acts", ("ID", "Tool", ">Nudge", ">Block", ">Stop", ">Of"), loops
    )

    screen.line()
    if found.saved.tool_calls:
        screen.line(f"With stop_loops=True, and every nudge ignored, the guard would have saved {_use(found.saved)}.")
    elif loops:
        screen.line("With stop_loops=True, the guard would have told the model, and refused no further call.")
    elif total.tool_calls > found.unrecorded_tool_calls:
        screen.line("No loops.")
    if overflows := sum(one.action == "trim" for run in runs for one in run.findings):
        screen.line(f"With trim_on_overflow=True, it would have trimmed and retried {counted(overflows, 'prompt')}.")
    if found.unrecorded_tool_calls:
        screen.line(
            f"No loop can be seen in {counted(found.unrecorded_tool_calls, 'tool call')} without recorded content."
        )
    if lacking := sum(run.faults.lacks_tool_calls for run in runs):
        screen.line(f"In {counted(lacking, 'run')} the model asked for tools, and no call of one was recorded.")
    if found.duplicate_spans:
        screen.line(f"Left out {counted(found.duplicate_spans, 'span')} that repeated an earlier one.")
    screen.line(text("For one run: reknit explain ID --file FILE", "dim"))


def _tokens(tokens: int, use: ScanTotals) -> str:
    if not use.uncounted_calls:
        return f"{tokens:,}"
    return f"{tokens:,}+" if tokens else "unknown"


def _loops(run: ScannedRun) -> bool:
    return any(one.failure == LOOP for one in run.findings)


def _interest(run: ScannedRun) -> tuple[bool, bool, bool, float, int]:
    return run.status in ("failed", "stopped"), _loops(run), bool(run.findings), run.cost_usd or 0, run.spans


def _row(run: ScannedRun) -> Sequence[object]:
    status: str = run.status
    if run.status == "running":
        status = "partial"
    elif run.status == "ok" and _loops(run):
        status = "looped"
    tokens = run.input_tokens + run.output_tokens
    time = elapsed(run.duration) if run.timed else None
    name = short(run.name, 30)
    return (
        run.id[:16],
        name,
        status,
        time,
        run.model_calls,
        run.tool_calls,
        f"{tokens:,}" if tokens else None,
        dollars(run.cost_usd),
    )


def _loop(run: ScannedRun) -> Sequence[object]:
    found = [one for one in run.findings if one.failure == LOOP]
    first = {one.action: one.step for one in reversed(found)}
    return run.id[:16], found[-1].target, *map(first.get, ("nudge", "block", "stop")), run.tool_calls


def _use(use: ScanTotals) -> str:
    calls = f"{counted(use.model_calls, 'model call')}, {counted(use.tool_calls, 'tool call')}"
    tokens = use.input_tokens + use.output_tokens
    if not tokens and not use.priced_usd:
        return f"{calls} (no usage was recorded)" if use.model_calls else calls
    return f"{calls}, {'at least ' if use.uncounted_calls else ''}{tokens:,} tokens, cost {use.cost}"
