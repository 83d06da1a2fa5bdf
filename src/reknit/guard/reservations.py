"""What a model call holds of its budgets until it settles, and whether another call can wait for that."""

import threading
from collections.abc import Iterable
from typing import Final

from reknit.guard.budgets import Limit, Need, Tally

UNREAD: Final = 10.0  # seconds after which a stream that nobody reads is not waited for
_UNANSWERED: Final = 1800.0  # the same for a provider: the clients' three tries of ten minutes each


class Reservation:
    """Make and release it under the guard's lock."""

    _thread: int | None  # which must go on running for it to settle

    def __init__(self, need: Need, tallies: Iterable[Tally], now: float) -> None:
        self._need = need
        self._tallies = tallies
        self.awaits_provider(now)
        for tally in tallies:
            if tally.reservations is None:
                tally.reservations = set()
            tally.reservations.add(self)
            tally.held_tokens += need.most_tokens
            tally.held_usd += need.most_usd or 0.0
            tally.held_least_usd += need.least_usd or 0.0

    def release(self) -> None:
        need = self._need
        for tally in self._tallies:
            assert tally.reservations is not None
            tally.reservations.discard(self)
            tally.held_tokens -= need.most_tokens
            tally.held_usd -= need.most_usd or 0.0
            tally.held_least_usd -= need.least_usd or 0.0
            if not tally.reservations:  # no rounding error is left behind
                tally.reservations = None
                tally.held_usd = 0.0
                tally.held_least_usd = 0.0

    def awaits_provider(self, now: float) -> None:
        self._thread = threading.get_ident()
        self._until = now + _UNANSWERED

    def awaits_reader(self, now: float) -> None:
        """Any thread may read a stream, so only time tells that its reader is the one who waits."""
        self._thread = None
        self._until = now + UNREAD

    def can_settle(self, now: float, blocked_thread: int | None) -> bool:
        return now < self._until and (blocked_thread is None or blocked_thread != self._thread)


def crowded(limits: Iterable[Limit], need: Need, now: float) -> Limit | None:
    """A limit that has no room for the call beside those in flight."""
    for limit in limits:
        if limit.tally.reservations and limit.shortfall(need, now, held=True):
            return limit
    return None
