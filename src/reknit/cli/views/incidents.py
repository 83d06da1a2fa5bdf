"""Incidents in the terminal."""

from typing import Final

from rich.text import Text

from reknit.cli.views.screen import Screen, ago, clock, moment, share, text
from reknit.common.figures import dollars, elapsed, percent
from reknit.presentation.change_wording import describe_change
from reknit.presentation.incident_levels import incident_levels
from reknit.presentation.incident_status import incident_status
from reknit.presentation.trial_findings import findings
from reknit.store.incidents import AppliedCure, CureSpec, Incident, Side, Stage

_RUNS_SHOWN: Final = 5


def show_incidents(incidents: list[Incident]) -> None:
    """Print a table of incidents."""
    if not incidents:
        Screen().line("No incidents.")
        return
    Screen().table(
        ("ID", "Opened?", "Service", "Failure", "Target", "State?", "Cure?", "Verdict?", "Status"),
        (
            (
                one.id,
                ago(one.opened_at),
                one.scope,
                one.failure,
                one.target or None,
                one.state,
                one.cure,
                one.verdict,
                _status(one),
            )
            for one in incidents
        ),
    )


def show_incident(incident: Incident) -> None:
    """Print an incident with its stages, and what was measured of each cure."""
    screen = Screen()
    screen.line(text(incident.summary, "bold"))
    if incident.diagnosis:
        screen.line(incident.diagnosis.text)
    screen.line()
    proposal = incident.proposal
    caveat = incident_status(incident).caveat
    unmeasured = incident.state in ("probation", "closed") and not incident.recovered_at
    facts = {
        "Incident": incident.id,
        "Service": incident.scope,
        "Failure": f"{incident.failure}, with a limit of {percent(incident.limit)}",
        "Target": incident.target and f"{incident.target_kind} {incident.target}",
        "Opened": f"{moment(incident.opened_at)} ({ago(incident.opened_at)})",
        "Status": Text.assemble(_status(incident), f". {caveat}" if caveat else ""),
        "Bad events": incident_levels(incident).latest,
        "State": incident.state + ("; no recovery has been measured" if unmeasured else ""),
        "Verdict": incident.verdict,
        "Proposed": proposal and _cure(proposal),
        "Refused": incident.refusal,
        "Symptoms": ", ".join(incident.symptoms),
        "Runs": " ".join(incident.run_ids[:_RUNS_SHOWN]),
        "Trace": incident.trace_url,
    }
    screen.notes((name, fact) for name, fact in facts.items() if fact)

    if incident.changes:
        screen.heading("Changes")
        screen.notes((clock(change.at), describe_change(change)) for change in incident.changes)
    screen.heading("Stages")
    screen.notes((clock(stage.at), stage.name, stage.summary + _by(stage)) for stage in incident.stages)
    for treatment in incident.treatments:
        _show_treatment(screen, incident, treatment)
    if not incident.treatments and incident.before.units:
        screen.heading("Measured")
        _show_sides(screen, {"before": incident.before})


def _show_treatment(screen: Screen, incident: Incident, treatment: AppliedCure) -> None:
    judgement = treatment.judgement
    screen.heading(f"{_cure(treatment)}, lease {treatment.id}{_by(treatment)}")
    verdict = text(judgement.verdict or "no verdict yet", "bold")
    screen.line(verdict, f": {judgement.reason}" if judgement.reason else "")
    held_out = {"holdout": judgement.holdout} if judgement.design == "holdout" else {}
    _show_sides(screen, {"before": incident.before_cure(treatment), **held_out, "treated": judgement.treated})
    if not held_out:
        screen.line("There was no holdout: this compares before with after.")
    if judgement.coverage is not None:
        screen.line(f"The lease reached the agents of {percent(judgement.coverage)} of the runs since the cure.")
    for finding in findings(treatment):
        screen.line(finding)
    if treatment.ended_at:
        screen.line(f"Ended at {clock(treatment.ended_at)}: {treatment.ended_because}")
    else:
        screen.line(f"In force until {moment(treatment.expires_at)}.")


def _show_sides(screen: Screen, sides: dict[str, Side]) -> None:
    rows = {name: _cells(side) for name, side in sides.items()}
    headers = list(_cells(Side()))
    if all(side.seconds is None for side in sides.values()):  # no run has ended, or the record is the first release's
        headers = [header for header in headers if header not in (">Served", ">Time", ">Steps?")]
    screen.table(("", *headers), ((name, *(row[header] for header in headers)) for name, row in rows.items()))


def _cells(side: Side) -> dict[str, object]:
    return {
        ">Counted": side.counted,
        ">Bad": share(side.share),
        ">95% interval": None if side.low is None else f"{share(side.low)} to {share(side.high)}",
        ">Served": share(side.served),
        ">Runs failed?": share(side.failure_rate),
        ">Time": None if side.seconds is None else elapsed(side.seconds),
        ">Steps?": None if side.steps is None else f"{side.steps:.1f}",
        ">Cost a run": None if side.cost_usd is None else dollars(side.cost_usd),
        ">Score": None if side.score is None else f"{side.score:.2f}",
    }


def _cure(record: CureSpec | AppliedCure) -> str:
    params = ", ".join(f"{name}={value}" for name, value in record.params.items() if value not in (None, {}))
    return f"{record.cure} ({params})" if params else record.cure


def _by(record: Stage | AppliedCure) -> str:
    return "" if record.by == "reknit" else f" (by {record.by})"


def _status(incident: Incident) -> Text:
    status = incident_status(incident)
    return text(status.text, status.terminal_style)
