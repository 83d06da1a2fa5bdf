"""The durable record of a change that was tried on some of a service's traffic, and of what was measured."""

from dataclasses import dataclass
from typing import Final, Literal

from reknit.common.time import Time
from reknit.protocol.records import Scope

ChangeKind = Literal["model", "prompt", "knob", "release"]
RolloutVerdict = Literal["proved", "harmful", "no_gain", "inconclusive"]
RolloutState = Literal[
    "running",  # the two sides are being compared
    "holding",  # the change is proved, stays in force, and is still watched
    "ended",
]
DEFAULT_MARGIN: Final = 0.05


@dataclass(frozen=True, slots=True, kw_only=True)
class RolloutChange:
    """What the new side does differently."""

    kind: ChangeKind
    name: str = ""  # the old model, the prompt or the knob; a release has none
    value: bool | int | float | str  # the new model, the version, or the knob's value

    @property
    def description(self) -> str:
        """The change in words, such as `model gpt-4o → gpt-4o-mini`."""
        return f"release {self.value}" if self.kind == "release" else f"{self.kind} {self.name} → {self.value}"


@dataclass(frozen=True, slots=True, kw_only=True)
class OutcomeResult:
    """One outcome on both sides. The means are weighted so that both cover the same times."""

    name: str
    unit: Literal["share", "seconds", "usd"]  # a higher share is better, and a lower price
    new: float | None = None
    control: float | None = None
    new_count: int = 0  # sessions
    control_count: int = 0
    difference: float | None = None  # new minus control
    low: float | None = None  # its 95% interval, which allows for being looked at any time
    high: float | None = None
    finding: Literal["no_worse", "worse", "better"] | None = None  # what is shown, if anything is


@dataclass(frozen=True, slots=True, kw_only=True)
class RolloutPoint:
    """Each outcome's means so far, at one time: the new side's, and the control's."""

    at: Time
    share: float
    means: dict[str, tuple[float | None, float | None]]


@dataclass(frozen=True, slots=True, kw_only=True)
class RolloutEvent:
    """One entry of a rollout's history."""

    at: Time
    summary: str
    by: str = "reknit"


@dataclass(frozen=True, slots=True, kw_only=True)
class Rollout:
    """One change to one service, from its start to its end."""

    id: str  # also its lease's
    service: str
    environment: str
    change: RolloutChange
    margin: float  # how much worse the new side may be in any outcome
    goal: str | None = None  # `cost`, `time` or a score's name, in which it must also be better
    judge_share: float | None = None  # of both sides' runs, which `reknit.judge` is asked to score
    by: str

    state: RolloutState = "running"
    verdict: RolloutVerdict | None = None
    reason: str = ""  # the verdict in words, or what it waits for
    share: float  # of new sessions, that get the change
    randomised: bool = True  # false for a release, whose sides the deployer chose

    started_at: Time
    deadline: Time  # for the verdict; once it is proved, when the change lapses
    expires_at: Time  # of its lease, which is renewed for as long as a supervisor is watching
    verdict_at: Time | None = None
    ended_at: Time | None = None
    ended_because: str | None = None

    new_runs: int = 0  # that were compared
    control_runs: int = 0
    sessions_left: int | None = None  # about how many more it needs, if the change is no worse,
    seconds_left: float | None = None  # and how long those take at today's traffic
    outcomes: tuple[OutcomeResult, ...] = ()
    monthly_saving_usd: float | None = None  # at today's traffic; negative if the change costs more
    monthly_saving_low: float | None = None
    monthly_saving_high: float | None = None
    to_adopt: str | None = None  # the line of code to change, once it is proved
    checked: tuple[str, ...] = ()  # what was looked at,
    unchecked: tuple[str, ...] = ()  # and what could not be
    notes: tuple[str, ...] = ()
    points: tuple[RolloutPoint, ...] = ()  # oldest first; a list of rollouts leaves them out
    events: tuple[RolloutEvent, ...] = ()

    @property
    def scope(self) -> Scope:
        """Its service and environment."""
        return Scope(self.service, self.environment)
