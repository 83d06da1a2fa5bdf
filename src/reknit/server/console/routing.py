"""What every route of the console shares: its checks, its headers, and how it fails.

A form that holds `ui.csrf(session)`, and whose action ends in a redirect, is safe to send twice. If its action raises
an HTTPException or one of the supervisor's refusals, the person is returned to the form, with what they typed.
"""

from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, Final
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException as StarletteHTTPException

from reknit.evidence.protocol import EvidenceError
from reknit.presentation.formats import words
from reknit.server.api.cures import refusals
from reknit.server.console import submissions
from reknit.server.console.access import check_source, is_own_page, submissions_of
from reknit.server.console.rendering import render
from reknit.server.console.submissions import MISTAKE_PARAMETER, TOKEN_FIELD, Submission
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
_FOR_PROGRAMS: Final = ("api", "v1", "mcp", "webhooks", ".well-known")  # the first segments of paths that get JSON
_TITLES: Final = {409: "Refused", 422: "Not understood"}
_NOT_ALLOWED: Final = (401, 403)  # which no change to a form's fields would mend

_Handler = Callable[[Request], Awaitable[Response]]


class _PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        answer = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            try:
                with _as_http_errors():
                    check_source(request)
                    response = await (_submit(request, answer) if request.method == "POST" else answer(request))
            except HTTPException as error:
                response = _failure(request, error.status_code, error.detail)
            return _with_headers(response)

        return guarded


def page_router() -> APIRouter:
    """A router whose routes get the console's checks, headers and error pages."""
    return APIRouter(route_class=_PageRoute)


async def unknown_address(request: Request, error: Exception) -> Response:
    """The answer to a request that no route took: a page for a person, and JSON for a program."""
    assert isinstance(error, StarletteHTTPException)
    is_for_programs = request.scope["path"].split("/")[1] in _FOR_PROGRAMS
    if is_for_programs or request.method != "GET":
        return await http_exception_handler(request, error)
    try:
        with _as_http_errors():
            check_source(request)
            response = await run_in_threadpool(_failure, request, error.status_code, "No page has this address.")
    except HTTPException as refusal:
        response = _failure(request, refusal.status_code, refusal.detail)
    response.headers.update(error.headers or {})
    return _with_headers(response)


async def _submit(request: Request, answer: _Handler) -> Response:
    """Carry a form's action out once, however often it is sent."""
    fields = {name: text for name, text in (await request.form()).items() if isinstance(text, str)}
    own = await run_in_threadpool(submissions_of, request) if TOKEN_FIELD in fields else None
    if own is None:
        return await answer(request)
    id = submissions.submission_id(request.scope["path"], fields)
    if location := await own.begin(id):
        return RedirectResponse(location, 303)
    outcome = None
    try:
        response, outcome = await _act(request, answer, id, fields)
        return response
    finally:
        if outcome is None:
            await run_in_threadpool(own.abandon, id)
        else:
            await run_in_threadpool(own.finish, id, outcome)


async def _act(
    request: Request, answer: _Handler, id: str, fields: Mapping[str, str]
) -> tuple[Response, Submission | None]:
    try:
        with _as_http_errors():
            response = await answer(request)
    except HTTPException as error:
        form_page = _form_page(request, id)
        if form_page is None or error.status_code in _NOT_ALLOWED:
            raise
        return RedirectResponse(form_page, 303), submissions.refused(form_page, error.detail, fields)
    location = response.headers.get("location")
    return response, Submission(location=location) if location else None


def _form_page(request: Request, id: str) -> str | None:
    """The address of the page that a form was sent from, marked to show this submission's mistake."""
    try:
        source = urlsplit(request.headers.get("referer", ""))
    except ValueError:
        return None
    query = urlencode({**dict(parse_qsl(source.query)), MISTAKE_PARAMETER: id})
    return f"{source.path}?{query}" if is_own_page(source.path) else None


@contextmanager
def _as_http_errors() -> Iterator[None]:
    try:
        with refusals():
            yield
    except RequestValidationError as error:
        problems = (f"{words(str(problem['loc'][-1]))}: {problem['msg']}." for problem in error.errors())
        raise HTTPException(422, " ".join(problems)) from None
    except (EvidenceError, NoLeader) as error:
        raise HTTPException(503, str(error)) from None
    except database.UNAVAILABLE as error:
        raise HTTPException(503, database.explain(error)) from None


def _with_headers(response: Response) -> Response:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    return response


def _failure(request: Request, code: int, message: str) -> Response:
    if code == 401:
        wanted = f"{quote(request.scope['path'])}?{request.url.query}".rstrip("?") if request.method == "GET" else "/"
        return RedirectResponse("/sign-in" + (f"?{urlencode({'next': wanted})}" if wanted != "/" else ""), 303)
    title = _TITLES.get(code) or HTTPStatus(code).phrase.capitalize()
    return render(request, "error.html", code=code, title=title, message=message)
