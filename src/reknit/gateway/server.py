"""The gateway's HTTP server: its connections, its timer, and how it stops."""

import asyncio
import errno
import logging
import os
import socket
import ssl
import sys
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, Final, TypeVar

from aiohttp import web

from reknit.formats.prices import listed_price
from reknit.gateway.errors import ERROR_HEADER, GatewayError
from reknit.gateway.forwarding import LONGEST_HEADER, provider_client
from reknit.gateway.proxy import Proxy

T = TypeVar("T")

IDLE_SECONDS: Final = 75.0  # for which a connection may wait between requests; longer than load balancers keep one
FIRST_REQUEST_SECONDS: Final = 10.0
_TICK_SECONDS: Final = 0.1
_BUSY_BODY: Final = b'{"type":"error","error":{"type":"overloaded_error","message":"Reknit: too many connections"}}'
_BUSY: Final = (
    f"HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\n{ERROR_HEADER}: busy\r\n"
    f"Content-Type: application/json\r\nContent-Length: {len(_BUSY_BODY)}\r\n\r\n"
).encode() + _BUSY_BODY

_log = logging.getLogger("reknit.gateway")


class _WithoutRequests(logging.Filter):
    """A parser's error quotes the request, which may hold a key or a prompt. So only its kind is logged."""

    def filter(self, record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[0] is not None:
            record.msg = f"A request could not be handled ({record.exc_info[0].__name__})"
            record.args = None
            record.exc_info = None
        return True


_http_log = logging.getLogger("reknit.gateway.http")
_http_log.addFilter(_WithoutRequests())


class _Busy(asyncio.Protocol):
    """Answers a connection that is one too many, once its request has begun, and closes it soon after."""

    _transport: asyncio.Transport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]  # uvloop's are not subclasses
        asyncio.get_running_loop().call_later(1.0, transport.close)

    def data_received(self, data: bytes) -> None:
        if self._transport is not None:
            self._transport.write(_BUSY)
            self._transport = None


class _Connections(web.Server):
    """Holds the clients' connections to their limit, and drops those that send no request."""

    def __init__(self, proxy: Proxy) -> None:
        super().__init__(
            self._handle,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=_http_log,
            keepalive_timeout=IDLE_SECONDS,
            max_field_size=LONGEST_HEADER,
            lingering_time=2.0,
        )
        self.count = 0
        self._proxy = proxy
        self._silent: dict[web.RequestHandler, float] = {}  # since when

    def accept(self) -> asyncio.Protocol:
        if self.count < self._proxy.options.max_connections:
            return self()
        self._proxy.metrics.refusals["busy"] += 1
        return _Busy()

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self.count += 1
        self._silent[handler] = asyncio.get_running_loop().time()

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self.count -= 1
        self._silent.pop(handler, None)

    def drop_silent(self) -> None:
        before = asyncio.get_running_loop().time() - FIRST_REQUEST_SECONDS
        for handler in [handler for handler, since in self._silent.items() if since < before]:
            del self._silent[handler]
            handler.force_close()

    def _handle(self, request: web.BaseRequest) -> Coroutine[Any, Any, web.StreamResponse]:
        self._silent.pop(request.protocol, None)
        return self._proxy.handle(request)


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. Raises GatewayError."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        advice = "Choose another with --port." if error.errno == errno.EADDRINUSE else "Check --host and --port."
        raise GatewayError(f"Cannot listen on {host}, port {port}: {error.strerror}. {advice}") from None


def allow_files(connections: int) -> None:
    """Let the process open as many sockets as it may need, or as the system allows."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 2 * connections + 512
    if soft != resource.RLIM_INFINITY and soft < needed:
        allowed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        if allowed < needed:
            _log.warning("This process may open %d files, too few for %d connections", allowed, connections)


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the quickest event loop that this system has."""
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    # libuv aborts at closing a descriptor under 3, so those that are free are filled. No child inherits them.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) < 3:
        pass
    os.close(descriptor)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        return runner.run(main)


@asynccontextmanager
async def serving(
    proxy: Proxy, listener: socket.socket, tls: ssl.SSLContext | None = None, grace: float = 0.0
) -> AsyncIterator[None]:
    """Serve for the length of the block. Then calls under way get `grace` seconds, and all telemetry is sent."""
    listed_price("")  # load the price list now, rather than during the first call
    connections = _Connections(proxy)
    proxy.metrics.count_connections = lambda: connections.count
    async with provider_client() as proxy.client:
        server = await asyncio.get_running_loop().create_server(connections.accept, sock=listener, ssl=tls)
        timer = asyncio.create_task(_tick(proxy, connections))
        try:
            yield
        finally:
            proxy.is_draining = True
            server.close()
            with suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    while proxy.metrics.open_requests and not proxy.is_hurried:
                        await asyncio.sleep(_TICK_SECONDS / 5)
            await connections.shutdown(_TICK_SECONDS)
            timer.cancel()
            await proxy.services.close()


async def _tick(proxy: Proxy, connections: _Connections) -> None:
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        proxy.services.close_due()
        connections.drop_silent()
