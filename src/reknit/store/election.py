"""Which of the replicas on one PostgreSQL leads: the one whose session holds an advisory lock.

PostgreSQL frees the lock of a process that dies. One that freezes, or whose machine is cut off, keeps its session open,
so the other replicas end that session.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

from reknit.common.background import Worker
from reknit.store import locks
from reknit.store.database import Database, explain

_SURE_FOR: Final = locks.FROZEN_SESSION_TIMEOUT_SECONDS - 1  # after a beat: nobody can have taken the lead yet

_log = logging.getLogger("reknit.replicas")


class LeaderElection:
    """One replica's bid to lead. Winning is only the right to try: a fencing token keeps leaders' writes apart."""

    def __init__(self, database: Database, timer: Callable[[], float] = time.monotonic) -> None:
        self._database = database
        self._timer = timer
        self.on_news: Callable[[], None] = lambda: None  # the lead has been won, or some replica has written
        self._session: Connection | None = None
        self._beat_at: float | None = None  # None while the lock is another's
        self._worker = Worker(
            "election",
            self._listen_and_beat,
            locks.BEAT,
            last_step=False,
            on_failure=lambda error: _log.error("This replica's bid to lead failed", exc_info=error),
        )

    @property
    def held(self) -> bool:
        """Whether this replica surely holds the lock now."""
        beat_at = self._beat_at
        return beat_at is not None and self._timer() < beat_at + _SURE_FOR

    def start(self) -> None:
        """Try for the lock at once, and go on in the background."""
        self.beat()
        self._worker.start()

    def stop(self) -> None:
        """Give up the lock, so that another replica takes over at once."""
        self._worker.stop()
        self._worker.join(locks.FROZEN_SESSION_TIMEOUT_SECONDS)
        self._leave()

    def beat(self) -> None:
        """Keep the lead or try for it, clear away a frozen replica, and set the clock."""
        began = self._timer()
        try:
            if self._session is None:
                self._session = self._database.session()
                self._session.execute(locks.LISTEN)
            self._session.execute(locks.EVICT)
            if self._beat_at is not None or self._session.scalar(locks.TAKE_LEAD):
                won = not self.held
                self._beat_at = began
                if won:
                    self.on_news()
            self._database.set_clock(self._session)
        except SQLAlchemyError as error:
            if self._session is not None:
                _log.warning("This replica has lost its session with the database. %s", explain(error))
            self._leave()

    def _listen(self, session: Connection) -> None:
        """Until the next beat."""
        with suppress(Exception):  # the driver's own; the beat finds that the session is lost
            driver: Any = session.connection.driver_connection
            for _ in driver.notifies(timeout=locks.BEAT):
                self.on_news()

    def _leave(self) -> None:
        session = self._session
        self._session = None
        self._beat_at = None
        if session is not None:
            session.invalidate()  # in the pool it would keep its lock
            session.close()

    def _listen_and_beat(self) -> float | None:
        if self._session is not None:
            self._listen(self._session)
        if not self._worker.stopping:
            self.beat()
        return None if self._session is None else 0.0  # with a session, listening is the pause
