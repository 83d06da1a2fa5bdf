"""Measures over time: an incident's, on each side of its cure, and a service's traffic."""

from math import ceil
from typing import Annotated, Final, Literal

from fastapi import APIRouter, HTTPException, Query

from reknit.config.model import Config
from reknit.evidence.attributes import label
from reknit.evidence.protocol import Point
from reknit.measures.definitions import Measure, live
from reknit.measures.modes import is_absence
from reknit.measures.predicates import ERROR, Test
from reknit.protocol import names
from reknit.protocol.records import Scope
from reknit.server import saved_series
from reknit.server.api.reports import get_incident
from reknit.server.auth import VIEWER
from reknit.server.saved_series import IncidentSeries, Series
from reknit.server.services import Running
from reknit.store.incidents import AppliedCure, Incident

router = APIRouter(prefix="/api/v1", tags=["Reports"], dependencies=[VIEWER])

View = Literal["trial", "whole"]

_RUNS: Final = Measure(
    failure="traffic",
    target_kind="service",
    target_key=None,
    event=live(Test(names.KIND, "=", names.RUN)),
    always_bad=Test(ERROR, "=", True),
    limit=1.0,
    noun="runs failed",
)
_STEPS: Final = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600)  # seconds; then whole hours
_FINEST_OUTSIDE: Final = 5  # SigNoz counts no finer, and a rate is read from the step
_POINTS: Final = 90
_TRAFFIC_POINTS: Final = 30
_MARGIN: Final = 20.0  # the fewest seconds shown afterwards; half as many come before


@router.get("/traffic")
def get_traffic(
    services: Running,
    service: str,
    environment: str = names.DEFAULT_ENVIRONMENT,
    minutes: Annotated[int, Query(ge=1, le=1440)] = 15,
) -> Series:
    """A service's finished runs, of which the bad ones failed."""
    step = minutes * 60 / _TRAFFIC_POINTS
    end = ceil(services.supervisor.clock() / step) * step
    start = end - minutes * 60
    scope = Scope(label(service), label(environment))
    points = services.evidence.series(_RUNS, scope, "", start=start, end=end, step=step, where=None)
    return Series(start=start, end=end, step=step, points=points)


@router.get("/incidents/{id}/series")
def get_series(services: Running, id: str, lease: str | None = None, view: View = "trial") -> IncidentSeries:
    """The incident's measure, around the trial of one cure (the latest, unless named) or over its whole life."""
    incident = get_incident(services, id)
    treatment = treatment_of(incident, lease)
    measure = _measure(services.supervisor.config, incident)
    start, end = window(incident, treatment, view, services.supervisor.clock())
    step = next((one for one in _STEPS if one * _POINTS >= end - start), 3600 * ceil((end - start) / _POINTS / 3600))
    if services.evidence is not services.embedded:
        step = max(step, _FINEST_OUTSIDE)
    anchor = treatment.started_at if treatment else incident.opened_at
    start = anchor - ceil((anchor - start) / step) * step  # so that no step straddles the cure

    def read(since: float, where: Test | None) -> list[Point]:
        if since >= end:
            return []
        return services.evidence.series(
            measure, incident.scope, incident.target, start=since, end=end, step=step, where=where
        )

    def side(key: str) -> list[Point]:
        return read(anchor, Test(key, "contains", treatment.id)) if treatment else []

    stored = IncidentSeries(
        start=start,
        end=end,
        step=step,
        points=read(start, None),
        noun=measure.noun,
        lease=treatment.id if treatment else None,
        treated=side(names.TREATED),
        holdout=side(names.HOLDOUT),
    )
    return saved_series.completed(services.database, incident.id, view, stored)


def treatment_of(incident: Incident, lease: str | None) -> AppliedCure | None:
    """The incident's cure with this lease, or else its latest."""
    found = [one for one in incident.treatments if lease in (None, one.id)]
    if lease is not None and not found:
        raise HTTPException(404, f"Incident {incident.id} has no lease {label(lease)!r}.")
    return found[-1] if found else None


def _measure(config: Config, incident: Incident) -> Measure:
    if is_absence(incident.failure):
        return _RUNS
    for measure in config.rules(incident.scope).measures:
        if (measure.failure, measure.target_kind) == (incident.failure, incident.target_kind):
            return measure.at(incident.threshold)
    raise HTTPException(409, f"The configuration no longer has the mode {incident.failure}, so it cannot be measured.")


def window(incident: Incident, treatment: AppliedCure | None, view: View, now: float) -> tuple[float, float]:
    """The start and the end of an incident's chart."""
    first = incident.onset
    last = incident.closed_at or now
    if view == "trial" and treatment:
        last = treatment.verdict_at or treatment.ended_at or now
        if treatment is not incident.treatments[0]:
            first = treatment.started_at
    cause = incident.diagnosis.change if incident.diagnosis else None
    if cause and first == incident.onset:
        first = min(first, cause.at)
    margin = max(_MARGIN, (last - first) / 2)
    return first - margin / 2, min(now, last + margin)
