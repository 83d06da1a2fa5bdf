"""Where a supervisor keeps its data: a folder of its own, or a PostgreSQL database that replicas share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Final
from urllib.parse import quote

from filelock import FileLock, Timeout
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from reknit.protocol.roles import home

URL_VARIABLE: Final = "REKNIT_DATABASE_URL"
_EXAMPLE: Final = "postgresql://USER:PASSWORD@HOST:5432/DATABASE"
_SECRET_OPTIONS: Final = ("password", "sslpassword")


class StorageError(Exception):
    """The storage cannot be used. The message says what to change, and never holds a password."""


@dataclass(frozen=True, slots=True, repr=False)
class Storage:
    """The database that a supervisor uses."""

    location: URL
    file: Path | None = None  # SQLite's; None with PostgreSQL

    @property
    def url(self) -> str:
        """The database's address, for the driver alone: it holds the password."""
        return self.location.render_as_string(hide_password=False)

    @property
    def secrets(self) -> list[str]:
        """The address's passwords, in each form that a log might show."""
        options = self.location.normalized_query
        given = [self.location.password, *(value for key in _SECRET_OPTIONS for value in options.get(key, ()))]
        return [form for secret in given if secret for form in (secret, quote(secret, safe=" +"))]

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Hold the data folder's lock.

        Two supervisors on one folder would each apply every cure. The system drops the lock of one that dies.
        """
        if self.file is None:
            yield
            return
        folder = self.file.parent
        lock = FileLock(folder / "lock", timeout=0)
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock.acquire()
            self.file.touch(mode=0o600)  # it may hold prompts; SQLite gives its other files the same mode
        except Timeout:
            raise StorageError(f"Another supervisor is using {folder}. Stop it, or use another --data-dir.") from None
        except OSError as error:
            raise StorageError(f"Cannot keep data in {folder}: {error.strerror}. Use another --data-dir.") from None
        try:
            yield
        finally:
            lock.release()

    def __str__(self) -> str:
        bare = self.location.set(drivername="postgresql", query={})
        return str(self.file.parent) if self.file else bare.render_as_string(hide_password=True)


def choose_storage(database_url: str | None, data_dir: Path | None) -> Storage:
    """The first that is given of --database-url, --data-dir and the variable; or else the usual folder."""
    if database_url is not None:
        return Storage(_postgres(database_url, "--database-url"))
    if data_dir is None and (text := os.environ.get(URL_VARIABLE, "").strip()):
        return Storage(_postgres(text, URL_VARIABLE))
    file = (data_dir or home() / "data").expanduser().absolute() / "reknit.db"
    return Storage(URL.create("sqlite", database=str(file)), file)


def _postgres(text: str, source: str) -> URL:
    text = text.strip().strip("'\"").removeprefix("jdbc:")  # an env file's quotes may come along
    scheme, _, rest = text.partition("://")
    driver = scheme.lower().partition("+")[0]
    if driver == "sqlite":
        raise StorageError(f"{source} is for PostgreSQL. For SQLite, name a folder with --data-dir.")
    if driver not in ("postgres", "postgresql") or not rest:
        raise StorageError(f"{source} must look like {_EXAMPLE}")
    try:
        url = make_url(f"postgresql+psycopg://{rest}")
    except (ArgumentError, ValueError):
        url = None
    # Part of a password that holds a bare @ would be taken for the host, and be shown in the error.
    if url is None or "@" in f"{url.host}{url.database}" or not 0 < (url.port or 1) < 65536:
        raise StorageError(
            f"{source} cannot be read. It must look like {_EXAMPLE}, with any @ in the password written as %40."
        )
    if find_spec("psycopg") is None:
        raise StorageError('PostgreSQL needs an extra: in the clone, run pip install ".[postgres]"')
    # Without a limit, an address that drops packets would keep the driver waiting for minutes.
    return url if "connect_timeout" in url.query else url.update_query_dict({"connect_timeout": "5"})
