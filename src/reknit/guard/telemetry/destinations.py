"""The backlog of telemetry for one receiver, and the thread that sends it."""

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from reknit.common.background import Unreachable, Worker
from reknit.guard.telemetry.flushing import FlushRequests

SIGNALS: Final = ("traces", "logs", "metrics")
INTERVAL: Final = 0.25  # seconds; the supervisor can be no quicker than its evidence
BACKLOG: Final = 25_000  # records of each signal kept for a destination that is away; the oldest go first

Post = Callable[[str, bytes, str], object]  # path, content, content type
Send = Callable[[], object]
Prepare = Callable[[Any], Send]  # encodes a batch once, however often it has to be sent

_log = logging.getLogger("reknit")


class Destination:
    """One receiver of telemetry. Each has its own thread and backlog, so that one which is away delays no other."""

    def __init__(self, name: str, signals: Mapping[str, Prepare], batch: int) -> None:
        self.queues: dict[str, deque[Any]] = {
            signal: deque(maxlen=1 if signal == "metrics" else BACKLOG) for signal in signals
        }
        self.worker = Worker(name, self._send_all, INTERVAL)
        self._name = name
        self._signals = signals
        self._unsent: dict[str, Send] = {}
        self._batch = batch
        self._overflowed = False
        self._flushes = FlushRequests()

    def offer(self, signal: str, records: Sequence[Any]) -> None:
        """Queue records, if this receiver takes their signal."""
        if (queue := self.queues.get(signal)) is None:
            return
        if len(queue) + len(records) > BACKLOG and not (self._overflowed or self.worker.failing):
            self._overflowed = True
            _log.warning("Reknit is dropping telemetry: it comes faster than the %s takes it.", self._name)
        queue.extend(records)

    def flush(self, deadline: float) -> bool:
        """Send what is queued. False if the receiver has not taken it in time."""
        return self._flushes.wait(self.worker, deadline)

    def _send_all(self) -> None:
        with self._flushes.serving():
            failure = None
            for signal in self.queues:
                try:
                    self._send(signal)
                except Unreachable as error:  # a collector may take one signal and refuse another
                    failure = error
            if failure:
                raise failure

    def _send(self, signal: str) -> None:
        queue = self.queues[signal]
        for _ in range(len(queue) // self._batch + 2):  # not until empty, which a busy agent's queue never is
            if signal not in self._unsent:
                batch = [queue.popleft() for _ in range(min(len(queue), self._batch))]
                if not batch:
                    return
                records = batch[0] if signal == "metrics" else batch
                self._unsent[signal] = self._signals[signal](records)
            with self.worker.waiting():
                self._unsent[signal]()
            del self._unsent[signal]
