"""The leases that a guard holds, each running out on its own monotonic clock."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from math import inf
from typing import Final

from reknit.common.time import Clock
from reknit.cures import cures_applied_by
from reknit.protocol.leases import Lease, position_of

_MAX_SESSIONS: Final = 50_000  # of one lease


class _KeptSides:
    """The sides that sessions took under one lease."""

    def __init__(self) -> None:
        self.held: frozenset[int] = frozenset()  # as the supervisor says, which has heard from every process
        self._first_holdouts = OrderedDict[int, float]()  # as this process has seen; the longest idle first

    def holdout_for(self, position: int, holdout: float) -> float:
        if position in self.held:
            return 1.0
        first = self._first_holdouts.setdefault(position, holdout)
        self._first_holdouts.move_to_end(position)
        if len(self._first_holdouts) > _MAX_SESSIONS:
            self._first_holdouts.popitem(last=False)
        return first


class HeldLeases:
    """The leases in force for one guard."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        # Replaced whole, so readers need no lock: when the first lease ends, the leases, and when each ends.
        self._held: tuple[float, tuple[Lease, ...], tuple[float, ...]] = (inf, (), ())
        self._kept_sides: dict[str, _KeptSides] = {}  # by lease

    def replace(self, leases: Iterable[Lease]) -> None:
        """Hold these and no others. One for a cure that this guard lacks is dropped, so that nothing claims it."""
        known = cures_applied_by("guard")
        leases = tuple(lease for lease in leases if lease.cure in known)
        kept = {lease.id: self._kept_sides.get(lease.id) or _KeptSides() for lease in leases if lease.keeps_sides}
        for lease in leases:
            if lease.keeps_sides and lease.held_sessions:
                kept[lease.id].held = frozenset(lease.held_sessions)
        self._kept_sides = kept
        now = self._clock()
        ends = tuple(now + lease.seconds_left for lease in leases)
        self._held = (min(ends, default=inf), leases, ends)

    def for_session(self, lease: Lease, session: str | None) -> Lease:
        """A lease with the holdout that keeps a session on its first side, if it must. Call it under the lock."""
        kept = self._kept_sides.get(lease.id)
        if kept is None or session is None:
            return lease
        holdout = kept.holdout_for(position_of(lease.id, session), lease.holdout)
        return lease if holdout == lease.holdout else replace(lease, holdout=holdout)

    def current(self) -> tuple[Lease, ...]:
        """Those that have not run out. It is the same tuple for as long as none has."""
        soonest, leases, ends = self._held
        if not leases:
            return leases
        now = self._clock()
        if now < soonest:
            return leases
        return tuple(lease for lease, end in zip(leases, ends, strict=True) if now < end)
