"""The leases that a guard holds, each running out on its own monotonic clock."""

from collections.abc import Iterable
from math import inf

from reknit.common.time import Clock
from reknit.cures import cures_applied_by
from reknit.protocol.leases import Lease


class HeldLeases:
    """The leases in force for one guard."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # Replaced whole, so readers need no lock: when the first lease ends, the leases, and when each ends.
        self._held: tuple[float, tuple[Lease, ...], tuple[float, ...]] = (inf, (), ())

    def replace(self, leases: Iterable[Lease]) -> None:
        """Hold these and no others. One for a cure that this guard lacks is dropped, so that nothing claims it."""
        known = cures_applied_by("guard")
        leases = tuple(lease for lease in leases if lease.cure in known)
        now = self._clock()
        ends = tuple(now + lease.seconds_left for lease in leases)
        self._held = (min(ends, default=inf), leases, ends)

    def current(self) -> tuple[Lease, ...]:
        """Those that have not run out. It is the same tuple for as long as none has."""
        soonest, leases, ends = self._held
        if not leases:
            return leases
        now = self._clock()
        if now < soonest:
            return leases
        return tuple(lease for lease, end in zip(leases, ends, strict=True) if now < end)
