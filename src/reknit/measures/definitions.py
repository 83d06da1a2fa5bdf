"""What a failure mode measures: a share of bad events against a limit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from reknit.measures.predicates import NEVER, Not, Predicate, Test, all_of, any_of
from reknit.protocol import names
from reknit.protocol.leases import TargetKind

Topic = Literal["fleet", "spending", "calls"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Size:
    """A number whose excess makes an event bad."""

    key: str
    setting: str  # the configuration key that fixes the threshold; without it, it is learned
    backstop: float  # a wide threshold for SigNoz's alert rules, which cannot learn one
    in_words: Callable[[float], str]  # a threshold with its unit
    slack: float = 0.0  # a learned threshold is at least this far above the healthy 99th percentile


@dataclass(frozen=True, slots=True, kw_only=True)
class Measure:
    """A share of bad events against a limit, for each target of one kind, with the traits of its failure mode."""

    failure: str
    target_kind: TargetKind
    target_key: str | None  # the attribute that names the target; None is the whole service
    signal: Literal["traces", "logs"] = "traces"
    event: Predicate  # the denominator
    always_bad: Predicate = NEVER
    size: Size | None = None
    threshold: float | None = None  # of the size, once configured or learned
    stopped: Predicate = NEVER  # the guard ended the waste, but nobody was served
    cancelled: Predicate = NEVER  # the caller gave up, so the size is only the least that it would have been
    hung: Predicate = NEVER  # a cancelled run, which is a bad event too if it had outlasted most healthy ones
    limit: float
    noun: str  # completes "40% of ..."
    usual_cures: tuple[str, ...] = ()

    is_root_cause: bool = False  # it comes from outside the agent, so no other failure explains it
    is_outcome: bool = False  # it is how runs end, so a cure in force may have caused it
    is_waste: bool = False  # more workers would only spend more
    is_absence: bool = False  # the fault is that no events come, and each that does is a sign of recovery
    is_relative: bool = False  # any share may be healthy, so the limit is on the events that are usually good
    topic: Topic = "fleet"  # the dashboard that shows it

    @property
    def id(self) -> str:
        """Its failure mode and kind of target, such as `slow_calls/tool`."""
        return f"{self.failure}/{self.target_kind}"

    @property
    def bad(self) -> Predicate:
        """The numerator, among events."""
        if self.size is None or self.threshold is None:
            return self.always_bad
        return any_of(Test(self.size.key, ">", self.threshold), self.always_bad)

    def limit_above(self, healthy: float) -> float:
        """The limit for a target with this healthy share. A relative 30% above 50% is 65%."""
        return healthy + self.limit * (1 - healthy) if self.is_relative else self.limit

    def at(self, threshold: float | None) -> "Measure":
        """The same measure with this threshold."""
        return replace(self, threshold=threshold)


def live(*conditions: Predicate) -> Predicate:
    """A predicate for production's events only: a rewind's fork counts in no measure."""
    return all_of(*conditions, Not(Test(names.FORK_OF, "exists")))


def live_spans(kind: str, *conditions: Predicate) -> Predicate:
    """Production's spans of one kind."""
    return live(Test(names.KIND, "=", kind), *conditions)
