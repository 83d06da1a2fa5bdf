"""Overview: is anything wrong, and what is being done about it."""

from dataclasses import dataclass
from math import ceil
from typing import Annotated, Final

from fastapi import Form, Query, Request, Response

from reknit.config.cures import Mode
from reknit.evidence.protocol import EvidenceError, Signals, Spend
from reknit.presentation.incident_status import needs_a_person
from reknit.protocol.records import Scope
from reknit.rewind.names import FORKS_SERVICE
from reknit.server.api import costs, cures, reports, rewind, series, status
from reknit.server.console.access import Actor, Reader
from reknit.server.console.recent import recent
from reknit.server.console.rendering import go_to, page
from reknit.server.console.routing import page_router
from reknit.server.services import Running
from reknit.store.incidents import Incident
from reknit.supervisor.controls import Controls

router = page_router()

_SERVICES_A_PAGE: Final = 12
_MINUTES: Final = 15
_UNREADABLE: Final = "The evidence cannot be read"  # as the status words it


@dataclass(frozen=True, slots=True, kw_only=True)
class ServiceRow:
    """One service in the overview's table."""

    scope: Scope
    signals: Signals
    mode: Mode
    incidents: list[Incident]
    bars: list[tuple[int, int]]  # runs and failed runs, for each step
    spend: Spend | None  # of every environment

    @property
    def runs(self) -> int:
        """The runs in its bars."""
        return sum(runs for runs, _ in self.bars)

    @property
    def failed(self) -> int:
        """Those of them that failed."""
        return sum(failed for _, failed in self.bars)


@router.get("/")
def show_overview(
    request: Request,
    services: Running,
    _: Reader,
    rewind_service: rewind.Rewinding,
    page_number: Annotated[int, Query(alias="page", ge=1)] = 1,
) -> Response:
    """The first page."""
    rewind_service.expect_visit()
    state = status.get_status(services)
    incidents = sorted(services.state_store.open_incidents(), key=lambda one: (not needs_a_person(one), -one.opened_at))
    troubled = {incident.scope for incident in incidents}
    real = (one for one in state.services if one.service != FORKS_SERVICE)
    known = sorted(real, key=lambda one: (Scope(one.service, one.environment) not in troubled, one.service))
    problems = state.problems
    blind = any(problem.startswith(_UNREADABLE) for problem in state.problems)
    total = None
    rows: list[ServiceRow] = []
    try:
        if not blind:
            spent = recent(request, "spend", lambda: costs.get_costs(services, "service", 24, None, reports.MAX_LIMIT))
            total = spent.total
            spend = {one.name: one for one in spent.rows}
            rows = [
                _row(request, services, signals, incidents, spend.get(signals.service))
                for signals in known[(page_number - 1) * _SERVICES_A_PAGE : page_number * _SERVICES_A_PAGE]
            ]
    except EvidenceError as error:  # incidents and cures are in the state store, and matter all the more
        problems = [f"{_UNREADABLE}: {error}"]
        blind = True
    return page(
        request,
        "overview.html",
        status=state,
        problems=problems,
        blind=blind,
        empty=not (known or incidents or blind),
        cures=cures.list_cures(services),
        incidents=incidents,
        urgent=[one for one in incidents if needs_a_person(one)],
        rows=rows,
        service_count=len({one.service for one in known}),
        spend=total,
        minutes=_MINUTES,
        page_number=page_number,
        page_count=ceil(len(known) / _SERVICES_A_PAGE),
        address=str(request.base_url).rstrip("/"),
    )


def _row(
    request: Request, services: Running, signals: Signals, incidents: list[Incident], spend: Spend | None
) -> ServiceRow:
    scope = Scope(signals.service, signals.environment)
    traffic = recent(request, ("traffic", scope), lambda: series.get_traffic(services, *scope, minutes=_MINUTES))
    bars = [(0, 0)] * round((traffic.end - traffic.start) / traffic.step)
    for point in traffic.points:
        bars[min(len(bars) - 1, round((point.time - traffic.start) / traffic.step))] = (point.events, point.bad)
    return ServiceRow(
        scope=scope,
        signals=signals,
        mode=services.supervisor.config.rules(scope).policy.mode,
        incidents=[incident for incident in incidents if incident.scope == scope],
        bars=bars,
        spend=spend,
    )


@router.post("/pause")
def pause(services: Running, caller: Actor, paused: Annotated[bool, Form()]) -> Response:
    """Pause or resume new cures."""
    Controls(services.supervisor, caller.name).pause(paused)
    return go_to()
