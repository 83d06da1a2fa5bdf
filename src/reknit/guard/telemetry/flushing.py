"""Have a background worker catch up now, and wait until it has."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from reknit.common.background import Worker

POLL_SECONDS: Final = 0.005


class FlushRequests:
    """The callers that wait for a worker to finish a step which began after they asked."""

    def __init__(self) -> None:
        self._waiting: deque[threading.Event] = deque()

    def wait(self, worker: Worker, deadline: float) -> bool:
        """Wake the worker and wait for its step. False if it is failing, or `time.monotonic` reaches the deadline."""
        if worker.failing or worker.stopping:
            return False
        done = threading.Event()
        self._waiting.append(done)
        worker.wake()
        while not done.wait(POLL_SECONDS):
            if worker.failing or time.monotonic() >= deadline:
                return False
        return True

    @contextmanager
    def serving(self) -> Iterator[bool]:
        """Wrap the worker's step. Gives whether anyone waits for it, and tells them if it succeeds."""
        served = [self._waiting.popleft() for _ in range(len(self._waiting))]
        yield bool(served)
        for done in served:
            done.set()
