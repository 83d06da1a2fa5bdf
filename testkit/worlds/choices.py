"""A world as a set of independent choices, drawn from a seed."""

from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from typing import Any, Literal, TypeVar

from testkit.worlds.effects import EFFECTS, Effect
from testkit.worlds.faults import CHEAP_MODEL, FAULTS, SPARE_MODEL, Fault, cure_entry

T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class Choices:
    """All that tells one world from another. The defaults make a plain one, to vary by hand."""

    seed: int = 0
    rate: float = 5  # runs a second
    long_runs: bool = False
    sessions: Literal["new", "pool", "heavy tenant"] = "new"
    pool_size: int = 12
    session_runs: int = 1  # in each new session
    on_error: Literal["raises", "retries", "apologises", "is cancelled"] = "raises"
    has_deadline: bool = False  # the caller cancels a run that takes too long
    healthy_errors: float = 0.01  # the share of calls that fail with no fault
    healthy_empty: float = 0.0  # the share of searches that rightly find nothing
    early_leavers: float = 0.0  # the share of users who leave before any answer could come
    scores: Literal["none", "late", "sampled", "every run"] = "none"
    fault_name: str = "model errors"
    fault_share: float = 0.5  # of calls
    fault_runs: float | None = None  # how many runs' time it lasts; None is for good
    cure: str = "switch_model"
    effect_name: str = "works"
    harm_share: float = 1.0  # of users, for a cure that harms some at random
    variant: int = 0  # picks among the effect's replies or results
    event: Literal["none", "reload", "restart", "crash", "deploy", "second fault"] = "none"
    event_runs: float = 30  # how many runs' time after the fault it comes

    @property
    def fault(self) -> Fault:
        """The fault's record."""
        return FAULTS[self.fault_name]

    @property
    def effect(self) -> Effect:
        """The record of what the cure really does."""
        return EFFECTS[self.effect_name]

    @property
    def run_seconds(self) -> float:
        """A healthy run's usual length. Twenty long runs overlap, unless that would make each over two minutes."""
        return min(120, max(3, 20 / self.rate)) if self.long_runs else 0.5

    @property
    def deadline(self) -> float | None:
        """The seconds after which the caller cancels a run."""
        return 10 * self.run_seconds if self.has_deadline or self.on_error == "is cancelled" else None

    @property
    def client_timeout(self) -> float:
        """The seconds after which the agent gives up on a call that hangs."""
        return 15 * self.run_seconds

    @property
    def score_delay(self) -> float:
        """The usual seconds from a run's end to its score."""
        return min(300, max(5, 40 / self.rate)) if self.scores == "late" else 0

    @property
    def backup_model(self) -> str:
        """The model that `switch_model` names: a cheap one against cost, if the cure is to have that to offer."""
        saves = not self.effect.more_steps and (self.effect.ends_fault or self.effect.ignored)
        return CHEAP_MODEL if self.fault.price == "usd" and saves else SPARE_MODEL

    def config(self) -> dict[str, Any]:
        """The supervisor's configuration: live, with one cure listed, and every limit at its default or learned."""
        cures = [cure_entry(self.cure, self.backup_model)]
        return {"policy": {"mode": "live"}, "failures": {mode: {"cures": cures} for mode in self.fault.modes}}


def draw(seed: int) -> Choices:
    """The world of this seed.

    The choices are independent, with two exceptions: a service whose fault is wrong answers has scores, and a dead
    process is a total fault.
    """

    def pick(name: str, weights: Mapping[T, float]) -> T:
        # A stream for each choice, so that a new option changes no other choice of any seed.
        return Random(f"{seed} {name}").choices(list(weights), list(weights.values()))[0]

    def one_of(name: str, *options: Any) -> Any:
        return pick(name, dict.fromkeys(options, 1))

    fault_name = pick("fault", {name: fault.weight for name, fault in FAULTS.items()})
    fault = FAULTS[fault_name]
    unscored = 0 if "quality_drop" in fault.modes else 3
    return Choices(
        seed=seed,
        rate=pick("rate", {1 / 60: 1, 1 / 30: 1, 0.2: 2, 1: 2, 5: 3, 20: 1}),
        long_runs=pick("length", {False: 2, True: 1}),
        sessions=pick("sessions", {"new": 2, "pool": 1, "heavy tenant": 1}),
        pool_size=one_of("pool", 4, 12, 50),
        session_runs=1 + seed % 2,
        on_error=one_of("on error", "raises", "retries", "apologises", "is cancelled"),
        has_deadline=one_of("deadline", False, True),
        healthy_errors=one_of("errors", 0.0, 0.01, 0.03),
        healthy_empty=one_of("empty", 0.0, 0.1),
        early_leavers=pick("leavers", {0.0: 2, 0.03: 1}),
        scores=pick("scores", {"none": unscored, "late": 1, "sampled": 1, "every run": 1}),
        fault_name=fault_name,
        fault_share=1.0 if fault.strikes == "process" else pick("share", {0.5: 2, 1.0: 1}),
        fault_runs=pick("lasts", {None: 12, 20: 1, 40: 1, 80: 1}),
        cure=one_of("cure", *fault.cures),
        effect_name=pick("effect", {name: effect.weight for name, effect in EFFECTS.items()}),
        harm_share=pick("harm", {0.3: 1, 0.5: 1, 0.75: 2, 1.0: 2}),
        variant=one_of("variant", *range(60)),
        event=pick("event", {"none": 5, "reload": 1, "restart": 0.5, "crash": 0.5, "deploy": 1, "second fault": 1}),
        event_runs=one_of("event time", 10, 25, 40, 60),
    )
