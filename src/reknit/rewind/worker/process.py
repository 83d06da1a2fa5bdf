"""The subprocess that runs `worker`. This imports little, so that the command can start it first."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Final

from reknit.protocol.roles import ROLES, file_variable, token_variable
from reknit.rewind.errors import RewindError, TimeLimit

_FLUSH_SECONDS: Final = 10
_WITHHELD: Final = {  # the supervisor's secrets, which a graph has no use for
    "REKNIT_DATABASE_URL",
    *(variable(role) for role in ROLES if role != "agent" for variable in (token_variable, file_variable)),
}


class WorkerProcess:
    """The worker's subprocess. It imports LangGraph at once, and waits to be told of a graph."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        inherited = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
        self.asked = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "reknit.rewind.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**inherited, **variables, "REKNIT_MODE": "enforce"},
            start_new_session=True,  # so that whatever it starts is ended with it
        )

    @property
    def closed(self) -> bool:
        """Whether it has been ended."""
        return self._log.closed

    def exchange(self, request: bytes, seconds: float) -> bytes:
        """Send a request, and give the line in reply. Without one in time, the process is ended."""
        self.asked = True
        process = self._process
        log = self._log
        assert process.stdin and process.stdout
        deadline = time.monotonic() + seconds
        timer = threading.Timer(seconds, self._kill)
        line = b""
        timer.start()
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(request)
                process.stdin.flush()
            line = process.stdout.readline()
            if line.endswith(b"\n"):
                return line
            if time.monotonic() >= deadline:
                raise TimeLimit(f"The graph was ended at its time limit of {seconds:g} s. Nothing was saved.")
            log.seek(max(0, log.seek(0, os.SEEK_END) - 2000))
            said = log.read().decode(errors="replace").strip()
            raise RewindError(f"The graph's process ended with status {process.wait()}.\n{said}".strip())
        finally:
            timer.cancel()
            if not line.endswith(b"\n"):
                self.close(gently=False)

    def close(self, *, gently: bool = True) -> None:
        """End the process: gently by closing its input, which lets it send its telemetry first."""
        if self.closed:
            return
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.close()
        if gently and self.asked:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_FLUSH_SECONDS)
        self._kill()
        process.wait()
        process.stdout.close()
        self._log.close()

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
