"""When a count of passes means something. docs/rewind.md has the reasoning."""

from math import comb
from typing import Final

RELIABLE: Final = 0.8  # the share of trials that a change passes, to put the blame on a step
LUCK: Final = 0.01  # the most that luck may explain of its lead
CLEAN: Final = 10  # the fewest trials of a fix, which passes every one
_HOPE: Final = 0.05


def hopeless(passed: int, trials: int) -> bool:
    """Whether a change that is reliable would hardly ever do this badly."""
    return sum(comb(trials, k) * RELIABLE**k * (1 - RELIABLE) ** (trials - k) for k in range(passed + 1)) < _HOPE


def by_luck(passed: int, trials: int, control_passed: int, control_trials: int) -> float:
    """The chance of doing this much better than the control if the change does nothing: Fisher's exact test."""
    passes = passed + control_passed
    ways = sum(comb(trials, k) * comb(control_trials, passes - k) for k in range(passed, min(trials, passes) + 1))
    return ways / comb(trials + control_trials, passes)
