"""Cures in force, proposals, silences and recent actions, for people."""

from collections.abc import Mapping
from typing import Any

from reknit.cli.views.screen import Screen, ago, seconds_since, text
from reknit.common.time import format_duration
from reknit.protocol.records import Scope


def show_cures(found: Mapping[str, Any]) -> None:
    screen = Screen()
    incidents = found["incidents"]
    if found["paused_by"]:
        screen.line(text(f"New action is paused, by {found['paused_by']}.", "bold yellow"))
    rows = [
        (
            cure["id"],
            *_about(incident),
            cure["cure"],
            cure["judgement"]["verdict"] or "on trial",
            f"{cure['holdout']:.0%}",
            _left(cure["expires_at"]),
            cure["by"],
        )
        for incident in incidents
        for cure in incident["treatments"]
        if cure["ended_at"] is None
    ]
    about = ("Incident", "Service?", "Failure", "Target?", "Cure")
    if rows:
        screen.table(("Lease", *about, "Verdict", ">Holdout", ">Left", "By"), rows)
    else:
        screen.line("No cure is in force.")
    if proposals := [(*_about(one), one["proposal"]["cure"]) for one in incidents if one["proposal"]]:
        screen.heading("Proposed (reknit cures approve INCIDENT)")
        screen.table(about, proposals)
    if silences := found["silences"]:
        screen.heading("Silenced")
        quiet = [(one["failure"], one["service"] or "every one", _left(one["until"]), one["by"]) for one in silences]
        screen.table(("Failure", "Service?", ">Left", "By"), quiet)
    if actions := found["actions"]:
        screen.heading("Latest actions")
        screen.table(("When", "By", "What"), [(ago(one["at"]), one["by"], one["detail"]) for one in actions[:5]])


def _about(incident: Mapping[str, Any]) -> tuple[object, ...]:
    scope = Scope(incident["service"], incident["environment"])
    return incident["id"], str(scope), incident["failure"], incident["target"]


def _left(until: str) -> str:
    return format_duration(max(0.0, -seconds_since(until)))
