"""Run generated code under unittest: in a scratch folder, for a limited time, with none of our environment.

That keeps accidents small. It is no sandbox: the code can still reach the files and the network that we can.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

SECONDS: Final = 60.0
_MOST_OUTPUT: Final = 20_000
_RAN_SOME: Final = re.compile(r"(?m)^Ran [1-9]\d* tests? in ")  # before Python 3.12, finding no test is a success


@contextmanager
def _group() -> Iterator[int]:
    """A new process group, whose leader ends it when its input closes: after the block, or if we are killed."""
    leader = subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=subprocess.PIPE, env={}, process_group=0)
    with leader:
        try:
            yield leader.pid
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(leader.pid, signal.SIGKILL)  # the tests may have stopped or ended the leader


def run_unittest(code: str, tests: str, seconds: float = SECONDS) -> tuple[bool, str]:
    """Whether `tests` pass with `code` as the module `solution`, and their output. Running none is no pass."""
    with tempfile.TemporaryDirectory(prefix="reknit-scratch-") as folder, tempfile.TemporaryFile() as log:
        for name, content in (("solution.py", code), ("test_solution.py", tests)):
            Path(folder, name).write_text(content, encoding="utf-8")
        with _group() as group:
            process = subprocess.Popen(
                [sys.executable, "-m", "unittest", "discover", "--verbose"],
                cwd=folder,
                env={"PATH": os.defpath, "HOME": folder, "LC_ALL": "C.UTF-8"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=group,
            )
            try:
                passed = process.wait(seconds) == 0
                ending = ""
            except subprocess.TimeoutExpired:
                passed = False
                ending = f"\nThe tests failed to end within {seconds:g} s."
        process.wait()
        log.seek(max(0, log.seek(0, os.SEEK_END) - _MOST_OUTPUT))
        output = log.read().decode(errors="replace")
    return passed and _RAN_SOME.search(output) is not None, output + ending
