"""`reknit backup` and `reknit restore`"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Annotated

import typer

from reknit.cli.common import DatabaseUrl, DataDir, fail, plain
from reknit.core.time import rfc3339


def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The file to make.")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Copy the supervisor's state and telemetry to one file. The supervisor may be running."""
    from reknit.config.storage import choose_storage
    from reknit.store.backup import back_up

    with _explained(f"Cannot back up to {file}"):
        storage = choose_storage(database_url, data_dir)
        if storage.file and not storage.file.exists():
            fail(f"There is no database in {storage}. Name one with --data-dir or --database-url.")
        if os.path.lexists(file):
            fail(f"{file} exists, and a backup overwrites nothing. Give another name.")
        # A temporary file is its owner's alone, and one that is cut short never gets the name of a backup.
        with NamedTemporaryFile(dir=file.parent, prefix=".reknit-", suffix=".partial") as draft:
            counts = back_up(storage.url, draft)
            draft.flush()
            os.fsync(draft.fileno())
            try:
                os.link(draft.name, file)
            except FileExistsError:
                raise
            except OSError:  # shares and buckets often have no links
                os.rename(draft.name, file)
                Path(draft.name).touch()
    typer.echo(plain(f"Backed up {_contents(counts)} from {storage} to {file} ({file.stat().st_size / 1e6:,.1f} MB)."))


def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `reknit backup` made, from either database.")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Fill a new folder or an empty database from a backup."""
    from reknit.config.storage import choose_storage
    from reknit.store import backup
    from reknit.store.database import Database

    with _explained(f"Cannot restore {file}"), file.open("rb") as source:
        storage = choose_storage(database_url, data_dir)
        backup.check(source)
        with storage.owned():
            made_at, counts = backup.restore(source, lambda: Database(storage.url))
    typer.echo(plain(f"Restored {_contents(counts)} to {storage}, as they were at {rfc3339(made_at)[:19]}Z."))


def _contents(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[name]:,} {name[:-1] if counts[name] == 1 else name}" for name in ("incidents", "runs"))


@contextmanager
def _explained(attempt: str) -> Iterator[None]:
    from alembic.util import CommandError
    from sqlalchemy.exc import DBAPIError

    from reknit.config.storage import StorageError
    from reknit.store.backup import BackupError

    try:
        yield
    except (StorageError, BackupError) as error:
        fail(f"{attempt}. {error}")
    except CommandError:
        fail(f"{attempt}. A later version of Reknit made the database.")
    except DBAPIError as error:
        fail(f"{attempt}. The database says: {' '.join(str(error.orig).split())}")
    except OSError as error:
        fail(f"{attempt}: {error.strerror or error}.")
