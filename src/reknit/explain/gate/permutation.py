"""A permutation test of whether one sample's values are larger than another's."""

from collections import Counter
from collections.abc import Sequence
from math import inf, lgamma, log, sqrt
from random import Random
from statistics import fmean
from typing import Final

_EXTREMES: Final = 200  # values that are shuffled one by one; the sum of any others is near enough to normal
_ENOUGH: Final = 20  # shuffles as extreme as the sample, after which the chance is known well enough


def chance_of_sum(sample: Sequence[float], other: Sequence[float], level: float) -> float:
    """How often a random split of all the values gives the sample's side as large a sum: a one-sided p-value.

    It assumes no distribution. Shuffling stops once the chance is clearly over `level`, or clearly under it (Besag and
    Clifford's rule). The same values give the same result, in any order.
    """
    pooled = sorted([*sample, *other])
    if pooled[0] == pooled[-1]:
        return 1.0
    centre = fmean(pooled)
    pooled.sort(key=lambda value: -abs(value - centre))
    extremes = pooled[:_EXTREMES]
    rest = pooled[_EXTREMES:]
    mean = fmean(rest) if rest else 0.0
    variance = fmean((value - mean) ** 2 for value in rest) if rest else 0.0
    observed = sum(sample) * (1 - 1e-9)  # a sum of the same values in another order is no smaller
    random = Random(0)
    size = len(sample)
    shuffles = int(_ENOUGH / level)
    as_large = 0
    for shuffle in range(1, shuffles + 1):
        places = random.sample(range(len(pooled)), len(extremes))
        drawn = [value for value, place in zip(extremes, places, strict=True) if place < size]
        more = size - len(drawn)
        spread = sqrt(variance * more * (len(rest) - more) / max(1, len(rest) - 1))
        as_large += sum(drawn) + random.gauss(more * mean, spread) >= observed
        if as_large == _ENOUGH:
            return as_large / shuffle
    return (as_large + 1) / (shuffles + 1)


def as_ranks(sample: Sequence[float], other: Sequence[float]) -> tuple[list[float], list[float]]:
    """Both samples with each value's rank among them all in its place. Equal values share one."""
    ranks = {}
    below = 0
    for value, count in sorted(Counter([*sample, *other]).items()):
        ranks[value] = below + (count + 1) / 2
        below += count
    return [ranks[value] for value in sample], [ranks[value] for value in other]


def can_tell(size: int, other_size: int, level: float) -> bool:
    """Whether samples of these sizes could differ clearly beyond chance, if every value of one were the larger."""
    splits = lgamma(size + other_size + 1) - lgamma(size + 1) - lgamma(other_size + 1) if size and other_size else -inf
    return splits >= log(2 / level)
