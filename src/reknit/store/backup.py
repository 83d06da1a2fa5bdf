"""A whole database as one file, which restores to SQLite or PostgreSQL whichever it came from.

The file is gzip. After a line that names the format come MessagePack frames, each behind its length in four bytes:
a header, rows of one table after another, and an end that counts them. gzip's checksum covers it all.

Tables are taken from the database, never from this version's models, so both directions work at any earlier revision.
"""

import gzip
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, Final

import msgspec
from sqlalchemy import Connection, MetaData, NullPool, Table, create_engine, insert, inspect, select, text

from reknit.store import locks, schema
from reknit.store.database import PAGE_SIZE
from reknit.store.tables.replicas import console_sessions, jobs, leader_calls, pulls

_MAGIC: Final = b"reknit backup 1\n"
_FRAME: Final = 2**20  # bytes after which a frame ends
_LONGEST_FRAME: Final = 256 * 2**20  # one row may hold a whole export
_LEFT_OUT: Final = {schema.VERSION_TABLE, pulls.name, leader_calls.name, console_sessions.name, jobs.name}
_NOT_ONE: Final = "It is not a file that `reknit backup` wrote."
_LATER: Final = "A later version of Reknit made it. Restore it with that one."


class BackupError(Exception):
    """A backup cannot be made or restored. The message says what to do."""


class _Header(msgspec.Struct, tag=True):
    schema: str  # the migration that the database was at
    made_at: float
    columns: dict[str, list[str]]
    sequences: dict[str, int]  # the last number that each table gave, whose row may be gone


class _Rows(msgspec.Struct, tag=True):
    table: str
    rows: list[list[Any]]


class _End(msgspec.Struct, tag=True):
    rows: dict[str, int]


_Frame = _Header | _Rows | _End
_DECODER: Final[msgspec.msgpack.Decoder[_Frame]] = msgspec.msgpack.Decoder(_Frame)


def back_up(url: str, file: IO[bytes]) -> Counter[str]:
    """Write one moment of the database, for which no writer waits. Gives the number of rows of each table."""
    counts = Counter[str]()
    with _connect(url) as connection, gzip.GzipFile("", "wb", compresslevel=1, fileobj=file) as out:

        def write(frame: _Frame) -> None:
            content = msgspec.msgpack.encode(frame)
            out.write(len(content).to_bytes(4) + content)

        sqlite = connection.dialect.name == "sqlite"
        connection.exec_driver_sql("BEGIN" if sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        if (revision := schema.revision_of(connection)) is None:
            raise BackupError("No supervisor has used this database, so there is nothing to back up.")
        tables = _tables(connection, revision)
        out.write(_MAGIC)
        write(_Header(revision, time.time(), _columns(tables), _sequences(connection, tables)))
        for name, table in tables.items():
            rows: list[list[Any]] = []
            size = 0
            for row in connection.execute(select(table).execution_options(yield_per=256)):
                values = list(row)
                rows.append(values)
                size += sum(len(value) if isinstance(value, str | bytes) else 8 for value in values)
                counts[name] += 1
                if size > _FRAME:
                    write(_Rows(name, rows))
                    rows = []
                    size = 0
            if rows:
                write(_Rows(name, rows))
        write(_End(counts))
    return counts


def restore(file: IO[bytes], url: str) -> tuple[float, Counter[str]]:
    """Builds the backup's own revision, fills it and migrates it, in one transaction. Gives its time and its rows."""
    for _ in _frames(file):  # to its checksum, so that what is damaged is never put to a database
        pass
    file.seek(0)
    counts = Counter[str]()
    frames = _frames(file)
    header = next(frames, None)
    if not isinstance(header, _Header):
        raise _damaged("it has no header")
    if header.schema not in schema.revisions():
        raise BackupError(_LATER)
    with _connect(url) as connection:
        _begin_in_empty(connection)
        schema.upgrade(connection, header.schema)
        tables = _tables(connection, header.schema)
        if header.columns != _columns(tables):
            raise _damaged("its tables are not those of its version")
        frame: _Frame | None = None
        for frame in frames:
            if isinstance(frame, _Rows):
                _insert(connection, tables.get(frame.table), frame.rows)
                counts[frame.table] += len(frame.rows)
        if not isinstance(frame, _End) or frame.rows != counts:
            raise _damaged("rows are missing")
        _resume_sequences(connection, header.sequences)
        schema.upgrade(connection)
        connection.commit()
    return header.made_at, counts


def _begin_in_empty(connection: Connection) -> None:
    if connection.dialect.name == "sqlite":
        # With no write-ahead log yet, the rows are written once, and need no more room than they take.
        connection.exec_driver_sql(f"PRAGMA page_size = {PAGE_SIZE}")
        connection.exec_driver_sql("BEGIN IMMEDIATE")
    elif connection.scalar(locks.LEAD_TAKEN):
        raise BackupError("A supervisor is using this database. Stop every replica, and restore into an empty one.")
    else:
        connection.execute(locks.BEGIN_WRITE)
    if schema.revision_of(connection):
        raise BackupError("The database already holds data. Restore into a new folder or an empty database.")


def _frames(file: IO[bytes]) -> Iterator[_Frame]:
    magic = b""
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as source:
            if (magic := source.read(len(_MAGIC))) != _MAGIC:
                raise BackupError(_LATER if magic.startswith(_MAGIC[:-2]) else _NOT_ONE)
            while prefix := source.read(4):
                if (size := int.from_bytes(prefix)) > _LONGEST_FRAME:
                    raise _damaged("a part is too long")
                yield _DECODER.decode(source.read(size))
    except EOFError:
        raise _damaged("it ends early") from None
    except (gzip.BadGzipFile, zlib.error, msgspec.DecodeError, UnicodeError, RecursionError):
        raise _damaged("it is not as it was written") if magic else BackupError(_NOT_ONE) from None


def _damaged(how: str) -> BackupError:
    return BackupError(f"It is damaged: {how}. Nothing was restored.")


def _insert(connection: Connection, table: Table | None, rows: list[list[Any]]) -> None:
    if table is None or not rows or any(len(row) != len(table.columns) for row in rows):
        raise _damaged("its rows fit no table")
    names = table.columns.keys()
    connection.execute(insert(table), [dict(zip(names, row, strict=True)) for row in rows])


@contextmanager
def _connect(url: str) -> Iterator[Connection]:
    """Not through `Database`, which would migrate the schema, even under a running supervisor of an earlier version."""
    with create_engine(url, poolclass=NullPool, hide_parameters=True).connect() as connection:
        yield connection


def _tables(connection: Connection, revision: str) -> dict[str, Table]:
    """Those that last. A PostgreSQL may hold other programs' too, so the names are from a new database in memory."""
    with _connect("sqlite://") as blank:
        schema.upgrade(blank, revision)
        names = set(inspect(blank).get_table_names()) - _LEFT_OUT
    found = MetaData()
    found.reflect(connection, only=sorted(names))
    return {str(table.name): table for table in found.sorted_tables}


def _columns(tables: dict[str, Table]) -> dict[str, list[str]]:
    return {name: [str(column.name) for column in table.columns] for name, table in tables.items()}


def _sequences(connection: Connection, tables: dict[str, Table]) -> dict[str, int]:
    found = {}
    for name in (name for name, table in tables.items() if "seq" in table.columns):
        if connection.dialect.name == "sqlite":
            last = f"coalesce((SELECT seq FROM sqlite_sequence WHERE name = '{name}'), max(seq))"
        else:
            last = f"greatest(pg_sequence_last_value(pg_get_serial_sequence('{name}', 'seq')), max(seq))"
        if number := connection.scalar(text(f"SELECT {last} FROM {name}")):
            found[name] = number
    return found


def _resume_sequences(connection: Connection, sequences: dict[str, int]) -> None:
    """A trial remembers the last number that it has read, and would pass over rows that were given it again."""
    for name, last in sequences.items():
        values = {"name": name, "last": last}
        if connection.dialect.name == "sqlite":
            connection.execute(text("DELETE FROM sqlite_sequence WHERE name = :name"), values)
            connection.execute(text("INSERT INTO sqlite_sequence VALUES (:name, :last)"), values)
        else:
            connection.execute(text("SELECT setval(pg_get_serial_sequence(:name, 'seq'), :last)"), values)
