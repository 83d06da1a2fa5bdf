"""Watch the HTTP libraries, for the model calls of unknown clients and for what a writing tool sends."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from operator import itemgetter
from types import ModuleType
from typing import Any, Final, Self

from reknit.common.background import THREAD_PREFIX
from reknit.guard.active import active_guard
from reknit.guard.errors import ReknitError
from reknit.guard.model_calls.call import ModelCall
from reknit.guard.model_calls.unseen import is_model_route, note_unseen_call
from reknit.guard.plans.sent_requests import SentRequests
from reknit.guard.plans.sent_requests import under_way as write_under_way
from reknit.integrations.clients import CLIENTS
from reknit.integrations.clients.gateways import gateway_headers, may_reach_gateway
from reknit.integrations.clients.sending import sending

Request = tuple[Any, Any, Any]  # the method, the address or the path, and the body

# Gemini's Deep Research is named as an agent, in place of a model.
_MODEL_IN_BODY: Final = re.compile(rb'"(?:model"\s*:\s*"|agent"\s*:\s*"(?=deep-research))([\w./:@-]{1,200})"')
_MODEL_IN_PATH: Final = re.compile(r"/models?/([\w.%@-]{1,200})")
_LOWER_NAME_AND_VALUE: Final = itemgetter(1, 2)  # of an entry in httpx's list of headers


def patch(module: ModuleType) -> None:
    """Watch the requests of one of the HTTP libraries."""
    name = module.__name__
    if name == "http.client":
        _watch(module.HTTPConnection, "request", _plain_request)
        _watch_connection(module.HTTPConnection)
    elif name == "urllib3.connectionpool":  # under requests and botocore
        _watch(module.HTTPConnectionPool, "urlopen", _plain_request)
    elif name == "aiohttp.client":
        _watch_async(module.ClientSession, "_request", _aiohttp_request)
    else:
        _watch(module.Client, "send", _httpx_request)
        _watch_async(module.AsyncClient, "send", _httpx_request)


def _plain_request(method: str, url: str, body: Any = None, *args: Any, **kwargs: Any) -> Request:
    return method, url, body


def _aiohttp_request(method: str, str_or_url: Any, *, data: Any = None, json: Any = None, **kwargs: Any) -> Request:
    return method, str_or_url, json or data


def _httpx_request(request: Any, **kwargs: Any) -> Request:
    return request.method, request.url.path, getattr(request, "_content", None)  # an upload's has not been read


def _watch(kind: Any, name: str, read: Callable[..., Request]) -> None:
    original = getattr(kind, name)

    @wraps(original)
    def send(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _notice(read, args, kwargs):
            sent = write_under_way()
            if sent is None:
                return original(self, *args, **kwargs)
            with _Noting(sent, read, args, kwargs) as noting:
                return noting.answered(original(self, *args, **kwargs))
        token = sending.set((self, None))  # one library may call another
        try:
            return original(self, *args, **kwargs)
        finally:
            sending.reset(token)

    setattr(kind, name, send)


def _watch_async(kind: Any, name: str, read: Callable[..., Request]) -> None:
    original = getattr(kind, name)

    @wraps(original)
    async def send(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _notice(read, args, kwargs):
            sent = write_under_way()
            if sent is None:
                return await original(self, *args, **kwargs)
            with _Noting(sent, read, args, kwargs) as noting:
                return noting.answered(await original(self, *args, **kwargs))
        token = sending.set((self, None))
        try:
            return await original(self, *args, **kwargs)
        finally:
            sending.reset(token)

    setattr(kind, name, send)


def _watch_connection(kind: Any) -> None:
    """`http.client` answers apart from the request. Only here does each of urllib3's own retries show, too."""
    put_request = kind.putrequest
    get_response = kind.getresponse

    @wraps(put_request)
    def putrequest(self: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
        self._reknit_request = None if write_under_way() is None else (method, url)
        return put_request(self, method, url, *args, **kwargs)

    @wraps(get_response)
    def getresponse(self: Any) -> Any:
        request = getattr(self, "_reknit_request", None)
        sent = write_under_way()
        if request is None or sent is None:
            return get_response(self)
        with _Noting(sent, _plain_request, request, {}) as noting:
            return noting.answered(get_response(self))

    kind.putrequest = putrequest
    kind.getresponse = getresponse


class _Noting:
    """Tells a writing tool's record how one of its requests ended. A model call writes nothing."""

    def __init__(
        self, sent: SentRequests, read: Callable[..., Request], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._sent = sent
        self._request = partial(read, *args, **kwargs)

    def answered(self, response: Any) -> Any:
        """Note a response, and give it back. The `request` of `http.client` gives none."""
        with suppress(Exception):
            for one in (*getattr(response, "history", ()), response):  # with the redirects that led to it
                self._note(getattr(one, "status_code", None) or one.status)
        return response

    def _note(self, outcome: int | BaseException) -> None:
        if sending.get() is None:
            method, url, _ = self._request()
            self._sent.note_request(method, str(url), outcome)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            with suppress(Exception):
                self._note(error)


def _notice(read: Callable[..., Request], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the request is a model call that nothing has counted. Raises a ReknitError if it is refused."""
    under_way = sending.get()
    if under_way is not None:
        call = under_way[1]
        if call is not None and not call.ended and may_reach_gateway(call):
            _mark(read, args, kwargs, call)
        return False
    guard = active_guard()
    if not (guard.on and CLIENTS["http"].enabled) or threading.current_thread().name.startswith(THREAD_PREFIX):
        return False
    try:
        method, url, body = read(*args, **kwargs)
        path = str(url).partition("?")[0]
        if method.upper() != "POST" or not is_model_route(path, names_model=True):
            return False
        model = _model_in(body)
        if not is_model_route(path, names_model=model is not None):
            return False
        if model is None and (found := _MODEL_IN_PATH.search(path)):
            model = found[1]
        note_unseen_call(guard, "calls to models through an unknown client, or plain HTTP,", model)
    except ReknitError:
        raise
    except Exception as error:
        guard.fault("reading an HTTP request", error)
        return False
    return True


def _mark(read: Callable[..., Request], args: tuple[Any, ...], kwargs: dict[str, Any], call: ModelCall) -> None:
    """Tell a gateway that the guard has the call. A header that the caller has set stays."""
    try:
        if read is _httpx_request:
            request = args[0] if args else kwargs["request"]
            own = dict(map(_LOWER_NAME_AND_VALUE, request.headers._list))  # its public views each loop in Python
            for name, value in gateway_headers(own, request.url.path, call).items():
                request.headers.setdefault(name, value)
        elif read is _aiohttp_request and isinstance(given := kwargs.get("headers"), dict):
            own = {str(name).lower().encode(): str(value).encode(errors="replace") for name, value in given.items()}
            kwargs["headers"] = gateway_headers(own, str(read(*args, **kwargs)[1]), call) | given
    except Exception as error:
        call.guard.fault("marking a request for the gateway", error)


def _model_in(body: Any) -> str | None:
    if isinstance(body, dict):
        model = body.get("model")
        return model if isinstance(model, str) else None
    if isinstance(body, str):
        body = body.encode(errors="replace")
    found = _MODEL_IN_BODY.search(body) if isinstance(body, bytes | bytearray) else None
    return found[1].decode() if found else None
