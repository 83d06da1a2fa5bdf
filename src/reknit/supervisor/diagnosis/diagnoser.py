"""Writes the diagnoses of one service's incidents, and keeps them up to date."""

from collections.abc import Callable, Iterable, Sequence
from typing import Final

from reknit.common.figures import counted
from reknit.common.time import format_duration
from reknit.presentation.change_wording import describe_together
from reknit.protocol import names
from reknit.store.changes import Change
from reknit.store.diagnoses import Diagnosis
from reknit.supervisor.changes.timeline import Timeline
from reknit.supervisor.cluster.fleet import GONE_AFTER, Presence
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.runs import Key, ObservedRun
from reknit.supervisor.diagnosis.inquiry import Finding, Inquiry
from reknit.supervisor.diagnosis.origin import LATELY, Peers
from reknit.supervisor.incidents.open_incident import OpenIncident

_MAX_CHANGES: Final = 20  # on one incident


class Diagnoser:
    """Diagnoses one service's incidents."""

    def __init__(self, timeline: Timeline, peers: Callable[[Key, float], Peers]) -> None:
        self._timeline = timeline
        self._peers = peers
        self._inquiries: dict[OpenIncident, Inquiry] = {}

    def diagnose(
        self, open_incident: OpenIncident, alarm: Alarm, recent: Iterable[ObservedRun], notes: Sequence[str], now: float
    ) -> None:
        """Give an incident that has opened its diagnosis. `notes` follow it on the incident's timeline."""
        inquiry = self._begin(open_incident, alarm, recent)
        finding = inquiry.conclude()
        open_incident.change(confidence=finding.confidence, diagnosis=finding.diagnosis)
        open_incident.stage("diagnose", " ".join([finding.diagnosis.text, *notes]), now, _evidence(finding))

    def diagnose_relapse(
        self, open_incident: OpenIncident, alarm: Alarm, recent: Iterable[ObservedRun], now: float
    ) -> None:
        """Look again at a fault that is back, which may have a new cause."""
        finding = self._begin(open_incident, alarm, recent).conclude()
        earlier = open_incident.incident.diagnosis
        if earlier and earlier.cause and not finding.diagnosis.cause:  # by now every run has it
            del self._inquiries[open_incident]
        else:
            _revise(open_incident, finding, "At the relapse", now)

    def diagnose_rollout(
        self, open_incident: OpenIncident, alarm: Alarm, recent: Iterable[ObservedRun], rollout: str, now: float
    ) -> None:
        """Give its diagnosis to an incident that a rollout's own trial has shown to be that rollout's doing."""
        what = self._begin(open_incident, alarm, recent).conclude().diagnosis.what
        del self._inquiries[open_incident]
        diagnosis = Diagnosis(what=what, why=f"The fault is on the new side of {rollout}.", origin="yours")
        open_incident.change(diagnosis=diagnosis)
        open_incident.stage("diagnose", diagnosis.text, now)

    def diagnose_silence(self, open_incident: OpenIncident, presence: Presence, now: float) -> None:
        """Give an incident of silence its diagnosis, from what the service's guards last said."""
        onset = open_incident.incident.onset
        lately = [change for change in self._timeline.changes if change.at >= onset - LATELY]
        why = "No change was seen in the hour before."
        if lately:
            why = f"It began {format_duration(onset - lately[-1].at)} after {describe_together(lately[-1:])}."
        diagnosis = Diagnosis(what=_silence(presence, onset, now), why=why)
        self.add_changes(open_incident, lately)
        open_incident.change(confidence=1.0, diagnosis=diagnosis)
        open_incident.stage("diagnose", diagnosis.text, now)

    def observe(self, open_incident: OpenIncident, run: ObservedRun) -> None:
        """Take in a later run of an incident's stream."""
        inquiry = self._inquiries.get(open_incident)
        if inquiry is None or run.closing is None:  # until it ends, nothing says whether it was treated
            return
        cures = open_incident.incident.treatments
        if not any(run.lists(names.TREATED, applied.id) for applied in cures):
            inquiry.add(run)

    def review(self, now: float) -> None:
        """Diagnose again where more has been learned, and let go of the runs that are no longer needed."""
        for open_incident, inquiry in list(self._inquiries.items()):
            acts_on_all = any(applied.kind.applied_by != "guard" for applied in open_incident.incident.in_force)
            if inquiry.is_due and open_incident.failing and not acts_on_all:
                _revise(open_incident, inquiry.conclude(), "With more runs", now)
            if inquiry.is_over or acts_on_all or not open_incident.failing:
                del self._inquiries[open_incident]

    def add_changes(self, open_incident: OpenIncident, changes: Sequence[Change]) -> None:
        """Put changes on an incident's record, which outlasts the timeline's."""
        known = open_incident.incident.changes
        times = {(one.kind, one.after, one.at) for one in known}
        if added := [one for one in changes if (one.kind, one.after, one.at) not in times]:
            every = sorted([*known, *added], key=lambda change: change.at)
            open_incident.change(changes=tuple(every[-_MAX_CHANGES:]))

    def _begin(self, open_incident: OpenIncident, alarm: Alarm, recent: Iterable[ObservedRun]) -> Inquiry:
        self.add_changes(open_incident, [one for one in self._timeline.changes if one.at >= alarm.onset - LATELY])
        inquiry = Inquiry(alarm, recent, self._timeline, lambda: self._peers(alarm.key, alarm.onset))
        self._inquiries[open_incident] = inquiry
        return inquiry


def _revise(open_incident: OpenIncident, finding: Finding, occasion: str, now: float) -> None:
    """Take the new figures. Only a new cause or origin is worth an entry on the timeline."""
    earlier = open_incident.incident.diagnosis
    diagnosis = finding.diagnosis
    open_incident.change(diagnosis=diagnosis)
    if earlier is None or _conclusion(earlier) != _conclusion(diagnosis):
        open_incident.stage("diagnose", f"{occasion}: {diagnosis.text}", now, _evidence(finding))


def _conclusion(diagnosis: Diagnosis) -> tuple[str, str]:
    """A number's cut moves a little with each run."""
    return (diagnosis.cause or "").partition(" > ")[0].partition(" <= ")[0], diagnosis.origin


def _evidence(finding: Finding) -> dict[str, object]:
    return {"confidence": finding.confidence, "contrast": finding.contrast}


def _silence(presence: Presence, onset: float, now: float) -> str:
    if not presence.heard_at:
        return "Nothing arrives, and no guard says that the service is idle: check its processes and their exporters."
    if presence.heard_at < now - GONE_AFTER / 2:
        return "Its processes went without shutting down: they crashed, were killed, or cannot reach Reknit."
    if presence.ended_after > onset:
        return "Its processes are up and their runs end, but no spans arrive: check the exporter and the collector."
    under_way = counted(presence.runs_open, "run")
    return f"Its processes are up, but hang with {under_way} under way: look for a wait that has no timeout."
