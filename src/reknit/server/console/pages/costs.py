"""Costs: where the money went."""

from typing import Final, Literal

from fastapi import Request, Response

from reknit.evidence.protocol import Dimension
from reknit.server.api import costs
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
    asked = by, _HOURS[period], service or None, _SHOWN
    return page(
        request,
        "costs.html",
        report=recent(request, ("costs", asked), lambda: costs.get_costs(services, *asked)),
        services=sorted({one.service for one in services.evidence.signals()} | {service} - {""}),
        by=by,
        period=period,
        periods=list(_HOURS),
        service=service,
        most=_SHOWN,
    )
