"""A real PostgreSQL on loopback, with a temporary folder."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from glob import glob
from pathlib import Path
from typing import Self

import psycopg


def programs() -> Path | None:
    found = shutil.which("initdb") or max(glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    return Path(found).resolve().parent if found else None


class Postgres:
    def __init__(self, *, durable: bool = True) -> None:
        """Without `durable` it does not wait for the disk, which matters only if the machine itself goes down."""
        if (found := programs()) is None:
            raise RuntimeError("PostgreSQL is not installed")
        self._programs = found
        self._durable = durable
        self._user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = self._url_of("postgres")

    def __enter__(self) -> Self:
        self._folder = tempfile.mkdtemp()
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync")
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        if Path(self._folder, "data", "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self._folder)

    def start(self) -> None:
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder}" + " -F" * (not self._durable)
        self._run("pg_ctl", "start", "-l", f"{self._folder}/log", "-o", options)

    def crash(self) -> None:
        """The next start recovers from the write-ahead log."""
        self._run("pg_ctl", "stop", "-m", "immediate")

    def new_database(self) -> str:
        name = f"reknit_{secrets.token_hex(6)}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url_of(name).replace("://", "+psycopg://")

    def _url_of(self, database: str) -> str:
        return f"postgresql://postgres@127.0.0.1:{self._port}/{database}"

    def _run(self, program: str, *arguments: str) -> None:
        command = [self._programs / program, "-D", f"{self._folder}/data", *arguments]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True, stdout=subprocess.DEVNULL)
