"""How much room a database takes, and giving the room of deleted rows to new ones."""

import shutil
from pathlib import Path
from typing import Final

from sqlalchemy import Connection, Row, text

from reknit.store.database import Database
from reknit.store.tables.metadata import metadata

_RESERVE: Final = 256 * 2**20  # of the disk, for SQLite's log and for the deletions themselves
_LONGEST_LOG: Final = 128 * 2**20  # four times the size at which SQLite itself tries to empty it
_SAMPLE: Final = 4 * 2**20  # bytes of each table that an estimate reads
# What PostgreSQL adds to a row's values, rounded up so that the estimate errs on the side of deleting.
_ROW_HEADER: Final = 32
_INDEX_ENTRY: Final = 112
_PAGE_SLACK: Final = 1.15

_SIZES: Final = text("""
    SELECT name, pg_total_relation_size(to_regclass(name)) AS total, pg_relation_size(to_regclass(name)) AS heap
    FROM unnest(CAST(:names AS text[])) AS name WHERE to_regclass(name) IS NOT NULL""")


def on_disk(database: Database) -> int:
    """The bytes that the database takes."""
    with database.read() as connection:
        if connection.dialect.name == "sqlite":
            return _pragma(connection, "page_count") * _pragma(connection, "page_size")
        return sum(table.total for table in _sizes(connection))


def in_use(database: Database) -> int:
    """The bytes that its rows take.

    Less the room that deletions have freed. PostgreSQL needs an extension to tell, so there it is estimated.
    """
    with database.read() as connection:
        if connection.dialect.name == "sqlite":
            pages = _pragma(connection, "page_count") - _pragma(connection, "freelist_count")
            return pages * _pragma(connection, "page_size")
        return sum(min(total, _estimate(connection, name, heap)) for name, total, heap in _sizes(connection))


def allowed(database: Database, wanted: int) -> int:
    """The bytes that it may take: fewer than are wanted if SQLite's disk would be full first."""
    if (file := _file(database)) is None:
        return wanted
    return min(wanted, on_disk(database) + max(0, shutil.disk_usage(file.parent).free - _RESERVE))


def empty_log(database: Database) -> None:
    """Empty SQLite's write-ahead log if it has grown long.

    SQLite starts its log again only at a moment with no reader, so reads that overlap would let it grow for ever.
    """
    if (file := _file(database)) and Path(f"{file}-wal").stat().st_size > _LONGEST_LOG:
        with database.session() as session:
            session.detach()  # the pool's connections keep their own timeout
            session.exec_driver_sql("PRAGMA busy_timeout = 1000")  # writers wait too, and a backup reads for long
            session.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")


def reclaim(database: Database) -> None:
    """Give the room of deleted rows to new ones.

    SQLite needs nothing. Left to itself, PostgreSQL waits until a fifth of a table is dead.
    """
    if not database.shared:
        return
    with database.session() as session:
        session.detach()
        session.exec_driver_sql("SET lock_timeout = '10s'")  # its own vacuum gives way within a second
        names = ", ".join(table.name for table in _sizes(session))
        # Truncating would lock the tables, only to give back what they are about to need.
        session.exec_driver_sql(f"VACUUM (INDEX_CLEANUP on, TRUNCATE false) {names}")


def _file(database: Database) -> Path | None:
    """SQLite's."""
    with database.read() as connection:
        file = connection.engine.url.database
    return Path(file) if file and not database.shared else None


def _pragma(connection: Connection, name: str) -> int:
    return int(connection.exec_driver_sql(f"PRAGMA {name}").scalar_one())


def _sizes(connection: Connection) -> list[Row[str, int, int]]:
    return list(connection.execute(_SIZES, {"names": list(metadata.tables)}))


def _estimate(connection: Connection, name: str, heap: int) -> int:
    table = metadata.tables[name]
    share = min(1.0, _SAMPLE / max(heap, 1))
    values = " + ".join(f'coalesce(pg_column_size("{column.name}"), 0)' for column in table.columns)
    extra = _ROW_HEADER + _INDEX_ENTRY * (len(table.indexes) + len(table.constraints))
    query = f"SELECT sum({values} + {extra}) FROM {name} TABLESAMPLE SYSTEM ({100 * share:.9f}) REPEATABLE (0)"
    return int((connection.exec_driver_sql(query).scalar() or 0) * _PAGE_SLACK / share)
