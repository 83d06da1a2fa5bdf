"""Puts a supervisor together, serves until told to stop, and takes it apart."""

import asyncio
import gc
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import uvicorn
from alembic.util import CommandError
from filelock import FileLock, Timeout
from sqlalchemy import URL
from sqlalchemy.exc import DBAPIError

from reknit.config.model import Config
from reknit.config.signoz import SigNoz, SigNozSetupError
from reknit.config.tokens import Tokens, load_tokens
from reknit.evidence.embedded import EmbeddedEvidence
from reknit.evidence.signoz.filters import Unaskable
from reknit.evidence.signoz.queries import counts
from reknit.evidence.signoz.source import SigNozEvidence
from reknit.server import console
from reknit.server.app import create_app
from reknit.server.explain import advisor_of
from reknit.server.housekeeping import keep_house
from reknit.server.intake import Intake
from reknit.server.otlp_grpc import grpc_server
from reknit.server.services import Services
from reknit.server.signoz import BEAT, Attendant, Declining
from reknit.server.wakeup import Wakeup
from reknit.store.database import Database
from reknit.store.ledger import Ledger
from reknit.supervisor import Supervisor
from reknit.supervisor.alerts import Alerts
from reknit.supervisor.investigation import Investigator

_GRACE: Final = 5  # seconds for requests under way at shutdown
_BACKLOG: Final = 4096


class ServeError(Exception):
    """The supervisor cannot start; the message says what to change."""


@dataclass(frozen=True, slots=True)
class Addresses:
    url: str
    grpc: str | None
    console: str | None = None  # a link that signs in, once


def serve(
    config: Config, data_dir: Path, host: str, port: int, grpc_port: int | None, ready: Callable[[Addresses], None]
) -> None:
    with _own(data_dir), _listen(host, port) as listener:
        url = URL.create("sqlite", database=str(data_dir / "reknit.db")).render_as_string()
        with open_services(config, url, load_tokens()) as services:
            _tune_process()
            # Uvicorn raises the signal again once it has stopped; this lets the rest shut down in order too.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with suppress(KeyboardInterrupt):
                Server(services, listener, grpc_port, ready).run([listener])


@contextmanager
def open_services(config: Config, database_url: str, tokens: Tokens) -> Iterator[Services]:
    """Everything but the listeners, running."""
    try:
        database = Database(database_url)
    except DBAPIError as error:
        raise ServeError(f"Cannot open the database: {error.orig}. Restore it, or use another --data-dir.") from None
    except CommandError as error:
        raise ServeError(f"The database was made by a later version of Reknit ({error}).") from None
    with ExitStack() as stack:
        stack.callback(database.close)
        embedded, ledger, changed = EmbeddedEvidence(database), Ledger(database), Wakeup()
        signoz = stack.enter_context(closing(_connect(config.signoz, config))) if config.signoz else None
        supervisor = Supervisor(config, signoz or embedded, ledger, on_change=changed.notify)
        services = Services(
            tokens=tokens,
            database=database,
            ledger=ledger,
            embedded=embedded,
            evidence=signoz or embedded,
            supervisor=supervisor,
            alerts=Alerts(supervisor),
            intake=Declining(embedded) if signoz else Intake(embedded),
            leases_changed=changed,
            signoz=Attendant(signoz, supervisor) if signoz else None,
        )
        for part in (supervisor, services.intake, Investigator(supervisor, advisor_of(services))):
            part.start()
            stack.callback(part.stop)
        if services.signoz:
            services.signoz.start()
            stack.callback(services.signoz.stop)
        stop = threading.Event()
        housekeeper = threading.Thread(target=keep_house, args=(services, stop), name="housekeeping", daemon=True)
        housekeeper.start()
        stack.callback(housekeeper.join)
        stack.callback(stop.set)
        yield services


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


def _connect(settings: SigNoz, config: Config) -> SigNozEvidence:
    """SigNoz itself is not asked: if it is down, the supervisor starts all the same and says so."""
    try:
        for measure in config.all_measures():
            counts(measure)
        return SigNozEvidence(settings, beat=BEAT)
    except (SigNozSetupError, Unaskable) as error:
        raise ServeError(str(error)) from None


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
