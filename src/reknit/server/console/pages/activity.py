"""Activity: what people have done, such as pausing cures."""

from typing import Final, Literal

from fastapi import Request, Response

from reknit.server.console.access import Reader
from reknit.server.console.rendering import page
from reknit.server.console.routing import page_router
from reknit.server.services import Running

router = page_router()

_SHOWN: Final = 200
_SEARCHED: Final = 10_000


@router.get("/activity")
def show_activity(request: Request, services: Running, _: Reader, only: Literal["", "pauses"] = "") -> Response:
    """The page of operators' actions, the latest first."""
    actions = services.state_store.actions(_SEARCHED if only else _SHOWN)
    if only:
        actions = [action for action in actions if action.action in ("pause", "resume")]
    return page(request, "activity.html", actions=actions[:_SHOWN], only=only, most=_SHOWN)
