"""The console's styles and scripts."""

from pathlib import Path
from typing import Final

from fastapi import Request, Response
from starlette.staticfiles import StaticFiles

from reknit.server.console.routing import page_router

router = page_router()

_OWN: Final = StaticFiles(directory=Path(__file__).parent / "static")


@router.get("/assets/{name}")
async def get_asset(request: Request, name: str) -> Response:
    """A style sheet, script or image."""
    response = await _OWN.get_response(name, request.scope)
    response.headers["Cache-Control"] = "no-cache"  # kept, and checked against its tag
    return response
