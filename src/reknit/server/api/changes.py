"""The timeline of changes, for viewers."""

from fastapi import APIRouter

from reknit.server.api.reports import Limit
from reknit.server.auth import VIEWER
from reknit.server.services import Running
from reknit.store.changes import Change
from reknit.supervisor.changes.timeline import stored_changes

router = APIRouter(prefix="/api/v1", tags=["Reports"], dependencies=[VIEWER])


@router.get("/changes")
def list_changes(services: Running, limit: Limit = 100, service: str | None = None) -> list[Change]:
    """Releases, and new prompts, tools, settings, knobs and models, the newest first."""
    return stored_changes(services.state_store, service, limit)
