"""The hard gate, which decides, and the judge, which does not."""

import os
import shlex
import shutil
import subprocess
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from copy import deepcopy
from io import StringIO
from pathlib import Path
from typing import Any, Final

import msgspec

from reknit.common.coroutines import LoopThread
from reknit.guard.errors import ReknitError
from reknit.rewind.errors import RewindError
from reknit.rewind.records import Verdict
from reknit.rewind.values import shown

STATE_VARIABLE: Final = "REKNIT_STATE"
MOST_OUTPUT: Final = 64_000  # characters; the end is kept, where a test runner sums up

Function = Callable[[Any], object]


class Gate:
    """A graph's gate and judge, either of which may be absent."""

    def __init__(self, gate: Function | str | Sequence[str] | None, judge: Function | None, loop: LoopThread) -> None:
        self._gate = shlex.split(gate) if isinstance(gate, str) else gate
        self._judge = judge
        self._loop = loop

    @property
    def exists(self) -> bool:
        """Whether there is a gate."""
        return self._gate is not None

    def check(self) -> None:
        """Raise RewindError if the gate's program is missing, before anything is spent."""
        if isinstance(self._gate, Sequence):
            program = next(iter(self._gate), "")
            if not shutil.which(program):
                raise RewindError(f"The gate's program, {program!r}, was not found.")

    def decide(self, state: Mapping[str, Any], seconds: float | None = None) -> Verdict:
        """The gate's verdict on a final state. `seconds` limits a command."""
        if self._gate is None:
            return Verdict(passed=None, output="It finished. No gate is set, so nothing says whether it is right.")
        if isinstance(self._gate, Sequence):
            return _command(self._gate, state, seconds)
        printed = StringIO()
        try:
            with redirect_stdout(printed), redirect_stderr(printed):
                result = self._loop.result(self._gate(deepcopy(state)))
            passed, output = _outcome(result)
        except ReknitError as error:  # the fork's cap, or a writing tool: that says nothing of the state
            return Verdict(passed=None, output=f"The gate was stopped: {error}.")
        except Exception as error:
            below = error.__traceback__.tb_next if error.__traceback__ else None
            passed = False
            output = "".join(traceback.format_exception(type(error), error, below))
        return Verdict(passed=passed, output=(printed.getvalue() + output)[-MOST_OUTPUT:])

    def score(self, state: Mapping[str, Any]) -> tuple[float | None, str | None]:
        """The judge's score, or else why there is none."""
        if self._judge is None:
            return None, None
        try:
            score = float(self._loop.result(self._judge(deepcopy(state))))
        except Exception as error:
            return None, f"The judge gave no score: {error!r}."
        return (score, None) if 0 <= score <= 1 else (None, f"The judge's score, {score:g}, is not from 0 to 1.")


def _outcome(returned: object) -> tuple[bool, str]:
    """Whether a gate's function passed the state, and its output."""
    passed, output = returned if isinstance(returned, tuple) else (returned, "")
    if isinstance(passed, str):  # a message such as "wrong answer" is true, and must not pass
        return False, f"{passed}\nA gate passes by returning True, or (True, output)."
    return bool(passed), str(output) or f"The gate returned {passed!r}."


def _command(command: Sequence[str], state: Mapping[str, Any], seconds: float | None) -> Verdict:
    with tempfile.TemporaryDirectory(prefix="reknit-gate-") as folder, Path(folder, "output").open("w+b") as log:
        file = Path(folder, "state.json")
        file.write_bytes(msgspec.json.encode(shown(state)))
        variables = {**os.environ, STATE_VARIABLE: str(file)}
        try:
            code: int | None = subprocess.call(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            code = None
            log.write(b"\nThe gate was ended at the time limit.")
        log.seek(max(0, log.seek(0, os.SEEK_END) - MOST_OUTPUT))
        output = log.read().decode(errors="replace")
    return Verdict(passed=None if code is None else code == 0, output=output, exit_code=code)
