"""What a cure's trial has measured so far. It is stored as it goes, so a restart loses and repeats nothing."""

from dataclasses import dataclass, field
from typing import Final

from reknit.core import names
from reknit.core.stats import Bet, Contrast, Cusum, Mean, sickness, wellness
from reknit.supervisor.baseline import Baseline, loss_series
from reknit.supervisor.runs import SUCCESS, Figures, Key, Run

MARGINS: Final = (0.05, 0.1, 0.2)  # drops from the healthy baseline; outcomes have held once the last is excluded
_TOLERANCE: Final = 0.05  # a smaller loss than this against the holdout is not called harm
_MAX_OUTCOMES: Final = 20


@dataclass(slots=True)
class Unit:
    """A run, standing for its session if it has one."""

    run: Run
    session: str | None
    held: bool
    holdout: float  # the share that was being held out when it started
    seq: int
    reported_at: float
    waiting_since: float
    overdue: bool = False


@dataclass(slots=True)
class Outcome:
    """Run success, or one score. Its loss is a failure, or one minus the score."""

    healthy: float = 0.0  # the loss to assume for a run name with no healthy history
    before: float = 1.0  # the most that the loss may have been under the fault
    held: list[Bet] = field(default_factory=lambda: [Bet() for _ in MARGINS])
    drop: Mean = field(default_factory=Mean)  # from the healthy baseline, on the treated side
    against_holdout: Contrast = field(default_factory=Contrast)
    against_before: Bet = field(default_factory=Bet)

    def add(self, unit: Unit, loss: float, harm: float, healthy: float | None) -> None:
        healthy = self.healthy if healthy is None else healthy
        self.against_holdout.treated_worse(harm, unit.held, unit.holdout, by=_TOLERANCE)
        if unit.held:
            return
        self.drop.add(loss - healthy)
        for bet, margin in zip(self.held, MARGINS, strict=True):
            bet.under(loss, healthy + margin)
        if not unit.holdout:
            self.against_before.over(harm, max(self.before + _TOLERANCE, healthy + MARGINS[-1]))


@dataclass(slots=True)
class Measured:
    """One reading of the failure's measure, on both sides."""

    caused: Contrast = field(default_factory=Contrast)
    under: Bet = field(default_factory=Bet)
    over: Bet = field(default_factory=Bet)
    lately: float = 1.0  # on the treated side

    def add(self, unit: Unit, x: float, limit: float) -> None:
        self.caused.holdout_worse(x, unit.held, unit.holdout)
        if not unit.held:
            self.under.under(x, limit)
            self.over.over(x, limit)
            self.lately += (x - self.lately) / 15


@dataclass(slots=True, kw_only=True)
class Counts:
    # Fixed when the cure is applied
    lease_id: str
    limit: float
    guarded: bool  # guards apply the cure; otherwise it is an outside action
    by_run: bool  # there are too few sessions to count
    late: bool  # the measure's events may come after the run's end, as scores and logs do
    narrow: bool  # the cure touches only the runs that use its target
    stops_runs: bool  # cutting bad runs short is the cure's purpose
    usual_score: str | None  # the score that the service gives most, if it normally scores
    has_endings: bool = True  # false for a service that is known by its logs alone
    began: float | None  # None until an outside action has been delivered

    served: Measured = field(default_factory=Measured)  # a stopped call or run is bad
    waste: Measured = field(default_factory=Measured)  # it is not
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    treated: Figures = field(default_factory=Figures)
    holdout: Figures = field(default_factory=Figures)
    recovery: Cusum = field(default_factory=Cusum)  # of the fault itself, apart from the cure
    relapse: Cusum = field(default_factory=Cusum)  # of those who should be well
    lopsided: Bet = field(default_factory=Bet)  # that fewer treated units start than the split assigns
    acted: int = 0
    overdue: int = 0
    last_unit_at: float = 0.0

    ended_seq: int = -1  # the last start whose ending is counted,
    done_seq: int = -1  # and whose scores are
    resume_from: float | None = None
    sessions: list[str] = field(default_factory=list)

    def awaits(self, unit: Unit, key: Key) -> bool:
        """Whether something that the verdict needs may still come."""
        if unit.overdue:
            return False
        if self.late and key not in unit.run.tallies:
            return True
        return self.usual_score is not None and self.usual_score not in unit.run.scores

    def count_ending(self, unit: Unit, key: Key, baseline: Baseline, now: float) -> None:
        run, figures = unit.run, self.holdout if unit.held else self.treated
        self.last_unit_at = now
        self.overdue += unit.overdue
        if unit.holdout:
            self.lopsided.over(unit.held, unit.holdout)
        if not self.late:
            self._count_measure(unit, key, now)
        failed = True if unit.overdue else run.failed
        if failed is None or not self._concerns(unit, key):
            return
        if unit.overdue:
            figures.failures.add(1)
        else:
            figures.add_ending(run)
        # A run that was going to be bad anyway is not harmed by being stopped.
        harm = failed or (self.stops_runs and run.suffered(key))
        self._outcome(SUCCESS).add(unit, failed, harm, baseline.mean(loss_series(SUCCESS, run.name)))

    def count_scores(self, unit: Unit, key: Key, baseline: Baseline, now: float) -> None:
        if self.late:
            self._count_measure(unit, key, now)
        if unit.overdue or not self._concerns(unit, key):
            return
        (self.holdout if unit.held else self.treated).add_scores(unit.run)
        for name, value in unit.run.scores.items():
            if name in self.outcomes or len(self.outcomes) < _MAX_OUTCOMES:
                self._outcome(name).add(unit, 1 - value, 1 - value, baseline.mean(loss_series(name, unit.run.name)))

    def watch_for_relapse(self, x: float, now: float) -> None:
        self.relapse.add(sickness(x, self.limit), now)

    def _count_measure(self, unit: Unit, key: Key, now: float) -> None:
        tally = unit.run.tallies.get(key)
        if unit.overdue:
            unserved = wasted = 1.0
        elif tally is None:
            return
        else:
            unserved, wasted = tally.unserved / tally.events, tally.wasted / tally.events
        (self.holdout if unit.held else self.treated).share.add(unserved)
        self.served.add(unit, unserved, self.limit)
        self.waste.add(unit, wasted, self.limit)
        acted = unit.run.lists(names.ACTED, self.lease_id)
        self.acted += acted
        if unit.held:
            self.recovery.add(wellness(unserved, self.limit), now)
            return
        self.watch_for_relapse(wasted, now)
        if self.guarded and not unit.holdout:
            # With no holdout, the sign that the fault has gone is that the cure finds nothing to do.
            self.recovery.add(wellness(max(unserved, acted), self.limit), now)

    def _concerns(self, unit: Unit, key: Key) -> bool:
        """Runs that the cure cannot have touched would only dilute what it did to the others."""
        return unit.overdue or not self.narrow or key in unit.run.tallies

    def _outcome(self, name: str) -> Outcome:
        return self.outcomes.get(name) or self.outcomes.setdefault(name, Outcome())
