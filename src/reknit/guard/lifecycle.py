"""Connect guards to the supervisor, carry them into forked workers, and flush them at exit."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import uuid4

from reknit.common import background
from reknit.cures import cures_applied_by
from reknit.guard.active import active_guard
from reknit.guard.client.approvals import ApprovalsClient
from reknit.guard.client.connection import Connection
from reknit.guard.client.poller import LeasePoller, pull_leases
from reknit.guard.judging import judge
from reknit.guard.lost_runs import lost, lost_by_leaving
from reknit.guard.options import ExportOptions
from reknit.guard.runs import current
from reknit.guard.signs.prompts import Fingerprints, fingerprint_secret
from reknit.guard.state import GuardState
from reknit.guard.telemetry.pipeline import Pipeline, describe
from reknit.protocol import names
from reknit.protocol.leases import Pull
from reknit.protocol.records import Scope


@dataclass(frozen=True, slots=True)
class Connected:
    """What runs in the background for a guard that reports to a supervisor."""

    export: ExportOptions
    pipeline: Pipeline
    poller: LeasePoller


connected: dict[GuardState, Connected] = {}
_disconnecting = threading.RLock()


def connect(guard: GuardState, export: ExportOptions, *, wait: bool = True) -> None:
    """Start a guard's export and its pulls. With `wait`, wait briefly for its first leases."""
    agent = str(uuid4())
    resource = describe(export.service, export.version, export.environment, agent)
    found = resource.attributes
    identity = Pull(
        agent=agent,
        service=str(found[names.SERVICE]),
        environment=str(found[names.ENVIRONMENT]),
        version=str(found[names.VERSION]) if names.VERSION in found else None,
        cures=cures_applied_by("guard"),
        keeps_sides=guard.acts,
    )
    connection = Connection(export.url)
    pipeline = Pipeline(
        resource,
        connection.post,
        log_level=export.log_level,
        content=export.content,
        owns_logs=lambda: active_guard(guard) is guard,
    )
    poller = LeasePoller(guard, identity, partial(pull_leases, connection))
    guard.signs.fingerprints = Fingerprints(fingerprint_secret(identity.service, export.url))
    guard.emit = pipeline.emit
    guard.log = pipeline.log
    guard.fetch_spend = poller.fetch_spend
    guard.scope = Scope(identity.service, identity.environment)
    guard.approvals_client = ApprovalsClient(connection, guard.scope)
    connected[guard] = Connected(export, pipeline, poller)
    pipeline.start()
    poller.start(wait=wait)
    # Last in, first out: we flush before an application's provider, made earlier, shuts down.
    atexit.unregister(disconnect_all)
    atexit.register(disconnect_all)
    if util := sys.modules.get("multiprocessing.util"):
        _disconnect_as_worker_ends(util)
        util.register_after_fork(util, _disconnect_as_worker_ends)  # a new worker forgets its finalisers


def _disconnect_as_worker_ends(util: Any) -> None:
    """A worker of `multiprocessing` runs its own finalisers, and no exit handler."""
    util.Finalize(None, disconnect_all, exitpriority=0)


def is_connected_as(guard: GuardState, export: ExportOptions) -> bool:
    """Whether the guard already reports in just this way."""
    found = connected.get(guard)
    return found is not None and found.export == export


def flush(guards: Collection[GuardState], timeout: float) -> bool:
    """Send what these guards have waiting. False if any of it is still waiting after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    sent = []
    for guard in guards:
        parts = connected.get(guard)
        if parts is None:
            continue
        sent += [parts.pipeline.flush(deadline), parts.poller.flush(deadline)]
    for guard in guards:  # last, so that a slow judge holds back nothing else
        parts = connected.get(guard)
        if parts is not None and judge.has_judged(guard):
            sent += [judge.wait(guard, deadline), parts.pipeline.flush(deadline)]
    return all(sent)


def disconnect(guards: Iterable[GuardState]) -> None:
    """Send what these guards have waiting, all at once, and stop their threads. Their limits still hold."""
    with _disconnecting:
        leaving = {guard: connected.pop(guard) for guard in list(guards) if guard in connected}
        for guard in leaving:
            for end in list(guard.streams.values()):
                end()
        judge.finish(leaving)
        for guard, parts in leaving.items():
            guard.fetch_spend = None
            parts.pipeline.stop_listening()
            parts.poller.stop_pulling()
        background.finish([parts.pipeline.sorter for parts in leaving.values()])
        senders = [sender for parts in leaving.values() for sender in parts.pipeline.senders]
        background.finish([*senders, *(parts.poller.sharer for parts in leaving.values())])


def disconnect_all() -> None:
    """Disconnect every guard, as the process ends."""
    disconnect(connected)


def _reconnect_in_child() -> None:
    """A forked child has none of the parent's threads, and must send neither its backlog nor on its sockets."""
    global _disconnecting
    _disconnecting = threading.RLock()
    frame = current.get()
    if frame is not None and frame.run.guard in connected:
        lost.set(lost_by_leaving(frame))
        current.set(None)
    for guard, inherited in list(connected.items()):
        inherited.pipeline.stop_listening()
        guard.starts.clear()
        guard.streams.clear()
        guard.sessions.disown()
        guard.runs_started = 0
        connect(guard, inherited.export, wait=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reconnect_in_child)
