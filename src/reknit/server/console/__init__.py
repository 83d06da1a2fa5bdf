"""The console: pages that call the API's own functions, and hold no logic of the loop."""

from fastapi import FastAPI

from reknit.server.auth import Caller
from reknit.server.console import assets, routing
from reknit.server.console.pages import (
    activity,
    approvals,
    ask,
    costs,
    demo,
    incidents,
    overview,
    rewind,
    rollouts,
    runs,
    signin,
)
from reknit.server.console.sessions import ConsoleSessions
from reknit.server.services import Services
from reknit.store.console_sessions import ConsoleSessionStore
from reknit.store.database import UNAVAILABLE

PARTS = (overview, activity, incidents, rollouts, runs, approvals, rewind, costs, ask, demo, signin, assets)


def mount(app: FastAPI, services: Services) -> None:
    """Add the console to the application: its pages only if it is enabled."""
    settings = services.supervisor.config.console
    app.state.console = settings
    app.state.sessions = ConsoleSessions(
        ConsoleSessionStore(services.database), services.tokens, services.supervisor.clock
    )
    app.state.recent = {}
    app.include_router(signin.api)
    if settings.enabled:
        for part in PARTS:
            app.include_router(part.router, include_in_schema=False)
        for status in (404, 405):
            app.add_exception_handler(status, routing.unknown_address)


def sign_in_link(app: FastAPI, url: str) -> str | None:
    """A link that signs an operator in, or None when the console is off.

    It is for whoever started the server, who can read its tokens anyway.
    """
    if not app.state.console.enabled:
        return None
    tokens = app.state.services.tokens
    try:
        return url + signin.link_path(
            app.state.sessions, Caller("operator", "operator", tokens.fingerprint(tokens["operator"]))
        )
    except UNAVAILABLE:  # a full disk is no reason to stay down
        return url
