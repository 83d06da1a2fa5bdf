"""A cure is a lease: plain data that agents pull, and that runs out on their own clock."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, Final, Literal

from reknit.protocol.run_names import without_ids
from reknit.protocol.sampling import depth

TargetKind = Literal["tool", "model", "run", "session", "score", "service"]
POSITIONS: Final = 2**32

# What a guard can apply if its pull lists no cures. This is part of the wire format, so it never grows.
UNLISTED_CURES: Final = (
    "break_circuit",
    "trim_context",
    "set_knob",
    "switch_model",
    "limit_runs",
    "roll_back_prompt",
    "require_approval",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Lease:
    """A cure as an agent receives it. The cure's record in `reknit.cures` says what its `params` are."""

    id: str
    cure: str
    params: Mapping[str, Any] = field(default_factory=dict)
    target_kind: TargetKind = "service"
    target: str = ""
    run_names: tuple[str, ...] = ()  # without their ids; if there are any, runs of other names are out of its scope
    holdout: float = 0.0  # the share of units that go without; it may change while the lease lives
    by_run: bool = False  # each run takes its own side, since there are too few sessions to split
    keeps_sides: bool = False  # a rollout's: a session stays on its first side, though the holdout shrinks
    held_sessions: tuple[int, ...] = ()  # the positions of those that must stay held out; sent only with a change
    judge_share: float = 0.0  # of both sides' runs, that `reknit.judge` is to score at least
    sample_level: int = 0  # of the runs whose starts are reported,
    target_level: int = 0  # and of those that are reported once they call its target
    seconds_left: float

    def holds_out(self, run_id: str, session: str | None) -> bool:
        """Whether a run goes without the cure."""
        return held_out(self.id, run_id if self.by_run else session or run_id, self.holdout)

    def reports_at_start(self, run_id: str) -> bool:
        """Whether a run that it covers is in the supervisor's sample."""
        return not self.sample_level or depth(run_id) >= self.sample_level

    def reports_at_target(self, run_id: str) -> bool:
        """Whether such a run is in the sample only if it calls the lease's target."""
        return self.target_level <= depth(run_id) < self.sample_level

    def covers(self, run_name: str | None, session: str | None) -> bool:
        """Whether a run is in the lease's scope, on either side."""
        if self.run_names and without_ids(run_name or "") not in self.run_names:
            return False
        if self.target_kind == "run":
            return run_name is not None and self.target in (run_name, without_ids(run_name))
        return self.target_kind != "session" or session == self.target


def held_out(lease_id: str, unit: str, holdout: float) -> bool:
    """Which side a unit (the session, or else the run's id) is on. A smaller holdout is a subset of a larger one."""
    return _hash(lease_id, unit) < holdout * 2**64


def position_of(lease_id: str, unit: str) -> int:
    """A unit's place in a lease's split, under `POSITIONS`. Those with the lowest places are held out."""
    return _hash(lease_id, unit) >> 32


def _hash(lease_id: str, unit: str) -> int:
    return int.from_bytes(blake2b(f"{lease_id}:{unit}".encode(errors="replace"), digest_size=8).digest())


@dataclass(frozen=True, slots=True, kw_only=True)
class Start:
    """A run that began under at least one lease. Only these count towards a verdict, in the order reported."""

    run_id: str
    name: str | None = None
    session: str | None = None
    holdouts: Mapping[str, float]  # for each lease that covers the run, its holdout at that moment
    by_run: tuple[str, ...] = ()  # those of the leases under which it took its own side, rather than its session's
    at_target: bool = False  # it was reported at its first call to their target

    @classmethod
    def under(cls, leases: Sequence[Lease], run_id: str, name: str | None, session: str | None) -> "Start":
        """The start of a run that these leases cover."""
        holdouts = {lease.id: lease.holdout for lease in leases}
        by_run = tuple(lease.id for lease in leases if lease.by_run)
        return cls(run_id=run_id, name=name, session=session, holdouts=holdouts, by_run=by_run)


@dataclass(frozen=True, slots=True, kw_only=True)
class DaySpend:
    """What one machine's processes have spent of their service's daily budget."""

    day: str  # in UTC, as in 2027-01-31
    spender: str  # an id that those processes share for the day
    totals: Mapping[str, float]


@dataclass(frozen=True, slots=True, kw_only=True)
class DayElsewhere:
    """What other machines have spent on the same day."""

    totals: Mapping[str, float]
    spenders: int  # how many of them have reported in the last few minutes


@dataclass(frozen=True, slots=True, kw_only=True)
class OpenCall:
    """A model call or a tool call that has been under way for some time. One that never ends sends no span."""

    span_id: str
    run_id: str
    run_name: str | None = None
    session: str | None = None
    kind: Literal["model", "tool"]
    target: str
    seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Pull:
    """What a guard sends each time that it asks for leases."""

    agent: str  # one id for each guard in each process
    service: str
    environment: str
    version: str | None = None
    cures: tuple[str, ...] = UNLISTED_CURES  # those that it can apply
    providers: tuple[str, ...] = ()  # the names of those that it declares, and so that a lease may name
    keeps_sides: bool = False  # it can keep a session on one side, and so take part in a rollout
    revision: str = ""  # from the last reply; while it is current, the supervisor may hold the request
    wait: bool = True  # False asks for an answer at once
    applied: tuple[str, ...] = ()  # the leases that it holds
    starts: tuple[Start, ...] = ()  # oldest first; sent again until a reply acknowledges them
    runs_started: int = 0  # since the process began, under a lease or not
    runs_open: int = 0  # under way now, apart from any that wait for a person
    open_calls: tuple[OpenCall, ...] = ()  # each is reported again when it has grown half as old again
    sent_at: float | None = None  # by its own wall clock
    leaving: bool = False  # a clean shutdown
    warnings: tuple[str, ...] = ()  # what it cannot guard, for `reknit status`
    spent: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # by session: this process's totals
    spent_today: DaySpend | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class PullReply:
    """The reply: every lease in force for the agent's scope. One that is no longer listed has ended."""

    revision: str
    leases: tuple[Lease, ...] = ()
    spent_elsewhere: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # for each session in the pull
    today_elsewhere: DayElsewhere | None = None
