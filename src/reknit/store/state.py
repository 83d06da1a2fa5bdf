"""The supervisor's durable state: incidents, the starts that agents report, and messages yet to be delivered."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, TypeVar

import msgspec
from sqlalchemy import Select, delete, insert, select, update

from reknit.protocol.leases import Start
from reknit.store.database import Database, as_text
from reknit.store.incidents import Action, Incident, Message
from reknit.store.rollouts import Rollout
from reknit.store.shared_spend import SharedSpendStore
from reknit.store.tables import state as tables

_T = TypeVar("_T")
_FENCING_TOKEN_KEY: Final = "term"  # its key in the memory


class LeadershipLost(Exception):
    """Another replica has begun to lead, so nothing was stored."""


@dataclass(slots=True)
class StateChanges:
    """What must be stored together or not at all."""

    incidents: dict[str, Incident] = field(default_factory=dict)
    rollouts: dict[str, Rollout] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)
    withdrawn: list[str] = field(default_factory=list)  # ids of messages that must no longer be sent
    actions: list[Action] = field(default_factory=list)
    memory: dict[str, Any] = field(default_factory=dict)  # None forgets a key

    def __bool__(self) -> bool:
        return bool(self.incidents or self.rollouts or self.messages or self.withdrawn or self.actions or self.memory)


@dataclass(frozen=True, slots=True)
class Reported:
    """A start, in the order in which it reached the supervisor."""

    seq: int
    received: float
    start: Start


def _memory_at(key: str) -> Select[Any]:
    return select(tables.memory.c.record).where(tables.memory.c.key == key)


class StateStore:
    """Reads and writes the supervisor's state. With a fencing token, it commits only while that is the latest."""

    def __init__(self, database: Database, fencing_token: str | None = None) -> None:
        self._database = database
        self._fencing_token = fencing_token
        self.shared_spend = SharedSpendStore(database)

    def lead(self) -> "StateStore":
        """Begin to lead, and give a state store that commits only until another replica does the same.

        Writers take turns, so whatever an earlier leader stores is stored before this returns, or never.
        """
        fencing_token = secrets.token_urlsafe()
        StateStore(self._database).commit(StateChanges(memory={_FENCING_TOKEN_KEY: fencing_token}))
        return StateStore(self._database, fencing_token)

    def commit(self, changes: StateChanges) -> None:
        """Store changes in one transaction. Raises LeadershipLost."""
        upsert = self._database.upsert
        with self._database.write() as db:
            if self._fencing_token and db.scalar(_memory_at(_FENCING_TOKEN_KEY)) != as_text(self._fencing_token):
                raise LeadershipLost
            for incident in changes.incidents.values():
                mutable = {"closed_at": incident.closed_at, "record": as_text(incident)}
                row = {"id": incident.id, "service": incident.service, "opened_at": incident.opened_at, **mutable}
                db.execute(
                    upsert(tables.incidents).values(row).on_conflict_do_update(index_elements=["id"], set_=mutable)
                )
            for rollout in changes.rollouts.values():
                mutable = {"ended_at": rollout.ended_at, "record": as_text(rollout)}
                row = {"id": rollout.id, "started_at": rollout.started_at, **mutable}
                db.execute(
                    upsert(tables.rollouts).values(row).on_conflict_do_update(index_elements=["id"], set_=mutable)
                )
            for message in changes.messages:
                row = {"id": message.id, "due": 0.0, "record": as_text(message)}
                db.execute(upsert(tables.outbox).values(row).on_conflict_do_nothing(index_elements=["id"]))
            if changes.withdrawn:
                db.execute(delete(tables.outbox).where(tables.outbox.c.id.in_(changes.withdrawn)))
            for action in changes.actions:
                db.execute(insert(tables.actions).values(record=as_text(action)))
            for key, value in changes.memory.items():
                db.execute(delete(tables.memory).where(tables.memory.c.key == key))
                if value is not None:
                    db.execute(insert(tables.memory).values(key=key, record=as_text(value)))

    def incidents(self, limit: int = 100) -> list[Incident]:
        """The latest incidents, newest first."""
        table = tables.incidents
        return self._records(select(table.c.record).order_by(table.c.opened_at.desc()).limit(limit), Incident)

    def open_incidents(self) -> list[Incident]:
        """The incidents that are not closed, oldest first."""
        table = tables.incidents
        query = select(table.c.record).where(table.c.closed_at.is_(None)).order_by(table.c.opened_at)
        return self._records(query, Incident)

    def closed_since(self, time: float) -> list[Incident]:
        """The incidents that were closed after this time."""
        table = tables.incidents
        return self._records(select(table.c.record).where(table.c.closed_at > time), Incident)

    def incident(self, incident_id: str) -> Incident | None:
        """The incident with this id, if there is one."""
        found = self._records(select(tables.incidents.c.record).where(tables.incidents.c.id == incident_id), Incident)
        return found[0] if found else None

    def rollouts(self, limit: int = 100) -> list[Rollout]:
        """The rollouts that have not ended and then the latest that have, each newest first."""
        table = tables.rollouts
        query = select(table.c.record).order_by(table.c.ended_at.is_not(None), table.c.started_at.desc())
        return self._records(query.limit(limit), Rollout)

    def rollouts_since(self, time: float) -> list[Rollout]:
        """The rollouts that had not ended by this time, oldest first."""
        table = tables.rollouts
        query = select(table.c.record).where(table.c.ended_at.is_(None) | (table.c.ended_at > time))
        return self._records(query.order_by(table.c.started_at), Rollout)

    def rollout(self, rollout_id: str) -> Rollout | None:
        """The rollout with this id, if there is one."""
        found = self._records(select(tables.rollouts.c.record).where(tables.rollouts.c.id == rollout_id), Rollout)
        return found[0] if found else None

    def actions(self, limit: int = 100) -> list[Action]:
        """What people have done, newest first."""
        return self._records(select(tables.actions.c.record).order_by(tables.actions.c.seq.desc()).limit(limit), Action)

    def remembered(self, key: str, kind: type[_T]) -> _T | None:
        """The value under a key, if there is one."""
        return next(iter(self._records(_memory_at(key), kind)), None)

    def recall(self, prefix: str, kind: type[_T]) -> Mapping[str, _T]:
        """What is remembered under keys with this prefix, by the rest of the key."""
        query = select(tables.memory).where(tables.memory.c.key.startswith(prefix, autoescape=True))
        with self._database.read() as db:
            rows = db.execute(query).all()
        return {row.key.removeprefix(prefix): msgspec.json.decode(row.record, type=kind) for row in rows}

    def add_starts(self, starts: Sequence[Start], now: float) -> None:
        """Store the starts of one pull."""
        with self._database.write() as db:
            db.execute(insert(tables.starts).values(received=now, record=as_text(starts)))

    def starts_after(self, seq: int) -> list[Reported]:
        """The starts after this number, in order. Each row holds one report, whose starts are numbered within it."""
        table = tables.starts
        with self._database.read() as db:
            rows = db.execute(select(table).where(table.c.seq >= seq >> 20).order_by(table.c.seq)).all()
        return [
            Reported(number, row.received, start)
            for row in rows
            for number, start in enumerate(msgspec.json.decode(row.record, type=list[Start]), row.seq << 20)
            if number > seq
        ]

    def drop_starts(self, before: float) -> None:
        """Delete the starts that were reported before this time."""
        with self._database.write() as db:
            db.execute(delete(tables.starts).where(tables.starts.c.received < before))

    def outbox(self) -> list[tuple[float, Message]]:
        """Each undelivered message with the time of its next try, oldest first."""
        with self._database.read() as db:
            rows = db.execute(select(tables.outbox).order_by(tables.outbox.c.seq)).all()
        return [(row.due, msgspec.json.decode(row.record, type=Message)) for row in rows]

    def undelivered(self, message_id: str) -> bool:
        """Whether a message is still in the outbox."""
        return bool(self._records(select(tables.outbox.c.record).where(tables.outbox.c.id == message_id), Message))

    def postpone(self, message: Message, due: float) -> None:
        """Count a failed try at a message, and set the time of the next."""
        record = as_text(replace(message, attempts=message.attempts + 1))
        with self._database.write() as db:
            db.execute(update(tables.outbox).where(tables.outbox.c.id == message.id).values(due=due, record=record))

    def _records(self, query: Select[Any], kind: type[_T]) -> list[_T]:
        with self._database.read() as db:
            return [msgspec.json.decode(record, type=kind) for record in db.scalars(query)]
