"""Judge one call against a plan. The guard, the HTTP check and the replay of recorded runs all use these rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, Final, Literal, NamedTuple, cast

from reknit.guard.plans.conditions import Unevaluable
from reknit.guard.plans.spec import Allowance, PlanSpec, Thresholds

Rule = Literal["unplanned_tool", "over_limit", "wrong_target", "wrong_order", "unevaluable"]
Action = Literal["continue", "ask", "roll_back", "stop"]

WEIGHTS: Final[Mapping[Rule, float]] = {
    "wrong_order": 0.3,
    "over_limit": 0.5,
    "unplanned_tool": 0.6,
    "wrong_target": 0.6,
    "unevaluable": 0.6,
}
EARLIER: Final = 0.3  # the weight of each earlier violation
_ROUNDING: Final = 1e-9
_NOTHING: Final[Mapping[str, float]] = {}


class BrokenRule(NamedTuple):
    """One way in which a call departs from its plan."""

    rule: Rule
    clause: str  # in words; it quotes the plan, and never an argument


class Assessment(NamedTuple):
    """How a call stands against its plan. It is within the plan if nothing is `broken`."""

    step: str | None  # the one that the call uses up, if it is made
    adds: Mapping[str, float]
    broken: Sequence[BrokenRule]


FREE: Final = Assessment(None, _NOTHING, ())


@dataclass(slots=True)
class Progress:
    """How much of its plan a run has used."""

    used: dict[str, int] = field(default_factory=dict)  # by step, calls under way and of unknown outcome included
    done: dict[str, int] = field(default_factory=dict)  # those known to have succeeded
    totals: dict[str, float] = field(default_factory=dict)
    violations: int = 0

    def use(self, step: str | None, adds: Mapping[str, float], times: int = 1) -> None:
        """Count a call against its step and the totals. -1 times gives it back."""
        if step is not None:
            self.used[step] = self.used.get(step, 0) + times
            for total, amount in adds.items():
                self.totals[total] = self.totals.get(total, 0.0) + times * amount

    def succeed(self, step: str | None, times: int = 1) -> None:
        """Count a step's call as having succeeded. -1 times takes that back."""
        if step is not None:
            self.done[step] = self.done.get(step, 0) + times


def is_free(plan: PlanSpec, tool: str, read_only: bool) -> bool:
    """Whether the plan lets a tool be called with no step."""
    return read_only and tool not in plan.allowances and (plan.reads is None or tool in plan.reads)


def assess(plan: PlanSpec, progress: Progress, tool: str, arguments: Mapping[str, Any], read_only: bool) -> Assessment:
    """Assess a call against the first of its tool's steps that allows it, or else the one that comes nearest."""
    allowances = plan.allowances.get(tool)
    if allowances is None:
        if is_free(plan, tool, read_only):
            return FREE
        return Assessment(None, _NOTHING, (BrokenRule("unplanned_tool", "no step uses that tool"),))
    misses = []
    for allowance in allowances:
        assessment = _against(plan, allowance, progress, arguments)
        if not assessment.broken:
            return assessment
        misses.append(assessment)
    return min(misses, key=lambda miss: score(miss.broken, 0))


def _against(plan: PlanSpec, step: Allowance, progress: Progress, arguments: Mapping[str, Any]) -> Assessment:
    faults: list[tuple[Rule, str]] = []
    adds: dict[str, float] = {}
    if progress.used.get(step.name, 0) >= step.times:
        allowed = {0: "allows no call", 1: "allows one call, which is used"}.get(int(step.times))
        faults.append(("over_limit", allowed or f"allows {step.times} calls, which are used"))
    for name in step.after:
        if not progress.done.get(name):
            faults.append(("wrong_order", f"must wait until {name} has succeeded"))
            break
    for name in step.before:
        if progress.used.get(name):
            faults.append(("wrong_order", f"must come before {name}"))
            break
    for condition in step.require:
        try:
            if not condition.holds(arguments):
                faults.append(("over_limit" if condition.is_limit else "wrong_target", f"requires {condition.source}"))
        except Unevaluable as why:
            faults.append(("unevaluable", f"requires {condition.source}, which cannot be evaluated ({why})"))
    for total, expression in step.adds:
        try:
            adds[total] = expression.amount(arguments)
        except Unevaluable as why:
            faults.append(("unevaluable", f"adds {expression.source} to {total}, which cannot be evaluated ({why})"))
            continue
        if progress.totals.get(total, 0.0) + adds[total] > plan.totals[total] + _ROUNDING:
            faults.append(("over_limit", f"would take the total of {total} past {plan.totals[total]:,}"))
    if not faults:
        return Assessment(step.name, adds, ())
    where = f"step {step.number} ({step.name})"
    return Assessment(step.name, adds, [BrokenRule(rule, f"{where} {clause}") for rule, clause in faults])


def score(broken: Sequence[BrokenRule], earlier: int) -> float:
    """How grave a violation is, from 0 to 1.

    Each kind of rule broken, and each earlier violation, takes its weight's share of the way that is left to 1.
    """
    if not broken:
        return 0.0
    return round(1 - prod(1 - WEIGHTS[rule] for rule in {one.rule for one in broken}) * (1 - EARLIER) ** earlier, 3)


def respond(
    plan: PlanSpec, broken: Sequence[BrokenRule], score: float, *, can_ask: bool, can_roll_back: bool
) -> Action:
    """The response to a violation. One that is not to be had gives way to the next stronger one."""
    thresholds = cast(Thresholds, plan.thresholds)
    if all(one.rule != "unevaluable" for one in broken):
        if score < thresholds.ask:
            return "continue"
        if score < thresholds.roll_back and can_ask:
            return "ask"
    return "roll_back" if score < thresholds.stop and can_roll_back else "stop"


def explain(plan: PlanSpec, tool: str, broken: Sequence[BrokenRule]) -> str:
    """A violation in one sentence, which quotes no argument."""
    return f'The plan "{plan.goal}" does not allow this call of {tool}: {"; ".join(one.clause for one in broken)}.'


def explain_without_text(tool: str) -> str:
    """A violation in a sentence that quotes nothing of the plan either."""
    return f"The plan does not allow this call of {tool}. Without capture_content, the plan's words stay in the agent."
