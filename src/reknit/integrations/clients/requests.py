"""Drive the guard's model calls from the openai, anthropic and groq clients, which share one generated core.

`request` is above the clients' own retries, covers clients made earlier, and lets our exceptions through unwrapped.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from copy import copy
from functools import wraps
from types import ModuleType
from typing import Any, Final

import anyio

from reknit.formats import WireRequest, format_for
from reknit.formats.prices import listed_price
from reknit.guard.active import active_guard
from reknit.guard.model_calls.call import ModelCall
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.exchange import ModelExchange
from reknit.guard.state import GuardState
from reknit.integrations.clients import CLIENTS
from reknit.integrations.clients.streams import follow

_BILLED_UNSEEN: Final = ("/completions", "/embeddings", "/images/", "/audio/", "/batches", "/threads/", "/compact")

# The options that are being sent, and their call.
_sending: ContextVar[tuple[object, ModelCall] | None] = ContextVar("reknit_sending", default=None)


def patch(module: ModuleType) -> None:
    """Guard the sync and async clients of a library's `_base_client` module."""
    provider = module.__name__.partition(".")[0]
    for client, wrap in ((module.SyncAPIClient, _sync), (module.AsyncAPIClient, _async)):
        # An instrumentor that came first has put the unguarded method on a subclass.
        overriding = [kind for kind in _subclasses(client) if "request" in vars(kind)]
        for kind in (client, *overriding):
            kind.request = wraps(kind.request)(wrap(kind.request, provider))
        client._sleep_for_retry = _counted(client._sleep_for_retry)
    listed_price("")  # load the price list now, rather than during the first call


def _subclasses(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _sync(send: Callable[..., Any], provider: str) -> Callable[..., Any]:
    def request(self: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        attempts = _attempts_for(self, provider, options)
        if attempts is None:
            return send(self, cast_to, options, *args, **kwargs)
        while True:
            with attempts as call:
                for pause in call.pauses(threading.get_ident()):
                    time.sleep(pause)
                return attempts.answered(send(self, cast_to, attempts.options(call), *args, **kwargs))

    return request


def _async(send: Callable[..., Any], provider: str) -> Callable[..., Any]:
    async def request(self: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        attempts = _attempts_for(self, provider, options)
        if attempts is None:
            return await send(self, cast_to, options, *args, **kwargs)
        while True:
            with attempts as call:
                for pause in call.pauses(None):
                    await anyio.sleep(pause)
                return attempts.answered(await send(self, cast_to, attempts.options(call), *args, **kwargs))

    return request


def _counted(sleep: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(sleep)
    def sleep_for_retry(*args: Any, **kwargs: Any) -> Any:
        sending = _sending.get()
        if sending is not None:
            sending[1].note_client_retry()
        return sleep(*args, **kwargs)

    return sleep_for_retry


class _Attempts:
    """A `ModelExchange` in a client's terms. Each `with` is one call, and swallows an error that is to be retried."""

    _unparsed: Any = None  # the response, once the client has gone on to parse it into the caller's schema

    def __init__(self, guard: GuardState, endpoint: Endpoint, request: WireRequest, options: Any) -> None:
        self._exchange = ModelExchange(guard, endpoint, request)
        self._guard = guard
        self._request = request
        self._options = options

    def __enter__(self) -> ModelCall:
        self._unparsed = None
        return self._exchange.begin()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        _sending.set(None)
        if error is None:
            return False
        status = getattr(error, "status_code", None)
        return self._exchange.failed(error, status, getattr(error, "body", None), self._unparsed)

    def options(self, call: ModelCall) -> Any:
        """What to send, once the call is admitted."""
        options = self._options
        wire = call.request.wire
        if wire is not self._request:
            options = copy(options)
            options.url = wire.path + options.url.removeprefix(self._request.path)  # the query stays
            options.json_data = wire.body
            options.extra_json = None
        if callable(getattr(options, "post_parser", None)):
            options = copy(options)
            options.post_parser = self._parse
        _sending.set((options, call))
        return options

    def _parse(self, response: Any) -> Any:
        self._unparsed = response
        return self._options.post_parser(response)

    def answered(self, result: Any) -> Any:
        """Report what the client returned, and return it."""
        members = getattr(result, "__dict__", {})
        response: Any = members.get("http_response") or members.get("response")  # a raw response, or a stream
        if not hasattr(response, "iter_bytes"):
            self._exchange.answered(result)
            return result
        try:
            content_type = response.headers.get("content-type", "")
            content = response.content if response.is_closed else None
        except Exception as error:
            self._guard.fault("following a response", error)
            self._exchange.answered(None)
            return result
        if content is None:
            follow(response, self._exchange.streaming(content_type))
        else:
            self._exchange.received(content, content_type)
        return result


def _attempts_for(client: Any, provider: str, options: Any) -> _Attempts | None:
    """None if the request is to pass by the guard."""
    guard = active_guard()
    sending = _sending.get()
    if not (guard.on and CLIENTS[provider].enabled):
        return None
    if sending is not None and sending[0] is options:  # a wrapper above has this very request
        return None
    try:
        if options.method.lower() != "post":
            return None
        path = options.url.partition("?")[0]
        endpoint = _endpoint(client, provider, path)
        body = options.json_data
        if endpoint is None or not isinstance(body, dict):
            _warn_if_billed(guard, provider, path)
            return None
        if options.extra_json:  # which overrides the body, model included
            merged = {**body, **options.extra_json}
            body = {key: value for key, value in merged.items() if type(value).__name__ != "Omit"}
        return _Attempts(guard, endpoint, WireRequest(path, body), options)
    except Exception as error:
        guard.fault(f"reading a request of {provider}", error)
        return None


def _warn_if_billed(guard: GuardState, provider: str, path: str) -> None:
    for kind in _BILLED_UNSEEN:
        if kind in path:
            guard.warn(f"{provider} calls to {kind.strip('/')} are not guarded, and count in no budget")
            return


def _endpoint(client: Any, provider: str, path: str) -> Endpoint | None:
    """None if the path is no model call's. The latest is kept on the client, since writing a URL out is slow."""
    url = client.base_url
    latest: tuple[object, str, Endpoint] | None = client.__dict__.get("_reknit_endpoint")
    if latest is not None and latest[0] is url and latest[1] == path:
        return latest[2]
    format = format_for(path)
    if format is None:
        return None
    endpoint = Endpoint(format, provider, str(url))
    client._reknit_endpoint = (url, path, endpoint)
    return endpoint
