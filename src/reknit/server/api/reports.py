"""Incidents and runs, for viewers."""

from dataclasses import replace
from typing import Annotated, Any, Final, Literal

from fastapi import APIRouter, HTTPException, Query

from reknit.evidence.attributes import label
from reknit.evidence.embedded.search import search_store
from reknit.evidence.protocol import RunDetail
from reknit.evidence.search import ID_PATTERN, RunPage, RunQuery
from reknit.evidence.signoz.search import search_signoz
from reknit.evidence.signoz.source import SigNozEvidence
from reknit.protocol.records import RunSummary, Span
from reknit.replies import IncidentReport
from reknit.server import lost_runs
from reknit.server.auth import VIEWER
from reknit.server.services import Running, Services
from reknit.store.incidents import Incident
from reknit.supervisor.incidents.report import markdown

router = APIRouter(prefix="/api/v1", tags=["Reports"], dependencies=[VIEWER])

MAX_LIMIT: Final = 100_000
Limit = Annotated[int, Query(ge=1, le=MAX_LIMIT)]
RunStatus = Literal["ok", "failed", "stopped", "running"]
_MISSING: Final[dict[int | str, dict[str, Any]]] = {404: {"description": "There is none with this id"}}


@router.get("/incidents")
def list_incidents(services: Running, limit: Limit = 100) -> list[Incident]:
    """Incidents, the newest first."""
    return services.state_store.incidents(limit=limit)


@router.get("/incidents/{id}", responses=_MISSING)
def get_incident(services: Running, id: str) -> Incident:
    """One incident."""
    if incident := services.state_store.incident(label(id)):
        return incident
    raise HTTPException(404, f"There is no incident {label(id)!r}. `reknit incidents` lists them.")


@router.get("/incidents/{id}/report", responses=_MISSING)
def get_report(services: Running, id: str) -> IncidentReport:
    """An incident as a Markdown document."""
    incident = get_incident(services, id)
    return IncidentReport(markdown=markdown(incident), incident=incident)


@router.get("/incidents/{id}/spans", responses=_MISSING)
def list_incident_spans(services: Running, id: str) -> list[Span]:
    """The supervisor's own trace. Each `reknit.heal` span links to the runs that caused the cure."""
    return services.evidence.own_spans(get_incident(services, id).trace_id)


@router.get("/runs")
def list_runs(services: Running, limit: Limit = 100, service: str | None = None) -> list[RunSummary]:
    """Runs, the newest first."""
    return lost_runs.marked(services, services.evidence.runs(limit=limit, service=service))


@router.get("/runs/{id}", responses=_MISSING)
def get_run(services: Running, id: str) -> RunDetail:
    """A run with its spans and logs, by its id or its trace's, or by their first eight characters or more."""
    whole_id = _whole_id(services, id.lower())
    if detail := services.evidence.run(id) or (whole_id != id and services.evidence.run(whole_id)):
        return replace(detail, run=lost_runs.marked(services, [detail.run])[0])
    raise HTTPException(404, f"There is no run {label(id)!r}. `reknit runs` lists them.")


def _whole_id(services: Services, start: str) -> str:
    """The id of the one run that begins so, or else the text as it is."""
    if not ID_PATTERN.fullmatch(start) or len(start) in (16, 32):
        return start
    runs = _search(services, RunQuery(text=start, limit=2)).runs
    found = [run.id for run in runs if run.id.startswith(start) or run.trace_id.startswith(start)]
    return found[0] if len(found) == 1 else start


@router.get("/search")
def search_runs(
    services: Running,
    q: Annotated[str, Query(max_length=200, description="Part of a name, service or session, or an id.")] = "",
    service: str | None = None,
    status: RunStatus | None = None,
    before: Annotated[float | None, Query(allow_inf_nan=False, description="From the previous reply.")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
) -> RunPage:
    """Runs, the newest first."""
    found = _search(services, RunQuery(text=q.strip(), service=service, status=status, before=before, limit=limit))
    return replace(found, runs=lost_runs.marked(services, found.runs))


def _search(services: Services, wanted: RunQuery) -> RunPage:
    if isinstance(services.evidence, SigNozEvidence):
        return search_signoz(services.evidence, wanted)
    with services.database.read() as connection:
        return search_store(connection, wanted)
