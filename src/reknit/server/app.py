"""The HTTP application. A new router is one more entry in ROUTERS."""

import json
import logging
from typing import Any, Final

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel

from reknit.evidence.protocol import EvidenceError
from reknit.server import console
from reknit.server.api import (
    approvals,
    changes,
    costs,
    cures,
    explain,
    faults,
    history,
    leases,
    mcp,
    operations,
    plans,
    reports,
    rewind,
    rollouts,
    series,
    status,
    webhooks,
)
from reknit.server.ingest import otlp_http
from reknit.server.ingest.bodies import BodyLimit
from reknit.server.ingest.intake import RETRY_AFTER
from reknit.server.services import Services
from reknit.store import database
from reknit.supervisor.errors import NoLeader

# Matched in this order, so the busiest come first.
ROUTERS: Final = (
    leases.router,
    otlp_http.router,
    reports.router,
    changes.router,
    costs.router,
    cures.router,
    rollouts.router,
    approvals.router,
    plans.router,
    rewind.router,
    webhooks.router,
    series.router,
    history.router,
    faults.router,
    explain.router,
    mcp.router,
    status.router,
    operations.router,
)

_log = logging.getLogger("reknit.server")


class ErrorReply(BaseModel):
    """Why a request was refused."""

    detail: str | list[dict[str, Any]]


def create_app(services: Services) -> FastAPI:
    """The HTTP application: the API, OTLP and the console."""
    app = FastAPIOffline(
        title="Reknit",
        version=status.VERSION,
        description="Send a token as `Authorization: Bearer <token>`. Times are RFC 3339.",
        responses={422: {"model": ErrorReply, "description": "The request is not valid"}},
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},  # or the page would send the schema's address to swagger.io
        # A receiver that traced itself would feed on its own output.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.services = services
    app.add_middleware(BodyLimit)
    app.add_exception_handler(RequestValidationError, _invalid)
    for failure in (EvidenceError, NoLeader, *database.UNAVAILABLE):
        app.add_exception_handler(failure, _unavailable)
    for router in ROUTERS:
        app.include_router(router)
    console.mount(app, services)
    return app


async def _unavailable(request: Request, error: Exception) -> JSONResponse:
    detail = database.explain(error) if isinstance(error, database.UNAVAILABLE) else str(error)
    _log.error("%s", detail)
    return JSONResponse({"detail": detail}, 503, headers={"Retry-After": str(RETRY_AFTER)})


async def _invalid(request: Request, error: Exception) -> Response:
    """FastAPI's own reply repeats the input, which may be huge, or more than JSON can hold."""
    assert isinstance(error, RequestValidationError)
    problems = [{key: one[key] for key in ("type", "loc", "msg")} for one in error.errors()[:20]]
    return Response(json.dumps({"detail": problems}), 422, media_type="application/json")
