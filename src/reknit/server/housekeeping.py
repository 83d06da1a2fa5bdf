"""Keeps the embedded store to the configured age."""

import logging
import threading
import time
from typing import Final

from reknit.server.approvals import approvals_of
from reknit.server.services import Services
from reknit.store.approvals import ApprovalStore

_EVERY: Final = 600.0  # seconds
_BREATH: Final = 0.02  # between deletions, so that other writers get their turn
_INCIDENTS: Final = 10_000  # the newest, whose runs are kept

_log = logging.getLogger("reknit.server")


def expire_telemetry(services: Services, now: float, stop: threading.Event) -> None:
    """Runs that an incident cites stay."""
    cited = {run_id for incident in services.ledger.incidents(limit=_INCIDENTS) for run_id in incident.run_ids}
    before = now - services.supervisor.config.retention
    while services.embedded.prune(before, cited) and not stop.wait(_BREATH):
        pass


def keep_house(services: Services, stop: threading.Event) -> None:
    while not stop.wait(_EVERY):
        try:
            approvals_of(services).expire()
            ApprovalStore(services.database).prune(time.time() - services.supervisor.config.retention)
            expire_telemetry(services, time.time(), stop)
        except Exception:
            _log.exception("Old records could not be deleted")
