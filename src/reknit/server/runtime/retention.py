"""Keeps the embedded store to the configured age and size."""

import logging
import threading
from collections.abc import Callable
from math import inf
from typing import Final

from reknit.common.background import Backoff, Worker
from reknit.common.time import rfc3339
from reknit.evidence.embedded import retention
from reknit.server.api.approvals import approvals_of
from reknit.server.runtime.retention_holds import RECENT, RetentionHolds
from reknit.server.services import Services
from reknit.store import space
from reknit.store.approvals import ApprovalStore

_EVERY: Final = 10.0  # seconds between looks at the size
_EVERY_BY_AGE: Final = 600.0
_PAUSE_SECONDS: Final = 0.02  # between deletions, so that other writers get their turn
# Shares of the limit. What is above the first is room for what arrives while the oldest is being deleted.
_FULL: Final = 0.9
_TARGET: Final = 0.8

_log = logging.getLogger("reknit.server")


class Retention:
    """The background work that keeps the embedded store to its age and size."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._database = services.database
        self._stopping = threading.Event()
        self._holds = RetentionHolds(services)
        self._aged_at = -inf
        self._reclaims_due = 0
        self._warning: str | None = None
        self._worker = Worker(
            "retention",
            lambda: self.enforce(services.supervisor.clock()),
            _EVERY,
            backoff=Backoff(_EVERY, 6 * _EVERY),
            last_step=False,
            on_start=self._let_the_server_start,
            on_failure=self._report,
        )

    def start(self) -> None:
        """Begin to enforce the limits in the background."""
        self._worker.start()

    def stop(self) -> None:
        """End the background work, between two deletions."""
        self._worker.stop()
        self._stopping.set()
        self._worker.join()

    def enforce(self, now: float) -> None:
        """Delete what is too old, and then the oldest while the store is too large. Only the leader does."""
        if not self._services.supervisor.leading:
            self._warn(None)
            return
        space.empty_log(self._database)
        if now >= self._aged_at + _EVERY_BY_AGE:
            self._keep_to_age(now)
            self._aged_at = now
        self._keep_to_size(now)
        if self._reclaims_due and self._may_go_on():
            space.reclaim(self._database)
            self._reclaims_due -= 1

    def _let_the_server_start(self) -> None:
        self._stopping.wait(_EVERY)

    def _report(self, error: Exception) -> None:
        self._warn("Old telemetry cannot be deleted, so the store may grow. The log has the details.")
        _log.error("Old records could not be deleted", exc_info=error)

    def _warn(self, warning: str | None) -> None:
        """For `reknit status`, in place of the last."""
        if self._warning:
            self._services.warnings.remove(self._warning)
        if warning:
            self._services.warnings.append(warning)
        self._warning = warning

    def _keep_to_age(self, now: float) -> None:
        before = now - self._services.supervisor.config.retention
        approvals_of(self._services).expire()
        ApprovalStore(self._database).prune(before)
        retention.forget_services(self._database, before)
        self._delete(before, now, enough=lambda: False)
        while retention.prune_summaries(self._database, before, "run_name") and self._may_go_on():
            pass

    def _keep_to_size(self, now: float) -> None:
        database = self._database
        wanted = self._services.supervisor.config.max_store_size
        limit = space.allowed(database, wanted)
        warning = None
        if space.on_disk(database) > _FULL * limit and space.in_use(database) > _FULL * limit:
            reached = self._delete(now, now, enough=lambda: space.in_use(database) <= _TARGET * limit)
            bound = f"{limit / 1e6:,.0f} MB, " + ("its max_store_size" if limit == wanted else "all that its disk has")
            if reached:
                _log.info("To keep the store under %s, telemetry up to %s was deleted", bound, rfc3339(reached))
            # During a long deletion more becomes old enough to go, which the next one takes.
            took_long = self._services.supervisor.clock() - now > _EVERY
            if self._may_go_on() and space.in_use(database) > (limit if took_long else _FULL * limit):
                warning = (
                    f"The store cannot be kept under {bound}: what is left is incidents' evidence and the last "
                    f"{RECENT / 60:.0f} minutes. Give it more room, or send telemetry to SigNoz."
                )
        if warning and not self._warning:
            _log.warning("%s", warning)
        self._warn(warning)

    def _delete(self, until: float, now: float, enough: Callable[[], bool]) -> float | None:
        """The oldest first. Gives the time that it reached, unless there was nothing so old."""
        database = self._database
        holds = self._holds
        until = min(until, holds.needed_from(now))
        reached = None
        while (end := retention.next_stretch(database, reached or 0.0, until)) is not None and self._may_go_on():
            if reached is None:
                holds.review(now)
            holds.preserve(end, now)
            while retention.prune(database, reached or 0.0, end, holds.cited) and self._may_go_on():
                pass
            reached = end
            if enough():
                break
        if reached:
            while retention.prune_summaries(database, reached, "session") and self._may_go_on():
                pass
            self._reclaims_due = 2  # a read that began before the deletion keeps its rows from the first
        return reached

    def _may_go_on(self) -> bool:
        return not self._stopping.wait(_PAUSE_SECONDS) and self._services.supervisor.leading
