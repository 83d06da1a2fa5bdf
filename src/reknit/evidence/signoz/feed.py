"""Polls SigNoz on a thread of its own, so that the supervisor's loop never waits for a query."""

import logging
import threading
import time
from collections import deque
from collections.abc import Collection
from typing import Final

from reknit.common.background import Backoff, Worker
from reknit.common.time import Clock, format_duration
from reknit.evidence.protocol import Batch, EvidenceError
from reknit.evidence.samples import Stream
from reknit.evidence.signoz.arrivals import Record
from reknit.evidence.signoz.sampled import SampledArrivals
from reknit.protocol.records import Log, Span

PAGE: Final = 4096  # records a read
_MOST_WAITING: Final = 20_000  # polling pauses while the loop has this many to take
_LONGEST_PAUSE: Final = 5.0  # between tries, while SigNoz fails
_READ_WAIT_SECONDS: Final = 0.05  # the loop comes straight back while there is more, and must not spin
_MAX_LAGS_BEHIND: Final = 3  # times the lag

_log = logging.getLogger("reknit.signoz")


class PollingFeed:
    """The `Feed` of SigNoz.

    `quiet_limit` is how long SigNoz may show nothing new, if something is known to be sent all the time.
    """

    def __init__(self, arrivals: SampledArrivals, clock: Clock, *, every: float, lag: float, quiet_limit: float | None):
        self._arrivals = arrivals
        self._clock = clock
        self._every = every
        self._lag = lag
        self._quiet_limit = quiet_limit
        self._changed = threading.Condition()
        self._waiting: deque[Record] = deque()
        self._error: str | None = None

        self._complete_at = float("-inf")  # all that SigNoz held at this time has been fetched
        self._began = clock()
        self._last_record_at = self._began
        self.read_at = self._began
        backoff = Backoff(every, max(every, _LONGEST_PAUSE))
        self._worker = Worker("signoz", self._step, every, backoff=backoff, last_step=False, on_failure=self._log_bug)
        self._worker.start()

    @property
    def behind(self) -> float:
        """The seconds since all that SigNoz held had been fetched."""
        return max(0.0, self._clock() - max(self._complete_at, self._began))

    @property
    def unread_services(self) -> int:
        """How many active services with no guard there is no room to read."""
        return self._arrivals.unread_services

    @property
    def closed(self) -> bool:
        """Whether it has stopped polling."""
        return self._worker.stopping

    def read(self) -> Batch:
        """The next page of what has been fetched. Raises EvidenceError once none is left and SigNoz is failing."""
        self.read_at = self._clock()
        with self._changed:
            if not self._waiting and not self._error and self._stale():
                self._changed.wait(_READ_WAIT_SECONDS)
            if self._error and not self._waiting:
                raise EvidenceError(self._error)
            records = [self._waiting.popleft() for _ in range(min(PAGE, len(self._waiting)))]
            self._changed.notify_all()
            return Batch(
                spans=[record for record in records if isinstance(record, Span)],
                logs=[record for record in records if isinstance(record, Log)],
                more=bool(self._waiting or self._error) or self._stale(),
                trouble=self._error or self._lateness(),
                samples=self._arrivals.sampler.samples,
            )

    def attend(self, streams: Collection[Stream]) -> None:
        """Favour these streams in the next samples."""
        self._arrivals.sampler.attended = streams

    def close(self) -> None:
        """Stop polling."""
        self._worker.stop()
        with self._changed:
            self._changed.notify_all()

    def _stale(self) -> bool:
        return self._clock() - self._complete_at >= self._lag

    def _lateness(self) -> str | None:
        if self.behind < _MAX_LAGS_BEHIND * self._lag:
            return None
        return (
            f"Reknit is {format_duration(self.behind)} behind: SigNoz is slow, or gets more spans than Reknit can read."
        )

    def _step(self) -> float:
        """Poll once, and give the seconds until the next poll."""
        began = time.monotonic()
        try:
            caught_up = self._poll()
        except Exception as failure:
            self._set_error(str(failure) if isinstance(failure, EvidenceError) else f"Reading failed: {failure!r}")
            raise
        self._set_error(self._silence())
        return began + self._every - time.monotonic() if caught_up else 0.0

    def _set_error(self, error: str | None) -> None:
        with self._changed:
            self._error = error
            self._changed.notify_all()

    def _log_bug(self, failure: Exception) -> None:
        """An EvidenceError is SigNoz's trouble, which the reader reports."""
        if not isinstance(failure, EvidenceError) and not self.closed:
            _log.error("Reading from SigNoz failed", exc_info=failure)

    def _poll(self) -> bool:
        """False while it is still making up for lost time."""
        now = self._clock()
        for records in self._arrivals.poll(now):
            with self._changed:
                self._changed.wait_for(lambda: len(self._waiting) < _MOST_WAITING or self.closed)
                self._waiting += records
                self._changed.notify_all()
            if records:
                self._last_record_at = self._clock()
            if self.closed:
                return True
        if self._arrivals.read_until < now:
            return False
        self._complete_at = now
        return True

    def _silence(self) -> str | None:
        """Otherwise a collector that is down would look like agents that have all hung."""
        if self._quiet_limit is None or self._complete_at < self._last_record_at + self._quiet_limit:
            return None
        return (
            "SigNoz answers, but shows no new span, not even the supervisor's own heartbeat. "
            "Check its collector, and signoz.otlp in the configuration."
        )
