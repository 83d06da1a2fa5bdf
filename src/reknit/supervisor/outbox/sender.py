"""Delivers stored messages, in order and until they arrive."""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Final

import msgspec
from sqlalchemy.exc import SQLAlchemyError

from reknit.common.background import Backoff, Worker, worth_logging
from reknit.common.time import Clock
from reknit.config.model import Channel
from reknit.evidence.protocol import EvidenceError, Source
from reknit.protocol.records import Span
from reknit.store.database import go_first
from reknit.store.incidents import Message
from reknit.store.state import StateChanges, StateStore
from reknit.supervisor.outbox.deliveries import MAX_ATTEMPTS, RETRIES, DeliveryError, run_cure, send_page
from reknit.supervisor.outbox.writer import LOG, channel_id

log = logging.getLogger("reknit.page")

_POLL: Final = 0.5  # while messages are waiting
_REST: Final = 5.0  # after the store has failed
_LEVELS: Final = {"page": logging.ERROR, "notice": logging.WARNING, "resolve": logging.WARNING}


class OutboxSender:
    """Delivers the messages of the outbox while this replica leads.

    Each destination has a thread of its own while it has messages, so a slow one delays no other.
    """

    def __init__(
        self,
        channels: Callable[[], Sequence[Channel]],
        source: Source,
        state_store: StateStore,
        clock: Clock,
        leading: Callable[[], bool],
    ) -> None:
        self._channels = channels
        self._leading = leading
        self._source = source
        self._state_store = state_store
        self._clock = clock
        self._busy: dict[str, threading.Thread] = {}
        self._worker = Worker(
            "outbox",
            self._dispatch,
            math.inf,
            backoff=Backoff(_POLL, _REST),
            last_step=False,
            on_start=go_first,
            on_failure=lambda error: log.error("Could not read the messages that are waiting", exc_info=error),
        )

    def start(self) -> None:
        """Start sending in the background."""
        self._worker.start()

    def wake(self) -> None:
        """Look for new messages now."""
        self._worker.wake()

    def stop(self) -> None:
        """Stop sending. What is not delivered in a moment stays stored for the next start."""
        self._worker.stop()
        self._worker.join()
        for thread in self._busy.values():
            thread.join(1.0)

    def deliver_due(self, destination: str | None = None) -> None:
        """Try each message that is due, for one destination or for all.

        A message waits for the earlier ones of its episode, so a resolve never overtakes its page.
        """
        waiting = set()
        for due, message in self._state_store.outbox():
            episode = _destination(message), message.body["about"]
            if not self._leading():  # asked each time, since a delivery can outlast the lead
                return
            if destination not in (None, episode[0]):
                continue
            if episode in waiting or due > self._clock() or not self._try(message):
                waiting.add(episode)

    def _dispatch(self) -> float | None:
        waiting = self._state_store.outbox() if self._leading() else []
        destinations = {_destination(message) for _, message in waiting}
        self._busy = {name: thread for name, thread in self._busy.items() if thread.is_alive()}
        for name in destinations - self._busy.keys():
            self._busy[name] = threading.Thread(target=self._serve, args=(name,), daemon=True)
            self._busy[name].start()
        return _POLL if destinations else None

    def _serve(self, destination: str) -> None:
        go_first()
        try:
            self.deliver_due(destination)
        except SQLAlchemyError:  # which the loop reports
            time.sleep(_REST)

    def _try(self, message: Message) -> bool:
        try:
            self._deliver(message)
        except Exception as failure:
            # Only our own errors are known to name no address.
            error = failure if isinstance(failure, DeliveryError | EvidenceError) else type(failure).__name__
            if message.attempts < MAX_ATTEMPTS or message.kind == "apply":  # that is withdrawn when its lease ends
                if worth_logging(message.attempts + 1):
                    log.warning("Could not deliver %s %s, and will try again: %s", message.kind, message.id, error)
                self._state_store.postpone(message, self._clock() + RETRIES.pause(message.attempts + 1))
                return False
            log.error("Gave up delivering %s %s: %s", message.kind, message.id, error)
        self._state_store.commit(StateChanges(withdrawn=[message.id]))
        return True

    def _deliver(self, message: Message) -> None:
        body = message.body
        channels = {channel_id(channel): channel for channel in self._channels()}
        if message.kind == "span":
            self._source.record([msgspec.convert(body["span"], Span)])
        elif message.kind == "apply":
            try:
                run_cure(message)
            finally:  # a call that timed out may have acted too
                self._undo_if_overtaken(message)
        elif message.kind == "undo":
            run_cure(message)
        elif body["channel"] == LOG:
            # Names come from telemetry: repr() keeps them from forging a line or steering a terminal.
            log.log(_LEVELS[message.kind], "%s %r", message.kind.upper(), f"{body['title']}. {body['text']}")
        elif channel := channels.get(body["channel"]):
            send_page(channel, message)
        elif message.kind != "notice":
            # Its address has since been corrected or removed. A page twice is better than none.
            for channel in channels.values():
                send_page(channel, message)

    def _undo_if_overtaken(self, apply: Message) -> None:
        """Undo again, if another leader ended the cure and sent its undo while this one was frozen in the apply."""
        lease = apply.body["about"]
        incident = self._state_store.incident(apply.incident_id or "")
        if incident is None or not any(one.id == lease and one.ended_at for one in incident.treatments):
            return
        is_waiting = any(one.kind == "undo" and one.body["about"] == lease for _, one in self._state_store.outbox())
        if is_waiting and self._leading():  # it comes next, from this same thread
            return
        try:
            run_cure(replace(apply, kind="undo", id=f"{lease}-undo-again"))  # a receiver ignores an id that it has seen
        except DeliveryError as error:
            log.error("The cure %s was applied after it had ended, and could not be undone again: %s", lease, error)


def _destination(message: Message) -> str:
    return str(message.body.get("channel") or (message.kind if message.kind == "span" else message.body["about"]))
