"""The circuit breaker of one model at one provider."""

from itertools import islice
from typing import Final

FAILURES_TO_OPEN: Final = 5  # in a row
FIRST_PAUSE_SECONDS: Final = 1.0  # before a probe; it doubles with each that fails
LONGEST_PAUSE_SECONDS: Final = 30.0
_PROBE_TIMEOUT_SECONDS: Final = 120.0  # after which another may go, though the first has not ended
_LEAST_GIVEN_UP_SECONDS: Final = 2.0  # a caller that leaves sooner says nothing of the provider
_LEAST_HUNG_SECONDS: Final = 30.0
_SLOWER: Final = 3  # times the slowest recent answer
_DECAY: Final = 0.99  # of that, with each quicker one
_MOST_WAITING: Final = 1000


class Breaker:
    """Says when to skip a provider that keeps failing, and lets one call at a time probe it.

    A call is any object that stands for it. Each that is admitted ends with one of `answered`, `failed`, `given_up`
    and `withdrawn`. The caller holds a lock, and gives the time.
    """

    def __init__(self) -> None:
        self.is_open = False
        self._failures = 0
        self._pause = FIRST_PAUSE_SECONDS
        self._probe_at = 0.0
        self._probe: object = None
        self._slowest: float | None = None  # seconds
        self._waiting: dict[object, float] = {}  # when each call began, of those since the last answer

    def admits(self, call: object, now: float) -> bool:
        """Whether a call is to go to the provider."""
        if not self.is_open and self._hangs(now):
            self._open(now)
        if self.is_open:
            if now < self._probe_at:
                return False
            self._probe = call
            self._probe_at = now + _PROBE_TIMEOUT_SECONDS
        elif len(self._waiting) < _MOST_WAITING:
            self._waiting[call] = now
        return True

    def answered(self, seconds: float) -> None:
        """The provider has answered a call, after so long."""
        self.is_open = False
        self._failures = 0
        self._probe = None
        self._slowest = max(seconds, (self._slowest or 0.0) * _DECAY)
        self._waiting.clear()

    def failed(self, call: object, now: float) -> None:
        """A call has failed through the provider's fault."""
        self._waiting.pop(call, None)
        self._failures += 1
        if call is self._probe:
            self._probe = None
            self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
            self._probe_at = now + self._pause
        elif not self.is_open and self._failures >= FAILURES_TO_OPEN:
            self._open(now)

    def given_up(self, call: object, seconds: float, now: float) -> None:
        """A caller has stopped waiting, after so long. That is a failure if an answer was long overdue."""
        if seconds >= max(_LEAST_GIVEN_UP_SECONDS, _SLOWER * (self._slowest or 0.0)):
            self.failed(call, now)
        else:
            self.withdrawn(call, now)

    def withdrawn(self, call: object, now: float) -> None:
        """A call has ended in a way that says nothing of the provider."""
        self._waiting.pop(call, None)
        if call is self._probe:
            self._probe = None
            self._probe_at = now

    def _hangs(self, now: float) -> bool:
        """Whether several calls have waited far longer than any answer has taken, and none has come since."""
        if len(self._waiting) < FAILURES_TO_OPEN or self._slowest is None:
            return False
        began = next(islice(self._waiting.values(), FAILURES_TO_OPEN - 1, None))
        return now - began >= max(_LEAST_HUNG_SECONDS, _SLOWER * self._slowest)

    def _open(self, now: float) -> None:
        self.is_open = True
        self._pause = FIRST_PAUSE_SECONDS
        self._probe_at = now + self._pause
        self._waiting.clear()
