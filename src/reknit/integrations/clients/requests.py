"""Drive the guard's model calls from the openai, anthropic and groq clients, which share one generated core.

`request` is above the clients' own retries, covers clients made earlier, and lets our exceptions through unwrapped.
"""

import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import wraps
from types import ModuleType
from typing import Any, Final, NamedTuple

import anyio

from reknit.formats import WireRequest, format_for
from reknit.formats.members import members_of
from reknit.formats.prices import listed_price
from reknit.guard.active import active_guard
from reknit.guard.model_calls.call import ModelCall
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.exchange import HttpStatusError, ModelExchange
from reknit.guard.model_calls.unseen import is_billed_route, note_unseen_call
from reknit.guard.state import GuardState
from reknit.integrations.clients import CLIENTS
from reknit.integrations.clients.clouds import endpoint_of
from reknit.integrations.clients.exchanges import exchange_under_way
from reknit.integrations.clients.sending import sending
from reknit.integrations.clients.streams import follow

_DEPLOYMENT: Final = re.compile(r"(.*)(/deployments/[^/]+)/?")  # at the end of a base address on Azure


class _Unanswered(Exception):
    """Ends a client's own retries after a try that may have been billed, so that the next one is admitted afresh."""

    def __init__(self, error: BaseException, status: int | None, retries_left: int) -> None:
        self.error = error
        self.status = status
        self.retries_left = retries_left


def patch(module: ModuleType) -> None:
    """Guard the sync and async clients of a library's `_base_client` module."""
    provider = module.__name__.partition(".")[0]
    for client, wrap in ((module.SyncAPIClient, _sync), (module.AsyncAPIClient, _async)):
        # An instrumentor that came first has put the unguarded method on a subclass.
        overriding = [kind for kind in _subclasses(client) if "request" in vars(kind)]
        for kind in (client, *overriding):
            kind.request = wraps(kind.request)(wrap(kind.request, provider))
    module.SyncAPIClient._sleep_for_retry = _sync_sleep(module.SyncAPIClient._sleep_for_retry)
    module.AsyncAPIClient._sleep_for_retry = _async_sleep(module.AsyncAPIClient._sleep_for_retry)
    listed_price("")  # load the price list now, rather than during the first call


def _subclasses(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _sync(send: Callable[..., Any], provider: str) -> Callable[..., Any]:
    def request(self: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        attempts = _attempts_for(self, provider, options)
        if attempts is None:
            with _passing_by(provider, options):
                return send(self, cast_to, options, *args, **kwargs)
        while True:
            with attempts as call:
                for pause in call.pauses(threading.get_ident()):
                    time.sleep(pause)
                result = send(self, cast_to, attempts.options(call), *args, **kwargs)
                if attempts.accepts(result):
                    return result

    return request


def _async(send: Callable[..., Any], provider: str) -> Callable[..., Any]:
    async def request(self: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        attempts = _attempts_for(self, provider, options)
        if attempts is None:
            with _passing_by(provider, options):
                return await send(self, cast_to, options, *args, **kwargs)
        while True:
            with attempts as call:
                for pause in call.pauses(None):
                    await anyio.sleep(pause)
                result = await send(self, cast_to, attempts.options(call), *args, **kwargs)
                if attempts.accepts(result):
                    return result

    return request


def _sync_sleep(sleep: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(sleep)
    def sleep_for_retry(*args: Any, **kwargs: Any) -> None:
        unanswered = _note_retry(kwargs)
        sleep(*args, **kwargs)
        if unanswered is not None:
            raise unanswered

    return sleep_for_retry


def _async_sleep(sleep: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(sleep)
    async def sleep_for_retry(*args: Any, **kwargs: Any) -> None:
        unanswered = _note_retry(kwargs)
        await sleep(*args, **kwargs)
        if unanswered is not None:
            raise unanswered

    return sleep_for_retry


def _note_retry(retry: dict[str, Any]) -> _Unanswered | None:
    """Count a client's own retry, given the arguments of its sleep. Gives what to raise if it must not go ahead."""
    under_way = sending.get()
    call = under_way[1] if under_way else None
    if call is None:
        return None
    error = sys.exception()  # a client sleeps inside its handler
    response = retry.get("response")
    if response is None and retry.get("reason") == "http":
        response = getattr(error, "response", None)
    status = getattr(response, "status_code", None)
    if not call.is_charged_unanswered(error, status):
        call.note_client_retry()
        return None
    if status is not None or error is None:
        error = HttpStatusError(status or 0, "")
    return _Unanswered(error, status, max(retry.get("max_retries", 0) - retry.get("retries_taken", 0) - 1, 0))


class _Attempts:
    """A `ModelExchange` in a client's terms. Each `with` is one call, and swallows an error that is to be retried."""

    _unparsed: Any = None  # the response, once the client has gone on to parse it into the caller's schema
    _call: ModelCall

    def __init__(self, guard: GuardState, route: "_Route", body: dict[str, Any], options: Any) -> None:
        self._request = WireRequest(route.deployment + route.path, body)
        self._exchange = ModelExchange(guard, route.endpoint, self._request)
        self._guard = guard
        self._route = route
        self._options = options

    def __enter__(self) -> ModelCall:
        self._unparsed = None
        self._call = self._exchange.begin()
        return self._call

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        sending.set(None)
        if error is None:
            return False
        if isinstance(error, _Unanswered):
            if not self._exchange.failed(error.error, error.status):
                self._call.return_step()
            self._options = copy(self._options)
            self._options.max_retries = error.retries_left
            return True
        status = getattr(error, "status_code", None)
        return self._exchange.failed(error, status, getattr(error, "body", None), self._unparsed)

    def options(self, call: ModelCall) -> Any:
        """What to send, once the call is admitted."""
        options = self._options
        wire = call.request.wire
        if wire is not self._request:
            options = copy(options)
            options.json_data = wire.body
            options.extra_json = None
        if wire.path != self._request.path:
            options.url = self._route.root + wire.path + options.url.removeprefix(self._route.path)  # the query stays
        if callable(getattr(options, "post_parser", None)):
            options = copy(options)
            options.post_parser = self._parse
        sending.set((options, call))
        return options

    def _parse(self, response: Any) -> Any:
        self._unparsed = response
        return self._options.post_parser(response)

    def accepts(self, result: Any) -> bool:
        """Report what the client returned. False if the request is to be sent again."""
        members = getattr(result, "__dict__", {})
        response: Any = members.get("http_response") or members.get("response")  # a raw response, or a stream
        if not hasattr(response, "iter_bytes"):
            return not self._exchange.answered(result)
        try:
            content_type = response.headers.get("content-type", "")
            content = response.content if response.is_closed else None
        except Exception as error:
            self._guard.fault("following a response", error)
            return not self._exchange.answered(None)
        if content is None:
            follow(response, self._exchange.streaming(content_type))
            return True
        passed = self._exchange.received(content, content_type)
        if passed is not None and passed != content:
            response._content = passed
        return passed is not None


class _Route(NamedTuple):
    """Where a client sends one kind of model call."""

    base_url: object
    path: str  # as the client names it
    endpoint: Endpoint
    root: str  # where the base address names a deployment: the address before that
    deployment: str  # and that part of it, which the guard sees as part of the path


def _attempts_for(client: Any, provider: str, options: Any) -> _Attempts | None:
    """None if the request is to pass by the guard."""
    guard = active_guard()
    under_way = sending.get()
    if not (guard.on and CLIENTS[provider].enabled):
        return None
    if under_way is not None and under_way[0] is options:  # a wrapper above has this very request
        return None
    if exchange_under_way() is not None:
        return None
    try:
        if options.method.lower() != "post":
            return None
        route = _route(client, provider, options.url.partition("?")[0])
        body = options.json_data
        if route is None or not isinstance(body, dict):
            return None
        if options.extra_json:  # which overrides the body, model included
            merged = {**body, **options.extra_json}
            body = {key: value for key, value in merged.items() if type(value).__name__ != "Omit"}
        return _Attempts(guard, route, body, options)
    except Exception as error:
        guard.fault(f"reading a request of {provider}", error)
        return None


@contextmanager
def _passing_by(provider: str, options: Any) -> Iterator[None]:
    """Note a request that uses a model here, above the client's retries, where a refusal is not wrapped."""
    guard = active_guard()
    path = str(getattr(options, "url", "")).partition("?")[0]
    is_post = str(getattr(options, "method", "")).lower() == "post"
    if not (guard.on and is_post and sending.get() is None and (is_billed_route(path) or format_for(path))):
        yield
        return
    if CLIENTS["http"].enabled:
        model = members_of(getattr(options, "json_data", None)).get("model")
        kind = path.rpartition("/")[2]
        note_unseen_call(guard, f"{provider} calls to {kind}", model if isinstance(model, str) else None)
    token = sending.set((options, None))
    try:
        yield
    finally:
        sending.reset(token)


def _route(client: Any, provider: str, path: str) -> _Route | None:
    """None if the path is no model call's. The latest is kept on the client, since writing a URL out is slow."""
    url = client.base_url
    latest: _Route | None = client.__dict__.get("_reknit_route")
    if latest is not None and latest.base_url is url and latest.path == path:
        return latest
    format = format_for(path)
    if format is None:
        return None
    address = str(url)
    found = (
        _DEPLOYMENT.fullmatch(address) if format.name in ("chat", "embeddings") else None
    )  # other calls go by their body
    route = _Route(url, path, endpoint_of(client, provider, format, address), *(found.groups() if found else ("", "")))
    client._reknit_route = route
    return route
