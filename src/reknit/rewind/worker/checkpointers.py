"""Opening the SQLite file or PostgreSQL database that holds a graph's checkpoints."""

import os
import sqlite3
from pathlib import Path
from typing import Any

from reknit.config.graphs import Graph
from reknit.rewind.errors import RewindError
from reknit.rewind.history.visits import Saver
from reknit.rewind.worker.isolation import require_extra


def checkpoints_address(settings: Graph) -> str | None:
    """Where the configuration says that the checkpoints are, or None for the graph's own checkpointer."""
    if settings.checkpoints_env and not os.environ.get(settings.checkpoints_env, "").strip():
        raise RewindError(f"Set {settings.checkpoints_env} to where the graph's checkpoints are.")
    address = os.environ[settings.checkpoints_env] if settings.checkpoints_env else settings.checkpoints
    return address and address.strip().removeprefix("sqlite:///")


def open_sqlite(address: str, serde: Any) -> Saver:
    """The checkpointer on an existing SQLite file."""
    require_extra("langgraph-checkpoint-sqlite")
    from langgraph.checkpoint.sqlite import SqliteSaver

    file = Path(address).expanduser().resolve()
    if not file.is_file():
        raise RewindError(f"There is no file of checkpoints at {file}.")
    connection = sqlite3.connect(file, check_same_thread=False, timeout=30)
    try:
        connection.execute("SELECT checkpoint_id FROM checkpoints LIMIT 1")  # or the saver would add its tables
    except sqlite3.DatabaseError as error:
        raise RewindError(f"{file} holds no LangGraph checkpoints ({error}).") from None
    return SqliteSaver(connection, serde=serde)


def open_postgres(address: str, serde: Any) -> Saver:
    """The checkpointer on an existing PostgreSQL database."""
    scheme, _, rest = address.partition("://")
    if not scheme.startswith("postgres"):
        raise RewindError(f"Checkpoints are in a SQLite file or at a postgresql:// address, not {scheme}://.")
    try:
        import psycopg
        from langgraph.checkpoint.postgres import PostgresSaver
        from psycopg.rows import dict_row
    except ImportError:
        raise RewindError('PostgreSQL needs its extra. Add it with: pip install ".[postgres]"') from None
    try:
        connection = psycopg.connect(
            f"postgresql://{rest}", autocommit=True, prepare_threshold=None, row_factory=dict_row
        )
        connection.execute("SELECT checkpoint_id FROM checkpoints LIMIT 1")
    except psycopg.errors.UndefinedTable:
        raise RewindError("That PostgreSQL database holds no LangGraph checkpoints.") from None
    except psycopg.ProgrammingError:  # its message would repeat the address, and so the password
        raise RewindError("The checkpoints' address is not one that PostgreSQL can read.") from None
    except psycopg.Error as error:
        raise RewindError(f"The checkpoints' database cannot be read: {str(error).splitlines()[0]}") from None
    return PostgresSaver(connection, serde=serde)
