"""What every page shares: its checks, its headers, its frame, and how it fails."""

from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Any, Final
from urllib.parse import quote, urlencode

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader, StrictUndefined

from reknit.evidence.protocol import EvidenceError
from reknit.measures.modes import is_absence
from reknit.presentation import formats
from reknit.presentation.incident_status import STATES, incident_status
from reknit.presentation.trial_findings import findings
from reknit.server.api import faults
from reknit.server.api.approvals import approvals_of, list_approvals
from reknit.server.api.cures import refusals
from reknit.server.console.access import check_source, session_of
from reknit.server.services import Services
from reknit.store import database
from reknit.supervisor.errors import NoLeader

# Scripts come only from here. Bars are sized by style attributes.
_HEADERS: Final = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; style-src-attr 'unsafe-inline'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}

templates: Final = Environment(
    loader=PackageLoader("reknit.server.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters.update(formats.FILTERS, status=incident_status, findings=findings)
templates.globals.update(STATES=STATES, is_absence=is_absence)


class _PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        answer = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            try:
                check_source(request)
                with refusals():
                    response = await answer(request)
            except HTTPException as error:
                response = _failure(request, error.status_code, error.detail)
            except RequestValidationError as error:
                problems = (f"{problem['loc'][-1]}: {problem['msg']}." for problem in error.errors())
                response = _failure(request, 422, " ".join(problems))
            except (EvidenceError, NoLeader) as error:
                response = _failure(request, 503, str(error))
            except database.UNAVAILABLE as error:
                response = _failure(request, 503, database.explain(error))
            for name, value in _HEADERS.items():
                response.headers.setdefault(name, value)
            return response

        return guarded


def page_router() -> APIRouter:
    """A router whose routes get the console's checks, headers and error pages."""
    return APIRouter(route_class=_PageRoute)


def page(request: Request, template: str, **values: Any) -> HTMLResponse:
    """A page in the frame, with the counts that its menu shows."""
    services: Services = request.app.state.services
    waiting = {
        "incidents": len(services.state_store.open_incidents()),
        "approvals": len(list_approvals(approvals_of(services), "pending", 100)),
    }
    return render(request, template, waiting=waiting, now=services.supervisor.clock(), **values)


def render(request: Request, template: str, *, code: int = 200, **values: Any) -> HTMLResponse:
    """A template as a response."""

    def here(**changes: object) -> str:
        """This page's link, with other parameters."""
        query = urlencode({key: value for key, value in {**request.query_params, **changes}.items() if value})
        return quote(request.scope["path"]) + (f"?{query}" if query else "")

    shared = {
        "session": session_of(request),
        "section": request.scope["path"].split("/")[1],
        "here": here,
        "in_demo": faults.in_demo(),
        "waiting": {},
    }
    text = templates.get_template(template).render({**shared, **values})
    return HTMLResponse(text.encode(errors="replace"), code)


def go_to(*path: str) -> RedirectResponse:
    """A redirect to the page with these path segments."""
    return RedirectResponse("/" + "/".join(quote(part, safe="") for part in path), 303)


def _failure(request: Request, code: int, message: str) -> Response:
    if code == 401:
        wanted = f"{quote(request.scope['path'])}?{request.url.query}".rstrip("?") if request.method == "GET" else "/"
        return RedirectResponse("/sign-in" + (f"?{urlencode({'next': wanted})}" if wanted != "/" else ""), 303)
    title = "Refused" if code == 409 else HTTPStatus(code).phrase.capitalize()
    return render(request, "error.html", code=code, title=title, message=message)
