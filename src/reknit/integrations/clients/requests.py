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
from functools import partial, wraps
from types import ModuleType
from typing import Any, Final, NamedTuple

import anyio

from reknit.formats import WireRequest, format_for
from reknit.formats.members import members_of
from reknit.formats.prices import listed_price
from reknit.guard.active import active_guard
from reknit.guard.model_calls.call import ModelCall
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.exchange import ModelExchange
from reknit.guard.model_calls.providers import DeclaredProvider
from reknit.guard.model_calls.stream_start import StreamStart
from reknit.guard.model_calls.unseen import is_billed_route, note_unseen_call
from reknit.guard.state import GuardState
from reknit.integrations.clients import CLIENTS
from reknit.integrations.clients.backup_requests import add_to_message, backup_options, backup_path, connection_errors
from reknit.integrations.clients.backups import client_at
from reknit.integrations.clients.clouds import endpoint_of
from reknit.integrations.clients.exchanges import Unanswered, exchange_under_way
from reknit.integrations.clients.read_ahead import read_start, read_start_async
from reknit.integrations.clients.sending import sending
from reknit.integrations.clients.streams import follow

_DEPLOYMENT: Final = re.compile(r"(.*)(/deployments/[^/]+)/?")  # at the end of a base address on Azure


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
        if _is_under_way(options):
            return send(self, cast_to, options, *args, **kwargs)
        attempts = _attempts_for(self, provider, options)
        if attempts is None:
            with _passing_by(self, provider, options):
                return send(self, cast_to, options, *args, **kwargs)
        while True:
            with attempts as call:
                for pause in call.pauses(threading.get_ident()):
                    time.sleep(pause)
                backup, sent = attempts.prepare(call)
                if backup is None:
                    result = send(self, cast_to, sent, *args, **kwargs)
                else:
                    result = backup.request(cast_to, sent, *args, **kwargs)
                if start := attempts.stream_start(result):
                    with connection_errors(provider, _unread(result)):
                        read_start(_unread(result), start)
                if attempts.accepts(result, start):
                    return result
                if start is not None:
                    _response_in(result).close()

    return request


def _async(send: Callable[..., Any], provider: str) -> Callable[..., Any]:
    async def request(self: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_under_way(options):
            return await send(self, cast_to, options, *args, **kwargs)
        attempts = _attempts_for(self, provider, options)
        if attempts is None:
            with _passing_by(self, provider, options):
                return await send(self, cast_to, options, *args, **kwargs)
        while True:
            with attempts as call:
                for pause in call.pauses(None):
                    await anyio.sleep(pause)
                backup, sent = attempts.prepare(call)
                if backup is None:
                    result = await send(self, cast_to, sent, *args, **kwargs)
                else:
                    result = await backup.request(cast_to, sent, *args, **kwargs)
                if start := attempts.stream_start(result):
                    with connection_errors(provider, _unread(result)):
                        await read_start_async(_unread(result), start)
                if attempts.accepts(result, start):
                    return result
                if start is not None:
                    await _response_in(result).aclose()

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


def _note_retry(retry: dict[str, Any]) -> Unanswered | None:
    """Count a client's own retry, given the arguments of its sleep. Gives what to raise if it must not go ahead."""
    under_way = sending.get()
    call = under_way[1] if under_way else None
    if call is None or call.ended:
        return None
    error = sys.exception()  # a client sleeps inside its handler
    response = retry.get("response")
    if response is None and retry.get("reason") == "http":
        response = getattr(error, "response", None)
    status = getattr(response, "status_code", None)
    if not call.is_charged_unanswered(error, status):
        call.note_client_retry()
        return None
    return Unanswered(None if status else error, status, retry.get("retries_taken", 0) + 1)


class _Attempts:
    """A `ModelExchange` in a client's terms. Each `with` is one call, and swallows an error that is to be retried."""

    _unparsed: Any = None  # the response, once the client has gone on to parse it into the caller's schema
    _call: ModelCall
    _used_tries = 0  # of those that the caller's client allows, by calls that it was kept from sending again

    def __init__(self, guard: GuardState, client: Any, route: "_Route", body: dict[str, Any], options: Any) -> None:
        self._request = WireRequest(route.deployment + route.path, body)
        self._retries = options.get_max_retries(client.max_retries) if guard.settings.failover else 0
        self._exchange = ModelExchange(
            guard, route.endpoint, self._request, reach=partial(_reach, client, route), has_retries=self._retries > 0
        )
        self._client = client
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
        if isinstance(error, Unanswered):
            error.report(self._exchange, self._call)
            self._options = copy(self._options)
            self._options.max_retries = max(self._options.get_max_retries(self._client.max_retries) - error.tries, 0)
            return True
        status = getattr(error, "status_code", None)
        if self._exchange.failed(error, status, getattr(error, "body", None), self._unparsed):
            return True
        add_to_message(error, self._exchange.failover_note)
        return False

    def prepare(self, call: ModelCall) -> tuple[Any, Any]:
        """The client to send an admitted call with, or None for the caller's own, and what to send."""
        request = call.request
        backup = None
        if request.provider is None:
            options = self._own_options(request.wire)
        else:
            backup = client_at(request.provider, self._client)
            options = backup_options(self._options, backup, self._route.path, request.wire.body)
        if self._exchange.has_backup:  # which is a better try than the client's own next one
            options = copy(options)
            options.max_retries = 0
            self._used_tries = 1
        elif self._used_tries and request.failover is None:
            self._options = copy(self._options)
            self._options.max_retries = max(min(self._options.get_max_retries(self._retries), self._retries - 1), 0)
            self._used_tries = 0
            return self.prepare(call)
        if callable(getattr(options, "post_parser", None)):
            options = copy(options)
            options.post_parser = self._parse
        sending.set((options, call))
        return backup, options

    def _own_options(self, wire: WireRequest) -> Any:
        options = self._options
        # The client takes out the header that asks for a raw response, and the next try needs it.
        if options.headers or wire is not self._request:
            options = copy(options)
        if wire is not self._request:
            options.json_data = wire.body
            options.extra_json = None
        if wire.path != self._request.path:
            options.url = self._route.root + wire.path + options.url.removeprefix(self._route.path)  # the query stays
        return options

    def _parse(self, response: Any) -> Any:
        self._unparsed = response
        return self._options.post_parser(response)

    def stream_start(self, result: Any) -> StreamStart | None:
        """What to read of the client's result before the caller has it, if anything."""
        response = _unread(result) if self._guard.settings.failover or self._guard.settings.providers else None
        return None if response is None else self._exchange.stream_start(response.headers.get("content-type", ""))

    def accepts(self, result: Any, start: StreamStart | None) -> bool:
        """Report what the client returned. False if the request is to be sent again."""
        response = _response_in(result)
        if response is None:
            return not self._exchange.answered(result)
        try:
            content_type = response.headers.get("content-type", "")
            content = response.content if response.is_closed else None
        except Exception as error:
            self._guard.fault("following a response", error)
            return not self._exchange.answered(None)
        if content is None:
            stream = self._exchange.opened(content_type, start)
            if stream is not None:
                follow(response, stream)
            return stream is not None
        passed = self._exchange.received(content, content_type)
        if passed is not None and passed != content:
            response._content = passed
        return passed is not None


def _response_in(result: Any) -> Any:
    """The HTTP response of a raw response or of a stream; None for a parsed answer."""
    members = getattr(result, "__dict__", {})
    response = members.get("http_response") or members.get("response")
    return response if hasattr(response, "iter_bytes") else None


def _unread(result: Any) -> Any:
    response = _response_in(result)
    return None if getattr(response, "is_closed", True) else response


class _Route(NamedTuple):
    """Where a client sends one kind of model call."""

    base_url: object
    path: str  # as the client names it
    endpoint: Endpoint
    root: str  # where the base address names a deployment: the address before that
    deployment: str  # and that part of it, which the guard sees as part of the path


def _is_under_way(options: Any) -> bool:
    """Whether a wrapper above has this very request, as it has when it sends one with a backup's client."""
    under_way = sending.get()
    return under_way is not None and under_way[0] is options


def _attempts_for(client: Any, provider: str, options: Any) -> _Attempts | None:
    """None if the request is to pass by the guard."""
    guard = active_guard()
    if not (guard.on and CLIENTS[provider].enabled) or exchange_under_way() is not None:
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
        return _Attempts(guard, client, route, body, options)
    except Exception as error:
        guard.fault(f"reading a request of {provider}", error)
        return None


@contextmanager
def _passing_by(client: Any, provider: str, options: Any) -> Iterator[None]:
    """Note a request that uses a model here, above the client's retries, where a refusal is not wrapped."""
    guard = active_guard()
    if (above := exchange_under_way()) is not None:
        options.max_retries = above.retries_left(options.get_max_retries(client.max_retries))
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


def _reach(client: Any, route: _Route, provider: DeclaredProvider, model: str) -> Endpoint | str:
    """Where a client's call goes at a declared provider, or else why it cannot go there."""
    backup = client_at(provider, client)
    if isinstance(backup, str):
        return backup
    if backup is client:
        return route.endpoint
    path = backup_path(backup, route.path)
    found = None if path is None else _route(backup, provider.handle.library, path)
    if found is None:
        return f"the provider {provider.name} takes no calls to {route.path}; name a backup that does"
    return found.endpoint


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
