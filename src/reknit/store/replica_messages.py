"""Replicas open no port to each other: they leave messages in the database."""

import secrets

from sqlalchemy import delete, insert, select, update

from reknit.store.database import Database
from reknit.store.tables.replicas import leader_calls, pulls


class ReplicaMessages:
    """One replica's end of the messages: broadcasts to all, and requests to the leader."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._sender = secrets.token_hex(8)
        self._read_to = 0

    def broadcast(self, record: str, now: float) -> None:
        """Leave a record for every other replica."""
        with self._database.write() as db:
            db.execute(insert(pulls).values(sender=self._sender, at=now, record=record))

    def broadcasts(self) -> list[str]:
        """The records that other replicas have left, each once."""
        query = select(pulls).where(pulls.c.seq > self._read_to, pulls.c.sender != self._sender).order_by(pulls.c.seq)
        with self._database.read() as db:
            rows = db.execute(query).all()
        self._read_to = rows[-1].seq if rows else self._read_to
        return [row.record for row in rows]

    def ask(self, request: str, now: float) -> str:
        """Leave a request for the leader, and give its id."""
        id = secrets.token_hex(8)
        with self._database.write() as db:
            db.execute(insert(leader_calls).values(id=id, at=now, taken=False, request=request))
        return id

    def reply_to(self, id: str) -> str | None:
        """The leader's answer to a request, once there is one."""
        with self._database.read() as db:
            reply: str | None = db.scalar(select(leader_calls.c.reply).where(leader_calls.c.id == id))
        return reply

    def withdraw(self, id: str) -> bool:
        """Take back a request. False if the leader has begun on it."""
        with self._database.write() as db:
            return bool(db.execute(delete(leader_calls).where(leader_calls.c.id == id, ~leader_calls.c.taken)).rowcount)

    def take(self, since: float) -> list[tuple[str, str]]:
        """The requests that are waiting, oldest first, with their ids. None is ever taken twice."""
        waiting = ~leader_calls.c.taken & (leader_calls.c.at >= since)
        with self._database.read() as db:
            if db.scalar(select(leader_calls.c.id).where(waiting).limit(1)) is None:
                return []
        with self._database.write() as db:
            rows = db.execute(update(leader_calls).where(waiting).values(taken=True).returning(leader_calls)).all()
        return [(row.id, row.request) for row in sorted(rows, key=lambda row: row.at)]

    def answer(self, id: str, reply: str) -> None:
        """Leave the answer to a request."""
        with self._database.write() as db:
            db.execute(update(leader_calls).where(leader_calls.c.id == id).values(reply=reply))

    def discard(self, before: float) -> None:
        """Delete the messages that were left before this time."""
        with self._database.write() as db:
            for table in (pulls, leader_calls):
                db.execute(delete(table).where(table.c.at < before))
