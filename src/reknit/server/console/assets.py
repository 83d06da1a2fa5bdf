"""The console's styles and scripts, and the charting library out of its Python package."""

from importlib.util import find_spec
from pathlib import Path
from typing import Final

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from reknit.server.console.pages import page_router

router = page_router()

_OWN: Final = StaticFiles(directory=Path(__file__).parent / "static")
_PLOTLY: Final = "plotly.min.js"


def _plotly() -> StaticFiles:
    """Found without importing it, which is slow."""
    spec = find_spec("plotly")
    if spec is None or spec.origin is None:
        raise HTTPException(404, "plotly is not installed.")
    return StaticFiles(directory=Path(spec.origin).parent / "package_data")


@router.get("/assets/{name}")
async def get_asset(request: Request, name: str) -> Response:
    response = await (_plotly() if name == _PLOTLY else _OWN).get_response(name, request.scope)
    response.headers["Cache-Control"] = "no-cache"  # kept, and checked against its tag
    return response
