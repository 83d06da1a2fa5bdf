"""The openai, anthropic and groq clients, which share one generated core.

`request` is above the clients' own retries, covers clients made earlier, and lets our exceptions through unwrapped.
"""

import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from copy import copy
from functools import partial, wraps
from types import ModuleType
from typing import Any, Final

import anyio

from reknit.formats.prices import listed_price
from reknit.formats.wire import Body, Format
from reknit.guard.active import active_guard
from reknit.guard.model_calls.call import Endpoint, ModelCall
from reknit.guard.telemetry.spans import CLIENT_RETRIES
from reknit.integrations.clients.streams import Tap

_FORMATS: Final[dict[str, Format]] = {
    "/chat/completions": "chat",
    "/openai/v1/chat/completions": "chat",
    "/responses": "responses",
    "/v1/messages": "messages",
}
_BILLED_UNSEEN: Final = ("/completions", "/embeddings", "/images/", "/audio/", "/batches", "/threads/", "/compact")

_sending: ContextVar[tuple[object, ModelCall] | None] = ContextVar("reknit_sending", default=None)


def patch(module: ModuleType) -> None:
    provider = module.__name__.partition(".")[0]
    for client, wrap in ((module.SyncAPIClient, _sync), (module.AsyncAPIClient, _async)):
        # An instrumentor that came first has put the unguarded method on a subclass.
        for kind in (client, *(kind for kind in _subclasses(client) if "request" in vars(kind))):
            kind.request = wraps(kind.request)(wrap(kind.request, provider))
        client._sleep_for_retry = _counted(client._sleep_for_retry)
    listed_price("")  # load the price list now, rather than during the first call


def _subclasses(kind: Any) -> list[Any]:
    return [found for child in kind.__subclasses__() for found in (child, *_subclasses(child))]


def _sync(send: Callable[..., Any], provider: str) -> Callable[..., Any]:
    def request(self: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        if (exchange := _Exchange.of(self, provider, options)) is None:
            return send(self, cast_to, options, *args, **kwargs)
        while True:
            try:
                for pause in exchange.begin().pauses(threading.get_ident()):
                    time.sleep(pause)
                result = send(self, cast_to, exchange.options(), *args, **kwargs)
            except BaseException as error:
                if not exchange.failed(error):
                    raise
            else:
                exchange.answered(result)
                return result

    return request


def _async(send: Callable[..., Any], provider: str) -> Callable[..., Any]:
    async def request(self: Any, cast_to: Any, options: Any, *args: Any, **kwargs: Any) -> Any:
        if (exchange := _Exchange.of(self, provider, options)) is None:
            return await send(self, cast_to, options, *args, **kwargs)
        while True:
            try:
                for pause in exchange.begin().pauses(None):
                    await anyio.sleep(pause)
                result = await send(self, cast_to, exchange.options(), *args, **kwargs)
            except BaseException as error:
                if not exchange.failed(error):
                    raise
            else:
                exchange.answered(result)
                return result

    return request


def _counted(sleep: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(sleep)
    def sleep_for_retry(*args: Any, **kwargs: Any) -> Any:
        if (sending := _sending.get()) is not None:
            attributes = sending[1].span.attributes
            attributes[CLIENT_RETRIES] = attributes.get(CLIENT_RETRIES, 0) + 1
        return sleep(*args, **kwargs)

    return sleep_for_retry


class _Exchange:
    """One request as its caller sees it: a model call, and a second if the first is refused for its length."""

    _call: ModelCall | None = None
    _trim_to: int | None = None

    def __init__(self, endpoint: Endpoint, options: Any, body: Body) -> None:
        self._endpoint = endpoint
        self._options = options
        self._body = body

    @classmethod
    def of(cls, client: Any, provider: str, options: Any) -> "_Exchange | None":
        guard = active_guard()
        sending = _sending.get()
        if not guard.on or (sending is not None and sending[0] is options):  # a wrapper above has this very request
            return None
        try:
            path = options.url.partition("?")[0]
            body = options.json_data
            if options.method.lower() != "post":
                return None
            if path not in _FORMATS or not isinstance(body, dict):
                if kind := next((kind for kind in _BILLED_UNSEEN if kind in path), None):
                    guard.warn(f"{provider} calls to {kind.strip('/')} are not guarded, and count in no budget")
                return None
            if options.extra_json:  # which overrides the body, model included
                merged = {**body, **options.extra_json}
                body = {key: value for key, value in merged.items() if type(value).__name__ != "Omit"}
            return cls(Endpoint(_FORMATS[path], provider, _address(client)), options, body)
        except Exception as error:
            guard.fault(f"reading a request of {provider}", error)
            return None

    def begin(self) -> ModelCall:
        """Raises if the call is refused."""
        self._call = ModelCall(active_guard(), self._endpoint, self._body, self._trim_to)
        return self._call

    def options(self) -> Any:
        """What to send, once the call is admitted."""
        call = self._call
        options = self._options
        assert call is not None
        if call.body is not self._body:
            options = copy(options)
            options.json_data = call.body
            options.extra_json = None
        if callable(getattr(options, "post_parser", None)):
            options = copy(options)
            options.post_parser = partial(_parse, call, options.post_parser)
        _sending.set((options, call))
        return options

    def failed(self, error: BaseException) -> bool:
        """Whether to send it again."""
        call = self._call
        self._call = None
        if call is None:
            return False
        _sending.set(None)
        call.fail(error)
        self._trim_to = call.size_for_retry()
        return self._trim_to is not None

    def answered(self, result: Any) -> None:
        assert self._call is not None
        _sending.set(None)
        members = getattr(result, "__dict__", {})
        response = members.get("http_response") or members.get("response")  # a raw response, or a stream
        if not hasattr(response, "iter_bytes"):
            self._call.end(result)
            return
        try:
            Tap(self._call, response).attach(response)
        except Exception as error:
            self._call.guard.fault("following a response", error)
            self._call.settle(self._call.estimate(0), None)


def _parse(call: ModelCall, parser: Callable[[Any], Any], response: Any) -> Any:
    call.received = response
    return parser(response)


def _address(client: Any) -> str:
    """Kept on the client, since writing a URL out takes microseconds."""
    url = client.base_url
    known = client.__dict__.get("_reknit_address")
    if known is None or known[0] is not url:
        known = client._reknit_address = (url, str(url))
    return str(known[1])
