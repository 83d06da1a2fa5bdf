"""Drive the guard's model calls from google-genai.

`_request_once` has the final address and body, covers clients made earlier, and is below the retries that a user may
turn on, so each of those is admitted afresh.
"""

import re
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial, wraps
from types import ModuleType
from typing import Any, Final

from reknit.formats import WireRequest, format_for
from reknit.formats.prices import listed_price
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.integrations.clients.exchanges import ClientExchange, exchange_under_way
from reknit.integrations.clients.parsed_streams import ParsedStream
from reknit.integrations.google_genai import PATCH
from reknit.integrations.patching import require

_ADDRESS: Final = re.compile(r"(\w+://[^/]*)([^?]*)(.*)")


def patch(module: ModuleType) -> None:
    """Patch `google.genai._api_client`."""
    require(module.HttpResponse, "_iter_response_stream", "_aiter_response_stream")
    client = module.BaseApiClient
    client._request_once = _sync(client._request_once)
    client._async_request_once = _async(client._async_request_once)
    listed_price("")  # load the price list now, rather than during the first call


def _sync(send: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(send)
    def request_once(client: Any, http_request: Any, *args: Any, **kwargs: Any) -> Any:
        exchange = _exchange_for(client, http_request, lambda sent: send(client, sent, *args, **kwargs))
        return send(client, http_request, *args, **kwargs) if exchange is None else exchange.run()

    return request_once


def _async(send: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(send)
    async def request_once(client: Any, http_request: Any, *args: Any, **kwargs: Any) -> Any:
        exchange = _exchange_for(client, http_request, lambda sent: send(client, sent, *args, **kwargs))
        return await (send(client, http_request, *args, **kwargs) if exchange is None else exchange.run_async())

    return request_once


class _GeminiExchange(ClientExchange):
    def __init__(self, endpoint: Endpoint, path: str, http_request: Any, send: Callable[[Any], Any]) -> None:
        super().__init__(endpoint, WireRequest(path, http_request.data))
        self._http_request = http_request
        self._send = send

    def send(self, wire: WireRequest) -> Any:
        sent = self._http_request
        if wire is not self.request:
            sent = replace(sent, url=sent.url.replace(self.request.path, wire.path, 1), data=wire.body)
        return self._send(sent)

    def accepts(self, result: Any) -> bool:
        body = result.response_stream
        if isinstance(body, list):
            return self.exchange.received("".join(body).encode(errors="replace"), "application/json") is not None
        stream = self.exchange.streaming("text/event-stream")
        events = ParsedStream[str](stream, partial(str.encode, errors="replace"))
        kind = type(result)
        result._iter_response_stream = lambda: events.follow(kind._iter_response_stream(result))
        result._aiter_response_stream = lambda: events.follow_async(kind._aiter_response_stream(result))
        weakref.finalize(result, stream.finish).atexit = False
        return True

    def resends_after(self, error: BaseException) -> bool:
        status = getattr(error, "code", None)
        return self.exchange.failed(error, status if isinstance(status, int) else None, getattr(error, "details", None))


def _exchange_for(client: Any, http_request: Any, send: Callable[[Any], Any]) -> _GeminiExchange | None:
    """None if the request is to pass by the guard."""
    if not PATCH.active() or exchange_under_way() is not None or not isinstance(http_request.data, dict):
        return None
    route = _route(http_request.url, bool(client.vertexai))
    return None if route is None else _GeminiExchange(*route, http_request, send)


@lru_cache(maxsize=256)
def _route(url: str, is_vertex: bool) -> tuple[Endpoint, str] | None:
    """The endpoint and the path; None if the address is no model call's."""
    address = _ADDRESS.fullmatch(url)
    format = format_for(address[2]) if address else None
    if address is None or format is None:
        return None
    return Endpoint(format, "gcp.vertex_ai" if is_vertex else "gcp.gemini", address[1]), address[2]
