"""From a rollout's counts to its verdict, its share and the time that it needs. docs/rollouts.md states these rules."""

from typing import Final

from reknit.common.figures import counted
from reknit.store.rollouts import RolloutVerdict
from reknit.supervisor.rollouts import wording
from reknit.supervisor.rollouts.counts import (
    COMMON_SCORE,
    EARLY_SCORE,
    GOAL_PRICES,
    LATER_SCORE,
    REFUSED,
    RolloutCounts,
)
from reknit.supervisor.rollouts.outcomes import GainTest, LossTest, MarginBets, PriceTest
from reknit.supervisor.trials.comparison import BY_SIGNS, WITH_SCORES
from reknit.supervisor.trials.verdict import PROOF

FIRST_SHARE: Final = 0.1
EVEN_SHARE: Final = 0.5
PROVED_SHARE: Final = 0.95

# For each share: the next, the treated units that every outcome needs first, and the drop that must look unlikely.
_STEPS: Final = {FIRST_SHARE: (0.25, 15, 0.2), 0.25: (EVEN_SHARE, 35, 0.15)}
_UNITS_TO_WIDEN: Final = {FIRST_SHARE: 140, 0.25: 50}  # that widening adds to a trial at an even split
HARMFUL: Final = 100  # the inverse of the chance of a false alarm in users served; each other outcome takes `PROOF`
_FEWEST: Final = 20  # units on each side, for an outcome to count as seen
_MOSTLY_APPLIED: Final = 0.9
_ENOUGH_RUNS: Final = 20  # to say that a change is not happening

RolloutFinding = tuple[RolloutVerdict | None, str]


def judge(counts: RolloutCounts, *, late: bool = False) -> RolloutFinding:
    """The verdict that the counts support, or else what is still missing. If it is `late`, time has run out."""
    if how := harm(counts):
        return "harmful", how
    applied = counts.applied
    if applied.count >= _ENOUGH_RUNS and applied.total < applied.count / 2 and REFUSED not in counts.reasons:
        return "inconclusive", f"The change is not happening: {wording.not_applied(counts)}."
    if doubt := _doubt(counts):
        return ("inconclusive", f"Time ran out: {doubt}.") if late else (None, f"So far, {doubt}.")
    gain = goal_test(counts)
    if gain is None or gain.is_better:
        return "proved", wording.proof(counts)
    is_seen = gain.difference.fewest >= _FEWEST and gain.difference.is_balanced
    if is_seen and (gain.is_no_better or late):
        return "no_gain", wording.no_gain(counts)
    missing = f"it is not shown to be better in {counts.goal}" if is_seen else f"too few runs show their {counts.goal}"
    if late:
        return "inconclusive", f"Time ran out: the new side is no worse, but {missing}."
    return None, f"So far, the new side is no worse, but {missing}."


def harm(counts: RolloutCounts) -> str | None:
    """How the change has left users worse off, if it is shown to have."""
    harmed = harmed_outcome(counts)
    return wording.harm(counts, *harmed) if harmed else None


def harmed_outcome(counts: RolloutCounts) -> tuple[str, MarginBets] | None:
    """The outcome in which the treated side is shown to be worse, with the bets that show it."""
    for name, test in sorted(counts.tests.items(), key=lambda item: item[0] == WITH_SCORES):
        evidence = HARMFUL if name in (BY_SIGNS, WITH_SCORES) else PROOF
        if counts.may_show_harm(name) and (bets := test.harmed(evidence, holding=counts.holding)):
            return name, bets
    return None


def goal_test(counts: RolloutCounts) -> GainTest | PriceTest | None:
    """The test of the rollout's goal, if it has one."""
    if counts.goal is None:
        return None
    return counts.price_tests[GOAL_PRICES[counts.goal]] if counts.goal in GOAL_PRICES else counts.score_gain


def next_share(counts: RolloutCounts, share: float) -> float:
    """The share to treat from now on. It depends on earlier units alone, so changing it biases no test."""
    if share not in _STEPS or counts.is_paused or counts.awaits_judge:
        return share
    wider, units, drop = _STEPS[share]
    tests = counts.required_tests().values()
    return wider if all(_looks_well(test, units, drop, counts.margin) for test in tests) else share


def units_left(counts: RolloutCounts, share: float) -> int:
    """About how many more units it takes to show that every outcome is no worse, if it is."""
    tests = [(test, _expected_frequency(counts, name)) for name, test in counts.required_tests().items()]
    if counts.awaits_judge:
        tests.append((LossTest(), counts.judge_share or 1.0))
    for name, frequency in counts.known_scores.items():
        if name not in counts.tests and frequency >= COMMON_SCORE and counts.scored_units * frequency < _FEWEST:
            tests.append((LossTest(), frequency))  # it is still to come
    most = 0.0
    for test, expected in tests:
        seen = test.difference.count
        frequency = seen / counts.units if seen >= _FEWEST and counts.units else expected
        needed = max(bets.units_left(counts.margin) for bets in test.bets)
        if needed:
            most = max(most, (needed + _UNITS_TO_WIDEN.get(share, 0)) / frequency)
    return round(most)


def _expected_frequency(counts: RolloutCounts, name: str) -> float:
    """The share of units that should show an outcome."""
    score = name.removeprefix(LATER_SCORE)
    if score.startswith("\n") or not score:
        return 1.0
    if counts.judge_share and score == counts.judge_score:
        return counts.judge_share
    return counts.known_scores.get(score, counts.scored_share)


def _looks_well(test: LossTest, units: int, drop: float, margin: float) -> bool:
    difference = test.difference
    if difference.fewest < units:
        return False
    upper = difference.value + difference.standard_error(0.0)
    return upper < max(drop, 2 * margin) and difference.value < max(drop / 2, margin)


def _doubt(counts: RolloutCounts) -> str | None:
    """What stands between the counts and `no worse`."""
    if counts.is_paused:
        return f"{wording.pause(counts)}, and such runs prove nothing"
    if not counts.units:
        return "no run that uses what is changed has been counted"
    if counts.awaits_judge:
        return "the judge has scored no run"
    for name, test in counts.required_tests().items():
        outcome = wording.outcome_name(name)
        difference = test.difference
        if not difference.is_balanced:
            seen = counted(difference.treated.count, "session")
            return f"{outcome} was seen in {seen} of the new side, where {difference.expected_treated:.0f} were due"
        if difference.fewest < _FEWEST:
            return f"{outcome} has been seen in too few sessions"
        if not test.is_no_worse(counts.margin):
            return f"{outcome} is not shown to be within {wording.points(counts.margin)} of the control's"
    for name, test in counts.tests.items():
        is_worse = test.difference.fewest >= _FEWEST and test.difference.value > counts.margin
        if is_worse and not name.startswith(EARLY_SCORE):
            return f"{wording.outcome_name(name)} looks worse by {wording.points(test.difference.value)}"
    if counts.applied.total < _MOSTLY_APPLIED * counts.applied.count:
        return wording.not_applied(counts)
    if counts.unplaced_runs > counts.margin / 2 * counts.new_runs:
        return f"{counted(counts.unplaced_runs, 'run')} hung before they gave their release, and may be the canary's"
    return None
