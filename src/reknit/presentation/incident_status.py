"""Where an incident stands now. Its verdict is of one cure at one time, and may have been overtaken since."""

from dataclasses import dataclass
from typing import Final, Literal

from reknit.presentation.formats import words
from reknit.store.incidents import Incident, State

Tone = Literal["good", "bad", "warn", "busy", "plain"]


@dataclass(frozen=True, slots=True)
class IncidentStatus:
    tone: Tone
    text: str
    since_the_verdict: str = ""  # why a success is no longer the news


STATES: Final[dict[State, IncidentStatus]] = {
    "proposed": IncidentStatus("warn", "Awaits approval"),
    "escalated": IncidentStatus("bad", "Escalated"),
    "verifying": IncidentStatus("busy", "Verifying"),
    "treating": IncidentStatus("plain", "Cure in force"),
    "probation": IncidentStatus("plain", "On probation"),
    "closed": IncidentStatus("plain", "Closed"),
}
_SUCCESSES: Final = ("healed", "self_resolved")


def standing(incident: Incident) -> IncidentStatus:
    state = incident.state
    verdict = incident.verdict
    succeeded = verdict in _SUCCESSES
    if state in ("proposed", "escalated"):
        since = "No cure is in force now, and the fault is not shown to have gone." if succeeded else ""
        return IncidentStatus(STATES[state].tone, STATES[state].text, since)
    if state == "verifying":
        return STATES[state]
    if state != "treating" and incident.recovered_at is None:
        return IncidentStatus("warn", "Recovery not measured", "No cure is in force now, and no recovery was measured.")
    if verdict is None:
        return STATES[state]
    if not succeeded:
        return IncidentStatus("bad" if verdict in ("failed", "harmful") else "warn", words(verdict))
    cures = incident.in_force or incident.treatments
    proof = [one.judgement for one in cures if one.judgement.verdict == verdict]
    if not proof:
        return IncidentStatus("warn", "Cure not proved", "The cure that is still in force has not healed the fault.")
    return IncidentStatus("good", words(verdict) + ", no holdout" * (proof[-1].design != "holdout"))


def needs_a_person(incident: Incident) -> bool:
    if incident.state == "treating":
        return standing(incident).tone != "good"
    if incident.state == "probation":  # a lease that ran out with no success behind it has paged someone
        return incident.recovered_at is None and incident.verdict not in _SUCCESSES
    return incident.state in ("proposed", "escalated")
