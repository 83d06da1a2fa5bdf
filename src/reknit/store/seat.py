"""Which of the replicas on one PostgreSQL leads: the one whose session holds an advisory lock.

PostgreSQL frees the lock of a process that dies. One that freezes, or whose machine is cut off, keeps its session open,
so the other replicas end that session.
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import Final

from sqlalchemy import Connection, text
from sqlalchemy.exc import SQLAlchemyError

from reknit.store.database import LOCKS, WRITE_LOCK, Database

_LEAD_LOCK: Final = 2
BEAT: Final = 0.5  # seconds
PATIENCE: Final = 5.0  # with a session that holds a lock and says nothing
_SURE_FOR: Final = PATIENCE - 1  # after a beat: nobody can have taken the seat yet

_OURS: Final = f"""
    locktype = 'advisory' AND classid = CAST({LOCKS} AS oid) AND objsubid = 2
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
_TAKE: Final = text(f"SELECT pg_try_advisory_lock({LOCKS}, {_LEAD_LOCK})")
_TAKEN: Final = text(f"SELECT count(*) > 0 FROM pg_locks WHERE {_OURS} AND objid = {_LEAD_LOCK} AND granted")
# A timeout in the holder's own session would miss one that froze halfway through sending a statement.
_EVICT: Final = text(f"""
    WITH locks AS (SELECT pid, objid, granted FROM pg_locks WHERE {_OURS})
    SELECT pg_terminate_backend(pid) FROM locks JOIN pg_stat_activity USING (pid)
    WHERE granted AND pid <> pg_backend_pid() AND wait_event_type = 'Client'
    AND state_change < clock_timestamp() - interval '{PATIENCE} seconds'
    AND (objid <> {WRITE_LOCK} OR EXISTS (SELECT FROM locks WHERE NOT granted))""")

_log = logging.getLogger("reknit.replicas")


class Seat:
    """Holding it is only the right to try: what keeps two leaders' writes apart is the ledger's term."""

    def __init__(self, database: Database, timer: Callable[[], float] = time.monotonic) -> None:
        self._database, self._timer = database, timer
        self._session: Connection | None = None
        self._beat_at: float | None = None  # None while the lock is another's
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="reknit-seat", daemon=True)

    @property
    def held(self) -> bool:
        beat_at = self._beat_at
        return beat_at is not None and self._timer() < beat_at + _SURE_FOR

    def start(self) -> None:
        self.beat()
        self._thread.start()

    def stop(self) -> None:
        """Another replica takes over at once."""
        self._stopping.set()
        self._thread.join(PATIENCE)
        self._leave()

    def beat(self) -> None:
        """Keep the seat or try for it, clear away a frozen replica, and set the clock."""
        began = self._timer()
        try:
            session = self._session = self._session or self._database.session()
            session.execute(_EVICT)
            if self._beat_at is not None or session.scalar(_TAKE):
                self._beat_at = began
            self._database.set_clock(session)
        except SQLAlchemyError as error:
            if self._session is not None:
                _log.warning("This replica has lost its session with the database: %s", getattr(error, "orig", error))
            self._leave()

    def _leave(self) -> None:
        session, self._session, self._beat_at = self._session, None, None
        if session is not None:
            session.invalidate()  # in the pool it would keep its lock
            session.close()

    def _run(self) -> None:
        while not self._stopping.wait(BEAT):
            self.beat()


def occupied(database: Database) -> bool:
    """Whether a supervisor is running on this PostgreSQL."""
    with database.read() as connection:
        return bool(connection.scalar(_TAKEN))
