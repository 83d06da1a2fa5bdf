"""An incident's status now, for the commands, the console and the demo.

Its verdict is of one cure at one time, and may have been overtaken since, so no interface shows the verdict alone.
"""

from dataclasses import dataclass, replace
from typing import Final, Literal

from reknit.store.incidents import Incident, State

Tone = Literal["good", "bad", "warn", "busy", "plain"]

_TERMINAL_STYLES: Final[dict[Tone, str]] = {
    "good": "green",
    "bad": "red",
    "warn": "yellow",
    "busy": "cyan",
    "plain": "",
}
_SUCCESSES: Final = ("healed", "self_resolved")


@dataclass(frozen=True, slots=True)
class IncidentStatus:
    """A few words on an incident, and whether they are good news."""

    tone: Tone
    text: str
    caveat: str = ""  # why a successful verdict is no longer the news

    @property
    def terminal_style(self) -> str:
        """The tone's colour, as Rich names it."""
        return _TERMINAL_STYLES[self.tone]


STATES: Final[dict[State, IncidentStatus]] = {
    "proposed": IncidentStatus("warn", "Awaits approval"),
    "escalated": IncidentStatus("bad", "Escalated"),
    "verifying": IncidentStatus("busy", "Verifying"),
    "treating": IncidentStatus("plain", "Cure in force"),
    "probation": IncidentStatus("plain", "On probation"),
    "closed": IncidentStatus("plain", "Closed"),
}


def incident_status(incident: Incident) -> IncidentStatus:
    """The incident's status. It is good only while a measured success still holds."""
    state = incident.state
    verdict = incident.verdict
    succeeded = verdict in _SUCCESSES
    if state in ("proposed", "escalated") and succeeded:
        return replace(STATES[state], caveat="No cure is in force now, and the fault is not shown to have gone.")
    if state in ("proposed", "escalated", "verifying"):
        return STATES[state]
    if state != "treating" and incident.recovered_at is None:
        return IncidentStatus("warn", "Recovery not measured", "No cure is in force now, and no recovery was measured.")
    if verdict is None:
        return STATES[state]
    text = verdict.replace("_", " ").capitalize()
    if not succeeded:
        return IncidentStatus("bad" if verdict in ("failed", "harmful") else "warn", text)
    cures = incident.in_force or incident.treatments
    proofs = [cure.judgement for cure in cures if cure.judgement.verdict == verdict]
    if not proofs:
        return IncidentStatus("warn", "Cure not proved", "The cure that is still in force has not healed the fault.")
    if proofs[-1].design != "holdout":
        return IncidentStatus("good", f"{text}, no holdout")
    return IncidentStatus("good", text)


def needs_a_person(incident: Incident) -> bool:
    """Whether an open incident waits for someone to act."""
    if incident.state == "treating":
        return incident_status(incident).tone != "good"
    if incident.state == "probation":  # a lease that ran out with no success behind it has paged someone
        return incident.recovered_at is None and incident.verdict not in _SUCCESSES
    return incident.state in ("proposed", "escalated")
