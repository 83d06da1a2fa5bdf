"""The guard's background threads, which never hold the process open."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from typing import Final

THREAD_PREFIX: Final = "reknit-"
_PEER_TIMEOUT_SECONDS: Final = 1.5  # seconds that an exit waits for a peer which does not answer
LONGEST_FLUSH: Final = 15.0
_LONGEST_PAUSE: Final = 2.0

_log = logging.getLogger("reknit")


class Unreachable(Exception):
    """A peer did not take what was sent; the message says what to check."""


class Worker:
    """Calls `step` every `interval` seconds, less often while it fails, and a last time on `stop`."""

    def __init__(self, name: str, step: Callable[[], None], interval: float) -> None:
        self.name = name
        self.failing = False
        self.stopping = False
        self._step = step
        self._interval = interval
        # Released to wake the thread. An Event has an inner lock, which a signal can catch its caller holding.
        self._asleep = threading.Lock()
        self._asleep.acquire()
        self._waiting_since: float | None = None
        # An empty context, so that the thread belongs to no run.
        self._thread = threading.Thread(target=Context().run, args=(self._loop,), name=THREAD_PREFIX + name)
        self._thread.daemon = True

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        if self.stopping or not self.failing:
            with suppress(RuntimeError):  # it has been woken already
                self._asleep.release()

    def stop(self) -> None:
        self.stopping = True
        self.wake()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a wait for a peer, which an exit may give up on."""
        self._waiting_since = time.monotonic()
        try:
            yield
        finally:
            self._waiting_since = None

    def _loop(self) -> None:
        pause = self._interval
        while True:
            last = self.stopping
            try:
                self._step()
                self.failing = False
                pause = self._interval
            except Exception as error:
                _log.debug("%s failed: %r", self._thread.name, error, exc_info=not isinstance(error, Unreachable))
                self.failing = True
                pause = min(max(2 * pause, 0.25), _LONGEST_PAUSE)
            if last:
                return
            self._asleep.acquire(timeout=pause)

    def _worth_waiting_for(self) -> bool:
        since = self._waiting_since
        return self._thread.is_alive() and (since is None or time.monotonic() - since < _PEER_TIMEOUT_SECONDS)


def finish(workers: Iterable[Worker]) -> None:
    """Stop workers, and wait for their last step for as long as it makes progress."""
    workers = list(workers)
    for worker in workers:
        worker.stop()
    deadline = time.monotonic() + LONGEST_FLUSH
    while any(worker._worth_waiting_for() for worker in workers) and time.monotonic() < deadline:
        time.sleep(0.005)
    if late := [worker.name for worker in workers if worker._thread.is_alive() and not worker.failing]:
        _log.warning("Reknit cannot report all that it has before it stops: no answer for %s.", ", ".join(late))


def not_from_a_worker(record: logging.LogRecord) -> bool:
    """A logging filter, for libraries that log every request."""
    return not (record.threadName or "").startswith(THREAD_PREFIX)
