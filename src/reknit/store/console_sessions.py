"""The console's sign-in links, sessions and submitted forms, by the digests of their secrets."""

from sqlalchemy import delete, insert, select, update

from reknit.store.database import Database
from reknit.store.tables.replicas import console_sessions


class ConsoleSessionStore:
    """The stored sign-in links and sessions."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, digest: str, kind: str, record: str, *, expires_at: float, most: int) -> None:
        """Store a link or a session. Beyond the `most` of a kind, the oldest go."""
        alike = (
            select(console_sessions.c.digest)
            .where(console_sessions.c.kind == kind)
            .order_by(console_sessions.c.expires_at.desc())
        )
        with self._database.write() as db:
            db.execute(delete(console_sessions).where(console_sessions.c.digest.in_(alike.offset(most - 1))))
            db.execute(insert(console_sessions).values(digest=digest, kind=kind, expires_at=expires_at, record=record))

    def claim(self, digest: str, kind: str, record: str, *, expires_at: float, most: int) -> str | None:
        """Add a record unless its digest is taken, and in that case give the record that has it."""
        with self._database.write() as db:
            taken: str | None = db.scalar(select(console_sessions.c.record).where(console_sessions.c.digest == digest))
            if taken is None:
                self.add(digest, kind, record, expires_at=expires_at, most=most)
        return taken

    def change(self, digest: str, record: str) -> None:
        """Replace the record under a digest."""
        with self._database.write() as db:
            db.execute(update(console_sessions).where(console_sessions.c.digest == digest).values(record=record))

    def find(self, digest: str, now: float) -> str | None:
        """The record under a digest, unless it has expired."""
        query = select(console_sessions.c.record).where(
            console_sessions.c.digest == digest, console_sessions.c.expires_at > now
        )
        with self._database.read() as db:
            record: str | None = db.scalar(query)
        return record

    def remove(self, digest: str) -> bool:
        """Delete a record. False if it was not there."""
        with self._database.write() as db:
            return bool(db.execute(delete(console_sessions).where(console_sessions.c.digest == digest)).rowcount)
