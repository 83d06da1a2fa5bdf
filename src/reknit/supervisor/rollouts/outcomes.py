"""The sequential tests on one outcome of a rollout: that it is no worse, that it is worse, and that it is better."""

from copy import deepcopy
from dataclasses import dataclass, field
from math import log
from typing import Final

from reknit.measures.differences import BoundedDifference, Difference, payoff
from reknit.measures.stats import Mean
from reknit.supervisor.trials.outcomes import Unit

PROVED: Final = 175  # the inverse of the chance that a change which is worse by the margin is shown to be no worse
_NO_GAIN: Final = 20  # which claims no success
_DECLINED: Final = 1e5  # a proved change is watched for weeks, so blaming it takes more
_SECOND_LOOK: Final = 4  # times the evidence, for harm that shows only run by run

_GROSS: Final = 0.3  # the drop that harm is first looked for at
_GROSS_WEIGHT: Final = 0.7
_NEAR_MARGINS: Final = 1.5  # and the other, in margins. A drop of less than half of this wins no capital
_RICHEST: Final = 1e12
_POOREST: Final = 1e-12
_PRIOR_UNITS: Final = 10  # for which a guess at a gain counts
_LIKELY_GAIN: Final = 4  # times the least that counts
_LEAST_SAVING: Final = 0.05  # of a price
_PRICE_CAP: Final = 4  # times the usual price; a bet needs a bounded value


@dataclass(slots=True)
class MarginBets:
    """The bets on a loss, with units weighted in one way."""

    difference: BoundedDifference = field(default_factory=BoundedDifference)
    no_worse: float = 1.0  # capital
    is_no_worse: bool = False  # that has reached `PROVED`
    gross_harm: float = 1.0
    near_harm: float = 1.0

    def add(self, loss: float, unit: Unit, runs: int, margin: float, *, proves: bool, holding: bool) -> None:
        """Count a unit. Unless it `proves`, it can show only harm."""
        difference = self.difference
        held = unit.held
        holdout = unit.holdout
        size = runs / difference.dispersion
        mean = difference.mean
        if proves and not self.is_no_worse:
            effect = self.likely_effect(margin)
            control = mean - effect * (1 - holdout)
            # A stake has a cap. Were only heavy units held to it, harm that falls on them would count for too little.
            part = min(1.0, runs / difference.heavy_runs)
            won = payoff(loss, held, holdout, bound=margin, control=control, effect=effect, size=size / part)
            won = 1 + (won - 1) * part
            self.no_worse = max(self.no_worse * won, _POOREST)
            self.is_no_worse = self.no_worse >= PROVED
        # While a change holds, these start afresh whenever they have lost, so that a late decline shows as soon.
        bound, floor = (margin, 1.0) if holding else (0.0, _POOREST)
        control = mean - difference.value * difference.treated.count / difference.level.count
        gross = payoff(loss, held, holdout, bound=bound, control=control, effect=bound + _GROSS, size=size)
        near = payoff(
            loss, held, holdout, bound=bound, control=control, effect=bound + _NEAR_MARGINS * margin, size=size
        )
        self.gross_harm = min(max(self.gross_harm * gross, floor), _RICHEST)
        self.near_harm = min(max(self.near_harm * near, floor), _RICHEST)
        difference.observe(loss, held, holdout, runs)

    @property
    def harm(self) -> float:
        """The evidence that the treated side is worse."""
        return _GROSS_WEIGHT * self.gross_harm + (1 - _GROSS_WEIGHT) * self.near_harm

    def likely_effect(self, margin: float) -> float:
        """The measured difference, drawn towards none for as long as it is uncertain."""
        difference = self.difference
        information = difference.split_variance * (margin / 3) ** 2
        trust = information / (information + difference.variance_at(0.5) / 4)
        return min(trust * difference.value, 0.7 * margin)

    def units_left(self, margin: float) -> float:
        """About how many more units at an even split it takes to show that the loss is no worse."""
        if self.is_no_worse:
            return 0.0
        difference = self.difference
        gap = margin - self.likely_effect(margin)
        runs_a_unit = max(1.0, difference.pooled.weight / max(1, difference.count))
        growth = min(runs_a_unit * gap**2 / (2 * (difference.variance_at(0.5) + gap**2)), 0.4 * gap)
        return log(PROVED / self.no_worse) / growth


@dataclass(slots=True)
class LossTest:
    """One outcome's losses, counted session by session and run by run, since a few sessions may hold most runs."""

    by_session: MarginBets = field(default_factory=MarginBets)
    by_run: MarginBets | None = None  # the same as by session, until a session has a second run

    @classmethod
    def after(cls, earlier: Mean) -> "LossTest":
        """An empty test, whose first stakes suit these earlier losses."""
        test = cls()
        test.difference.level.count += earlier.count
        test.difference.level.total += earlier.total
        return test

    def add(self, loss: float, unit: Unit, runs: int, margin: float, *, proves: bool, holding: bool) -> None:
        """Count a unit by the mean loss of its runs."""
        if runs > 1 and self.by_run is None:
            self.by_run = deepcopy(self.by_session)
        self.by_session.add(loss, unit, 1, margin, proves=proves, holding=holding)
        if self.by_run:
            self.by_run.add(loss, unit, runs, margin, proves=proves, holding=holding)

    @property
    def bets(self) -> tuple[MarginBets, ...]:
        """Those of each way of counting."""
        return (self.by_session, self.by_run) if self.by_run else (self.by_session,)

    @property
    def difference(self) -> BoundedDifference:
        """The difference in loss, session by session."""
        return self.by_session.difference

    def is_no_worse(self, margin: float) -> bool:
        """Whether the treated side is shown to be within the margin, however it is counted."""
        is_shown = all(bets.is_no_worse and bets.difference.value < margin for bets in self.bets)
        return is_shown and self.difference.is_balanced

    def harmed(self, evidence: float, *, holding: bool) -> MarginBets | None:
        """The bets that show the treated side to be worse, if any do."""
        needed = _DECLINED if holding else evidence
        for bets in self.bets:
            if bets.harm >= needed and _is_comparable(bets.difference, holding=holding):
                return bets
            needed *= _SECOND_LOOK
        return None


def _is_comparable(difference: Difference, *, holding: bool) -> bool:
    """A bet is unfair if one side's values go missing, so the plain means must agree with it."""
    if difference.is_balanced:
        return holding or difference.value > 0
    return difference.fewest > 0 and difference.interval(0.5)[0] > 0


@dataclass(slots=True)
class GainTest:
    """Whether a loss is lower on the treated side, or is not lower by the least that would count."""

    difference: BoundedDifference = field(default_factory=BoundedDifference)
    better: float = 1.0  # capital
    no_better: float = 1.0

    def add(self, loss: float, unit: Unit, runs: int, least: float) -> None:
        """Count a unit."""
        difference = self.difference
        size = runs / difference.dispersion
        seen = difference.fewest
        hoped = min((seen * difference.value - _PRIOR_UNITS * _LIKELY_GAIN * least) / (seen + _PRIOR_UNITS), -least)
        feared = max(seen * difference.value / (seen + _PRIOR_UNITS), 0.0)
        mean = difference.mean
        share = 1 - unit.holdout
        if self.better < PROVED:
            control = mean - hoped * share
            won = payoff(loss, unit.held, unit.holdout, bound=0.0, control=control, effect=hoped, size=size)
            self.better = max(self.better * won, _POOREST)
        control = mean - feared * share
        won = payoff(loss, unit.held, unit.holdout, bound=-least, control=control, effect=feared, size=size)
        self.no_better = min(max(self.no_better * won, _POOREST), _RICHEST)
        difference.observe(loss, unit.held, unit.holdout, runs)

    @property
    def is_better(self) -> bool:
        """Whether the treated side is shown to be better."""
        return self.better >= PROVED and self.difference.value < 0 and self.difference.is_balanced

    @property
    def is_no_better(self) -> bool:
        """Whether a gain that would count is excluded."""
        return self.no_better >= _NO_GAIN and self.difference.is_balanced


@dataclass(slots=True)
class PriceTest:
    """A run's time or its cost on both sides, run by run."""

    usual: float = 0.0  # before the rollout, or else in its first unit
    difference: Difference = field(default_factory=Difference)
    gain: GainTest = field(default_factory=GainTest)

    def add(self, price: float, unit: Unit, runs: int, *, proves: bool) -> None:
        """Count a unit by the mean price of its runs."""
        self.difference.add(price, unit.held, unit.holdout, runs)
        if self.usual and proves:
            capped = min(1.0, price / (_PRICE_CAP * self.usual))
            self.gain.add(capped, unit, runs, _LEAST_SAVING * self.gain.difference.mean)
        self.usual = self.usual or price

    @property
    def is_better(self) -> bool:
        """Whether the price is shown to be lower. A bet sees a capped price, so the plain means must agree."""
        return self.gain.is_better and self.difference.value < 0

    @property
    def is_no_better(self) -> bool:
        """Whether the price is shown not to be much lower."""
        least = _LEAST_SAVING * (self.difference.holdout.value or 0.0)
        return self.gain.is_no_better and self.difference.value > -least
