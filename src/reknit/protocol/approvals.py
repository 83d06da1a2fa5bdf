"""What a run asks of a person, and what it asks of the supervisor about a violation."""

from dataclasses import dataclass, field
from typing import Any, Final, Literal

from reknit.common.time import Time
from reknit.protocol import names

Kind = Literal["call", "unknown_write", "no_compensation", "unknown_compensation"]
State = Literal["pending", "approved", "rejected", "expired", "withdrawn"]

# What approving means, and what rejecting does.
MEANINGS: Final[dict[Kind, tuple[str, str]]] = {
    "call": ("Make this one call, with these arguments.", "The run rolls back if it can, and else stops."),
    "unknown_write": ("The write did not happen, so it may be made.", "It happened, and is never repeated."),
    "no_compensation": ("Roll back, and leave this write standing.", "The run stops."),
    "unknown_compensation": ("The write is now undone: go on rolling back.", "The run stops."),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """What a run asks a person to approve or reject."""

    id: str  # the asker's choice, so that asking again is harmless
    kind: Kind = "call"
    service: str
    environment: str = names.DEFAULT_ENVIRONMENT
    run_id: str | None = None
    run_name: str | None = None
    trace_id: str | None = None
    session: str | None = None
    tool: str
    arguments: dict[str, Any] = field(default_factory=dict)
    explanation: str
    goal: str | None = None  # the plan's
    steps: tuple[str, ...] = ()  # the plan's, in words
    insight: str | None = None  # a model's words
    score: float | None = None
    timeout: float = 900.0  # seconds; 0 tells a person of a run that has not waited
    resumable: bool = False  # the run can stop waiting, and take the answer when it is resumed


@dataclass(frozen=True, slots=True, kw_only=True)
class Approval(Question):
    """A question as the supervisor keeps it, with its answer once it has one."""

    state: State = "pending"
    if_approved: str
    if_rejected: str
    asked_at: Time
    expires_at: Time
    decided_at: Time | None = None
    decided_by: str | None = None
    note: str | None = None
    result: str | None = None  # as JSON: what a write of unknown outcome gave, if the person found that it happened
    used_at: Time | None = None
    heard_at: Time | None = None  # when its agent last asked for the answer, to within a few seconds


@dataclass(frozen=True, slots=True, kw_only=True)
class ViolationContext:
    """What the supervisor knows that bears on a violation."""

    violations: int = 0  # by the other runs of the same trace
    investigator: bool = False  # one is configured
