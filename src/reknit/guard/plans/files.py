"""Journals on this machine: one SQLite file in Reknit's folder, synced at every entry."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from hashlib import blake2b
from pathlib import Path
from typing import Final

from reknit.guard.plans import entries
from reknit.guard.plans.entries import CheckpointSaved, Write
from reknit.guard.plans.journal import Journal
from reknit.protocol.roles import home

KEPT_FOR: Final = 60 * 86400  # seconds since a journal was last opened; longer than any wait for a person
_SCHEMA: Final = """
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS runs (id TEXT PRIMARY KEY, journal TEXT NOT NULL, opened REAL NOT NULL) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS runs_by_journal ON runs (journal, opened);
CREATE TABLE IF NOT EXISTS entries (
    journal TEXT NOT NULL, number INTEGER NOT NULL, entry BLOB NOT NULL, PRIMARY KEY (journal, number)
);
"""
_STALE: Final = "SELECT journal FROM runs GROUP BY journal HAVING max(opened) < ?"


class InUse(Exception):
    """Another live run holds the journal."""


class _File:
    def __init__(self, path: Path) -> None:
        from filelock import FileLock

        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.lock = threading.Lock()
        self._pruned = 0.0
        with FileLock(path.with_name("setup.lock")):  # SQLite does not wait its turn to change the journal mode
            with suppress(FileExistsError):
                path.touch(mode=0o600, exist_ok=False)  # it holds arguments and results
            self.db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
            self.db.executescript(f"PRAGMA journal_mode = WAL; {_SCHEMA}")

    def prune(self, now: float) -> None:
        if now - self._pruned > 86400:
            self._pruned = now
            for table in ("entries", "runs"):
                self.db.execute(f"DELETE FROM {table} WHERE journal IN ({_STALE})", (now - KEPT_FOR,))


_files: dict[tuple[int, Path], _File] = {}  # by process too: a connection must not cross a fork


def _path() -> Path:
    return home() / "journals" / "journals.db"


class LocalStore:
    """One journal in this machine's file. Making a shared one raises InUse if another run holds it."""

    name = "local"
    behind = False

    def __init__(self, key: tuple[str, ...], run_id: str, *, shared: bool) -> None:
        """shared: other runs may come with the same key. The system drops the lock if the process dies."""
        from filelock import FileLock, Timeout

        path = _path()
        self._lock = None
        self._journal = blake2b(ascii(key).encode(), digest_size=16).hexdigest()
        place = (os.getpid(), path)
        self._file = _files.get(place) or _files.setdefault(place, _File(path))
        if shared:
            self._lock = FileLock(path.with_name(f"{self._journal}.lock"), timeout=0, thread_local=False)
            try:
                self._lock.acquire()
            except Timeout:
                raise InUse from None
        with self._file.lock:
            now = time.time()
            self._file.prune(now)
            self._file.db.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?)", (run_id, self._journal, now))

    def load(self) -> list[bytes]:
        """Its entries, oldest first."""
        with self._file.lock:
            return _rows(self._file.db, self._journal)

    def append(self, number: int, entry: bytes) -> None:
        """Store an entry, durably."""
        with self._file.lock:
            self._file.db.execute("INSERT INTO entries VALUES (?, ?, ?)", (self._journal, number, entry))

    def rewrite(self, rows: dict[int, bytes]) -> None:
        """Replace entries by number, all or none."""
        with self._file.lock, self._file.db as db:
            db.execute("BEGIN")
            update = "UPDATE entries SET entry = ? WHERE journal = ? AND number = ?"
            db.executemany(update, ((entry, self._journal, number) for number, entry in rows.items()))

    def flush(self) -> None:
        """Do nothing, since each entry is durable once appended."""

    def close(self) -> None:
        """Let another run take the journal."""
        if self._lock is not None:
            with suppress(OSError):  # should two ever hold it, the entries' primary key refuses the second
                os.unlink(self._lock.lock_file)
            self._lock.release()
            self._lock = None


def _rows(db: sqlite3.Connection, journal: str) -> list[bytes]:
    return [row[0] for row in db.execute("SELECT entry FROM entries WHERE journal = ? ORDER BY number", (journal,))]


@contextmanager
def _of_run(run_id: str) -> Iterator[list[bytes]]:
    if not _path().exists():
        yield []
        return
    with closing(sqlite3.connect(_path(), timeout=60)) as db:
        found = db.execute("SELECT journal FROM runs WHERE id = ?", (run_id,)).fetchone()
        yield _rows(db, found[0]) if found else []


def recorded_writes(run_id: str) -> list[Write]:
    """A run's writes in order, with those of the runs that shared its key."""
    journal = Journal(dict)
    with _of_run(run_id) as rows:
        journal.read(rows)
    return [call for call in journal.calls if not call.began.read_only]


def recorded_checkpoints(run_id: str) -> tuple[list[CheckpointSaved], list[str | None]]:
    """The checkpoints that a run made, and the ids of those that it was rolled back to."""
    with _of_run(run_id) as rows:
        found = list(map(entries.decode, rows))
    made = [entry for entry in found if isinstance(entry, CheckpointSaved) and entry.run_id == run_id]
    rollbacks = [entry for entry in found if isinstance(entry, entries.RolledBack) and entry.run_id == run_id]
    return made, [entry.checkpoint for entry in rollbacks]
