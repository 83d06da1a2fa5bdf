"""Costs: where the money went."""

from datetime import UTC, datetime
from typing import Final, Literal

from fastapi import Request, Response

from reknit.evidence.protocol import Dimension, Spend
from reknit.server.api import reports
from reknit.server.console.access import Reader
from reknit.server.console.recent import recent
from reknit.server.console.rendering import page
from reknit.server.console.routing import page_router
from reknit.server.services import Running

router = page_router()

_HOURS: Final = {"1h": 1, "24h": 24, "7d": 7 * 24, "30d": 30 * 24}
_SHOWN: Final = 100


@router.get("/costs")
def show_costs(
    request: Request,
    services: Running,
    _: Reader,
    by: Dimension = "model",
    period: Literal["1h", "24h", "7d", "30d"] = "24h",
    service: str = "",
) -> Response:
    """The page of spend over a period."""
    start = (services.supervisor.clock() // 3600 - _HOURS[period]) * 3600  # spend is kept by the hour
    since = datetime.fromtimestamp(start, UTC)

    def spend(by: Dimension, limit: int) -> list[Spend]:
        asked = by, since, service or None, limit
        return recent(request, ("costs", asked), lambda: reports.list_spend(services, *asked))

    return page(
        request,
        "costs.html",
        rows=spend(by, _SHOWN),
        totals=spend("service", 1000),
        services=sorted({one.service for one in services.evidence.signals()} | {service} - {""}),
        by=by,
        period=period,
        periods=list(_HOURS),
        service=service,
        start=start,
        most=_SHOWN,
    )
