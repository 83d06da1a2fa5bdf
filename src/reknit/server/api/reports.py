"""Incidents, runs and spend, for viewers."""

from datetime import datetime
from typing import Annotated, Any, Final

from fastapi import APIRouter, HTTPException, Query
from pydantic import AwareDatetime

from reknit.evidence.attributes import label
from reknit.evidence.protocol import Dimension, RunDetail, Spend
from reknit.protocol.records import RunSummary, Span
from reknit.server.auth import VIEWER
from reknit.server.services import Running
from reknit.store.incidents import Incident

router = APIRouter(prefix="/api/v1", tags=["Reports"], dependencies=[VIEWER])

MAX_LIMIT: Final = 100_000
Limit = Annotated[int, Query(ge=1, le=MAX_LIMIT)]
_MISSING: Final[dict[int | str, dict[str, Any]]] = {404: {"description": "There is none with this id"}}


@router.get("/incidents")
def list_incidents(services: Running, limit: Limit = 100) -> list[Incident]:
    """The newest first."""
    return services.state_store.incidents(limit=limit)


@router.get("/incidents/{id}", responses=_MISSING)
def get_incident(services: Running, id: str) -> Incident:
    if incident := services.state_store.incident(label(id)):
        return incident
    raise HTTPException(404, f"There is no incident {label(id)!r}. `reknit incidents` lists them.")


@router.get("/incidents/{id}/spans", responses=_MISSING)
def list_incident_spans(services: Running, id: str) -> list[Span]:
    """The supervisor's own trace. Each `reknit.heal` span links to the runs that caused the cure."""
    return services.evidence.own_spans(get_incident(services, id).trace_id)


@router.get("/runs")
def list_runs(services: Running, limit: Limit = 100, service: str | None = None) -> list[RunSummary]:
    """The newest first."""
    return services.evidence.runs(limit=limit, service=service)


@router.get("/runs/{id}", responses=_MISSING)
def get_run(services: Running, id: str) -> RunDetail:
    """By the run's id, or its trace's."""
    if run := services.evidence.run(id) or services.evidence.run(id.lower()):
        return run
    raise HTTPException(404, f"There is no run {label(id)!r}. `reknit runs` lists them.")


@router.get("/spend")
def list_spend(
    services: Running,
    by: Dimension = "service",
    since: Annotated[AwareDatetime | None, Query(description="Counts from the start of this time's hour.")] = None,
    service: str | None = None,
    limit: Limit = 100,
) -> list[Spend]:
    """The costliest first."""
    return services.evidence.spend(by, since=datetime.timestamp(since) if since else 0, service=service, limit=limit)
