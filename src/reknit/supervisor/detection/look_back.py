"""How far back a new leader reads, so that a fault under way need not show itself all over again.

Nothing new is detected until that is read, so under heavy traffic, where less time holds as much, it is shorter.
"""

from typing import Final

from reknit.evidence.protocol import Batch
from reknit.store.state import StateStore
from reknit.supervisor.outbox.unit_of_work import UnitOfWork

LOOK_BACK: Final = 60.0  # seconds, at most
_SHORTER: Final = (40.0, 30.0, 20.0)  # the least outlasts a takeover, and a guard's wait to report a run's start
_MOST_SPANS: Final = 50_000
_WINDOW: Final = 10.0  # seconds over which the rate is measured
_KEY: Final = "look back"


class LookBack:
    """The seconds of evidence that a new leader reads, kept in step with the rate of spans."""

    def __init__(self, work: UnitOfWork, state_store: StateStore, now: float) -> None:
        self._work = work
        self.seconds = state_store.remembered(_KEY, float) or LOOK_BACK
        self._since = now
        self._spans = 0

    def note(self, batch: Batch, now: float) -> None:
        """Count a batch's spans, and store a new look-back if their rate calls for one."""
        self._spans += len(batch.spans)
        if now < self._since + _WINDOW:
            return
        rate = self._spans / (now - self._since)
        self._since = now
        self._spans = 0
        seconds = next((one for one in (LOOK_BACK, *_SHORTER) if rate * one <= _MOST_SPANS), _SHORTER[-1])
        if seconds != self.seconds:
            self.seconds = seconds
            self._work.remember(_KEY, seconds)
