"""Cures in force, proposals, silences and recent actions, for people."""

from reknit.cli.views.screen import Screen, ago, text, time_left
from reknit.common.figures import percent
from reknit.replies import CureOverview
from reknit.store.incidents import Incident


def show_cures(found: CureOverview) -> None:
    """Print the cures in force, and then any proposals, silences and recent actions."""
    screen = Screen()
    incidents = found.incidents
    if found.paused_by:
        screen.line(text(f"New action is paused, by {found.paused_by}.", "bold yellow"))
    rows = [
        (
            cure.id,
            *_about(incident),
            cure.cure,
            cure.judgement.verdict or "on trial",
            percent(cure.holdout),
            time_left(cure.expires_at),
            cure.by,
        )
        for incident in incidents
        for cure in incident.in_force
    ]
    about = ("Incident", "Service?", "Failure", "Target?", "Cure")
    if rows:
        screen.table(("Lease", *about, "Verdict", ">Holdout", ">Left", "By"), rows)
    else:
        screen.line("No cure is in force.")
    proposals = [(*_about(one), one.proposal.cure) for one in incidents if one.proposal]
    if proposals:
        screen.heading("Proposed (reknit cures approve INCIDENT)")
        screen.table(about, proposals)
    if silences := found.silences:
        screen.heading("Silenced")
        quiet = [(one.failure, one.service or "every one", time_left(one.until), one.by) for one in silences]
        screen.table(("Failure", "Service?", ">Left", "By"), quiet)
    if actions := found.actions:
        screen.heading("Latest actions")
        screen.table(("When", "By", "What"), [(ago(one.at), one.by, one.detail) for one in actions[:5]])


def _about(incident: Incident) -> tuple[object, ...]:
    return incident.id, incident.scope, incident.failure, incident.target
