import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

from reknit.store.database import Database
from reknit.store.state import StateStore
from testkit.helpers import missing
from testkit.postgres import Postgres, programs

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    """No test reads the developer's tokens, or reaches their supervisor or collector."""
    for name in list(os.environ):
        if name.startswith(("REKNIT_", "OTEL_")) and name != "REKNIT_SHARED":
            monkeypatch.delenv(name)
    monkeypatch.setenv("REKNIT_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(autouse=True)
def log_level():
    """A command that is run in this process sets the level, which would hide warnings from later tests."""
    log = logging.getLogger("reknit")
    level = log.level
    yield
    log.setLevel(level)


@pytest.fixture
def state_store():
    database = Database("sqlite://")
    yield StateStore(database)
    database.close()


@pytest.fixture(scope="session")
def shared():
    """The folder of public data, which is not part of this repository."""
    folder = os.environ.get("REKNIT_SHARED")
    if not (folder and Path(folder).is_dir()):
        missing("set REKNIT_SHARED to the folder of public data")
    return Path(folder)


@pytest.fixture(scope="session")
def postgres_server():
    if programs() is None:
        missing("PostgreSQL is not installed")
    with Postgres(durable=False) as server:
        yield server


@pytest.fixture(scope="session")
def postgres(postgres_server):
    """The URL of a real PostgreSQL on loopback, started for these tests."""
    return postgres_server.url


@pytest.fixture
def postgres_url(postgres_server):
    """Of an empty database there, as SQLAlchemy takes it."""
    return postgres_server.new_database()
