"""Finding runs."""

from typing import Annotated, Final, Literal

from fastapi import APIRouter, Query

from reknit.evidence.embedded.search import search_store
from reknit.evidence.search import RunPage, RunQuery, search_among
from reknit.server.auth import VIEWER
from reknit.server.services import Running

router = APIRouter(prefix="/api/v1", tags=["Reports"], dependencies=[VIEWER])

RunStatus = Literal["ok", "failed", "stopped", "running"]
_LATEST: Final = 200  # runs that are fetched from a source other than the embedded store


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
    wanted = RunQuery(text=q.strip(), service=service, status=status, before=before, limit=limit)
    if services.evidence is services.embedded:
        with services.database.read() as connection:
            return search_store(connection, wanted)
    latest = services.evidence.runs(limit=_LATEST, service=service)
    found = search_among(latest, wanted, complete=len(latest) < _LATEST)
    if wanted.text and not found.runs and (older := services.evidence.run(wanted.text.lower())):
        return search_among([older.run], wanted, complete=True)
    return found
