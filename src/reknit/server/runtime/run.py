"""The supervisor's process: its listeners and its signals."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Final

import uvicorn
from sqlalchemy.exc import SQLAlchemyError

from reknit.common.background import Worker
from reknit.config.load import load_config
from reknit.config.model import Config
from reknit.config.storage import Storage
from reknit.config.tokens import Tokens
from reknit.server import console, keda
from reknit.server.app import create_app
from reknit.server.ingest.otlp_grpc import grpc_server
from reknit.server.runtime.assembly import ServeError, open_services
from reknit.server.runtime.process import DatabaseProbe, ResponseCounter, ServerProcess
from reknit.server.runtime.reloading import Reloader, ReloadRefused
from reknit.server.runtime.tls import Certificate
from reknit.server.services import Services

_GRACE: Final = 5  # seconds for requests under way at shutdown
_BACKLOG: Final = 4096
_FOLLOW_EVERY: Final = 1.0  # seconds between looks for a reload that another replica was asked for
_CHECK_NAMES_EVERY: Final = 30.0

_log = logging.getLogger("reknit.server")


@dataclass(frozen=True, slots=True)
class Addresses:
    """Where a server listens."""

    url: str
    grpc: str | None
    console: str | None = None  # a link that signs in, once


@dataclass(frozen=True, slots=True, kw_only=True)
class ServeOptions:
    """How a server reloads, encrypts and drains."""

    read_config: Callable[[], Config] = load_config
    certificate: Certificate | None = None
    drain: int = 0  # seconds between ceasing to be ready and ceasing to listen


def serve(
    config: Config,
    storage: Storage,
    tokens: Tokens,
    host: str,
    port: int,
    grpc_port: int | None,
    ready: Callable[[Addresses], None],
    options: ServeOptions,
) -> None:
    """Run a supervisor until a signal ends it. `ready` is called once it listens."""
    if port == 0 and grpc_port is None:  # the port below a random one is often in use
        grpc_port = 0
    with storage.owned(), _listen(host, port) as listener, open_services(config, storage.url, tokens) as services:
        server = Server(services, listener, grpc_port, ready, options)
        _tune_process()
        # Uvicorn raises the signal again once it has stopped; this lets the rest shut down in order too.
        signal.signal(signal.SIGTERM, server.handle_exit)
        if hasattr(signal, "SIGHUP"):
            signal.signal(signal.SIGHUP, lambda *_: server.ask_to_reload())
        with suppress(KeyboardInterrupt):
            server.run([listener])
    _log.info("The supervisor has stopped")


class Server(uvicorn.Server):
    """HTTP on a socket, and gRPC on the port below it unless another is given."""

    def __init__(
        self,
        services: Services,
        listener: socket.socket,
        grpc_port: int | None,
        ready: Callable[[Addresses], None],
        options: ServeOptions | None = None,
    ) -> None:
        options = options or ServeOptions()
        self._app = create_app(services)
        self._certificate = options.certificate
        set_console = partial(setattr, self._app.state, "console")
        self._reloader = Reloader(services, options.read_config, options.certificate, set_console)
        process = ServerProcess(
            reloader=self._reloader,
            database_probe=DatabaseProbe(services.database),
            stopping=lambda: self.should_exit,
            plain_url=self._plain_url,
        )
        self._app.state.process = process
        context = options.certificate.context if options.certificate else None
        super().__init__(
            uvicorn.Config(
                ResponseCounter(self._app, process.responses),
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                lifespan="off",
                ws="none",
                backlog=_BACKLOG,
                timeout_keep_alive=75,  # past exporters' idle time, so that none sends on a connection being closed
                timeout_graceful_shutdown=_GRACE,
                timeout_lame_duck=options.drain,
                ssl_context_factory=(lambda *_: context) if context else None,
            )
        )
        self._services = services
        self._ready = ready
        self._host, self._port = listener.getsockname()[:2]
        self._grpc_port = self._port - 1 if grpc_port is None else grpc_port
        self._plain: asyncio.Server | None = None
        self._reload_asked = False
        self._names_due_at = 0.0
        self._reloading = Worker(
            "reload",
            self._reload_if_asked,
            _FOLLOW_EVERY,
            last_step=False,
            on_failure=lambda error: _log.error("The reload failed", exc_info=error),
        )

    def ask_to_reload(self) -> None:
        """Have the configuration read again soon. A signal's handler may call this."""
        self._reload_asked = True  # all that a signal's handler may safely do

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start the gRPC and HTTP listeners."""
        self._grpc = grpc_server(self._services)
        self._grpc.add_generic_rpc_handlers([keda.Scaler(self._services)])
        wanted = _address(self._host, self._grpc_port)
        grpc_address = None
        try:
            if self._certificate:
                port = self._grpc.add_secure_port(wanted, self._certificate.credentials())
            else:
                port = self._grpc.add_insecure_port(wanted)
            grpc_address = _address(self._host, port)
        except RuntimeError:  # the loop does not need it, so it is no reason to stay down
            self._services.warnings.append(
                f"OTLP over gRPC is off, because port {self._grpc_port} cannot be used. Choose one with --grpc-port."
            )
        await self._grpc.start()
        await super().startup(sockets)
        self._reloading.start()
        url = f"{'https' if self._certificate else 'http'}://{_address(self._host, self._port)}"
        self._ready(Addresses(url, grpc_address, console.sign_in_link(self._app, url)))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Drain, and stop the listeners."""

        async def stop_the_rest() -> None:
            # Not sooner: an agent whose pull is not held asks again at once, and could come back here.
            await asyncio.sleep(self.config.timeout_lame_duck)
            self._services.leases_changed.close()
            await self._grpc.stop(_GRACE)

        _log.info("The supervisor is shutting down")
        self._reloading.stop()
        rest = asyncio.create_task(stop_the_rest())
        await super().shutdown(sockets)
        if self.force_exit:
            rest.cancel()
            await self._grpc.stop(None)
        else:
            await rest
        await asyncio.to_thread(self._reloading.join, _GRACE)

    def _reload_if_asked(self) -> None:
        with suppress(ReloadRefused):  # it is in the log, and in the status
            if self._reload_asked:
                self._reload_asked = False
                self._reloader.reload("SIGHUP")
            elif self._services.database.shared:
                with suppress(SQLAlchemyError):  # the loop reports it
                    self._reloader.follow_others()
        if time.monotonic() >= self._names_due_at:  # a first start knows no service until its telemetry comes
            self._names_due_at = time.monotonic() + _CHECK_NAMES_EVERY
            self._reloader.check_names()

    async def _plain_url(self, reached: tuple[str, int]) -> str:
        """The certificate names the supervisor as others know it, so under TLS a port on loopback is opened."""
        if self._certificate is None:
            return f"http://{_address(*reached)}"
        if self._plain is None:
            parts = {"config": self.config, "server_state": self.server_state, "app_state": self.lifespan.state}
            protocol = partial(self.config.http_protocol_class, **parts)
            self._plain = await asyncio.get_running_loop().create_server(protocol, "127.0.0.1", 0)
            self.servers.append(self._plain)
        return f"http://{_address(*self._plain.sockets[0].getsockname())}"


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ServeError(f"Cannot listen on {host}:{port}: {reason}. Use another --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _tune_process() -> None:
    # Ingest makes many short-lived objects and no cycles; by default the collector would walk them again and again.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    gc.enable()
    # The writer gives up the interpreter at each statement, and others wait for it while it waits to get that back.
    sys.setswitchinterval(0.001)
    with suppress(ImportError, ValueError, OSError):
        import resource

        # Each agent holds two connections, and many systems allow a process 1,024 files unless it asks.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
