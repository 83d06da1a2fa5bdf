"""Connect the guard, carry it into forked workers, and flush it at exit."""

import atexit
import os
import threading
from dataclasses import dataclass
from functools import partial
from uuid import uuid4

from reknit.common import background
from reknit.guard import judge, state, termination
from reknit.guard.client.approvals import ApprovalsClient
from reknit.guard.client.connection import Connection
from reknit.guard.client.leases import pull_leases
from reknit.guard.client.poller import LeasePoller
from reknit.guard.runs import current
from reknit.guard.state import Guard
from reknit.guard.telemetry import logs
from reknit.guard.telemetry.pipeline import Pipeline, describe
from reknit.protocol import names
from reknit.protocol.leases import Pull
from reknit.protocol.records import Scope


@dataclass(frozen=True, slots=True, kw_only=True)
class Origin:
    url: str
    service: str | None
    version: str | None
    environment: str | None
    log_level: int | None
    content: bool


@dataclass(frozen=True, slots=True)
class _Connected:
    guard: Guard
    origin: Origin
    pipeline: Pipeline
    uplink: LeasePoller


_connected: _Connected | None = None


def connect(guard: Guard, origin: Origin, *, wait: bool = True) -> None:
    global _connected
    agent = str(uuid4())
    resource = describe(origin.service, origin.version, origin.environment, agent)
    found = resource.attributes
    identity = Pull(
        agent=agent,
        service=str(found[names.SERVICE]),
        environment=str(found[names.ENVIRONMENT]),
        version=str(found[names.VERSION]) if names.VERSION in found else None,
    )
    connection = Connection(origin.url)
    pipeline = Pipeline(resource, connection.post, log_level=origin.log_level, content=origin.content)
    uplink = LeasePoller(guard, identity, partial(pull_leases, connection))
    guard.emit = pipeline.emit
    guard.log = pipeline.log
    guard.hear_of = uplink.hear_of
    guard.desk = ApprovalsClient(connection, Scope(identity.service, identity.environment))
    _connected = _Connected(guard, origin, pipeline, uplink)
    pipeline.start()
    uplink.start(wait=wait)
    # Last in, first out: we flush before an application's provider, made earlier, shuts down.
    atexit.unregister(disconnect)
    atexit.register(disconnect)
    termination.flush_first(disconnect)


def connected_as(origin: Origin) -> bool:
    return _connected is not None and _connected.origin == origin


def disconnect() -> None:
    global _connected
    with termination.flushing():
        connected = _connected
        _connected = None
        if connected is None:
            return
        for end in list(connected.guard.streams.values()):
            end()
        judge.finish()
        logs.listen(None)
        connected.guard.hear_of = None
        connected.uplink.stop_pulling()
        background.finish([connected.pipeline.sorter])
        background.finish([*connected.pipeline.senders, connected.uplink.sharer])


def _after_fork() -> None:
    """The child has none of the parent's threads, and must send neither its backlog nor on its sockets."""
    guard = _connected.guard if _connected else state.guard
    guard.lock = threading.RLock()
    if _connected is None:
        return
    current.set(None)
    guard.starts.clear()
    guard.streams.clear()
    guard.sessions.disown()
    guard.runs_started = 0
    connect(guard, _connected.origin, wait=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
