"""When a count of passes means something. docs/rewind.md has the reasoning."""

from math import comb
from typing import Final

MIN_PASS_RATE: Final = 0.8  # the share of trials that a change passes, to put the blame on a step
MAX_P_VALUE: Final = 0.01  # the most that luck may explain of its lead
MIN_FIX_TRIALS: Final = 10  # the fewest trials of a fix, which passes every one
_FUTILITY: Final = 0.05


def is_futile(passed: int, trials: int) -> bool:
    """Whether a change that is reliable would hardly ever do this badly."""
    return (
        sum(comb(trials, k) * MIN_PASS_RATE**k * (1 - MIN_PASS_RATE) ** (trials - k) for k in range(passed + 1))
        < _FUTILITY
    )


def p_value(passed: int, trials: int, control_passed: int, control_trials: int) -> float:
    """The chance of doing this much better than the control if the change does nothing: Fisher's exact test."""
    passes = passed + control_passed
    ways = sum(comb(trials, k) * comb(control_trials, passes - k) for k in range(passed, min(trials, passes) + 1))
    return ways / comb(trials + control_trials, passes)
