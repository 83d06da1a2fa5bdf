"""The console's styles and scripts, and the charting library out of its Python package."""

import gzip
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Final

from fastapi import Request, Response
from starlette.staticfiles import StaticFiles

from reknit.server.console.rendering import page_router

router = page_router()

_OWN: Final = StaticFiles(directory=Path(__file__).parent / "static")


@cache
def _plotly() -> bytes:
    return gzip.compress(files("plotly").joinpath("package_data/plotly.min.js").read_bytes(), 4)


@router.get("/assets/plotly.min.js")
def get_plotly() -> Response:
    """Megabytes, which a phone should fetch packed, and once."""
    headers = {"Content-Encoding": "gzip", "Cache-Control": "max-age=604800"}
    return Response(_plotly(), headers=headers, media_type="text/javascript")


@router.get("/assets/{name}")
async def get_asset(request: Request, name: str) -> Response:
    response = await _OWN.get_response(name, request.scope)
    response.headers["Cache-Control"] = "no-cache"  # kept, and checked against its tag
    return response
