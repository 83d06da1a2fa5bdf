"""Routes for whoever keeps the supervisor running."""

from fastapi import APIRouter, HTTPException
from fastapi.responses import PlainTextResponse
from starlette.concurrency import run_in_threadpool

from reknit.replies import Reloaded
from reknit.server.auth import VIEWER, Operator
from reknit.server.ingest.intake import RETRY_AFTER
from reknit.server.runtime.process import ThisProcess
from reknit.server.runtime.reloading import ReloadRefused
from reknit.server.services import Running

router = APIRouter(tags=["Operations"])


@router.get("/healthz")
async def health() -> dict[str, str]:
    """Answers while the process serves. Needs no token."""
    return {"status": "ok"}


@router.get("/readyz", responses={503: {"description": "It is shutting down, or its database does not answer"}})
async def readiness(process: ThisProcess) -> dict[str, str]:
    """Whether to send this supervisor traffic. Needs no token."""
    if process.stopping():
        problem = "The supervisor is shutting down."
    elif not await process.database_probe.answers():
        problem = "The database does not answer."
    else:
        return {"status": "ready"}
    raise HTTPException(503, problem, headers={"Retry-After": str(RETRY_AFTER)})


@router.get("/metrics", dependencies=[VIEWER], response_class=PlainTextResponse)
async def get_metrics(services: Running, process: ThisProcess) -> PlainTextResponse:
    """The supervisor's own metrics, in Prometheus's text format."""
    from reknit.server.runtime.metrics import exposition

    text = await run_in_threadpool(exposition, services, process, await process.database_probe.answers())
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


@router.post("/api/v1/reload", responses={409: {"description": "A file has a mistake, and nothing has changed"}})
def reload(process: ThisProcess, caller: Operator) -> Reloaded:
    """Read the configuration and the certificate again, on every replica."""
    try:
        return process.reloader.reload(caller.name, everywhere=True)  # this replica is seldom the leader
    except ReloadRefused as error:
        raise HTTPException(409, f"{error}\nNothing has changed.") from None
