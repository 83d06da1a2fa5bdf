"""`reknit backup` and `reknit restore`"""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from reknit.cli.common import DatabaseUrl, DataDir, fail, plain
from reknit.common.time import rfc3339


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
        # One that is cut short never gets the name of a backup.
        with TemporaryDirectory(dir=file.parent, prefix=".reknit-partial-") as folder:
            (draft := Path(folder, "backup")).touch(mode=0o600)
            with draft.open("wb") as out:
                counts = back_up(storage.url, out)
                out.flush()
                os.fsync(out.fileno())
            draft.rename(file)
    typer.echo(plain(f"Backed up {_contents(counts)} from {storage} to {file} ({file.stat().st_size / 1e6:,.1f} MB)."))


def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `reknit backup` made, from either database.")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Fill a new folder or an empty database from a backup."""
    from reknit.config.storage import choose_storage
    from reknit.store import backup

    with _explained(f"Cannot restore {file}"), file.open("rb") as source:
        storage = choose_storage(database_url, data_dir)
        with storage.owned():
            made_at, counts = backup.restore(source, storage.url)
    typer.echo(plain(f"Restored {_contents(counts)} to {storage}, as they were at {rfc3339(made_at)[:19]}Z."))


def _contents(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[name]:,} {name[:-1] if counts[name] == 1 else name}" for name in ("incidents", "runs"))


@contextmanager
def _explained(attempt: str) -> Iterator[None]:
    from sqlalchemy.exc import DBAPIError

    from reknit.config.storage import StorageError
    from reknit.store.backup import BackupError
    from reknit.store.schema import LaterVersion

    try:
        yield
    except (StorageError, BackupError, LaterVersion) as error:
        fail(f"{attempt}. {error}")
    except DBAPIError as error:
        fail(f"{attempt}. The database says: {' '.join(str(error.orig).split())}")
    except OSError as error:
        fail(f"{attempt}: {error.strerror or error}.")
