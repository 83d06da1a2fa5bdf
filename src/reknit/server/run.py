"""The supervisor's process: its folder, its listeners and its signals."""

import asyncio
import gc
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import uvicorn
from filelock import FileLock, Timeout

from reknit.config.model import Config
from reknit.config.storage import Storage
from reknit.config.tokens import load_tokens
from reknit.server import console
from reknit.server.app import create_app
from reknit.server.assembly import ServeError, open_services
from reknit.server.otlp_grpc import grpc_server
from reknit.server.services import Services

_GRACE: Final = 5  # seconds for requests under way at shutdown
_BACKLOG: Final = 4096


@dataclass(frozen=True, slots=True)
class Addresses:
    url: str
    grpc: str | None
    console: str | None = None  # a link that signs in, once


def serve(
    config: Config, storage: Storage, host: str, port: int, grpc_port: int | None, ready: Callable[[Addresses], None]
) -> None:
    with _own(storage.folder) if storage.folder else nullcontext(), _listen(host, port) as listener:
        with open_services(config, storage.url, load_tokens()) as services:
            _tune_process()
            # Uvicorn raises the signal again once it has stopped; this lets the rest shut down in order too.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with suppress(KeyboardInterrupt):
                Server(services, listener, grpc_port, ready).run([listener])


class Server(uvicorn.Server):
    """HTTP on a socket, and gRPC on the port below it unless another is given."""

    def __init__(
        self, services: Services, listener: socket.socket, grpc_port: int | None, ready: Callable[[Addresses], None]
    ) -> None:
        self._app = create_app(services)
        super().__init__(
            uvicorn.Config(
                self._app,
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                lifespan="off",
                ws="none",
                backlog=_BACKLOG,
                timeout_keep_alive=75,  # past exporters' idle time, so that none sends on a connection being closed
                timeout_graceful_shutdown=_GRACE,
            )
        )
        self._services, self._ready = services, ready
        host, self._port = listener.getsockname()[:2]
        self._host = f"[{host}]" if ":" in host else host
        self._grpc_port = self._port - 1 if grpc_port is None else grpc_port

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._grpc = grpc_server(self._services)
        grpc_address = None
        try:
            grpc_address = f"{self._host}:{self._grpc.add_insecure_port(f'{self._host}:{self._grpc_port}')}"
        except RuntimeError:  # the loop does not need it, so it is no reason to stay down
            self._services.warnings.append(
                f"OTLP over gRPC is off, because port {self._grpc_port} cannot be used. Choose one with --grpc-port."
            )
        await self._grpc.start()
        await super().startup(sockets)
        url = f"http://{self._host}:{self._port}"
        self._ready(Addresses(url, grpc_address, console.sign_in_link(self._app, url)))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._services.leases_changed.close()
        await asyncio.gather(super().shutdown(sockets), self._grpc.stop(_GRACE))


@contextmanager
def _own(data_dir: Path) -> Iterator[None]:
    """Two supervisors on one folder would each apply every cure. The system drops the lock when its process dies."""
    lock = FileLock(data_dir / "lock", timeout=0)
    try:
        data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire()
        (data_dir / "reknit.db").touch(mode=0o600)  # it may hold prompts; SQLite gives its other files the same mode
    except Timeout:
        raise ServeError(f"Another supervisor is using {data_dir}. Stop it, or use another --data-dir.") from None
    except OSError as error:
        raise ServeError(f"Cannot keep data in {data_dir}: {error.strerror}. Use another --data-dir.") from None
    try:
        yield
    finally:
        lock.release()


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
    with suppress(ImportError, ValueError, OSError):
        import resource

        # Each agent holds two connections, and many systems allow a process 1,024 files unless it asks.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
