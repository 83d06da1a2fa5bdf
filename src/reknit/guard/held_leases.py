"""The leases that this process holds, each running out on its own monotonic clock."""

from collections.abc import Iterable
from math import inf

from reknit.common.time import Clock
from reknit.protocol.leases import Lease


class HeldLeases:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # Replaced whole, so readers need no lock: when the first lease ends, the leases, and when each ends.
        self._held: tuple[float, tuple[Lease, ...], tuple[float, ...]] = (inf, (), ())

    def replace(self, leases: Iterable[Lease]) -> None:
        leases = tuple(leases)
        now = self._clock()
        ends = tuple(now + lease.seconds_left for lease in leases)
        self._held = (min(ends, default=inf), leases, ends)

    def current(self) -> tuple[Lease, ...]:
        soonest, leases, ends = self._held
        if not leases or (now := self._clock()) < soonest:
            return leases
        return tuple(lease for lease, end in zip(leases, ends, strict=True) if now < end)
