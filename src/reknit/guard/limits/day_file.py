"""The record of a day's spending that a machine's processes share: a row of a SQLite file in Reknit's folder."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Final

import msgspec

_TIMEOUT_SECONDS: Final = 1.0  # for another process's turn, which takes microseconds unless it is frozen
_SCHEMA: Final = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS days (scope BLOB PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID;
"""


class ProcessHold(msgspec.Struct):
    """What one process's calls in flight have reserved."""

    usd: float
    tokens: int
    calls: int
    can_settle: bool  # one of them is worth waiting for
    until: float  # after this time, the process is taken to have died


class DayRecord(msgspec.Struct):
    """One service's spending on one day, as one machine knows it."""

    day: str = ""
    spender: str = ""  # the machine's id for the supervisor
    spent: dict[str, float] = {}
    holds: dict[str, ProcessHold] = {}  # by process
    elsewhere: dict[str, float] = {}  # on other machines
    other_machines: int = 0
    heard_at: float = 0.0  # when the supervisor told those two; zero once it has failed to answer
    reported: dict[str, float] = {}  # `spent`, as the supervisor last took it


_RECORD: Final = msgspec.json.Decoder(DayRecord)
_inherited: list[sqlite3.Connection] = []  # kept open: closing one in a forked child would release the child's locks


class DayFile:
    """One service's record, which one process at a time edits between `begin` and `commit`. Neither raises.

    With no `path`, or one that cannot be written, the record is this process's alone.
    """

    def __init__(self, path: Path | None, scope: str, warn: Callable[[str], None]) -> None:
        self._path = path
        self._scope = scope.encode(errors="replace")
        self._warn = warn
        self._content = b"{}"  # as last read or written
        self._opened: tuple[int, sqlite3.Connection] | None = None  # with the id of the process that opened it

    def begin(self) -> DayRecord:
        """Take this process's turn, and read the record. If the file fails, give the record as it last was."""
        try:
            db = self._connection()
            db.execute("BEGIN IMMEDIATE")
            row = db.execute("SELECT record FROM days WHERE scope = ?", (self._scope,)).fetchone()
            self._content = row[0] if row else b"{}"
        except sqlite3.Error as error:
            self._give_up_turn(error)
        return _RECORD.decode(self._content)

    def commit(self, record: DayRecord) -> bool:
        """Write the record and end the turn. False if it was not stored."""
        db = self._connection()
        if not db.in_transaction:
            return False
        content = msgspec.json.encode(record)
        try:
            if content != self._content:
                db.execute("REPLACE INTO days VALUES (?, ?)", (self._scope, content))
            db.execute("COMMIT")
        except sqlite3.Error as error:
            self._give_up_turn(error)
            return False
        self._content = content
        return True

    def _give_up_turn(self, error: Exception) -> None:
        with suppress(sqlite3.Error):
            self._connection().rollback()
        self._report(error)

    def _report(self, error: Exception) -> None:
        self._warn(f"the daily budget cannot be shared through {self._path} ({error}); set REKNIT_HOME to a folder")

    def _connection(self) -> sqlite3.Connection:
        if self._opened is None or self._opened[0] != os.getpid():
            if self._opened is not None:
                _inherited.append(self._opened[1])
            self._opened = (os.getpid(), self._open())
        return self._opened[1]

    def _open(self) -> sqlite3.Connection:
        from filelock import FileLock

        if self._path is not None:
            try:
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with FileLock(self._path.with_name("setup.lock")):  # SQLite does not wait to change the journal mode
                    return _connect(self._path)
            except (OSError, sqlite3.Error) as error:
                self._report(error)
        return _connect(":memory:")


def _connect(path: Path | str) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)
    db.executescript(_SCHEMA)
    return db
