"""Rollouts, for people."""

from typing import Final

from rich.text import Text

from reknit.cli.views.screen import Screen, ago, moment, text, time_left
from reknit.common.figures import number, percent
from reknit.common.time import format_duration
from reknit.presentation import rollout_status as shown
from reknit.store.rollouts import Rollout

_STYLES: Final = {"good": "green", "bad": "red", "warn": "yellow", "busy": "cyan", "plain": ""}


def show_rollouts(rollouts: list[Rollout]) -> None:
    """Print one line for each rollout."""
    screen = Screen()
    if not rollouts:
        screen.line("There are no rollouts. Start one with: reknit rollouts start --service NAME --model OLD=NEW")
        return
    rows = (
        (
            one.id,
            one.scope,
            one.change.description,
            _status(one),
            None if one.state == "ended" else percent(one.share),
            number(one.new_runs + one.control_runs),
            one.seconds_left and f"about {format_duration(one.seconds_left)}",
            ago(one.started_at),
            one.by,
        )
        for one in rollouts
    )
    screen.table(("ID", "Service", "Change", "Status", ">Share", ">Runs?", ">To go?", ">Started?", "By?"), rows)


def show_start(rollout: Rollout, *, dry_run: bool) -> None:
    """Print what has begun, or would, and how long it will take."""
    screen = Screen()
    where = f"on {percent(rollout.share)} of sessions" if rollout.randomised else "beside the other releases"
    what = f"{rollout.change.description} in {rollout.scope}, {where}"
    screen.line(f"Would try {what}." if dry_run else f"Rollout {rollout.id}: {what}.")
    is_waiting = not rollout.randomised and not rollout.share
    for sentence in (rollout.reason if is_waiting or rollout.verdict else None, shown.time_needed(rollout)):
        if sentence:
            screen.line(sentence)
    for note in rollout.notes:
        screen.line(note)
    if not dry_run:
        screen.line(f"See: reknit rollouts {rollout.id}")


def show_rollout(rollout: Rollout) -> None:
    """Print a rollout's verdict, each outcome on both sides, and its history."""
    screen = Screen()
    screen.line(text(f"{rollout.change.description} in {rollout.scope}", "bold"), "  ", _status(rollout))
    screen.line(rollout.reason)
    screen.line()
    rows = (
        (
            outcome.name,
            shown.outcome_value(outcome.new, outcome.unit),
            shown.outcome_value(outcome.control, outcome.unit),
            shown.outcome_difference(outcome),
            shown.outcome_interval(outcome),
            shown.FINDINGS[outcome.finding],
            f"{number(outcome.new_count)} and {number(outcome.control_count)}",
        )
        for outcome in rollout.outcomes
    )
    screen.table(("Outcome", ">New", ">Control", ">Difference", "95% interval", "Shown", "Sessions?"), rows)
    screen.line()
    facts = [
        ("Share", None if rollout.state == "ended" else f"{percent(rollout.share)} of new sessions"),
        ("To go", shown.time_needed(rollout)),
        ("Cost", shown.saving_text(rollout)),
        ("To adopt", rollout.to_adopt),
        ("Lapses in", time_left(rollout.deadline) if rollout.state == "holding" else None),
        ("Time limit", f"in {time_left(rollout.deadline)}" if rollout.state == "running" else None),
        ("Ended", rollout.ended_because and f"{ago(rollout.ended_at)}, since {rollout.ended_because}"),
        ("Checked", "; ".join(rollout.checked)),
        ("Not checked", "; ".join(rollout.unchecked)),
        *(("Note", note) for note in rollout.notes),
    ]
    screen.notes(fact for fact in facts if fact[1])
    screen.heading("History")
    screen.notes((moment(event.at), event.by, event.summary) for event in rollout.events)


def _status(rollout: Rollout) -> Text:
    return text(shown.rollout_status(rollout), _STYLES[shown.rollout_tone(rollout)])
