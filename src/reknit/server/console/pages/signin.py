"""Signing in and out. A link's code is in its fragment, which browsers send to no server and so to no log."""

from typing import Annotated

from fastapi import APIRouter, Form, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from reknit.replies import SignInLink
from reknit.server.auth import Caller, Viewer
from reknit.server.console.access import Sender, is_own_page, new_cookie_name, session_of, sessions_of
from reknit.server.console.rendering import go_to, render
from reknit.server.console.routing import page_router
from reknit.server.console.sessions import LINK_SECONDS, SESSION_SECONDS, ConsoleSessions
from reknit.server.services import Running

api = APIRouter(prefix="/api/v1/console", tags=["Console"])
router = page_router()


def link_path(sessions: ConsoleSessions, caller: Caller) -> str:
    """The path of a new link that signs this caller in."""
    return f"/sign-in#{sessions.links.issue(caller)}"


@api.post("/links")
def make_link(request: Request, services: Running, caller: Viewer, as_viewer: bool = False) -> SignInLink:
    """A link that signs one browser in, with the role of the token that asked for it."""
    if not request.app.state.console.enabled:
        raise HTTPException(409, "The console is off. Start the supervisor without --no-console or console.enabled.")
    if as_viewer and caller.role != "viewer":  # it is for someone else, and must end when the viewer token does
        caller = Caller("viewer", "viewer", services.tokens.fingerprint(services.tokens["viewer"]))
    return SignInLink(path=link_path(sessions_of(request), caller), role=caller.role, seconds=LINK_SECONDS)


@router.get("/sign-in")
def show_form(request: Request, next: str = "/") -> Response:
    """The sign-in page."""
    return render(request, "sign_in.html", next=next, problem=None, name="")


@router.post("/sign-in")
def sign_in(
    request: Request,
    services: Running,
    code: Annotated[str, Form()] = "",
    token: Annotated[str, Form()] = "",
    name: Annotated[str, Form(max_length=64)] = "",
    next: Annotated[str, Form()] = "/",
) -> Response:
    """Begin a session, from a link's code or a token."""
    sessions = sessions_of(request)
    current = session_of(request)
    onward = RedirectResponse(next if is_own_page(next) else "/", 303)
    if code:
        link = sessions.links.take(code)
        if link is None:
            problem = "That link has been used, or has run out. Ask for another, or give a token."
            return onward if current else render(request, "sign_in.html", code=403, next=next, problem=problem, name="")
        caller = link.caller
    elif (role := services.tokens.role_of(token.strip())) in ("viewer", "operator"):
        name = "".join(filter(str.isprintable, name)).strip()
        caller = Caller(role, name or role, services.tokens.fingerprint(token.strip()))
    else:
        problem = "That is not this supervisor's viewer or operator token."
        return render(request, "sign_in.html", code=403, next=next, problem=problem, name=name)
    if current:
        sessions.cookies.take(request.cookies[request.state.cookie])
    onward.set_cookie(
        new_cookie_name(request),
        sessions.cookies.issue(caller),
        max_age=SESSION_SECONDS,
        httponly=True,
        samesite="lax",  # so that a link in a page or a chat opens signed in
        secure=request.url.scheme == "https" or request.headers.get("origin", "").startswith("https://"),
    )
    return onward


@router.post("/sign-out")
def sign_out(request: Request, _: Sender) -> Response:
    """End the session."""
    sessions_of(request).cookies.take(request.cookies[request.state.cookie])
    response = go_to("sign-in")
    response.delete_cookie(request.state.cookie)
    return response
