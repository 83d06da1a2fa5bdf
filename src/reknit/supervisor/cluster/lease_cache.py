"""What the leader has decided, as every replica tells it to agents."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Final

from reknit.protocol.leases import Lease, PullReply
from reknit.protocol.records import Scope
from reknit.store.incidents import Incident
from reknit.supervisor.incidents.policy import OUTSIDE

BULLETIN: Final = "bulletin"  # its key in the ledger's memory


@dataclass(frozen=True, slots=True)
class Posted:
    scope: Scope
    lease: Lease
    expires_at: float


@dataclass(frozen=True, slots=True, kw_only=True)
class LeaseSnapshot:
    """Stored with the changes that gave rise to it."""

    leases: tuple[Posted, ...] = ()
    trouble: str | None = None  # why the leader cannot read its evidence
    leader: str = ""
    config: str = ""  # a digest of the leader's configuration


def leases_of(incidents: Iterable[Incident]) -> tuple[Posted, ...]:
    return tuple(
        Posted(
            incident.scope,
            Lease(
                id=treatment.id,
                cure=treatment.cure,
                params=treatment.params,
                target_kind=incident.target_kind,
                target=incident.target,
                holdout=treatment.holdout,
                seconds_left=0.0,
            ),
            treatment.expires_at,
        )
        for incident in incidents
        for treatment in incident.in_force
        if treatment.cure not in OUTSIDE
    )


class LeaseCache:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.bulletin = LeaseSnapshot()
        self._by_scope: dict[Scope, tuple[str, list[Posted]]] = {}

    def post(self, bulletin: LeaseSnapshot) -> None:
        before = self.bulletin
        self.bulletin = bulletin
        if bulletin.leases == before.leases:
            return
        grouped: dict[Scope, list[Posted]] = {}
        for posted in bulletin.leases:
            grouped.setdefault(posted.scope, []).append(posted)
        self._by_scope = {scope: (_revision(leases), leases) for scope, leases in grouped.items()}
        self._on_change()

    def grant(self, scope: Scope, now: float) -> PullReply:
        revision, posted = self._by_scope.get(scope, ("none", []))
        leases = (replace(one.lease, seconds_left=one.expires_at - now) for one in posted if one.expires_at > now)
        return PullReply(revision=revision, leases=tuple(leases))


def _revision(leases: list[Posted]) -> str:
    """The same on every replica, and different whenever an agent must hear of a change."""
    terms = [(one.lease.id, float(one.lease.holdout), float(one.expires_at)) for one in leases]
    return blake2b(repr(terms).encode(), digest_size=6).hexdigest()
