"""An incident's share of bad events, when it was found and as it last stood."""

from dataclasses import dataclass

from reknit.common.figures import percent
from reknit.measures.modes import is_absence
from reknit.store.incidents import Incident


@dataclass(frozen=True, slots=True)
class IncidentLevels:
    """Two shares, and what the second is of."""

    before: float | None = None
    after: float | None = None
    label: str = ""

    @property
    def latest(self) -> str:
        """The second share in words, or that there is none."""
        return self.label if self.after is None else f"{percent(self.after)} {self.label}"


def incident_levels(incident: Incident) -> IncidentLevels:
    """The incident's levels. What a cure achieved is given only while that cure is in force."""
    if is_absence(incident.failure):
        return IncidentLevels()
    if incident.in_force:
        applied = incident.in_force[-1]
        treated = applied.judgement.treated.share
        return IncidentLevels(incident.before_cure(applied).share, treated, "" if treated is None else "with the cure")
    before = incident.before_cure(incident.treatments[-1] if incident.treatments else None).share
    if incident.level is not None:
        return IncidentLevels(before, incident.level, "at the close" if incident.state == "closed" else "now")
    is_unmeasured = bool(incident.treatments) and incident.recovered_at is None
    return IncidentLevels(before, None, "not measured since the cure ended" if is_unmeasured else "")
