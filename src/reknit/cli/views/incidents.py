"""Incidents in the terminal."""

from typing import Any, Final

from rich.text import Text

from reknit.cli.views.screen import Screen, ago, clock, moment, percent, text
from reknit.common.figures import dollars
from reknit.protocol.records import Scope

Json = dict[str, Any]

_STYLES: Final = {"healed": "green", "self_resolved": "green", "failed": "red", "harmful": "red"}
_RUNS_SHOWN: Final = 5


def show_incidents(incidents: list[Json]) -> None:
    if not incidents:
        Screen().line("No incidents.")
        return
    Screen().table(
        ("ID", "Opened?", "Service", "Failure", "Target", "State", "Cure?", "Verdict"),
        (
            (
                one["id"],
                ago(one["opened_at"]),
                Scope(one["service"], one["environment"]),
                one["failure"],
                one["target"] or None,
                one["state"],
                one["cure"],
                _verdict(one["verdict"]),
            )
            for one in incidents
        ),
    )


def show_incident(incident: Json) -> None:
    screen = Screen()
    screen.line(text(incident["summary"], "bold"))
    screen.line()
    proposal = incident["proposal"]
    unmeasured = incident["state"] in ("probation", "closed") and not incident["recovered_at"]
    facts = {
        "Incident": incident["id"],
        "Service": Scope(incident["service"], incident["environment"]),
        "Failure": f"{incident['failure']}, with a limit of {percent(incident['limit'])}",
        "Target": incident["target"] and f"{incident['target_kind']} {incident['target']}",
        "Opened": f"{moment(incident['opened_at'])} ({ago(incident['opened_at'])})",
        "State": incident["state"] + ("; no recovery has been measured" if unmeasured else ""),
        "Verdict": incident["verdict"] and _verdict(incident["verdict"]),
        "Proposed": proposal and _cure(proposal),
        "Refused": incident["refusal"],
        "Symptoms": ", ".join(incident["symptoms"]),
        "Runs": " ".join(incident["run_ids"][:_RUNS_SHOWN]),
        "Trace": incident["trace_url"],
    }
    screen.notes((name, fact) for name, fact in facts.items() if fact)

    screen.heading("Stages")
    screen.notes((clock(stage["at"]), stage["name"], stage["summary"] + _by(stage)) for stage in incident["stages"])
    for treatment in incident["treatments"]:
        _show_treatment(screen, incident, treatment)
    if not incident["treatments"] and incident["before"]["units"]:
        screen.heading("Measured")
        _show_sides(screen, {"before": incident["before"]})


def _show_treatment(screen: Screen, incident: Json, treatment: Json) -> None:
    judgement = treatment["judgement"]
    screen.heading(f"{_cure(treatment)}, lease {treatment['id']}{_by(treatment)}")
    verdict = _verdict(judgement["verdict"]) if judgement["verdict"] else "no verdict yet"
    screen.line(verdict, f": {judgement['reason']}" if judgement["reason"] else "")
    held_out = {"holdout": judgement["holdout"]} if judgement["design"] == "holdout" else {}
    _show_sides(screen, {"before": incident["before"], **held_out, "treated": judgement["treated"]})
    if not held_out:
        screen.line("There was no holdout: this compares before with after.")
    if judgement["coverage"] is not None:
        screen.line(f"The lease reached the agents of {percent(judgement['coverage'])} of the runs since the cure.")
    for note in judgement["notes"]:
        screen.line(note)
    if treatment["ended_at"]:
        screen.line(f"Ended at {clock(treatment['ended_at'])}: {treatment['ended_because']}")
    else:
        screen.line(f"In force until {moment(treatment['expires_at'])}.")


def _show_sides(screen: Screen, sides: dict[str, Json]) -> None:
    screen.table(
        ("", ">Units", ">Bad", ">95% interval", ">Runs failed", ">Cost a run", ">Score"),
        (
            (
                name,
                side["units"],
                percent(side["share"]),
                None if side["low"] is None else f"{percent(side['low'])} to {percent(side['high'])}",
                percent(side["failure_rate"]),
                None if side["cost_usd"] is None else dollars(side["cost_usd"]),
                None if side["score"] is None else f"{side['score']:.2f}",
            )
            for name, side in sides.items()
        ),
    )


def _cure(record: Json) -> str:
    params = ", ".join(f"{name}={value}" for name, value in record["params"].items() if value not in (None, {}))
    return f"{record['cure']} ({params})" if params else str(record["cure"])


def _by(record: Json) -> str:
    return "" if record["by"] == "reknit" else f" (by {record['by']})"


def _verdict(verdict: str | None) -> Text:
    return text(verdict, _STYLES.get(verdict, "yellow") if verdict else "")
