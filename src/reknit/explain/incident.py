"""Why an incident happened, and what has been done about it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Final, Protocol

import msgspec

from reknit.common.time import rfc3339
from reknit.evidence.attributes import label
from reknit.evidence.protocol import Evidence, EvidenceError, RunDetail
from reknit.explain.contrast import Contrast
from reknit.explain.facts import Explanation, Fact
from reknit.explain.run import explain_run
from reknit.presentation.change_wording import describe_change
from reknit.store.incidents import Incident

INVESTIGATOR: Final = "investigator"  # the author of a stage that a model wrote
_EXAMPLES: Final = 3


class Incidents(Protocol):
    """Where incidents are read from."""

    def incidents(self, limit: int = 100) -> list[Incident]:
        """The latest incidents, newest first."""

    def incident(self, incident_id: str, /) -> Incident | None:
        """An incident by its id, or None."""


def explain(some_id: str, evidence: Evidence, incidents: Incidents) -> Explanation | None:
    """The explanation of an incident, a run or a trace, by its id. None if nothing has that id."""
    some_id = label(some_id.strip())
    if incident := incidents.incident(some_id.lower()):
        try:
            return explain_incident(incident, [*filter(None, map(evidence.run, incident.run_ids[-_EXAMPLES:]))])
        except EvidenceError as error:  # the record is worth having while the evidence is down
            found = explain_incident(incident, [])
            return replace(found, facts=(*found.facts, Fact("error", 88, f"Its runs could not be read. {error}")))
    detail = evidence.run(some_id) or (evidence.run(some_id.lower()) if some_id != some_id.lower() else None)
    return explain_run(detail) if detail else None


def headline(incident: Incident) -> str:
    """An incident in one line."""
    opened = f"{incident.failure} in {incident.scope}, opened {rfc3339(incident.opened_at)[:19]}Z"
    outcome = f" Cure {incident.cure}: {incident.verdict or 'no verdict yet'}." if incident.cure else ""
    return f"Incident {incident.id} ({opened}) is {incident.state}. {incident.summary}{outcome}"


def explain_incident(incident: Incident, examples: list[RunDetail]) -> Explanation:
    """An incident's causes and cures, with the errors of some of its bad runs."""
    facts = (Fact("summary", 100, headline(incident)), *_causes(incident), *_examples(examples), *_cures(incident))
    trace_ids = tuple(dict.fromkeys(detail.run.trace_id for detail in examples))
    return Explanation(kind="incident", id=incident.id, trace_ids=trace_ids, facts=facts)


def _causes(incident: Incident) -> Iterator[Fact]:
    diagnoses = [stage for stage in incident.stages if stage.name == "diagnose"]
    contrasts = [stage.evidence["contrast"] for stage in diagnoses if "contrast" in stage.evidence]
    if incident.diagnosis:
        yield Fact("cause", 96, incident.diagnosis.text)
    for found in msgspec.convert(contrasts[-1:], list[Contrast]):
        for place, one in enumerate(found.separators):
            lead = "Also" if place else "What set the bad runs apart when the cause was named"
            yield Fact("cause", 55 if place else 90, f"{lead}: {found.counts(one)}.")
        if found.marks and not found.separators:
            marks = " and ".join(found.marks)
            yield Fact("cause", 55, f"The bad runs tend to have {marks}, but failing may be what sets that.")
    for change in incident.changes[-_EXAMPLES:]:
        yield Fact("cause", 52, f"At {rfc3339(change.at)[:19]}Z: {describe_change(change)}")
    if incident.symptoms:
        yield Fact("cause", 65, f"Symptoms in the same runs: {', '.join(incident.symptoms)}.")
    yield from (Fact("cause", 60, stage.summary) for stage in diagnoses if stage.by == INVESTIGATOR)


def _examples(examples: list[RunDetail]) -> Iterator[Fact]:
    if not examples:
        return
    explained = [explain_run(detail) for detail in examples]
    alike = Counter(fact.text for one in explained for fact in one.facts)
    first, *facts = explained[-1].facts
    yield Fact("error", 88, f"One of the bad runs: {first.text}")
    for fact in [fact for fact in facts if fact.topic in ("error", "log", "repeat")] or facts:
        text = fact.text
        if alike[text] > 1 and fact.topic == "error":
            text += f" (alike in {alike[text]} of {len(examples)} runs read)"
        yield replace(fact, topic="error", weight=0.9 * fact.weight, text=text)


def _cures(incident: Incident) -> Iterator[Fact]:
    for rank, treatment in enumerate(reversed(incident.treatments[-5:])):
        found = treatment.judgement
        told = f"{treatment.cure} ({treatment.ended_because or 'in force'}): {found.verdict or 'on trial'}."
        yield Fact("cure", 84 - 10 * rank, f"{told} {found.reason}".strip())
    if incident.proposal:
        yield Fact("cure", 80, f"Proposed, and waiting for a person: {incident.proposal.cure}.")
    if incident.refusal:
        lead = "No further cure" if incident.treatments else "No cure"
        yield Fact("cure", 76, f"{lead} was applied: {incident.refusal}.")
