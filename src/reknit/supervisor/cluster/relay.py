"""An agent may pull from any replica, so each passes on what it hears, and all know the whole fleet."""

from collections import deque
from dataclasses import dataclass, replace
from typing import Final

import msgspec

from reknit.protocol.leases import Pull
from reknit.store.database import as_text
from reknit.store.replica_messages import ReplicaMessages
from reknit.supervisor.cluster.fleet import Fleet

_KEPT: Final = 60.0  # seconds; a replica that starts reads these first
_MOST_WAITING: Final = 20_000  # while the database is away


@dataclass(frozen=True, slots=True)
class _RelayedPull:
    pull: Pull
    at: float


class Relay:
    """Passes this replica's pulls to the others, and theirs to its fleet."""

    def __init__(self, replica_messages: ReplicaMessages, fleet: Fleet) -> None:
        self._replica_messages = replica_messages
        self._fleet = fleet
        self._waiting = deque[_RelayedPull](maxlen=_MOST_WAITING)
        self._tidied_at = 0.0

    def add(self, pull: Pull, now: float) -> None:
        """Queue a pull for the other replicas."""
        # The starts and the spend are in the store already. One start is left in, to tell the leader so.
        self._waiting.append(_RelayedPull(replace(pull, starts=pull.starts[:1], spent={}, spent_today=None), now))

    def send(self, now: float) -> None:
        """Store the queued pulls, which stay queued if that fails."""
        if heard := [self._waiting.popleft() for _ in range(len(self._waiting))]:
            try:
                self._replica_messages.broadcast(as_text(heard), now)
            except BaseException:
                self._waiting.extendleft(reversed(heard))
                raise
        if now > self._tidied_at + _KEPT:
            self._replica_messages.discard(before=now - _KEPT)
            self._tidied_at = now

    def receive(self) -> None:
        """Give the fleet the pulls that other replicas have stored."""
        for record in self._replica_messages.broadcasts():
            for heard in msgspec.json.decode(record, type=list[_RelayedPull]):
                self._fleet.record(heard.pull, heard.at)
