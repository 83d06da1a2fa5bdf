"""The gateway's handling of one request: its token, its route, its size, and who takes it from there."""

import asyncio
import hmac
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Final

import aiohttp
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from reknit.config.model import Config
from reknit.gateway.calls import GuardedRequest
from reknit.gateway.errors import Refusal, likely_turns
from reknit.gateway.forwarding import Forwarding
from reknit.gateway.headers import Credentials, Headers
from reknit.gateway.metrics import GatewayMetrics, Spending
from reknit.gateway.providers import read_providers
from reknit.gateway.routes import Route, read_route
from reknit.gateway.services import Connect, GuardedServices, connect_to_supervisor
from reknit.guard.limits.budgets import Limit
from reknit.guard.model_calls.unseen import is_billed_route, is_model_route
from reknit.protocol.gateway import TOKEN_HEADER

BODY_SECONDS: Final = 120.0  # in which a request's body must have come
_CLIENT_LEFT: Final = 499


@dataclass(frozen=True, slots=True, kw_only=True)
class ProxyOptions:
    """How a gateway runs, beside what reknit.yaml says."""

    max_body: int = 32 * 2**20
    max_connections: int = 4096
    connect: Connect = connect_to_supervisor
    shared: Limit | None = None  # on all calls together
    private_token: str | None = None  # it begins every path, in place of a token in a header
    check: Callable[[Route, Headers], None] | None = None  # raises a Refusal for a request that must not go on


class Proxy:
    """Answers the gateway's requests. Making one raises GatewayError if the providers cannot be used."""

    client: aiohttp.ClientSession  # the server that runs it sets this

    def __init__(self, config: Config, credentials: Credentials, options: ProxyOptions) -> None:
        self.options = options
        self.is_draining = False
        self.is_hurried = False  # it is to stop without waiting for calls under way
        self.spending = Spending()
        self.services = GuardedServices(config, options.connect, options.shared, self.spending.add)
        self.metrics = GatewayMetrics(self.services, self.spending)
        self._credentials = credentials
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Take a configuration. If that raises GatewayError, nothing has changed."""
        self.providers = read_providers(config.providers)
        self._route_of = lru_cache(maxsize=1024)(partial(read_route, providers=self.providers))
        self.services.configure(config, self.providers)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Answer a request."""
        route = None
        status = _CLIENT_LEFT
        self.metrics.open_requests += 1
        try:
            path = request.rel_url.raw_path
            if path in ("/healthz", "/readyz"):
                return self._probe(path)
            try:
                path, has_own_header = self._authenticate(request, path)
                if path == "/metrics":
                    return web.Response(body=self.metrics.text(), headers={"Content-Type": CONTENT_TYPE_LATEST})
                route = self._route_of(path)
                response = await self._forward(request, route, has_own_header)
            except Refusal as refusal:
                self.metrics.refusals[refusal.code] += 1
                self.metrics.last_refusals[refusal.code] = str(refusal)
                response = refusal.response((route and route.turns) or likely_turns(request.headers))
                if not request.content.at_eof():
                    response.force_close()
            if self.is_draining:
                response.force_close()
            status = response.status
            return response
        finally:
            self.metrics.open_requests -= 1
            if route is not None and route.service in self.services.ready:
                self.metrics.responses[route.service, route.provider.name, status] += 1

    def _probe(self, path: str) -> web.Response:
        """It is ready with the supervisor or a provider away, since its limits hold and it may fail over."""
        if path == "/readyz" and self.is_draining:
            return web.Response(status=503, text="draining\n")
        return web.Response(text="ok\n")

    def _authenticate(self, request: web.BaseRequest, path: str) -> tuple[str, bool]:
        """The path without any token, and whether the key's place is free for a provider's key."""
        token = self.options.private_token
        if token is None:
            return path, self._credentials.check(request.headers, request.rel_url.raw_query_string)
        given, slash, rest = path[1:].partition("/")
        if not hmac.compare_digest(given.encode(errors="replace"), token.encode()):
            raise Refusal(401, "token", "this gateway is private to one command")
        return slash + rest, True

    async def _forward(self, request: web.BaseRequest, route: Route, has_own_header: bool) -> web.StreamResponse:
        provider = route.provider
        if provider.key is None and not has_own_header:
            why = f"the provider {provider.name} has no key_env, so send its own key, and the token in {TOKEN_HEADER}"
            raise Refusal(401, "token", why)
        if self._credentials.has_token(route.plain_path):
            raise Refusal(400, "bad_path", "a path may not hold a token")
        if request.method in ("CONNECT", "TRACE"):  # the second would show the client the provider's key
            raise Refusal(405, "method", f"the gateway does not forward {request.method}")
        if request.headers.get("Upgrade", "").lower() == "websocket":
            raise Refusal(426, "websocket", "the gateway forwards HTTP, and no WebSocket")
        if self.options.check is not None:
            self.options.check(route, request.headers)
        content = await self._read_body(request)
        service = await self.services.get(route.service)
        turns = route.turns or likely_turns(request.headers)
        query = request.rel_url.raw_query_string
        outgoing = self._credentials.outgoing(request.headers, query, provider, turns.key_header)
        base = "/".join(filter(None, (self.options.private_token, route.service, provider.name)))
        forwarding = Forwarding(self.client, request, f"/{base}", route, outgoing, content)
        if service.guard.on and request.method == "POST" and _uses_model(route):
            return await GuardedRequest(service, forwarding, self.options.max_body).respond()
        return await forwarding.pass_through()

    async def _read_body(self, request: web.BaseRequest) -> bytes:
        most = self.options.max_body
        size = request.content_length or 0
        chunks = []
        if size <= most and request.content.is_eof():
            chunks.append(request.content.read_nowait())
            size = len(chunks[0])
        elif size <= most:
            if request.headers.get("Expect", "").lower() == "100-continue" and request.transport is not None:
                request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            size = 0
            try:
                async with asyncio.timeout(BODY_SECONDS):
                    while size <= most and (chunk := await request.content.readany()):
                        chunks.append(chunk)
                        size += len(chunk)
            except TimeoutError:
                raise Refusal(408, "slow_body", f"the request's body did not come in {BODY_SECONDS:.0f} s") from None
        if size > most:
            raise Refusal(413, "too_large", f"a request's body may take at most {most:,} bytes")
        return b"".join(chunks)


def _uses_model(route: Route) -> bool:
    path = route.plain_path
    return route.format is not None or is_billed_route(path) or is_model_route(path, names_model=True)
