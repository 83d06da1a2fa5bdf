"""Incidents: what broke, what Reknit did, and whether it worked."""

from typing import Annotated, Final, Literal, get_args

import msgspec
from fastapi import HTTPException, Query, Request, Response
from fastapi.responses import PlainTextResponse

from reknit.evidence.protocol import EvidenceError
from reknit.presentation.change_wording import describe_change
from reknit.server.api import cures, reports, series
from reknit.server.console import chart
from reknit.server.console.access import Actor, Reader
from reknit.server.console.recent import recent
from reknit.server.console.rendering import go_to, page
from reknit.server.console.routing import page_router
from reknit.server.services import Running
from reknit.store.incidents import StageName
from reknit.supervisor.controls import Controls

router = page_router()

_STAGES: Final = get_args(StageName)


@router.get("/incidents")
def list_incidents(
    request: Request,
    services: Running,
    _: Reader,
    state: Literal["all", "open"] = "all",
    limit: Annotated[int, Query(ge=1, le=2000)] = 100,
) -> Response:
    """The page that lists incidents."""
    found = services.state_store.open_incidents() if state == "open" else reports.list_incidents(services, limit + 1)
    found.sort(key=lambda incident: -incident.opened_at)
    return page(
        request,
        "incidents.html",
        incidents=found[:limit],
        more=len(found) > limit,
        state=state,
        limit=limit,
        outage=services.supervisor.evidence_error,
    )


@router.get("/incidents/{id}")
def show_incident(
    request: Request, services: Running, _: Reader, id: str, lease: str | None = None, view: series.View | None = None
) -> Response:
    """The page of one incident, with its chart."""
    incident = reports.get_incident(services, id)
    # A trial's chart ends on the cure's success, which is old news once the cure has ended and the incident has not.
    is_uncured = incident.state != "closed" and not incident.in_force
    view = view or ("whole" if is_uncured and lease is None else "trial")
    treatment = series.treatment_of(incident, lease)
    lease = treatment.id if treatment else None
    drawn = None
    noun = "events were bad"
    unmeasured = None
    try:
        measured = recent(request, ("series", id, lease, view), lambda: series.get_series(services, id, lease, view))
        drawn = chart.draw(incident, treatment, measured)
        noun = measured.noun
    except (EvidenceError, HTTPException) as error:  # the record, and the way to revert, must still be there
        unmeasured = error.detail if isinstance(error, HTTPException) else str(error)
    return page(
        request,
        "incident.html",
        incident=incident,
        treatment=treatment,
        stages={name: [stage for stage in incident.stages if stage.name == name] for name in _STAGES},
        changes=[(change.at, describe_change(change)) for change in incident.changes],
        chart=drawn,
        chart_json=msgspec.json.encode(drawn).decode(),
        pool=chart.POOL,
        noun=noun,
        unmeasured=unmeasured,
        view=view,
        outage=services.supervisor.evidence_error,
    )


@router.get("/incidents/{id}/report")
def show_report(services: Running, _: Reader, id: str) -> Response:
    """An incident's report, as plain text."""
    return PlainTextResponse(reports.get_report(services, id).markdown)


@router.post("/incidents/{id}/approve")
def approve(services: Running, caller: Actor, id: str) -> Response:
    """Apply a proposed cure."""
    return go_to("incidents", cures.approve_proposal(Controls(services.supervisor, caller.name), id).id)


@router.post("/cures/{id}/revert")
def revert(services: Running, caller: Actor, id: str) -> Response:
    """End a cure, and take its incident over."""
    return go_to("incidents", cures.revert_cure(Controls(services.supervisor, caller.name), id).id)
