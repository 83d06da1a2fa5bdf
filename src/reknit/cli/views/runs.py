"""Runs in the terminal."""

from collections.abc import Iterator
from typing import Final

from rich.text import Text

from reknit.cli.views.screen import Screen, ago, clock, moment, short, text
from reknit.common.figures import dollars, elapsed, level, number
from reknit.evidence.attributes import REPEAT, amount, count
from reknit.evidence.protocol import RunDetail
from reknit.explain.walk import walk
from reknit.presentation.runs import run_cost, run_status
from reknit.protocol import names, plan_names
from reknit.protocol.records import Attributes, RunSummary, Scope, Span

_STYLES: Final = {
    "ok": "green",
    "failed": "red",
    "stopped": "yellow",
    "running": "dim",
    "paused": "dim",
    "lost": "yellow",
}
_DEEPEST: Final = 20  # levels that are indented
_LONGEST: Final = 300  # characters of a message; --json has all


def show_runs(runs: list[RunSummary]) -> None:
    """Print a table of runs."""
    if not runs:
        Screen().line("No runs. `reknit status` says whether telemetry is arriving.")
        return
    Screen().table(
        ("ID", "Started?", "Service?", "Name", "Status", ">Time?", ">Tokens?", ">Calls?", ">Tools?", ">Cost"),
        (
            (
                run.id,
                ago(run.started_at),
                Scope(run.service, run.environment),
                run.name,
                _status(run),
                elapsed(run.duration),
                number(run.input_tokens + run.output_tokens),
                run.model_calls,
                run.tool_calls,
                run_cost(run),
            )
            for run in runs
        ),
    )


def show_run(detail: RunDetail) -> None:
    """Print a run with its tree of spans and its logs."""
    screen = Screen()
    run = detail.run
    screen.line(text(run.name, "bold"), f" in {Scope(run.service, run.environment)}: ", _status(run))
    screen.line()
    facts = {
        "Run": run.id,
        "Trace": run.trace_url or run.trace_id,
        "Session": run.session,
        "Started": f"{moment(run.started_at)}, and took {elapsed(run.duration)}",
        "Calls": f"{run.model_calls} to models, {run.tool_calls} to tools",
        "Tokens": f"{run.input_tokens:,} in, {run.output_tokens:,} out",
        "Cost": run_cost(run),
    }
    screen.notes((name, fact) for name, fact in facts.items() if fact)

    screen.heading("Spans")
    spans = {span.span_id: span for span in detail.spans}
    outline = walk({span_id: span.parent_id for span_id, span in spans.items()})
    screen.lines(_span_line(spans[span_id], depth) for span_id, _, depth in outline)

    if detail.logs:
        screen.heading("Logs")
        screen.lines(
            ((f"{clock(log.time)}  {level(log.severity):<8}", "dim"), (short(log.body, _LONGEST), ""))
            for log in detail.logs
        )


def _span_line(span: Span, depth: int) -> Iterator[tuple[str, str]]:
    yield f"{elapsed(span.duration):>8}  {'  ' * min(depth, _DEEPEST)}{short(span.name, _LONGEST)}", ""
    yield "".join(f"  {note}" for note in _notes(span)), "dim"
    if span.error:
        yield f"  failed: {short(span.message or 'no message', _LONGEST)}", "red"


def _notes(span: Span) -> Iterator[str]:
    found = span.attributes
    if REPEAT in found:
        yield "counted in another span"
    elif found.get(names.KIND) == names.MODEL_CALL and names.INPUT_TOKENS in found:
        yield f"{count(found[names.INPUT_TOKENS]):,} in, {count(found.get(names.OUTPUT_TOKENS)):,} out"
        yield dollars(amount(found.get(names.COST))) + (" (estimated)" if found.get(names.ESTIMATED) else "")
    elif found.get(names.KIND) == names.SCORE:
        yield f"{found.get(names.SCORE_NAME)} = {found.get(names.SCORE_VALUE)}"
    if names.JUDGE_MODEL in found:
        yield f"judged by {found[names.JUDGE_MODEL]} for {dollars(amount(found.get(names.JUDGE_COST)))}"
    yield from _plan_notes(found)
    if names.RUN_STOPPED in found:
        yield f"stopped: {found[names.RUN_STOPPED]}"
    for event in span.events:
        if event.name == names.CURED_EVENT:
            yield f"cured: {event.attributes.get(names.CHANGE)}"


def _plan_notes(found: Attributes) -> Iterator[str]:
    if plan_names.CHECKPOINT_ID in found:
        yield f"{found.get(plan_names.CHECKPOINT_LABEL)} ({found[plan_names.CHECKPOINT_ID]})"
        yield f"{dollars(amount(found.get(plan_names.CHECKPOINT_SPEND)))} spent"
    if plan_names.ACTION in found:
        broken = f" for {found[plan_names.RULES]}" if plan_names.RULES in found else ""
        yield f"score {found.get(plan_names.SCORE)}{broken}: {found[plan_names.ACTION]}"
    for key in (plan_names.SENTENCE, plan_names.INSIGHT, plan_names.APPROVAL_ID, plan_names.APPROVAL_STATE):
        if key in found:
            yield short(str(found[key]), _LONGEST)
    if found.get(plan_names.REPLAYED):
        yield "made earlier, and not repeated"
    if found.get(plan_names.RECOVERED):
        yield "recovered within its plan"
    elif found.get(names.RUN_DRIFTED):
        yield "left its plan"


def _status(run: RunSummary) -> Text:
    return text(run_status(run), _STYLES[run_status(run)])
