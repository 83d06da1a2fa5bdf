"""Work that a replica repeats on a thread of its own, whatever goes wrong."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Final

from reknit.store.database import go_first

log = logging.getLogger("reknit.supervisor")

_LONGEST_PAUSE: Final = 1.0


class PeriodicJob:
    def __init__(self, name: str, step: Callable[[], bool | None], every: float, *, dozes: bool = False) -> None:
        """A step that gives True has more to do. A job that `dozes` slows to one step a second unless it is woken."""
        self.name = name
        self._step = step
        self._every = every
        self._dozes = dozes
        self.error: Exception | None = None  # of its last step
        self._began: float | None = None
        self._woken = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="reknit-supervisor", daemon=True)

    @property
    def busy_for(self) -> float:
        began = self._began
        return 0.0 if began is None else time.monotonic() - began

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopping.set()
        self.wake()
        self._thread.join()

    def _run(self) -> None:
        go_first()
        failures = 0
        while not self._stopping.is_set():
            self._woken.clear()
            self._began = time.monotonic()
            try:
                pause = 0 if self._step() else self._every
                failures = 0
                self.error = None
            except Exception as error:
                failures = failures + 1
                self.error = error
                pause = min(_LONGEST_PAUSE, self._every * failures)
                if failures.bit_count() == 1:
                    log.exception("The supervisor's %s failed, and will try again", self.name)
            self._began = None
            if not self._stopping.wait(pause) and self._dozes and pause and not failures:
                self._woken.wait(_LONGEST_PAUSE - pause)
