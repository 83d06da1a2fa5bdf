"""The engine in a subprocess, so that a graph's code can neither hang nor bring down whoever asked."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import IO, Any, Final

import msgspec

from reknit.config.graphs import Graph
from reknit.core.roles import ROLES, token_variable
from reknit.rewind.orders import ForkOrder, SearchOrder
from reknit.rewind.records import Fork, GraphChanged, Reliability, RewindError, Search, Step, Thread, Timeline, Unknown
from reknit.rewind.telemetry import Target

# The engine's methods: the types of their arguments, and of their result.
CALLS: Final[dict[str, tuple[Any, Any]]] = {
    "threads": (tuple[int], list[Thread]),
    "locate": (tuple[str], Target),
    "timeline": (tuple[Target], Timeline),
    "step": (tuple[Target, str], Step),
    "fork": (tuple[ForkOrder], Fork),
    "search": (tuple[SearchOrder], Search),
    "reliability": (tuple[list[Target], bool], Reliability),
}
_ERRORS: Final = {kind.__name__: kind for kind in (Unknown, GraphChanged)}
_FLUSH_SECONDS: Final = 10
_ADD: Final = 'Add it with: pip install ".[rewind]"'


class TimeLimit(RewindError):
    """The subprocess was ended."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    result: msgspec.Raw
    error: str | None = None
    kind: str = ""


def require_extra(*packages: str) -> None:
    """By package, not by module: any checkpointer alone makes `langgraph` importable."""
    for package in ("langgraph", *packages):
        try:
            found = version(package)
        except PackageNotFoundError:
            raise RewindError(f"Rewinding needs {package}. {_ADD}") from None
        if package == "langgraph" and [int(part) for part in found.split(".")[:2]] < [1, 3]:
            raise RewindError(f"Rewinding needs langgraph 1.3 or later, not {found}. {_ADD}")


class Isolated:
    """Has the methods in CALLS. The subprocess starts with the first call, and again after one that ended it."""

    def __init__(self, graph: Graph, variables: Mapping[str, str]) -> None:
        self._graph, self._variables = graph, variables
        self._lock = threading.RLock()
        self._running: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in CALLS:
            raise AttributeError(name)
        return partial(self._call, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        try:
            request = name.encode() + b" " + msgspec.json.encode(arguments) + b"\n"
        except (TypeError, UnicodeError) as error:
            raise RewindError(f"Only what JSON can hold goes to a graph in a subprocess: {error}.") from None
        with self._lock:
            reply = msgspec.json.decode(self._exchange(request), type=Reply)
        if reply.error is not None:
            raise _ERRORS.get(reply.kind, RewindError)(reply.error)
        return msgspec.json.decode(reply.result, type=CALLS[name][1])

    def _exchange(self, request: bytes) -> bytes:
        if self._running is None:
            self._running = self._start()
            request = self._graph.model_dump_json(exclude={"time_limit"}).encode() + b"\n" + request
        process, log = self._running
        assert process.stdin and process.stdout
        deadline = time.monotonic() + self._graph.time_limit
        timer = threading.Timer(self._graph.time_limit, _kill, [process])
        timer.start()
        line = b""
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(request)
                process.stdin.flush()
            line = process.stdout.readline()
            if line.endswith(b"\n"):
                return line
            if time.monotonic() >= deadline:
                raise TimeLimit(
                    f"The graph was ended at its time limit of {self._graph.time_limit:g} s. Nothing was saved."
                )
            log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
            said = log.read().decode(errors="replace").strip()
            raise RewindError(f"The graph's process ended with status {process.wait()}.\n{said}".strip())
        finally:
            timer.cancel()
            if not line.endswith(b"\n"):
                _kill(process)
                self.close()

    def _start(self) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        folder = self._graph.folder.expanduser()
        if not folder.is_dir():
            raise RewindError(f"The graph's folder, {folder}, does not exist.")
        withheld = {token_variable(role) for role in ROLES if role != "agent"}
        variables = {name: value for name, value in os.environ.items() if name not in withheld}
        log = tempfile.TemporaryFile()  # noqa: SIM115
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "reknit.rewind.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=folder,
            env={**variables, **self._variables, "REKNIT_MODE": "enforce"},
            start_new_session=True,  # so that whatever it starts is ended with it
        )
        return process, log

    def close(self) -> None:
        """Closing its input tells the subprocess to send its telemetry and leave."""
        running, self._running = self._running, None
        if running is not None:
            process, log = running
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_FLUSH_SECONDS)
            _kill(process)
            process.wait()
            process.stdout.close()
            log.close()


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
