"""A backtest in the terminal."""

from collections.abc import Iterator
from math import inf, isfinite
from typing import Final

from reknit.backtest.report import Backtest, WouldBeIncident
from reknit.cli.views.screen import Screen, moment, text
from reknit.common.figures import counted
from reknit.common.time import format_duration
from reknit.protocol.records import Scope

_MOST_LEARNING: Final = 4  # sentences
_CURE_STEPS: Final = {
    "applied": "Would apply {}.",
    "proposed": "Would propose {}, and wait for approval.",
    "needs_guard": "With the guard, its cure would be {}.",
}


def show_backtest(report: Backtest, configuration: str, limit: int) -> None:
    """Print what would have happened, with at most `limit` incidents."""
    screen = Screen()
    recorded = f"{counted(report.runs, 'run')} in {counted(report.spans, 'span')}"
    screen.line(f"Replayed {recorded}, over {format_duration(report.end - report.start)} from {moment(report.start)}.")
    applied = sum(cure.action == "applied" for cure in report.cures)
    proposed = sum(cure.action == "proposed" for cure in report.cures)
    outcome = f"{counted(len(report.incidents), 'incident')}, {counted(len(report.pages), 'page')}"
    cures = f", {counted(applied, 'cure')} applied and {proposed} proposed."
    screen.line(f"Under {configuration}: ", text(outcome, "bold"), cures)
    for incident in report.incidents[:limit]:
        target = f" on {incident.target}" if incident.target else ""
        screen.heading(f"{incident.id}. {Scope(incident.service, incident.environment)}: {incident.failure}{target}")
        events = sorted(_events(report, incident), key=lambda event: event[0])
        screen.notes(_timeline(events))
    if len(report.incidents) > limit:
        screen.heading(f"And {len(report.incidents) - limit} more; raise --limit, or use --json.")
    if report.learning:
        screen.heading("Still learning at the end")
        for sentence in report.learning[:_MOST_LEARNING]:
            screen.line(sentence)
        if len(report.learning) > _MOST_LEARNING:
            screen.line(f"And {len(report.learning) - _MOST_LEARNING} more; --json has all.")
    screen.line()
    for warning in report.warnings:
        screen.line(text("Warning: ", "yellow"), warning)
    for note in report.notes:
        screen.line(note)
    screen.line(text("Nothing was tried, so a backtest does not say whether a cure would have worked.", "dim"))


def _events(report: Backtest, incident: WouldBeIncident) -> Iterator[tuple[float, str]]:
    yield incident.onset, "The fault begins."
    yield incident.opened_at, f"Detected. {incident.summary}"
    if incident.diagnosis:
        yield incident.opened_at, incident.diagnosis
    if incident.symptoms:
        yield incident.opened_at, f"Symptoms: {', '.join(incident.symptoms)}."
    if incident.run_ids:
        yield incident.opened_at, f"Runs: {', '.join(run_id[:16] for run_id in incident.run_ids[-3:])}"
    for cure in report.cures:
        if cure.incident == incident.id:
            yield cure.at, _CURE_STEPS[cure.action].format(cure.description)
    if incident.paged_at is not None:
        yield incident.paged_at, f"Would page{f', since {incident.refusal}' if incident.refusal else ''}."
    relapses = f", after {counted(incident.relapses, 'relapse')}" if incident.relapses else ""
    if incident.recovered_at is not None:
        yield max(incident.recovered_at, incident.opened_at), f"The fault ends{relapses}."
    elif incident.closed_at is not None:
        yield incident.closed_at, f"Closed{relapses}, with no recovery measured."
    else:
        yield inf, f"No recovery is seen by the end of the recording{relapses}."


def _timeline(events: list[tuple[float, str]]) -> Iterator[tuple[str, str]]:
    """Each time is written once."""
    before = None
    for at, words in events:
        when = moment(at) if isfinite(at) else ""
        yield "" if when == before else when, words
        before = when
