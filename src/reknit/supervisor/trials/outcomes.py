"""The sequential tests on one outcome of a comparison, such as a score or a run's cost."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from reknit.measures.stats import Bet, DifferenceBet, Mean
from reknit.supervisor.detection.runs import ObservedRun

MARGINS: Final = (0.05, 0.1, 0.2)  # the drops from the healthy level that can be excluded
NEAR: Final = MARGINS[1]  # a smaller drop than this is near the healthy level
_TOLERANCE: Final = 0.05  # a smaller loss than this against the holdout is not called harm
_TREATED_MEMORY: Final = 15  # units, for "lately"
_HOLDOUT_MEMORY: Final = 4
_USUAL_SPREAD: Final = 1.2  # a price within this many times the healthy one is back to normal


@dataclass(slots=True)
class Unit:
    """A run, or the runs that a session starts within a window of its first."""

    runs: list[ObservedRun]
    session: str | None
    held: bool
    holdout: float  # the share that was being held out when it started
    seq: int
    reported_at: float
    due: float  # when the latest of its runs becomes overdue
    timeout: float = 0.0  # the seconds that such a run is given
    overdue: list[ObservedRun] = field(default_factory=list)


class Loss(NamedTuple):
    """How one run fared in one outcome, from 0 for well to 1 for lost."""

    loss: float
    harm: float  # the same, but 1 for a run that would have been lost on either side
    healthy: float | None  # the loss of such a run in healthy times, if that is known
    excused: bool = False  # another fault struck it
    reasons: tuple[str, ...] = ()


@dataclass(slots=True)
class Outcome:
    """One outcome's losses: the treated side's against the healthy level, the holdout, and the time before."""

    healthy: float = 0.0  # the loss to assume for a run name with no healthy history
    before: float = 1.0  # the most that the loss may have been before the change
    earlier: Mean = field(default_factory=Mean)  # as it was measured then
    held: list[Bet] = field(default_factory=lambda: [Bet() for _ in MARGINS])
    dropped: Bet = field(default_factory=Bet)  # that the treated side is not near the healthy level
    level: Mean = field(default_factory=Mean)  # the healthy level of the treated units
    drop: Mean = field(default_factory=Mean)  # from it
    against_holdout: DifferenceBet = field(default_factory=DifferenceBet)
    against_before: Bet = field(default_factory=Bet)
    drop_lately: float = 0.0
    holdout_drop_lately: float = 0.0

    def add(self, unit: Unit, losses: Sequence[Loss]) -> None:
        """Count a unit by the mean loss of its runs. One with no loss to count is no evidence."""
        if not losses:
            return
        harm = sum(one.harm for one in losses) / len(losses)
        self.against_holdout.treated_worse(harm, unit.held, unit.holdout, by=_TOLERANCE)
        own = [one for one in losses if not one.excused]
        if not own:
            return
        loss = sum(one.loss for one in own) / len(own)
        healthy = sum(self.healthy if one.healthy is None else one.healthy for one in own) / len(own)
        if unit.held:
            self.holdout_drop_lately += (loss - healthy - self.holdout_drop_lately) / _HOLDOUT_MEMORY
            return
        self.level.add(healthy)
        self.drop.add(loss - healthy)
        self.drop_lately += (loss - healthy - self.drop_lately) / _TREATED_MEMORY
        for bet, margin in zip(self.held, MARGINS, strict=True):
            bet.under(loss, healthy + margin)
        self.dropped.over(loss, healthy + NEAR)
        self.against_before.over(harm, max(self.before + _TOLERANCE, healthy + MARGINS[-1]))

    @property
    def control(self) -> Mean:
        """The loss without the change: in the holdout and in the time before, together."""
        held = self.against_holdout.holdout
        return Mean(held.count + self.earlier.count, held.total + self.earlier.total)

    def margin(self, evidence: float) -> float | None:
        """The smallest drop from the healthy level that this much evidence excludes."""
        bets = zip(MARGINS, self.held, strict=True)
        return next((margin for margin, bet in bets if bet.bold_evidence >= evidence), None)


@dataclass(slots=True)
class Price:
    """A run's time or its cost: the treated side's against the holdout's, and against fixed levels."""

    healthy: float | None = None
    earlier: Mean = field(default_factory=Mean)  # before the change
    treated: Mean = field(default_factory=Mean)
    holdout: Mean = field(default_factory=Mean)
    lower: DifferenceBet = field(default_factory=DifferenceBet)  # that it is lower on the treated side
    higher: DifferenceBet = field(default_factory=DifferenceBet)
    recovered: Bet = field(default_factory=Bet)  # that the treated side is at least half way back to healthy
    unrecovered: Bet = field(default_factory=Bet)

    def add(self, unit: Unit, value: float) -> None:
        """Count a unit by the mean price of its runs."""
        (self.holdout if unit.held else self.treated).add(value)
        before = self.earlier.value or self.healthy
        if not before:
            return
        scaled = min(1.0, value / (2 * before))  # a bet needs a bounded value
        self.lower.holdout_worse(scaled, unit.held, unit.holdout)
        self.higher.treated_worse(scaled, unit.held, unit.holdout, by=0.0)
        if unit.held:
            return
        healthy = self.healthy or before / 2
        level = max((healthy + before) / 2, _USUAL_SPREAD * healthy)
        self.recovered.under(min(1.0, value / (2 * level)), 0.5)
        self.unrecovered.over(min(value, 4 * level), level)

    @property
    def ratio(self) -> float | None:
        """The treated side's mean over that of the holdout and the time before, together."""
        count = self.holdout.count + self.earlier.count
        total = self.holdout.total + self.earlier.total
        return None if self.treated.value is None or not total else self.treated.value * count / total
