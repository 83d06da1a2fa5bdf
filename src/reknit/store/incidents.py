"""The durable record of what went wrong, what was done about it, and what was measured."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Literal

from reknit.common.time import Time
from reknit.cures import Cure, cure_named
from reknit.protocol.leases import TargetKind
from reknit.protocol.records import Scope
from reknit.store.changes import Change
from reknit.store.diagnoses import Diagnosis

Verdict = Literal["healed", "improved", "contained", "failed", "harmful", "self_resolved", "inconclusive"]
StageName = Literal["detect", "diagnose", "decide", "heal", "verify", "report"]
Design = Literal["holdout", "before_after"]
State = Literal[
    "proposed",  # a dry run: the cure waits for a person's approval
    "escalated",  # no cure is in force and none is permitted; a person is paged unless the fault passes at once
    "verifying",  # a cure is in force, with no verdict yet
    "treating",  # a cure is in force after its verdict, and is still watched
    "probation",  # the fault has gone (see recovered_at) or the lease ran out; a relapse reopens this incident
    "closed",
]
_NOUNS: Final = {True: ("session", "sessions"), False: ("run", "runs"), None: ("run or session", "runs or sessions")}


@dataclass(frozen=True, slots=True, kw_only=True)
class Stage:
    """One entry of an incident's timeline."""

    name: StageName
    at: Time
    summary: str
    evidence: Mapping[str, Any] = field(default_factory=dict)
    by: str = "reknit"


@dataclass(frozen=True, slots=True, kw_only=True)
class Side:
    """A group of units: those before the cure, those held out from it, or those treated."""

    units: int = 0
    bad: float = 0.0  # the sum of each unit's share of bad events
    share: float | None = None
    low: float | None = None  # a 95% Wilson interval, for reading; verdicts do not rest on it
    high: float | None = None
    failure_rate: float | None = None  # of its runs
    cost_usd: float | None = None  # a run's mean
    score: float | None = None
    seconds: float | None = None  # a run's mean
    steps: float | None = None  # a run's mean
    served: float | None = None  # the share of its runs that served their users
    by_session: bool | None = None  # its units are sessions, rather than runs; None in the first release's records

    @property
    def noun(self) -> str:
        """What its units are, in the plural."""
        return _NOUNS[self.by_session][1]

    @property
    def counted(self) -> str:
        """Its units in words: `1 run`, `40 sessions`."""
        singular, plural = _NOUNS[self.by_session]
        return f"{self.units:,} {singular if self.units == 1 else plural}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Judgement:
    """Where the trial of one cure stands."""

    verdict: Verdict | None = None
    reason: str = ""
    design: Design
    before: Side | None = None  # the fault as this trial found it; None in the first release's records
    run_ids: tuple[str, ...] = ()  # some of the runs that showed it then
    treated: Side = Side()
    holdout: Side = Side()
    coverage: float | None = None  # the share of runs since the cure that began in an agent holding the lease
    served_margin: float | None = None  # the smallest drop from the healthy baseline that is excluded
    success_margin: float | None = None
    score_margin: float | None = None
    failures_avoided: float | None = None  # against the holdout; negative if the cure caused more
    usd_avoided: float | None = None
    checked: tuple[str, ...] = ()  # what was looked at
    unchecked: tuple[str, ...] = ()  # and what could not be
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class CureSpec:
    """A cure with everything filled in, ready to apply."""

    cure: str
    params: Mapping[str, Any] = field(default_factory=dict)
    seconds: float | None = None  # None scales the lease to the traffic

    @property
    def kind(self) -> Cure:
        """The cure's record, with its traits."""
        return cure_named(self.cure)

    @property
    def description(self) -> str:
        """The cure in words."""
        return self.kind.describe(self.params)


@dataclass(frozen=True, slots=True, kw_only=True)
class AppliedCure:
    """One application of a cure: the supervisor's side of a lease."""

    id: str  # the lease's id
    incident_id: str
    cure: str
    params: Mapping[str, Any] = field(default_factory=dict)
    by: str = "reknit"
    holdout: float
    by_run: bool = False  # runs take sides, rather than sessions
    run_names: tuple[str, ...] = ()  # the only ones that it covers, if there are any
    started_at: Time
    deadline: Time  # for the verdict
    expires_at: Time
    seconds: float  # the length of one lease, and of each renewal
    renewals: int = 0
    charged: bool = True  # counts against the hourly budget
    judgement: Judgement
    earlier_trials: tuple[Judgement, ...] = ()  # as each stood when the cure went back on trial, oldest first
    verdict_at: Time | None = None
    ended_at: Time | None = None
    ended_because: str | None = None

    @property
    def kind(self) -> Cure:
        """The cure's record, with its traits."""
        return cure_named(self.cure)

    @property
    def description(self) -> str:
        """The cure in words."""
        return self.kind.describe(self.params)


@dataclass(frozen=True, slots=True, kw_only=True)
class Incident:
    """One fault of one target in one service, from its detection to its close."""

    id: str
    service: str
    environment: str
    failure: str
    target_kind: TargetKind
    target: str
    state: State
    summary: str  # what broke, in one sentence
    cure: str | None = None  # the latest that was applied
    verdict: Verdict | None = None  # the latest
    onset: Time  # when the fault seems to have begun
    opened_at: Time
    cured_at: Time | None = None
    verdict_at: Time | None = None
    paged_at: Time | None = None
    recovered_at: Time | None = None
    closed_at: Time | None = None
    limit: float
    healthy: float = 0.0  # the stream's share before the fault, where that was known
    threshold: float | None = None  # "too large", frozen for the incident's life
    confidence: float = 0.0
    before: Side = Side()  # fixed once a cure is applied; each trial has its own
    level: float | None = None  # the share of bad events lately, while no cure is in force
    run_ids: tuple[str, ...] = ()  # some of the runs that showed the fault
    trace_id: str  # holds the supervisor's own spans
    trace_url: str | None = None  # where SigNoz shows it
    diagnosis: Diagnosis | None = None
    changes: tuple[Change, ...] = ()  # to its service, from an hour before its onset to its close
    symptoms: tuple[str, ...] = ()
    proposal: CureSpec | None = None
    refusal: str | None = None  # why no cure, or no further cure, was applied
    taken_by: str | None = None  # the operator who reverted its cure, after which only a person acts
    relapses: int = 0
    treatments: tuple[AppliedCure, ...] = ()
    stages: tuple[Stage, ...] = ()

    @property
    def scope(self) -> Scope:
        """Its service and environment."""
        return Scope(self.service, self.environment)

    @property
    def in_force(self) -> tuple[AppliedCure, ...]:
        """Its cures that have not ended, oldest first."""
        return tuple(treatment for treatment in self.treatments if treatment.ended_at is None)

    def onset_before(self, time: float) -> float:
        """When the fault that was there at this time began: after a relapse, when it came back."""
        detections = [stage for stage in self.stages if stage.name == "detect" and stage.at <= time]
        if len(detections) < 2:
            return self.onset
        return float(detections[-1].evidence.get("onset", detections[-1].at))

    def before_cure(self, applied: AppliedCure | None) -> Side:
        """The fault as a cure's trial found it, or with no cure as the incident did."""
        return (applied.judgement.before if applied else None) or self.before


@dataclass(frozen=True, slots=True, kw_only=True)
class Message:
    """Something to send to the outside. It is stored with the change that caused it, and retried until delivered."""

    id: str  # the same on every retry, so that the receiver can ignore repeats
    kind: Literal["page", "notice", "resolve", "apply", "undo", "span"]
    incident_id: str | None = None
    body: Mapping[str, Any]
    attempts: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Action:
    """What a person did."""

    at: Time
    by: str
    action: str
    detail: str
    incident_id: str | None = None
