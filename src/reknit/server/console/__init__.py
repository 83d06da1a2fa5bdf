"""The console: pages that call the API's own functions, and hold no logic of the loop."""

from fastapi import FastAPI

from reknit.config.console import Console
from reknit.server.console import approvals, ask, assets, costs, demo, incidents, overview, rewind, runs, signin
from reknit.server.console.sessions import Sessions

PARTS = (overview, incidents, runs, approvals, rewind, costs, ask, demo, signin, assets)


def mount(app: FastAPI, settings: Console) -> None:
    app.state.console = settings
    app.state.sessions = Sessions()
    app.state.recent = {}
    app.include_router(signin.api)
    if settings.enabled:
        for part in PARTS:
            app.include_router(part.router, include_in_schema=False)


def sign_in_link(app: FastAPI, url: str) -> str | None:
    """For whoever started the server, who can read its tokens anyway. None when the console is off."""
    return url + signin.link_path(app.state.sessions, "operator", "operator") if app.state.console.enabled else None
