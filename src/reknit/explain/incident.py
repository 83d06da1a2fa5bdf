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
from reknit.store.incidents import Incident

INVESTIGATOR: Final = "investigator"  # the author of a stage that a model wrote
_EXAMPLES: Final = 3


class Incidents(Protocol):
    def incidents(self, limit: int = 100) -> list[Incident]: ...

    def incident(self, incident_id: str, /) -> Incident | None: ...


def explain(some_id: str, evidence: Evidence, incidents: Incidents) -> Explanation | None:
    """By an incident's id, a run's or a trace's."""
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
    opened = f"{incident.failure} in {incident.scope}, opened {rfc3339(incident.opened_at)[:19]}Z"
    outcome = f" Cure {incident.cure}: {incident.verdict or 'no verdict yet'}." if incident.cure else ""
    return f"Incident {incident.id} ({opened}) is {incident.state}. {incident.summary}{outcome}"


def explain_incident(incident: Incident, examples: list[RunDetail]) -> Explanation:
    facts = (Fact("summary", 100, headline(incident)), *_causes(incident), *_examples(examples), *_cures(incident))
    trace_ids = tuple(dict.fromkeys(detail.run.trace_id for detail in examples))
    return Explanation(kind="incident", id=incident.id, trace_ids=trace_ids, facts=facts)


def _causes(incident: Incident) -> Iterator[Fact]:
    diagnoses = [stage for stage in incident.stages if stage.name == "diagnose"]
    # As it was when the alarm went off: afterwards, cures change which runs are bad.
    if stored := next((stage.evidence["contrast"] for stage in diagnoses if "contrast" in stage.evidence), None):
        found = msgspec.convert(stored, Contrast)
        yield Fact("cause", 95, "What sets the bad runs apart: " * bool(found.separators) + found.sentence)
        for other in found.separators[1:]:
            if other.condition not in found.sentence:
                counts = f"{other.bad} of {found.bad} bad runs, and {other.good} of {found.good} good ones"
                yield Fact("cause", 55, f"Less sharply: {other.condition} in {counts}.")
    if incident.symptoms:
        yield Fact("cause", 65, f"Symptoms in the same runs: {', '.join(incident.symptoms)}.")
    yield Fact("cause", 50, f"Confidence in the diagnosis: {incident.confidence:.0%}.")
    yield from (Fact("cause", 60, stage.summary) for stage in diagnoses if stage.by == INVESTIGATOR)


def _examples(examples: list[RunDetail]) -> Iterator[Fact]:
    if not examples:
        return
    *_, shown = explained = [explain_run(detail) for detail in examples]
    alike = Counter(fact.text for one in explained for fact in one.facts)
    first, *facts = shown.facts
    yield Fact("error", 88, f"One of the bad runs: {first.text}")
    for fact in [fact for fact in facts if fact.topic in ("error", "log", "repeat")] or facts:
        also = f" (alike in {alike[fact.text]} of {len(examples)} runs read)" * (
            alike[fact.text] > 1 and fact.topic == "error"
        )
        yield replace(fact, topic="error", weight=0.9 * fact.weight, text=fact.text + also)


def _cures(incident: Incident) -> Iterator[Fact]:
    for rank, treatment in enumerate(reversed(incident.treatments[-5:])):
        found = treatment.judgement
        told = f"{treatment.cure} ({treatment.ended_because or 'in force'}): {found.verdict or 'on trial'}."
        yield Fact("cure", 84 - 10 * rank, f"{told} {found.reason}".strip())
    if incident.proposal:
        yield Fact("cure", 80, f"Proposed, and waiting for a person: {incident.proposal.cure}.")
    if incident.refusal:
        yield Fact("cure", 76, f"No {'further ' * bool(incident.treatments)}cure was applied: {incident.refusal}.")
