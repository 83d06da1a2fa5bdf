"""What a rollout has found, in sentences."""

from collections.abc import Iterator
from typing import Final

from reknit.common.figures import counted, dollars, elapsed, percent, rough_dollars
from reknit.supervisor.detection.runs import SUCCESS
from reknit.supervisor.rollouts.counts import (
    EARLY_SCORE,
    EMPTY_RESULTS,
    GOAL_PRICES,
    LATER_RUNS,
    LATER_SCORE,
    UNSCORED,
    RolloutCounts,
)
from reknit.supervisor.rollouts.outcomes import MarginBets
from reknit.supervisor.trials.comparison import BY_SIGNS, SERVED, WITH_SCORES, PriceName
from reknit.supervisor.trials.wording import commonest_reasons

NOT_GRADED: Final = (
    "Answers were not graded: with no scores, a wrong answer that is well formed cannot be seen. "
    "To grade a sample of both sides, call reknit.judge in the agent, and start the rollout with --judge 0.2."
)
NOT_RANDOMISED: Final = (
    "Reknit did not randomise this comparison: the deployer chose the canary's traffic, "
    "so a difference may come from who was sent there."
)

_NAMES: Final = {
    BY_SIGNS: SERVED,
    WITH_SCORES: f"{SERVED}, with low scores counted",
    SUCCESS: "run success",
    EMPTY_RESULTS: "tools finding something",
    LATER_RUNS: f"{SERVED} later in a session",
    UNSCORED: "getting a score",
}
_DEARER: Final = 1.25  # times the control's price, from which a verdict states it
_MONTH: Final = 30 * 86400


def outcome_name(name: str) -> str:
    """What an outcome is called."""
    if name.startswith(LATER_SCORE):
        return f"the score {name.removeprefix(LATER_SCORE)} later in a session"
    return _NAMES.get(name, f"the score {name.removeprefix(EARLY_SCORE)}")


def points(share: float) -> str:
    """A difference between two shares, such as `5 points`."""
    figure = f"{100 * share:.1f}".removesuffix(".0")
    return "1 point" if figure == "1" else f"{figure} points"


def harm(counts: RolloutCounts, name: str, bets: MarginBets) -> str:
    """That the new side is worse in one outcome."""
    new = bets.difference.treated
    control = bets.difference.holdout
    sentences = [
        f"The new side is worse in {outcome_name(name)}: {percent(1 - (new.value or 0))} in "
        f"{counted(new.count, 'session')}, against {percent(1 - (control.value or 0))} in {control.count:,}."
    ]
    if counts.holding:
        sentences = [f"Since it was proved, the new side has become worse in {outcome_name(name)}."]
    elif name == BY_SIGNS:
        sentences.append(commonest_reasons(counts).strip())
    elif name == WITH_SCORES:
        worst = max(counts.scores(), key=lambda score: counts.tests[score].difference.value, default=None)
        if worst and (drop := counts.tests[worst].difference.value) > 0:
            sentences.append(f"The score {worst} is {points(drop)} lower.")
    return " ".join(filter(None, [*sentences, *_caveats(counts, graded=True)]))


def proof(counts: RolloutCounts) -> str:
    """That the new side is no worse, with what it gains or costs, and what could not be seen."""
    sentences = [f"{_no_worse(counts)}."]
    for goal, name in GOAL_PRICES.items():
        difference = counts.price_tests[name].difference
        is_dearer = difference.fewest and (difference.treated.value or 0) > _DEARER * (difference.holdout.value or 0)
        if goal == counts.goal or is_dearer:
            sentences.append(_price(counts, name))
    if counts.goal and counts.goal not in GOAL_PRICES:
        sentences.append(f"The score {counts.goal} is {points(-counts.score_gain.difference.value)} higher.")
    saving = monthly_saving(counts)
    if saving and saving[1] > 0:
        sentences.append(f"That saves about {rough_dollars(saving[0])} a month at today's traffic.")
    elif saving and saving[2] < 0:
        sentences.append(f"That costs about {rough_dollars(-saving[0])} more a month at today's traffic.")
    return " ".join([*sentences, *_caveats(counts, graded=bool(counts.required_scores()))])


def no_gain(counts: RolloutCounts) -> str:
    """That the new side is no worse, and no better in the goal."""
    sentences = [f"{_no_worse(counts)}, but it is not shown to be better in {counts.goal}."]
    if counts.goal in GOAL_PRICES:
        sentences.append(_price(counts, GOAL_PRICES[counts.goal]))
    return " ".join([*sentences, *_caveats(counts, graded=bool(counts.required_scores()))])


def pause(counts: RolloutCounts) -> str:
    """Why units prove nothing for now."""
    if counts.pauses.has_cure_on_trial:
        return "a cure is on trial"
    if counts.pauses.is_losing_runs:
        return "many runs on both sides are never seen to end"
    return "an incident has hurt the control too"


def not_applied(counts: RolloutCounts) -> str:
    """That treated runs have gone without the change."""
    applied = counts.applied
    why = {
        "model": "the others' calls did not fit the new model, or the old one answered them",
        "prompt": "the code of the others lacks that version, or uses it already",
    }.get(counts.change.kind, "the code of the others has that value already, or wants another type")
    return f"only {applied.total:.0f} of {counted(applied.count, 'run')} on the new side had it in full; {why}"


def monthly_saving(counts: RolloutCounts) -> tuple[float, float, float] | None:
    """The saving in a month if every run had the change, with its interval. None unless both sides' costs show."""
    test = counts.price_tests["usd"]
    difference = test.difference
    runs = counts.traffic.per_second * (counts.concerned.value or 0.0) * _MONTH
    if difference.fewest < 5 or not difference.is_balanced or not runs:
        return None
    low, high = difference.interval(test.usual)
    return -difference.value * runs, -high * runs, -low * runs


def _no_worse(counts: RolloutCounts) -> str:
    runs = counted(counts.new_runs + counts.control_runs, "run")
    return f"In {runs}, the new side is shown to be within {points(counts.margin)} of the control, or better"


def _price(counts: RolloutCounts, name: PriceName) -> str:
    difference = counts.price_tests[name].difference
    new = difference.treated.value or 0.0
    control = difference.holdout.value or 0.0
    if name == "usd":
        return f"A run costs {dollars(new)}, against {dollars(control)}."
    return f"A run takes {elapsed(new)}, against {elapsed(control)}."


def _caveats(counts: RolloutCounts, *, graded: bool) -> Iterator[str]:
    if not counts.guarded:
        yield NOT_RANDOMISED
    if not graded:
        yield NOT_GRADED
