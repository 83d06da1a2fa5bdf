import os
import shutil
import subprocess
import tempfile
from glob import glob
from pathlib import Path

import pytest
from hypothesis import settings

from tests.helpers import free_port, missing

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    """No test reads the developer's tokens, or reaches their supervisor or collector."""
    for name in list(os.environ):
        if name.startswith(("REKNIT_", "OTEL_")) and name != "REKNIT_SHARED":
            monkeypatch.delenv(name)
    monkeypatch.setenv("REKNIT_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(scope="session")
def shared():
    """The folder of public data, which is not part of this repository."""
    folder = os.environ.get("REKNIT_SHARED")
    if not (folder and Path(folder).is_dir()):
        missing("set REKNIT_SHARED to the folder of public data")
    return Path(folder)


@pytest.fixture(scope="session")
def postgres():
    """The URL of a real PostgreSQL on loopback, started for these tests."""
    found = shutil.which("initdb") or max(glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if found is None:
        missing("PostgreSQL is not installed")
    programs, port = Path(found).resolve().parent, free_port()
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync")
        run("pg_ctl", "start", "-l", f"{folder}/log", "-o", f"-h 127.0.0.1 -p {port} -k {folder} -F")
        yield f"postgresql://postgres@127.0.0.1:{port}/postgres"
        run("pg_ctl", "stop", "-m", "immediate")
