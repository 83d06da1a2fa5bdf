"""Background work: a periodic worker whose thread never holds the process open, and the pauses between retries."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Final

THREAD_PREFIX: Final = "reknit-"
_PEER_TIMEOUT_SECONDS: Final = 1.5  # that an exit waits for a peer which does not answer
LONGEST_FLUSH: Final = 15.0
_MOST_DOUBLINGS: Final = 32
# Not the shared generator, which the host may have seeded and which a forked process would repeat.
_random = random.SystemRandom()

_log = logging.getLogger("reknit")


class Unreachable(Exception):
    """A peer did not take what was sent; the message says what to check."""


@dataclass(frozen=True, slots=True)
class Backoff:
    """The pauses between retries, in seconds: `first`, and then doubling up to `longest`."""

    first: float
    longest: float

    def pause(self, failures: int) -> float:
        """The pause after so many failures in a row, cut by up to a quarter so that processes do not retry in step."""
        doublings = min(failures - 1, _MOST_DOUBLINGS)
        return min(self.first * 2.0**doublings, self.longest) * _random.uniform(0.75, 1.0)


_USUAL_BACKOFF: Final = Backoff(0.25, 2.0)


def worth_logging(failures: int) -> bool:
    """Whether to log a failure: the first, second, fourth and so on in a row, so that a long outage fills no log."""
    return failures.bit_count() == 1


class Worker:
    """A daemon thread that repeats a step, whatever the step raises.

    Args:
        name: The thread's name, after `THREAD_PREFIX`.
        step: The work. It may return the seconds until its next call, in place of `interval`.
        interval: The seconds between steps, unless it is woken. With `math.inf` it steps only when woken.
        min_interval: The part of a pause that `wake` does not cut short.
        backoff: The pauses while the step raises. `wake` does not cut these short.
        last_step: Whether to step once more after `stop`, so as to send what is waiting.
        on_start: Called in the thread before the first step.
        on_failure: Given each error that is `worth_logging`. Without it, errors are logged for debugging only.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[], float | None],
        interval: float,
        *,
        min_interval: float = 0.0,
        backoff: Backoff = _USUAL_BACKOFF,
        last_step: bool = True,
        on_start: Callable[[], None] | None = None,
        on_failure: Callable[[Exception], None] | None = None,
    ) -> None:
        self.name = name
        self.error: Exception | None = None  # of the last step
        self.stopping = False
        self._step = step
        self._interval = interval
        self._min_interval = min_interval
        self._backoff = backoff
        self._last_step = last_step
        self._on_start = on_start
        self._on_failure = on_failure
        self._failures = 0
        # Released to wake the thread. An Event has an inner lock, which a signal can catch its caller holding.
        self._asleep = threading.Lock()
        self._asleep.acquire()
        self._busy_since: float | None = None
        self._waiting_since: float | None = None
        # An empty context, so that the thread belongs to no run.
        self._thread = threading.Thread(target=Context().run, args=(self._loop,), name=THREAD_PREFIX + name)
        self._thread.daemon = True

    @property
    def failing(self) -> bool:
        """Whether the last step raised."""
        return self.error is not None

    @property
    def busy_for(self) -> float:
        """The seconds that the step under way has taken; zero between steps."""
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def start(self) -> None:
        """Start the thread, which takes its first step at once."""
        self._thread.start()

    def wake(self) -> None:
        """Take the next step early, unless the last one failed. A signal's handler may call this."""
        if self.stopping or not self.failing:
            with suppress(RuntimeError):  # it has been woken already
                self._asleep.release()

    def stop(self) -> None:
        """Ask the thread to end, without waiting for it."""
        self.stopping = True
        self.wake()

    def join(self, timeout: float | None = None) -> None:
        """Wait for the thread to end, if it was started."""
        if self._thread.is_alive():
            self._thread.join(timeout)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a wait for a peer, which an exit may give up on."""
        self._waiting_since = time.monotonic()
        try:
            yield
        finally:
            self._waiting_since = None

    def _loop(self) -> None:
        if self._on_start:
            self._on_start()
        while not self.stopping:
            self._sleep(self._try_step())
        if self._last_step:
            self._try_step()

    def _try_step(self) -> float:
        """Take one step, and give the pause that follows it."""
        self._busy_since = time.monotonic()
        try:
            pause = self._step()
        except Exception as error:
            self.error = error
            self._failures += 1
            if self._on_failure is None:
                _log.debug("%s failed: %r", self._thread.name, error, exc_info=not isinstance(error, Unreachable))
            elif worth_logging(self._failures):
                self._on_failure(error)
            return self._backoff.pause(self._failures)
        finally:
            self._busy_since = None
        self.error = None
        self._failures = 0
        return self._interval if pause is None else pause

    def _sleep(self, pause: float) -> None:
        if pause <= 0:
            return
        earliest = time.monotonic() + min(pause, self._min_interval)
        self._asleep.acquire(timeout=-1 if pause == math.inf else pause)
        too_early = earliest - time.monotonic()
        if too_early > 0 and not self.stopping:
            time.sleep(too_early)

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
