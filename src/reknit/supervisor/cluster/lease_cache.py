"""What the leader has decided, as every replica tells it to agents."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Final

from reknit.cures import cure_named
from reknit.protocol.leases import Lease, Pull, PullReply, Start
from reknit.protocol.records import Scope
from reknit.store.incidents import Incident

SNAPSHOT_KEY: Final = "bulletin"  # its key in the state store


@dataclass(frozen=True, slots=True)
class ScopedLease:
    """A lease, with the service that it is for and the time at which it ends."""

    scope: Scope
    lease: Lease
    expires_at: float


@dataclass(frozen=True, slots=True, kw_only=True)
class LeaseSnapshot:
    """Every lease in force and how the leader fares, stored with the changes that gave rise to it."""

    leases: tuple[ScopedLease, ...] = ()
    trouble: str | None = None  # why the leader cannot read its evidence
    leader: str = ""
    config: str = ""  # a digest of the leader's configuration


def leases_of(incidents: Iterable[Incident], levels: Mapping[str, tuple[int, int]]) -> tuple[ScopedLease, ...]:
    """The leases for those of the incidents' cures in force that guards apply, with the levels of their samples."""
    return tuple(
        ScopedLease(
            incident.scope,
            Lease(
                id=applied.id,
                cure=applied.cure,
                params=applied.params,
                target_kind=incident.target_kind,
                target=incident.target,
                run_names=applied.run_names,
                holdout=applied.holdout,
                by_run=applied.by_run,
                sample_level=levels.get(applied.id, (0, 0))[0],
                target_level=levels.get(applied.id, (0, 0))[1],
                seconds_left=0.0,
            ),
            applied.expires_at,
        )
        for incident in incidents
        for applied in incident.in_force
        if applied.kind.applied_by == "guard"
    )


class LeaseCache:
    """A replica's copy of the latest snapshot, from which it answers pulls."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.snapshot = LeaseSnapshot()
        self._by_scope: dict[Scope, tuple[str, list[ScopedLease]]] = {}
        self._leases: dict[str, Lease] = {}  # by id

    def update(self, snapshot: LeaseSnapshot) -> None:
        """Take a newer snapshot, and call `on_change` if its leases differ."""
        before = self.snapshot
        self.snapshot = snapshot
        if snapshot.leases == before.leases:
            return
        self._leases = {one.lease.id: one.lease for one in snapshot.leases}
        grouped: dict[Scope, list[ScopedLease]] = {}
        for scoped in snapshot.leases:
            grouped.setdefault(scoped.scope, []).append(scoped)
        self._by_scope = {scope: (_revision(leases), leases) for scope, leases in grouped.items()}
        self._on_change()

    def reply_to(self, pull: Pull, now: float) -> PullReply:
        """The leases in force for an agent: those of its scope that it can apply."""
        revision, in_scope = self._by_scope.get(Scope(pull.service, pull.environment), ("none", []))
        offered = [one for one in in_scope if one.expires_at > now and _can_apply(pull, one.lease)]
        leases = []
        for one in offered:
            is_known = pull.revision == revision and one.lease.id in pull.applied
            held_sessions = () if is_known else one.lease.held_sessions  # there may be thousands
            leases.append(replace(one.lease, held_sessions=held_sessions, seconds_left=one.expires_at - now))
        return PullReply(revision=revision, leases=tuple(leases))

    def cures_in_force(self, scope: Scope, now: float) -> set[str]:
        """The names of the cures that a scope has leases for."""
        _, in_scope = self._by_scope.get(scope, ("none", []))
        return {one.lease.cure for one in in_scope if one.expires_at > now}

    def knows_leases_of(self, starts: Iterable[Start]) -> bool:
        """Whether it holds every lease that these runs began under."""
        leases = self._leases
        return all(lease_id in leases for start in starts for lease_id in start.holdouts)

    def without_unlisted_cures(self, pull: Pull) -> Pull:
        """A pull without its claims to leases whose cures or providers the guard does not list.

        A guard takes any lease for applied, and a replica of an earlier release may have handed it one.
        """
        leases = self._leases
        claimed = set(pull.applied).union(*(start.holdouts for start in pull.starts))
        unlisted = {lease_id for lease_id in claimed & leases.keys() if not _can_apply(pull, leases[lease_id])}
        if not unlisted:
            return pull
        starts = []
        for start in pull.starts:
            holdouts = {lease_id: share for lease_id, share in start.holdouts.items() if lease_id not in unlisted}
            if holdouts:
                starts.append(replace(start, holdouts=holdouts))
        applied = tuple(lease_id for lease_id in pull.applied if lease_id not in unlisted)
        return replace(pull, applied=applied, starts=tuple(starts))

    def without_unread_starts(self, pull: Pull) -> Pull:
        """A pull without the starts of runs that no trial's sample has. A guard of an earlier release reports all."""
        leases = self._leases

        def is_needed(start: Start) -> bool:
            named = (leases.get(lease_id) for lease_id in start.holdouts)
            return start.at_target or any(lease is None or lease.reports_at_start(start.run_id) for lease in named)

        starts = tuple(filter(is_needed, pull.starts))
        return pull if len(starts) == len(pull.starts) else replace(pull, starts=starts)


def _can_apply(pull: Pull, lease: Lease) -> bool:
    """A guard of an earlier release lists no providers, and would send the other model to its own."""
    if lease.keeps_sides and not pull.keeps_sides:
        return False
    return lease.cure in pull.cures and cure_named(lease.cure).provider_named(lease.params) in (None, *pull.providers)


def _revision(leases: list[ScopedLease]) -> str:
    """The same on every replica, and different whenever an agent must hear of a change."""
    facts = [(one.lease.id, float(one.lease.holdout), one.lease.by_run, float(one.expires_at)) for one in leases]
    of_rollouts = [(one.lease.held_sessions, float(one.lease.judge_share)) for one in leases if one.lease.keeps_sides]
    levels = [(one.lease.sample_level, one.lease.target_level) for one in leases]
    return blake2b(repr([*facts, *of_rollouts, *levels]).encode(), digest_size=6).hexdigest()
