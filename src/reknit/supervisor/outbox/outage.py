"""The evidence source or the store is down: one page says so, and one message takes it back."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Final

from reknit.common.background import worth_logging
from reknit.config.model import Channel
from reknit.store.incidents import Message
from reknit.store.state import StateStore
from reknit.supervisor.outbox.deliveries import MAX_ATTEMPTS, RETRIES, DeliveryError, send_page
from reknit.supervisor.outbox.unit_of_work import UnitOfWork
from reknit.supervisor.outbox.writer import NotificationKind, Severity

log = logging.getLogger("reknit.page")

_KEY: Final = "outage"
_PAGE_AFTER: Final = 30.0
_RESOLVE_AFTER: Final = 30.0  # so that a source which comes and goes is one outage
_TITLE: Final = "Reknit cannot read its evidence"
_BROKEN: Final = "Reknit cannot use its database"
_RESTORED: Final = "The store is working again."


class EvidenceOutage:
    """Pages when the evidence has been unreadable for a while, and resolves the page when it is back."""

    def __init__(self, work: UnitOfWork, state_store: StateStore) -> None:
        self._work = work
        self.error: str | None = None
        self._noted_at: float | None = None
        self._failed_at = 0.0  # the last error's time
        self._blind = 0.0  # the seconds of errors in this outage
        self._paged = state_store.remembered(_KEY, str)

    def note(self, error: str | None, now: float) -> None:
        """Record how this turn's read went."""
        if error or self._noted_at is None:
            self._failed_at = now
        if error:
            self._blind += now - (self._noted_at or now)
        elif now >= self._failed_at + _RESOLVE_AFTER:
            self._blind = 0.0
        self.error = error
        self._noted_at = now
        if error and not self._paged and self._blind >= _PAGE_AFTER:
            self._paged = f"outage-{secrets.token_hex(4)}"
            self._work.remember(_KEY, self._paged)
            text = f"{error}\nNothing is being detected or verified. Agents are untouched, and leases will run out."
            self._work.outbox.add_notification(
                "page", about=self._paged, key="page", title=_TITLE, text=text, severity="critical"
            )
        elif not error and self._paged and now >= self._failed_at + _RESOLVE_AFTER:
            text = "The evidence source is answering again."
            self._work.outbox.add_notification(
                "resolve", about=self._paged, key="resolve", title=_TITLE, text=text, severity="info"
            )
            self._paged = None
            self._work.forget(_KEY)


class StoreOutage:
    """Pages when the database has been unusable for a while, and resolves the page when it is back.

    Other messages wait in the store until they are delivered. These cannot, so they go straight out.
    """

    def __init__(self, channels: Callable[[], Sequence[Channel]]) -> None:
        self._channels = channels
        self._since: float | None = None
        self._failed_at = 0.0
        self._over: threading.Event | None = None  # once it has been paged

    def note(self, error: str | None, now: float) -> None:
        """Record whether the store is working now."""
        if error:
            if self._since is None:
                self._since = now
            self._failed_at = now
            if self._over is None and now >= self._since + _PAGE_AFTER:
                self._over = threading.Event()
                text = f"{error}\nNo cure can be applied. Agents are untouched, and leases will run out."
                log.error("PAGE %r", f"{_BROKEN}. {text}")
                for channel in self._channels():
                    threading.Thread(target=_notify, args=(channel, text, self._over), daemon=True).start()
        elif self._since is not None and now >= self._failed_at + _RESOLVE_AFTER:
            if self._over:
                log.warning("RESOLVE %r", f"{_BROKEN}. {_RESTORED}")
                self._over.set()
            self._since = None
            self._over = None


def _notify(channel: Channel, text: str, over: threading.Event) -> None:
    _send_until_delivered(channel, "page", text, "critical")
    over.wait()
    _send_until_delivered(channel, "resolve", _RESTORED, "info")


def _send_until_delivered(channel: Channel, kind: NotificationKind, text: str, severity: Severity) -> None:
    """Whatever cut off the database may have cut off the channel too."""
    # Every replica gives the same id, so that a pager shows one alert.
    body = {"about": "store", "title": _BROKEN, "text": text, "severity": severity}
    message = Message(id=f"store-{kind}-{secrets.token_hex(4)}", kind=kind, body=body)
    for attempts in range(MAX_ATTEMPTS):
        try:
            send_page(channel, message)
            return
        except DeliveryError as error:
            if worth_logging(attempts + 1):
                log.warning("Could not deliver %s %s, and will try again: %s", kind, message.id, error)
            time.sleep(RETRIES.pause(attempts + 1))
