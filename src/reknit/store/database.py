"""Connections and transactions, the same on SQLite and PostgreSQL."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from typing import Any, Final

import msgspec
from sqlalchemy import Connection, StaticPool, Table, create_engine, event, exc, make_url
from sqlalchemy.dialects import sqlite

from reknit.store import locks, schema

# Without these, a connection to a machine that has gone would hang for a quarter of an hour. A URL may set its own.
_LIBPQ: Final = {
    "connect_timeout": "10",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
}
# A replica that froze in a read would keep every deleted row from being reclaimed.
_SETTINGS: Final = "SET idle_in_transaction_session_timeout = '10min'; SET tcp_user_timeout = '10min'"
_CONNECTIONS: Final = 25
_READERS: Final = 20  # the other connections are for the writer, the election and the threads that go first
_WAIT_TO_READ: Final = 30.0  # seconds
_REFUSAL_LASTS: Final = 5.0  # seconds; a guard sends again sooner than this
_CLOCK_ERROR: Final = 0.02  # seconds
PAGE_SIZE: Final = 8192  # SQLite's; fewer writes, and less room lost at each page's end
_PRAGMAS: Final = (
    "busy_timeout = 60000",
    f"page_size = {PAGE_SIZE}",
    "journal_mode = WAL",
    "synchronous = FULL",  # a commit survives a power cut, so an acknowledgement means stored
    "wal_autocheckpoint = 4000",  # pages; rarer checkpoints write a busy index page once rather than many times
    "journal_size_limit = 67108864",
)
_WRITER_CACHE_KIB: Final = 32_000  # ids are random, so inserts land all over their indexes
# The database is down, full, read-only or too busy, so the same request may work later.
UNAVAILABLE: Final = (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError)
_first: Final = ContextVar("goes first", default=False)


class Database:
    """A SQLite or PostgreSQL database, with one writer at a time and many readers."""

    def __init__(self, url: str) -> None:
        """Open a SQLAlchemy URL, and bring its schema up to date. `sqlite://` is in memory."""
        parsed = make_url(url)
        self._sqlite = parsed.get_backend_name() == "sqlite"
        self._lock = threading.RLock()
        self._readers = threading.Semaphore(_READERS)
        self._writing: Connection | None = None
        self._refusal = (float("-inf"), "")
        self._memory = self._sqlite and parsed.database in (None, "", ":memory:")
        if self._sqlite:
            pool: dict[str, Any] = {"poolclass": StaticPool} if self._memory else {"pool_size": 4, "max_overflow": -1}
            # The driver begins no transaction of its own, so that ours cover reads and schema changes too.
            arguments = {"check_same_thread": False, "isolation_level": None}
            self._engine = create_engine(parsed, connect_args=arguments, hide_parameters=True, **pool)
            event.listen(self._engine, "connect", _configure_sqlite)
        else:
            parsed = parsed.update_query_dict({**_LIBPQ, **parsed.query})
            pool = {"max_overflow": _CONNECTIONS - 5}
            self._engine = create_engine(parsed, pool_size=5, pool_pre_ping=True, hide_parameters=True, **pool)
            event.listen(self._engine, "connect", _configure_postgresql)
        self._offset: float | None = None  # from this machine's monotonic clock to PostgreSQL's time
        # SQLite's one writer keeps its connection, and so its page cache.
        self._writer = self._engine.connect() if self._sqlite else None
        try:
            if self._writer is not None:
                with self._writer.begin():
                    self._writer.exec_driver_sql(f"PRAGMA cache_size = -{_WRITER_CACHE_KIB}")
            self._migrate()
            if self.shared:
                with self.read() as connection:
                    self.set_clock(connection)
        except BaseException:
            self.close()
            raise

    @property
    def shared(self) -> bool:
        """Whether other supervisors may be using it too."""
        return not self._sqlite

    def refusal(self) -> str | None:
        """Why a write has just failed, if one has: what is missing from the store may then have been sent."""
        at, reason = self._refusal
        return reason if time.monotonic() < at + _REFUSAL_LASTS else None

    def clock(self) -> float:
        """The time. On PostgreSQL it is the server's, so that replicas agree whatever their own clocks say."""
        return time.time() if self._offset is None else time.monotonic() + self._offset

    def set_clock(self, connection: Connection) -> None:
        """Bring `clock` into line with PostgreSQL's."""
        before = time.monotonic()
        now = float(connection.exec_driver_sql("SELECT extract(epoch FROM clock_timestamp())").scalar_one())
        after = time.monotonic()
        # It moves only when it is surely wrong, since a slow answer would make it jitter.
        if self._offset is None or not now - after - _CLOCK_ERROR < self._offset < now - before + _CLOCK_ERROR:
            self._offset = now - (before + after) / 2

    def session(self) -> Connection:
        """A connection of one's own, outside any transaction."""
        return self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """One durable transaction, which a write inside it joins.

        Writers take turns, so rows become visible in the order of their `seq`.
        """
        with self._lock:
            if self._writing is not None:
                yield self._writing
                return
            try:
                with self._begin() as self._writing:
                    yield self._writing
            except UNAVAILABLE as error:
                self._refusal = time.monotonic(), explain(error)
                raise
            finally:
                self._writing = None

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """One consistent snapshot, which waits for no writer."""
        if self._memory and self._writer is not None:
            with self._lock:
                if self._writer.in_transaction():
                    yield self._writer
                else:
                    with self._writer.begin():
                        yield self._writer
            return
        with self._turn_to_read(), self._engine.connect() as connection:
            connection.exec_driver_sql("BEGIN" if self._sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield connection

    def upsert(self, table: Table) -> sqlite.Insert:
        """The dialect's insert(). Both have the same on_conflict_* methods."""
        if self._sqlite:
            return sqlite.insert(table)
        from sqlalchemy.dialects import postgresql

        return postgresql.insert(table)  # type: ignore[return-value]

    def close(self) -> None:
        """Close every connection."""
        with self._lock:
            if self._writer is not None:
                self._writer.close()
            self._engine.dispose()

    @contextmanager
    def _begin(self) -> Iterator[Connection]:
        if self._writer is None:
            with self._engine.begin() as connection:
                connection.execute(locks.BEGIN_WRITE)
                yield connection
        else:
            with self._writer.begin():
                self._writer.exec_driver_sql("BEGIN IMMEDIATE")
                yield self._writer

    @contextmanager
    def _turn_to_read(self) -> Iterator[None]:
        if self._sqlite or _first.get():
            yield
            return
        if not self._readers.acquire(timeout=_WAIT_TO_READ):
            raise exc.TimeoutError("all of this replica's connections are in use")
        try:
            yield
        finally:
            self._readers.release()

    def _migrate(self) -> None:
        with self.read() as connection:
            current = schema.revision_of(connection) == schema.revisions()[-1]
        if not current:
            import_module("alembic.command")  # under the lock, a slow machine's pause would look like a freeze
        done = threading.Event()
        evicting = threading.Thread(target=self._evict_until, args=(done,), daemon=True)
        evicting.start()
        try:
            with self.write() as connection:
                done.set()
                schema.upgrade(connection)
        finally:
            done.set()
            evicting.join()

    def _evict_until(self, done: threading.Event) -> None:
        """A frozen replica may hold the turn to write, with no other running that would end its session."""
        while self.shared and not done.wait(locks.BEAT):
            with suppress(exc.SQLAlchemyError), self.session() as session:
                session.execute(locks.EVICT)


def go_first() -> None:
    """Let the reads of this thread, or this request, never queue behind those of other requests."""
    _first.set(True)


def explain(error: Exception) -> str:
    """A database error in the driver's words, which leave out the statement."""
    return f"The store failed: {str(getattr(error, 'orig', None) or error).strip()}"


def as_text(record: object) -> str:
    """A record as JSON, as it is stored."""
    return msgspec.json.encode(record).decode()


def _configure_postgresql(connection: Any, _: object) -> None:
    connection.execute(_SETTINGS)
    connection.commit()


def _configure_sqlite(connection: Any, _: object) -> None:
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")
