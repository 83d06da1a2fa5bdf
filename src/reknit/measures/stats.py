"""Sequential tests that stay valid however often they are looked at. docs/verdicts.md has the reasoning.

Every observation lies between 0 and 1, and comes from one unit.
"""

from dataclasses import dataclass, field
from math import lgamma, log, sqrt
from statistics import NormalDist
from typing import Final

_STAKES: Final = (0.2, 0.55, 0.9)
_BOLD_WEIGHTS: Final = (0.1, 0.3, 0.6)  # of the stakes, for a claim that is clear when it is true
_CENTRE_MEMORY: Final = 20  # treated units
_RESERVE: Final = 0.1  # of a bet's capital, paid in later so that a change after a bad start can still show


def fault_step(x: float, limit: float, healthy: float = 0.0) -> float:
    """A step of the CUSUM for a lasting fault. Its exponential has a mean of at most 1 up to the well share."""
    well = _well_share(limit, healthy)
    sick = min(2 * limit, (1 + limit) / 2)
    return log(x * sick / well + (1 - x) * (1 - sick) / (1 - well))


def recovery_step(x: float, limit: float, healthy: float = 0.0) -> float:
    """A step of the CUSUM for recovery. Its exponential has a mean of at most 1 from the limit upwards."""
    well = _well_share(limit, healthy)
    return log(x * well / limit + (1 - x) * (1 - well) / (1 - limit))


def _well_share(limit: float, healthy: float) -> float:
    """The share that a stream returns to: a third of its limit, or its own healthy share if that is more."""
    return max(limit / 3, min(healthy, 0.9 * limit))


@dataclass(slots=True)
class Cusum:
    """A cumulative sum that never falls below zero, for detecting a change."""

    score: float = 0.0
    since: float = 0.0  # when the score last left zero

    def add(self, step: float, now: float) -> None:
        """Add a step."""
        if self.score == 0:
            self.since = now
        self.score = max(0.0, self.score + step)


@dataclass(slots=True)
class Bet:
    """Capital won by betting that y has a positive mean. If it has not, capital reaches K with chance at most 1/K."""

    capital: list[float] = field(default_factory=lambda: [1 - _RESERVE] * len(_STAKES))
    count: int = 0

    def add(self, y: float) -> None:
        """Bet on one observation, which is never under -1."""
        self.count += 1
        paid_in = _RESERVE * 10 / ((self.count + 9) * (self.count + 10))  # these sum to the reserve
        self.capital = [
            min((held + paid_in) * (1 + stake * y), 1e12) for held, stake in zip(self.capital, _STAKES, strict=True)
        ]

    def under(self, x: float, limit: float) -> None:
        """Bet that the mean of x is under a limit."""
        limit = min(limit, 0.99)
        self.add((limit - x) / (1 - limit))

    def over(self, x: float, limit: float) -> None:
        """Bet that the mean of x is over a limit."""
        self.add((x - limit) / limit)

    @property
    def evidence(self) -> float:
        """The capital, which began at 1 with its reserve: an e-value against the mean being zero or less."""
        return sum(self.capital) / len(self.capital)

    @property
    def bold_evidence(self) -> float:
        """The capital of a gambler who favours high stakes. It is as valid, and shows a large effect sooner."""
        return sum(held * weight for held, weight in zip(self.capital, _BOLD_WEIGHTS, strict=True))


@dataclass(slots=True)
class Mean:
    """A running mean."""

    count: int = 0
    total: float = 0.0

    def add(self, x: float) -> None:
        """Add a value."""
        self.count += 1
        self.total += x

    @property
    def value(self) -> float | None:
        """The mean; None with no values."""
        return self.total / self.count if self.count else None

    def at_most(self, count: int) -> "Mean":
        """The same mean, with the weight of no more than so many values."""
        return Mean(count, self.total * count / self.count) if self.count > count else Mean(self.count, self.total)


@dataclass(slots=True)
class DifferenceBet:
    """A bet that one side is worse than the other. It is fair because sides are assigned at random.

    Observations are centred on the treated side's recent mean, which cannot bias the bet, and lets a good
    holdout unit speak as loudly as a bad one. It must be recent because a side may have fewer observations than its
    share, as where lost runs get no score: a change that strikes both sides would then count against the other.
    """

    bet: Bet = field(default_factory=Bet)
    treated: Mean = field(default_factory=Mean)
    holdout: Mean = field(default_factory=Mean)
    centre: float = 0.0

    def holdout_worse(self, x: float, held: bool, share: float) -> None:
        """Bet that x is higher in the holdout. `share` is the chance that this unit had of being held out."""
        centre = self._observe(x, held)
        if share:
            self.bet.add((x - centre) * (held - share) / max((1 - centre) * share, centre * (1 - share)))

    def treated_worse(self, x: float, held: bool, share: float, *, by: float) -> None:
        """Bet that x is higher on the treated side by more than `by`."""
        centre = self._observe(x, held)
        if share:
            excess = x - centre - (0 if held else by)
            self.bet.add(excess * (share - held) / max((1 - centre) * (1 - share), (centre + by) * share))

    def _observe(self, x: float, held: bool) -> float:
        centre = self.centre
        (self.holdout if held else self.treated).add(x)
        if not held:
            self.centre += (x - centre) / min(self.treated.count + 1, _CENTRE_MEMORY)
        return centre


def wilson(total: float, count: int, z: float = 1.96) -> tuple[float, float]:
    """An interval for a share; 95% by default."""
    if not count:
        return 0.0, 1.0
    share = total / count
    weight = z * z / count
    centre = (share + weight / 2) / (1 + weight)
    reach = z * sqrt(max(0.0, share * (1 - share)) / count + weight / (4 * count)) / (1 + weight)
    return max(0.0, centre - reach), min(1.0, centre + reach)


def confidence_over(total: float, count: int, limit: float) -> float:
    """How sure we are that the true share is over the limit, by the score test."""
    if not count or limit >= 1:
        return 0.0
    return NormalDist().cdf((total / count - limit) / sqrt(limit * (1 - limit) / count))


def log_fisher(bad: int, good: int, all_bad: int, all_good: int) -> float:
    """Fisher's exact test: the logarithm of the chance that at least so many of a group are bad, by luck alone."""
    if bad * all_good <= good * all_bad:
        return 0.0
    first = _log_choose(all_bad, bad) + _log_choose(all_good, good) - _log_choose(all_bad + all_good, bad + good)
    term = 1.0
    total = 1.0
    while bad < all_bad and good and term > 1e-6:
        term *= (all_bad - bad) * good / ((bad + 1) * (all_good - good + 1))
        total += term
        bad += 1
        good -= 1
    return first + log(total)


def _log_choose(n: int, k: int) -> float:
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)
