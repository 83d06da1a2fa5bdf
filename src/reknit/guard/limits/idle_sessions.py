"""The totals of sessions that no longer fit in memory, in a temporary database that goes with the process."""

import sqlite3
from collections.abc import Mapping
from typing import Final

import msgspec

MOST_IDLE_SESSIONS: Final = 5_000_000


class IdleSessions:
    """Holds a session's totals until it comes back. Use it under the guard's lock. It raises sqlite3.Error."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute("CREATE TABLE idle (session INTEGER UNIQUE, totals BLOB)")

    def put(self, session: str, totals: Mapping[str, float]) -> bool:
        """Keep a session's totals, under a hash of its id. False if the oldest session had to go for that."""
        row = (hash(session), msgspec.msgpack.encode(totals))
        latest = self._database.execute("REPLACE INTO idle VALUES (?, ?)", row).lastrowid or 0
        return not self._database.execute("DELETE FROM idle WHERE rowid <= ?", (latest - MOST_IDLE_SESSIONS,)).rowcount

    def get(self, session: str) -> dict[str, float] | None:
        """A session's totals as they were last put."""
        row = self._database.execute("SELECT totals FROM idle WHERE session = ?", (hash(session),)).fetchone()
        return None if row is None else msgspec.msgpack.decode(row[0])
