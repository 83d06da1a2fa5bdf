"""Spend, for viewers."""

from dataclasses import dataclass, replace
from datetime import datetime
from math import ceil
from typing import Annotated, Final

from fastapi import APIRouter, Query
from pydantic import AwareDatetime

from reknit.common.time import Time
from reknit.evidence.embedded.spend import exact_start
from reknit.evidence.protocol import HOUR, MINUTE, Dimension, Spend
from reknit.server.api.reports import Limit
from reknit.server.auth import VIEWER
from reknit.server.services import Running

router = APIRouter(prefix="/api/v1", tags=["Reports"], dependencies=[VIEWER])

_MOST_SERVICES: Final = 10_000


@dataclass(frozen=True, slots=True, kw_only=True)
class CostReport:
    """The spend of a period. The money, calls and tokens of `rows` and `rest` add up to those of `total`."""

    since: Time
    total: Spend
    rows: list[Spend]  # the costliest first
    rest: Spend | None  # what is past the limit, or is no longer kept by this dimension; its runs are not counted


@router.get("/spend")
def list_spend(
    services: Running,
    by: Dimension = "service",
    since: Annotated[AwareDatetime | None, Query(description="Counts from the start of this time's minute.")] = None,
    service: str | None = None,
    limit: Limit = 100,
) -> list[Spend]:
    """Spend by service, model, run name or session, the costliest first. Runs with no session have an empty name."""
    return services.evidence.spend(by, since=datetime.timestamp(since) if since else 0, service=service, limit=limit)


@router.get("/costs")
def get_costs(
    services: Running,
    by: Dimension = "service",
    hours: Annotated[int, Query(ge=1, le=366 * 24)] = 24,
    service: str | None = None,
    limit: Limit = 100,
) -> CostReport:
    """The spend of the last hours, with its total."""
    since: float = ceil((services.supervisor.clock() - hours * HOUR) / MINUTE) * MINUTE
    if services.evidence is services.embedded:
        with services.database.read() as connection:
            since = exact_start(connection, since)
    by_service = services.evidence.spend("service", since=since, service=service, limit=_MOST_SERVICES)
    total = Spend.total(by_service)
    # These are read last, so that what arrives between the two is not taken for spend that has no row.
    rows = by_service[:limit]
    if by != "service":
        rows = services.evidence.spend(by, since=since, service=service, limit=limit)
    rest = replace(total.less(Spend.total(rows)), runs=0)
    unlisted = [rest] if rest.model_calls else []
    total = replace(Spend.total([*rows, *unlisted]), runs=total.runs)
    return CostReport(since=since, total=total, rows=rows, rest=rest if unlisted else None)
