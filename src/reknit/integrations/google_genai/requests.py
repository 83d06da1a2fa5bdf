"""Drive the guard's model calls from google-genai.

`_request_once` has the final address and body, covers clients made earlier, and is below the retries that a user may
turn on, so each of those is admitted afresh.
"""

import re
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, wraps
from http import HTTPStatus
from types import ModuleType
from typing import Any, Final

from reknit.formats import WireRequest, format_for
from reknit.formats.base import EMBEDDING
from reknit.formats.prices import listed_price
from reknit.formats.streams import as_event
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.providers import DeclaredProvider
from reknit.guard.model_calls.unanswered import is_connection_error
from reknit.integrations.clients.backups import client_at
from reknit.integrations.clients.exchanges import ClientExchange, exchange_under_way
from reknit.integrations.clients.parsed_streams import ParsedStream
from reknit.integrations.clients.read_ahead import Replay
from reknit.integrations.google_genai import PATCH
from reknit.integrations.patching import require

Send = Callable[[Any, Any], Any]  # given a client and its request

_EVENTS: Final = "text/event-stream"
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
        exchange = _exchange_for(client, http_request, lambda by, sent: send(by, sent, *args, **kwargs))
        return send(client, http_request, *args, **kwargs) if exchange is None else exchange.run()

    return request_once


def _async(send: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(send)
    async def request_once(client: Any, http_request: Any, *args: Any, **kwargs: Any) -> Any:
        exchange = _exchange_for(client, http_request, lambda by, sent: send(by, sent, *args, **kwargs))
        return await (send(client, http_request, *args, **kwargs) if exchange is None else exchange.run_async())

    return request_once


class _GeminiExchange(ClientExchange):
    _replay: Replay[str] | None = None  # the stream's events, if its start was read ahead
    _is_awaited = False

    def __init__(self, endpoint: Endpoint, path: str, client: Any, http_request: Any, send: Send) -> None:
        super().__init__(endpoint, WireRequest(path, http_request.data), self._reach)
        self._endpoint = endpoint
        self._client = client
        self._http_request = http_request
        self._send = send

    def send(self, wire: WireRequest) -> Any:
        result = self._post(wire)
        if not isinstance(result.response_stream, list) and (start := self.stream_start(_EVENTS)):
            self._replay = Replay(result._iter_response_stream())
            self._replay.read_start(start, _as_event, result.response_stream.close)
        return result

    async def send_async(self, wire: WireRequest) -> Any:
        self._is_awaited = True
        result = await self._post(wire)
        if not isinstance(result.response_stream, list) and (start := self.stream_start(_EVENTS)):
            events = result._aiter_response_stream()
            self._replay = Replay(events)
            await self._replay.read_start_async(start, _as_event, events.aclose)
        return result

    def _post(self, wire: WireRequest) -> Any:
        self._replay = None
        if (provider := self.call.request.provider) is not None:
            backup = client_at(provider, self._client)
            return self._send(backup, self._request_for(backup, wire))
        sent = self._http_request
        if wire is not self.request:
            sent = replace(sent, url=sent.url.replace(self.request.path, wire.path, 1), data=wire.body)
        return self._send(self._client, sent)

    def _request_for(self, backup: Any, wire: WireRequest) -> Any:
        """The backup's client builds it, so that it has that client's address and headers, and none of the first's."""
        models = "publishers/google/models" if backup.vertexai else "models"
        query = "?alt=sse" if "alt=sse" in self._http_request.url.partition("?")[2] else ""
        built = backup._build_request("post", f"{models}/{wire.path.rpartition('/')[2]}{query}", dict(wire.body))
        return replace(built, timeout=built.timeout or self._http_request.timeout)

    def _reach(self, provider: DeclaredProvider, model: str) -> Endpoint | str:
        backup = client_at(provider, self._client)
        if isinstance(backup, str):
            return backup
        if backup is self._client:
            return self._endpoint
        if self._endpoint.format.operation == EMBEDDING and bool(backup.vertexai) != bool(self._client.vertexai):
            return "Vertex AI and the Gemini API take embeddings in different formats; give a backup of the same kind"
        return Endpoint(self._endpoint.format, _provider_name(bool(backup.vertexai)), backup._http_options.base_url)

    def accepts(self, result: Any) -> bool:
        body = result.response_stream
        if isinstance(body, list):
            return self.exchange.received("".join(body).encode(errors="replace"), "application/json") is not None
        stream = self.opened(_EVENTS)
        if stream is None:
            return False
        events = ParsedStream[str](stream, _as_bytes)
        kind = type(result)
        replay = self._replay
        result._iter_response_stream = lambda: events.follow(replay or kind._iter_response_stream(result))
        result._aiter_response_stream = lambda: events.follow_async(replay or kind._aiter_response_stream(result))
        weakref.finalize(result, stream.finish).atexit = False
        return True

    def resends_after(self, error: BaseException) -> bool:
        status = getattr(error, "code", None)
        if self._is_awaited and isinstance(error, TimeoutError) and not is_connection_error(error):
            status = HTTPStatus.REQUEST_TIMEOUT  # aiohttp's own timeout: a caller's deadline would have cancelled it
        return self.exchange.failed(error, status if isinstance(status, int) else None, getattr(error, "details", None))


def _as_bytes(event: str) -> bytes:
    return event.encode(errors="replace")


def _as_event(event: str) -> bytes:
    return as_event(_as_bytes(event))


def _exchange_for(client: Any, http_request: Any, send: Send) -> _GeminiExchange | None:
    """None if the request is to pass by the guard."""
    if not PATCH.active() or exchange_under_way() is not None or not isinstance(http_request.data, dict):
        return None
    route = _route(http_request.url, bool(client.vertexai))
    return None if route is None else _GeminiExchange(*route, client, http_request, send)


@lru_cache(maxsize=256)
def _route(url: str, is_vertex: bool) -> tuple[Endpoint, str] | None:
    """The endpoint and the path; None if the address is no model call's."""
    address = _ADDRESS.fullmatch(url)
    format = format_for(address[2]) if address else None
    if address is None or format is None:
        return None
    return Endpoint(format, _provider_name(is_vertex), address[1]), address[2]


def _provider_name(is_vertex: bool) -> str:
    return "gcp.vertex_ai" if is_vertex else "gcp.gemini"
