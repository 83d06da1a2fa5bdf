"""A whole database as one file, which restores to SQLite or PostgreSQL whichever it came from.

The file is gzip. After a line that names the format come MessagePack frames, each behind its length in four bytes:
a header, rows of one table after another, and an end that counts them. gzip's checksum covers it all.
"""

import gzip
import pkgutil
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from typing import IO, Any, Final

import msgspec
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, NullPool, Table, create_engine, insert, inspect, select, text

from reknit import store
from reknit.store import seat
from reknit.store.database import Database
from reknit.store.metadata import metadata

_MAGIC: Final = b"reknit backup 1\n"
_FRAME: Final = 2**20  # bytes after which a frame ends
_LONGEST_FRAME: Final = 256 * 2**20  # one row may hold a whole export


class BackupError(Exception):
    """The message says what to do."""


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


def lasting_tables() -> dict[str, Table]:
    for module in pkgutil.iter_modules(store.__path__):  # a table joins the metadata when its module is loaded
        import_module(f"{store.__name__}.{module.name}")
    return {str(table.name): table for table in metadata.sorted_tables if not table.info.get("transient")}


def back_up(url: str, file: IO[bytes]) -> Counter[str]:
    """One moment of the database, for which no writer waits. Gives the rows of each table."""
    tables, counts = lasting_tables(), Counter[str]()
    with _snapshot(url) as connection, gzip.GzipFile("", "wb", compresslevel=1, fileobj=file) as out:

        def write(frame: _Frame) -> None:
            content = msgspec.msgpack.encode(frame)
            out.write(len(content).to_bytes(4) + content)

        if not inspect(connection).has_table("alembic_version"):
            raise BackupError("No supervisor has used this database, so there is nothing to back up.")
        if (schema := connection.scalar(text("SELECT version_num FROM alembic_version"))) != _schema():
            raise BackupError("Another version of Reknit made this database. Back it up with that version.")
        out.write(_MAGIC)
        write(_Header(schema, time.time(), _columns(tables), _sequences(connection, tables)))
        for name, table in tables.items():
            rows: list[list[Any]] = []
            size = 0
            for row in connection.execute(select(table).execution_options(yield_per=256)):
                rows.append(values := list(row))
                size += sum(len(value) if isinstance(value, str | bytes) else 8 for value in values)
                counts[name] += 1
                if size > _FRAME:
                    write(_Rows(name, rows))
                    rows, size = [], 0
            if rows:
                write(_Rows(name, rows))
        write(_End(counts))
    return counts


def restore(file: IO[bytes], open_database: Callable[[], Database]) -> tuple[float, Counter[str]]:
    """All of a backup or none of it, into a database that holds nothing. Gives when it was made, and its rows."""
    tables, counts, frames = lasting_tables(), Counter[str](), _frames(file)
    header = next(frames, None)
    if not isinstance(header, _Header):
        raise _damaged("it has no header")
    if header.schema != _schema() or header.columns != _columns(tables):
        known = header.schema in {script.revision for script in _scripts().walk_revisions()}
        raise BackupError(f"{'Another' if known else 'A later'} version of Reknit made it. Restore it with that one.")
    with closing(open_database()) as database:
        if database.shared and seat.occupied(database):
            raise BackupError("A supervisor is using this database. Stop every replica, or restore into another.")
        with database.write() as connection:
            if any(connection.execute(select(table).limit(1)).first() for table in tables.values()):
                raise BackupError("The database already holds data. Restore into a new folder or an empty database.")
            frame: _Frame | None = None
            for frame in frames:
                if isinstance(frame, _Rows):
                    _insert(connection, tables.get(frame.table), frame.rows)
                    counts[frame.table] += len(frame.rows)
            if not isinstance(frame, _End) or frame.rows != counts:
                raise _damaged("rows are missing")
            _resume_sequences(connection, tables, header.sequences)
    return header.made_at, counts


def check(file: IO[bytes]) -> None:
    """Reads it to its checksum, so that what is damaged is never put to a database."""
    for _ in _frames(file):
        pass
    file.seek(0)


def _frames(file: IO[bytes]) -> Iterator[_Frame]:
    magic = b""
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as source:
            if (magic := source.read(len(_MAGIC))) != _MAGIC:
                later = magic.startswith(_MAGIC[:-2])
                raise BackupError("A later version of Reknit made it. Restore it with that one." if later else _NOT_ONE)
            while prefix := source.read(4):
                if (size := int.from_bytes(prefix)) > _LONGEST_FRAME:
                    raise _damaged("a part is too long")
                yield _DECODER.decode(source.read(size))
    except EOFError:
        raise _damaged("it ends early") from None
    except (gzip.BadGzipFile, zlib.error, msgspec.DecodeError, UnicodeError, RecursionError):
        raise _damaged("it is not as it was written") if magic else BackupError(_NOT_ONE) from None


_NOT_ONE: Final = "It is not a file that `reknit backup` wrote."


def _damaged(how: str) -> BackupError:
    return BackupError(f"It is damaged: {how}. Nothing was restored.")


def _insert(connection: Connection, table: Table | None, rows: list[list[Any]]) -> None:
    if table is None or not rows or any(len(row) != len(table.columns) for row in rows):
        raise _damaged("its rows fit no table")
    names = table.columns.keys()
    connection.execute(insert(table), [dict(zip(names, row, strict=True)) for row in rows])


@contextmanager
def _snapshot(url: str) -> Iterator[Connection]:
    """Not through `Database`, which would migrate the schema under a running supervisor of an earlier version."""
    with create_engine(url, poolclass=NullPool, hide_parameters=True).connect() as connection:
        sqlite = connection.dialect.name == "sqlite"
        connection.exec_driver_sql("BEGIN" if sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
        yield connection


def _scripts() -> ScriptDirectory:
    return ScriptDirectory(str(Path(__file__).with_name("migrations")))


def _schema() -> str | None:
    return _scripts().get_current_head()


def _columns(tables: dict[str, Table]) -> dict[str, list[str]]:
    return {name: [str(column.name) for column in table.columns] for name, table in tables.items()}


def _numbered(tables: dict[str, Table]) -> dict[str, str]:
    """The tables that number their rows, and the column."""
    return {name: column.name for name, table in tables.items() if (column := table.autoincrement_column) is not None}


def _sequences(connection: Connection, tables: dict[str, Table]) -> dict[str, int]:
    found = {}
    for name, column in _numbered(tables).items():
        if connection.dialect.name == "sqlite":
            last = f"coalesce((SELECT seq FROM sqlite_sequence WHERE name = '{name}'), max({column}))"
        else:
            last = f"greatest(pg_sequence_last_value(pg_get_serial_sequence('{name}', '{column}')), max({column}))"
        if number := connection.scalar(text(f"SELECT {last} FROM {name}")):
            found[name] = number
    return found


def _resume_sequences(connection: Connection, tables: dict[str, Table], sequences: dict[str, int]) -> None:
    """A trial remembers the last number that it has read, and would pass over rows that were given it again."""
    for name, column in _numbered(tables).items():
        if name not in sequences:
            continue
        values = {"name": name, "column": column, "last": sequences[name]}
        if connection.dialect.name == "sqlite":
            connection.execute(text("DELETE FROM sqlite_sequence WHERE name = :name"), values)
            connection.execute(text("INSERT INTO sqlite_sequence VALUES (:name, :last)"), values)
        else:
            connection.execute(text("SELECT setval(pg_get_serial_sequence(:name, :column), :last)"), values)
