"""The schema's revisions. Each is a file `migrations/versions/NNNN_name.py`, whose number is its id."""

import threading
from pathlib import Path
from typing import Final

from sqlalchemy import Connection, inspect, text

MIGRATIONS: Final = Path(__file__).with_name("migrations")
VERSION_TABLE: Final = "alembic_version"
_MIGRATING: Final = threading.Lock()  # Alembic keeps its context in globals


class LaterVersion(Exception):
    """The database is at a revision that this version does not have."""


def revisions() -> list[str]:
    """The ids of the schema's revisions, oldest first."""
    return sorted(file.name[:4] for file in MIGRATIONS.glob("versions/[0-9]*.py"))


def revision_of(connection: Connection) -> str | None:
    """A database's revision; None if it has never been migrated. Raises LaterVersion."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    found: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if found and found not in revisions():
        raise LaterVersion(f"A later version of Reknit made the database (its schema is {found}).")
    return found


def upgrade(connection: Connection, to: str | None = None) -> None:
    """Migrate to the latest revision unless told another, inside the caller's transaction."""
    to = to or revisions()[-1]
    if revision_of(connection) == to:
        return
    from alembic import command  # slow to load, and most starts have nothing to migrate
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    with _MIGRATING:
        command.upgrade(config, to)
