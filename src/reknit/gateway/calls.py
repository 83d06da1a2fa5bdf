"""Drive the guard's model calls from the gateway's requests."""

import asyncio
import json
import zlib
from contextlib import suppress
from functools import partial
from typing import Any, Final
from urllib.parse import quote

import aiohttp
import msgspec
from aiohttp import web

from reknit.common.coroutines import run_steps_async
from reknit.formats import Body, WireRequest
from reknit.formats.turns import CHAT_TURNS
from reknit.gateway import encodings
from reknit.gateway.conversations import History
from reknit.gateway.errors import Refusal
from reknit.gateway.forwarding import (
    UPSTREAM_ERRORS,
    Forwarding,
    StreamedBody,
    read_whole,
    readable,
    unreachable,
    without_key,
)
from reknit.gateway.headers import Outgoing, for_backup
from reknit.gateway.identity import Identity, read_identity
from reknit.gateway.providers import Upstream
from reknit.gateway.routes import moved_path
from reknit.gateway.runs import Visit
from reknit.gateway.services import GuardedService
from reknit.guard.errors import ReknitError
from reknit.guard.model_calls.call import ModelCall
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.exchange import HttpStatusError, ModelExchange
from reknit.guard.model_calls.providers import DeclaredProvider
from reknit.guard.model_calls.streams import ResponseStream
from reknit.guard.model_calls.unseen import note_unseen_call
from reknit.guard.telemetry.spans import text
from reknit.protocol.gateway import KEY_HEADERS

FAILOVER_HEADER: Final = "Reknit-Failover"  # on an error: what failover did, or why it could not help
_RETRIED: Final = (408, 409, 429)  # by the providers' clients, beside any status from 500


class _GuardFailed(Exception):
    """The guard failed before anything was sent."""


class GuardedRequest:
    """A request that uses a model, from its place in a run to its last byte."""

    _call: ModelCall | None = None
    _error: BaseException | None = None  # why it brought no answer
    _retry_after: float | None = None  # None if its client will not send it again by itself

    def __init__(self, service: GuardedService, forwarding: Forwarding, largest_body: int) -> None:
        self._guard = service.guard
        self._runs = service.runs
        self._forwarding = forwarding
        self._route = forwarding.route
        self._turns = forwarding.route.turns or CHAT_TURNS
        encoding = forwarding.request.headers.get("Content-Encoding")
        self._body = _parsed(encodings.decoded(forwarding.content, encoding, largest_body))

    async def respond(self) -> web.StreamResponse:
        """The response, which may have been sent already. Raises Refusal."""
        try:
            visit = self._enter()
        except Exception as error:
            self._guard.fault("placing a call in its run", error)
            visit = self._runs.enter(Identity(), None)
        try:
            await self._prepare(visit)
            if self._body is not None and self._route.format is not None:
                with suppress(_GuardFailed):
                    return await self._exchange(visit, self._body)
            return await self._pass_uncounted(visit)
        except ReknitError as stop:
            self._error = stop
            raise Refusal.of_stop(stop) from None
        except BaseException as error:
            self._error = self._error or error
            if isinstance(error, asyncio.CancelledError):  # as when its client's timeout has passed
                self._retry_after = 0.0
            raise
        finally:
            self._leave(visit)

    def _enter(self) -> Visit:
        identity = read_identity(self._forwarding.request.headers)
        turns = self._route.turns
        body = self._body
        if turns is None or body is None or identity.is_guarded:
            return self._runs.enter(identity, None)
        if identity.session is None and (held := turns.conversation_id(body)):
            identity = identity._replace(session=text(held, 200))
        try:
            history = History(turns, body)
        except (AttributeError, TypeError):  # the provider will say what is wrong with the messages
            history = None
        return self._runs.enter(identity, history)

    async def _prepare(self, visit: Visit) -> None:
        """Learn what the session has spent elsewhere. One that the gateway has just named has spent nothing."""
        block = visit.run.block
        if block is not None and visit.identity.session in self._guard.sessions.shared and visit.is_first:
            await asyncio.shield(run_steps_async(block.prepare()))

    def _leave(self, visit: Visit) -> None:
        try:
            if self._error is not None:
                self._runs.failed(visit, self._error, self._retry_after)
            else:
                answer = self._call.answer if self._call else None
                self._runs.answered(visit, answer, is_final=self._turns.must_call_tool(self._body or {}))
        except Exception as error:
            self._guard.fault("ending a call in its run", error)

    async def _pass_uncounted(self, visit: Visit) -> web.StreamResponse:
        """Forward a call that the guard cannot count, unless a budget would have to."""
        model = self._body.get("model") if self._body else None
        what = "calls that the gateway cannot read"
        if self._route.format is None:
            what = f"calls to {self._route.plain_path.rpartition('/')[2].rpartition(':')[2][:40]}"
        note_unseen_call(self._guard, what, model if isinstance(model, str) else None, visit.frame)
        response = await self._forwarding.pass_through()
        if response.status >= 400:
            self._error = HttpStatusError(response.status, "")
        return response

    async def _exchange(self, visit: Visit, body: Body) -> web.StreamResponse:
        route = self._route
        assert route.format is not None
        asked = WireRequest(route.plain_path, body)
        endpoint = route.provider.endpoint(route.format, self._turns.provider)
        reach = partial(_reach, route.provider, endpoint, self._turns.provider)
        exchange = ModelExchange(self._guard, endpoint, asked, visit.frame, reach=reach)
        encodings.ask_for_readable(self._forwarding.outgoing.headers)
        while True:
            call = self._begin(exchange)
            try:
                for pause in call.pauses(None):
                    await asyncio.sleep(pause)
                async with await self._send(call, asked) as reply:
                    response = await self._respond_to(exchange, call, reply)
            except (*UPSTREAM_ERRORS, zlib.error) as error:
                if exchange.failed(_without_address(error)):
                    continue
                self._error = _without_address(error)
                self._retry_after = 0.0
                raise unreachable(self._provider_of(call), error, exchange.failover_note) from None
            except BaseException as error:
                exchange.failed(error)
                raise
            if response is not None:
                return response

    def _provider_of(self, call: ModelCall) -> Upstream:
        provider: Upstream = call.request.provider.handle if call.request.provider else self._route.provider
        return provider

    def _begin(self, exchange: ModelExchange) -> ModelCall:
        try:
            self._call = exchange.begin()
        except ReknitError:
            raise
        except Exception as error:
            self._guard.fault("beginning a call", error)
            raise _GuardFailed from error
        return self._call

    async def _send(self, call: ModelCall, asked: WireRequest) -> aiohttp.ClientResponse:
        forwarding = self._forwarding
        wire = call.request.wire
        provider = self._provider_of(call)
        outgoing = forwarding.outgoing
        path = self._route.path
        if provider is not self._route.provider:
            outgoing = for_backup(outgoing, provider, self._turns.key_header)
        if provider is not self._route.provider or wire.path != asked.path:
            path = moved_path(wire.path, self._route.provider, provider)
        content = forwarding.content
        if wire.body is not asked.body:
            content = msgspec.json.encode(wire.body)
            outgoing = Outgoing(outgoing.headers.copy(), outgoing.query)
            outgoing.headers.popall("Content-Encoding", None)
        return await forwarding.send(provider, path, outgoing, content)

    async def _respond_to(
        self, exchange: ModelExchange, call: ModelCall, reply: aiohttp.ClientResponse
    ) -> web.StreamResponse | None:
        """The client's response; None if the request is to be sent again."""
        forwarding = self._forwarding
        provider = self._provider_of(call)
        if reply.status < 300 and call.request.format.asks_for_stream(call.request.wire):
            return await self._stream(exchange, call, reply)
        content = await read_whole(reply)
        plain = readable(reply, content)
        if reply.status < 300:
            passed = exchange.received(plain, reply.headers.get("Content-Type", ""))
            if passed is None:
                return None
            return forwarding.whole_response(reply, content, None if passed is plain else passed)
        if exchange.rejected(reply.status, self._without_any_key(provider, plain)):
            return None
        self._error = HttpStatusError(reply.status, "")
        if reply.status >= 500 or reply.status in _RETRIED:
            wait = reply.headers.get("Retry-After", "")
            self._retry_after = float(wait) if wait.isdecimal() else 0.0
        response = forwarding.error_response(provider, reply, content)
        if note := exchange.failover_note:
            response.headers[FAILOVER_HEADER] = quote(note, safe=" ,:;'()/")
        return response

    def _without_any_key(self, provider: Upstream, content: bytes) -> bytes:
        """An error's body as a span may quote it: without the client's own key either."""
        headers = self._forwarding.request.headers
        keys = [headers[name].rpartition(" ")[2] for name in KEY_HEADERS if name in headers]
        for key in (*keys, self._forwarding.request.query.get("key", "")):
            content = without_key(content, key)
        return without_key(content, provider.key)

    async def _stream(
        self, exchange: ModelExchange, call: ModelCall, reply: aiohttp.ClientResponse
    ) -> web.StreamResponse | None:
        """Where there is a backup, nothing goes to the client until the answer has begun."""
        content_type = reply.headers.get("Content-Type", "")
        body = StreamedBody(reply)
        start = exchange.stream_start(content_type)
        if start is None:
            return await self._relay(exchange.streaming(content_type), call, body, b"")
        while start.wants_more:
            start.feed(await body.read())
        stream = exchange.started(start)
        return None if stream is None else await self._relay(stream, call, body, start.content)

    async def _relay(
        self, stream: ResponseStream, call: ModelCall, body: StreamedBody, first: bytes
    ) -> web.StreamResponse:
        """Pass a stream on as it comes. No more is read from the provider than the client has taken."""
        forwarding = self._forwarding
        try:
            response = await forwarding.begin_response(body.reply, body.headers())
            if first:
                await response.write(stream.feed(first))
            while not stream.is_cut():
                stream.awaits_provider()
                try:
                    chunk = await body.read()
                except (*UPSTREAM_ERRORS, zlib.error) as error:
                    self._error = _without_address(error)
                    self._retry_after = 0.0
                    stream.finish(self._error)
                    return forwarding.break_off()
                if not chunk:
                    break
                if passed := stream.feed(chunk):
                    await response.write(passed)
            await response.write_eof(self._last_bytes(stream))
        except (asyncio.CancelledError, ConnectionError):
            stream.finish()
            if call.answer is None:
                raise asyncio.CancelledError from None
            return forwarding.break_off()  # the client left as soon as it had all of the answer
        finally:
            stream.finish()
        if call.span.error is not None and call.answer is None:
            self._error = self._error or HttpStatusError(body.reply.status, "")
            self._retry_after = 0.0
        return response

    def _last_bytes(self, stream: ResponseStream) -> bytes:
        try:
            return stream.end()
        except ReknitError as stop:
            self._error = stop
            return Refusal.of_stop(stop).event(self._turns)


def _reach(first: Upstream, own: Endpoint, maker: str, declared: DeclaredProvider, model: str) -> Endpoint:
    """It is no method, or the request would refer to itself, and its body would wait for the garbage collector."""
    provider: Upstream = declared.handle
    return own if provider.name == first.name else provider.endpoint(own.format, maker)


def _parsed(content: bytes) -> dict[str, Any] | None:
    try:
        try:
            body = msgspec.json.decode(content)
        except ValueError:  # JavaScript writes half a character where a text was cut inside an emoji
            body = msgspec.json.decode(json.dumps(json.loads(content), ensure_ascii=False).encode(errors="replace"))
    except (ValueError, RecursionError):
        return None
    return body if isinstance(body, dict) else None


def _without_address(error: BaseException) -> BaseException:
    """The error as a span may quote it. Only a failure to connect is sure not to hold the query, and so a key."""
    if isinstance(error, aiohttp.ClientConnectorError):
        return error
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return aiohttp.ConnectionTimeoutError("no connection was made")
    return aiohttp.ClientConnectionError(f"the provider's response broke off ({type(error).__name__})")
