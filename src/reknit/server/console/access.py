"""Which requests the console answers. A page takes `session: Reader`, and an action `caller: Actor`."""

import re
from hmac import compare_digest
from ipaddress import ip_address
from typing import Annotated, Final
from urllib.parse import urlsplit

from fastapi import Depends, Form, HTTPException, Request

from reknit.server.auth import Caller
from reknit.server.console.sessions import ConsoleSession, ConsoleSessions
from reknit.server.console.submissions import Submissions
from reknit.server.services import Services
from reknit.store.console_sessions import ConsoleSessionStore

_COOKIE_PREFIX: Final = "reknit_session_"
_MOST_COOKIES: Final = 40  # that are tried


def new_cookie_name(request: Request) -> str:
    """Browsers share cookies between ports, and a demo must not sign anyone out of the supervisor beside it."""
    port = (request.headers.get("origin") or request.headers.get("host", "")).rpartition(":")[2]
    return _COOKIE_PREFIX + (port if port.isascii() and port.isdigit() else "")


def sessions_of(request: Request) -> ConsoleSessions:
    """The application's sessions."""
    sessions: ConsoleSessions = request.app.state.sessions
    return sessions


def session_of(request: Request) -> ConsoleSession | None:
    """The session of the request's cookie, if it has one. That cookie's name is then `request.state.cookie`."""
    if not hasattr(request.state, "session"):
        request.state.session = None  # for the page that reports it, if the store fails
        # A proxy may put a replica's own port in Host, so the name that it suggests is only the likeliest.
        likeliest = new_cookie_name(request)
        names = [name for name in reversed(request.cookies) if name.startswith(_COOKIE_PREFIX)]
        for name in sorted(names, key=lambda name: name != likeliest)[:_MOST_COOKIES]:
            if found := sessions_of(request).cookies.find(request.cookies[name]):
                request.state.session = found
                request.state.cookie = name
                break
    session: ConsoleSession | None = request.state.session
    return session


def submissions_of(request: Request) -> Submissions | None:
    """The forms that the request's session has sent, if it has a session."""
    services: Services = request.app.state.services
    session = session_of(request)
    return Submissions(ConsoleSessionStore(services.database), session, services.supervisor.clock) if session else None


def is_own_page(address: str) -> bool:
    """Whether a redirect to this address stays in the console."""
    return re.fullmatch(r"/([\w?][\w./%?&=+*~-]*)?", address, re.ASCII) is not None


def check_source(request: Request) -> None:
    """Refuses a name that someone else could point at this address, and a form that another site sent."""
    host = request.headers.get("host", "")
    listed = request.app.state.console.hosts
    name = host_name(f"//{host}")
    if not is_own_name(request, name):
        raise HTTPException(400, "The console does not answer to this name. Add it to console.hosts in reknit.yaml.")
    origin = request.headers.get("origin")
    if request.method == "GET" or origin is None or origin.partition("://")[2] == host:
        return
    if name in listed or host_name(origin) not in listed:  # a proxy may have put our own address in Host
        raise HTTPException(403, "This form was sent from another site.")


def is_own_name(request: Request, name: str) -> bool:
    """Whether nobody else could point this name at the supervisor's address."""
    return name == "localhost" or name in request.app.state.console.hosts or _is_address(name)


def host_name(url: str) -> str:
    """The host in an address, or nothing if it has none."""
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _reader(request: Request) -> ConsoleSession:
    if session := session_of(request):
        return session
    raise HTTPException(401, "Sign in first.")


Reader = Annotated[ConsoleSession, Depends(_reader)]


async def _sender(session: Reader, csrf: Annotated[str, Form()] = "") -> ConsoleSession:
    if not compare_digest(csrf.encode(errors="replace"), session.csrf.encode()):
        raise HTTPException(403, "This form is not from your session. Reload the page, and try again.")
    return session


Sender = Annotated[ConsoleSession, Depends(_sender)]


async def _actor(session: Sender) -> Caller:
    if not session.can_act:
        raise HTTPException(403, "You are signed in as a viewer, and only an operator can do this.")
    return session.caller


Actor = Annotated[Caller, Depends(_actor)]
