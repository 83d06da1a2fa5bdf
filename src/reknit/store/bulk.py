"""Inserting many rows at once."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Final

from sqlalchemy import Connection, Table

_CHUNK: Final = 512  # rows in one statement
_MARKS: Final = {"sqlite": ("?", "CAST(? AS TEXT)"), "postgresql": ("%s", "convert_from(%s, 'UTF8')")}


def insert_rows(
    connection: Connection, table: Table, rows: Sequence[Sequence[Any]], on_conflict: str = "", *, encoded: str = ""
) -> None:
    """Insert rows that hold every column but `seq`, in the table's order. The `encoded` column's text is in UTF-8.

    Many rows go in one statement: executemany() gives up the interpreter's lock for each row, and has to wait for it
    again whenever another thread is busy.
    """
    columns = [f'"{column.name}"' for column in table.columns if column.name != "seq"]
    mark, decoding_mark = _MARKS[connection.dialect.name]
    marks = "(" + ",".join(decoding_mark if column == f'"{encoded}"' else mark for column in columns) + ")"
    done = 0
    while left := len(rows) - done:
        size = min(_CHUNK, 1 << left.bit_length() - 1)  # powers of two, so that few statements are ever prepared
        statement = f"INSERT INTO {table.name} ({','.join(columns)}) VALUES {','.join([marks] * size)} {on_conflict}"
        connection.exec_driver_sql(statement, tuple(chain.from_iterable(rows[done : done + size])))
        done += size


def merging(table: Table, *, add: bool = False) -> str:
    """The `on_conflict` clause by which a row replaces, or is added to, the one with its primary key."""
    keys = ",".join(f'"{column.name}"' for column in table.primary_key)
    others = (f'"{column.name}"' for column in table.columns if not column.primary_key)
    changes = (f"{name} = excluded.{name}" + (f" + {table.name}.{name}" if add else "") for name in others)
    return f"ON CONFLICT ({keys}) DO UPDATE SET {','.join(changes)}"
