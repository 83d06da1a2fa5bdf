"""What the leader has decided, as every replica tells it to agents."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Final

from reknit.protocol.leases import Lease, PullReply
from reknit.protocol.records import Scope
from reknit.store.incidents import Incident

SNAPSHOT_KEY: Final = "bulletin"  # its key in the state store


@dataclass(frozen=True, slots=True)
class ScopedLease:
    scope: Scope
    lease: Lease
    expires_at: float


@dataclass(frozen=True, slots=True, kw_only=True)
class LeaseSnapshot:
    """Stored with the changes that gave rise to it."""

    leases: tuple[ScopedLease, ...] = ()
    trouble: str | None = None  # why the leader cannot read its evidence
    leader: str = ""
    config: str = ""  # a digest of the leader's configuration


def leases_of(incidents: Iterable[Incident]) -> tuple[ScopedLease, ...]:
    return tuple(
        ScopedLease(
            incident.scope,
            Lease(
                id=applied.id,
                cure=applied.cure,
                params=applied.params,
                target_kind=incident.target_kind,
                target=incident.target,
                holdout=applied.holdout,
                seconds_left=0.0,
            ),
            applied.expires_at,
        )
        for incident in incidents
        for applied in incident.in_force
        if applied.kind.applied_by == "guard"
    )


class LeaseCache:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.snapshot = LeaseSnapshot()
        self._by_scope: dict[Scope, tuple[str, list[ScopedLease]]] = {}

    def update(self, snapshot: LeaseSnapshot) -> None:
        before = self.snapshot
        self.snapshot = snapshot
        if snapshot.leases == before.leases:
            return
        grouped: dict[Scope, list[ScopedLease]] = {}
        for scoped in snapshot.leases:
            grouped.setdefault(scoped.scope, []).append(scoped)
        self._by_scope = {scope: (_revision(leases), leases) for scope, leases in grouped.items()}
        self._on_change()

    def reply_to(self, scope: Scope, now: float) -> PullReply:
        revision, scoped = self._by_scope.get(scope, ("none", []))
        leases = (replace(one.lease, seconds_left=one.expires_at - now) for one in scoped if one.expires_at > now)
        return PullReply(revision=revision, leases=tuple(leases))


def _revision(leases: list[ScopedLease]) -> str:
    """The same on every replica, and different whenever an agent must hear of a change."""
    facts = [(one.lease.id, float(one.lease.holdout), float(one.expires_at)) for one in leases]
    return blake2b(repr(facts).encode(), digest_size=6).hexdigest()
