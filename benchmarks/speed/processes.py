"""The two servers, started afresh, and what they use of the machine. It reads /proc, so it needs Linux."""

import os
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2

from testkit.helpers import free_port
from testkit.serving import PROTOBUF

# Phoenix has no setting for where its gRPC port listens, and takes every address. Nothing is sent to it, so it is off.
_PHOENIX = """
from phoenix.server.grpc_server import GrpcServer
from phoenix.server.main import main
async def stay_off(self): pass
GrpcServer.__aenter__ = stay_off
main()
"""
_NO_OUTSIDE_CALLS = {"PHOENIX_TELEMETRY_ENABLED": "false", "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false"}
_PATIENCE = 600  # seconds


def cpu_seconds(process: subprocess.Popen) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def shares_of_a_core(seconds: float, *processes: subprocess.Popen) -> list[float]:
    before = [cpu_seconds(process) for process in processes]
    time.sleep(seconds)
    return [(cpu_seconds(process) - used) / seconds for process, used in zip(processes, before, strict=True)]


def wait_until(condition: Callable[[], bool], what: str, every: float = 0.05) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"Waited {_PATIENCE} s for {what}.")
        time.sleep(every)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="reknit-speed-") as folder:
        yield Path(folder)


@dataclass(frozen=True)
class Phoenix:
    process: subprocess.Popen
    http: httpx2.Client
    folder: Path

    def export(self, body: bytes) -> None:
        def accepted() -> bool:
            response = self.http.post("/v1/traces", content=body, headers={"Content-Type": PROTOBUF})
            return response.status_code != 503 and response.raise_for_status().is_success

        wait_until(accepted, "room in Phoenix's queue", every=1)

    def stored(self) -> int:
        """It acknowledges what it has only queued, so its database is asked."""
        with closing(sqlite3.connect(f"file:{self.folder}/phoenix.db?mode=ro", uri=True)) as connection:
            return connection.execute("SELECT count(*) FROM spans").fetchone()[0]


@contextmanager
def phoenix(python: str, folder: Path) -> Iterator[Phoenix]:
    """On SQLite, with its defaults but for the outside calls. Given once it answers."""
    port = free_port()
    log = folder / "phoenix.log"
    variables = {"HOME": str(folder), "PHOENIX_WORKING_DIR": str(folder), **_NO_OUTSIDE_CALLS}
    variables |= {"PHOENIX_HOST": "127.0.0.1", "PHOENIX_PORT": str(port), "PATH": os.environ["PATH"]}
    command = [python, "-c", _PHOENIX, "serve"]
    with (
        log.open("w") as output,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=_PATIENCE, trust_env=False) as http,
        subprocess.Popen(command, cwd=folder, env=variables, stdout=output, stderr=output) as process,
    ):

        def answers() -> bool:
            if process.poll() is not None:
                raise SystemExit(f"Phoenix stopped:\n{log.read_text()[-2000:]}")
            with suppress(httpx2.TransportError):
                return http.get("/healthz").is_success
            return False

        try:
            wait_until(answers, "Phoenix to start")
            yield Phoenix(process, http, folder)
        finally:
            process.kill()
