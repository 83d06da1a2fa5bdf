"""The difference between two randomised sides whose shares change over time. docs/rollouts.md has the reasoning."""

from dataclasses import dataclass, field
from math import log, sqrt
from typing import Final

from reknit.measures.stats import Mean

_MOST_AT_STAKE: Final = 0.8  # of a bet's capital, on one unit
_PRIOR_UNITS: Final = 10  # for which a guess at the spread counts
_TIGHTEST_AT: Final = 40  # units, about where the interval is narrowest for its level
_ERROR: Final = 0.05  # the chance that the interval ever misses
_HEAVY_TIMES: Final = 3  # the other runs that a run's unit has on average
_UNBALANCED: Final = 4.0  # standard deviations


@dataclass(slots=True)
class WeightedMean:
    """A running weighted mean, with the sums that its standard error needs."""

    count: int = 0
    weight: float = 0.0
    total: float = 0.0
    squared_weight: float = 0.0
    squared_weight_total: float = 0.0
    squared_weight_squares: float = 0.0

    def add(self, x: float, weight: float) -> None:
        """Add a value."""
        squared = weight * weight
        self.count += 1
        self.weight += weight
        self.total += weight * x
        self.squared_weight += squared
        self.squared_weight_total += squared * x
        self.squared_weight_squares += squared * x * x

    @property
    def value(self) -> float | None:
        """The mean; None with no values."""
        return self.total / self.weight if self.count else None

    @property
    def squares(self) -> float:
        """The sum of the values' weighted distances from the mean, each squared."""
        mean = self.total / self.weight
        squares = self.squared_weight_squares - 2 * mean * self.squared_weight_total + mean**2 * self.squared_weight
        return max(0.0, squares)

    def variance(self, surprise: float) -> float:
        """The mean's variance, had one more value been `surprise` away. Equal values so far promise no more."""
        return (self.squares + surprise**2 * self.squared_weight / self.count) / self.weight**2


@dataclass(slots=True)
class Difference:
    """The treated side's mean minus the holdout's.

    A unit is weighted by its chance of having been on the other side. Both means then give each hour the same
    weight, so a share that widens at a bad hour does not pass for an effect.
    """

    treated: WeightedMean = field(default_factory=WeightedMean)
    holdout: WeightedMean = field(default_factory=WeightedMean)
    expected_treated: float = 0.0  # units, by the shares
    split_variance: float = 0.0  # of that number

    def add(self, x: float, held: bool, holdout: float, runs: int = 1) -> None:
        """Add a unit that had this chance of being held out, and that counts for so many runs."""
        share = 1 - holdout
        self.expected_treated += share
        self.split_variance += share * holdout
        if held:
            self.holdout.add(x, runs * share)
        else:
            self.treated.add(x, runs * holdout)

    @property
    def count(self) -> int:
        """The units of both sides."""
        return self.treated.count + self.holdout.count

    @property
    def fewest(self) -> int:
        """The units of the smaller side."""
        return min(self.treated.count, self.holdout.count)

    @property
    def value(self) -> float:
        """The difference; 0 while a side has no unit."""
        if not (self.treated.count and self.holdout.count):
            return 0.0
        return self.treated.total / self.treated.weight - self.holdout.total / self.holdout.weight

    @property
    def is_balanced(self) -> bool:
        """Whether each side has about as many units as it was assigned. If not, some of one side's are missing."""
        return abs(self.treated.count - self.expected_treated) <= _UNBALANCED * sqrt(self.split_variance)

    def standard_error(self, surprise: float) -> float:
        """The difference's standard error. Both sides must have a unit."""
        return sqrt(self.treated.variance(surprise) + self.holdout.variance(surprise))

    def interval(self, surprise: float) -> tuple[float, float]:
        """An approximate 95% interval that may be looked at any time: Robbins's normal mixture."""
        units = self.treated.count * self.holdout.count / self.count
        z = sqrt((1 + _TIGHTEST_AT / units) * log((1 + units / _TIGHTEST_AT) / _ERROR**2))
        reach = z * self.standard_error(surprise)
        return self.value - reach, self.value + reach


@dataclass(slots=True)
class BoundedDifference(Difference):
    """A difference in values between 0 and 1, which can be bet on."""

    level: Mean = field(default_factory=lambda: Mean(2, 0.5))  # of both sides, and of the time before, by run
    pooled: WeightedMean = field(default_factory=WeightedMean)  # both sides, by run

    def observe(self, x: float, held: bool, holdout: float, runs: int = 1) -> None:
        """Add a unit. Place its bets first, since a stake must not depend on the unit's own value."""
        level = self.level
        self.pooled.add(x, runs)
        level.count += runs
        level.total += runs * x
        self.add(x, held, holdout, runs)

    @property
    def mean(self) -> float:
        """The best guess at either side's mean."""
        return self.level.total / self.level.count

    @property
    def dispersion(self) -> float:
        """A run's variance over that of a coin with the same mean: less for scores, more for runs that go together."""
        pooled = self.pooled
        if not pooled.count:
            return 1.0
        prior = _PRIOR_UNITS * _coin_variance(self.mean)
        return (pooled.squares + prior) / (pooled.total * (1 - pooled.total / pooled.weight) + prior)

    @property
    def heavy_runs(self) -> float:
        """The runs of a heavy unit: few runs are in a larger one. It is 1 while every unit has one run."""
        pooled = self.pooled
        return 1 + _HEAVY_TIMES * (pooled.squared_weight / pooled.weight - 1) if pooled.count else 1.0

    def variance_at(self, holdout: float) -> float:
        """What each run adds to the variance of the summed difference, at this holdout."""
        return self.dispersion * _coin_variance(self.mean) / (holdout * (1 - holdout))


def payoff(x: float, held: bool, holdout: float, *, bound: float, control: float, effect: float, size: float) -> float:
    """What a bet multiplies its capital by. It bets that the difference lies on `effect`'s side of `bound`.

    Where the difference lies on the other side, the mean payoff is at most 1, whatever the level is at that hour.
    So the capital reaches K with chance at most 1/K. The guesses, `control` for the holdout's mean and `effect` for
    the difference, decide only how fast it grows. With a `size` of 1 the stake is Kelly's for runs that pass or fail.
    """
    share = 1 - holdout
    gap = bound - effect
    treated_variance = _coin_variance(control + effect + gap * holdout) / share
    holdout_variance = _coin_variance(control - gap * share) / holdout
    stake = gap / (treated_variance + holdout_variance)
    # The nearest pair of means that differ by the bound.
    treated_mean = control + effect + stake * treated_variance
    holdout_mean = treated_mean - bound
    if stake > 0:
        stake = min(stake * size, _MOST_AT_STAKE / max((1 - treated_mean) / share, holdout_mean / holdout, 1.0))
    else:
        stake = max(stake * size, -_MOST_AT_STAKE / max(treated_mean / share, (1 - holdout_mean) / holdout, 1.0))
    excess = (holdout_mean - x) / holdout if held else (x - treated_mean) / share
    return 1 - stake * excess


def _coin_variance(mean: float) -> float:
    variance = mean * (1 - mean)
    return variance if variance > 0.002 else 0.002
