"""What a cure's trial has measured so far. It is stored as it goes, so a restart loses and repeats nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

from reknit.measures.stats import Bet, Cusum, DifferenceBet, Mean, recovery_step
from reknit.protocol import names
from reknit.supervisor.detection.baseline import Baseline, loss_series
from reknit.supervisor.detection.runs import SUCCESS, EventCount, Figures, Key, ObservedRun

MARGINS: Final = (0.05, 0.1, 0.2)  # drops from the healthy baseline; outcomes have held once the last is excluded
_TOLERANCE: Final = 0.05  # a smaller loss than this against the holdout is not called harm
_MAX_OUTCOMES: Final = 20
_OVERDUE: Final = EventCount(1, 1, 1, 1)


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
    overdue: list[ObservedRun] = field(default_factory=list)


@dataclass(slots=True)
class Outcome:
    """Run success, or one score. Its loss is a failure, or one minus the score."""

    healthy: float = 0.0  # the loss to assume for a run name with no healthy history
    before: float = 1.0  # the most that the loss may have been under the fault
    held: list[Bet] = field(default_factory=lambda: [Bet() for _ in MARGINS])
    drop: Mean = field(default_factory=Mean)  # from the healthy baseline, on the treated side
    against_holdout: DifferenceBet = field(default_factory=DifferenceBet)
    against_before: Bet = field(default_factory=Bet)

    def add(self, unit: Unit, runs: Sequence[tuple[float, float, float | None]]) -> None:
        """Count a unit.

        For each of the unit's runs: its loss, the part of that which counts as harm, and its healthy level.
        """
        loss = sum(run[0] for run in runs) / len(runs)
        harm = sum(run[1] for run in runs) / len(runs)
        healthy = sum(self.healthy if level is None else level for *_, level in runs) / len(runs)
        self.against_holdout.treated_worse(harm, unit.held, unit.holdout, by=_TOLERANCE)
        if unit.held:
            return
        self.drop.add(loss - healthy)
        for bet, margin in zip(self.held, MARGINS, strict=True):
            bet.under(loss, healthy + margin)
        if not unit.holdout:
            self.against_before.over(harm, max(self.before + _TOLERANCE, healthy + MARGINS[-1]))


@dataclass(slots=True)
class Reading:
    """One reading of the failure's measure, on both sides."""

    caused: DifferenceBet = field(default_factory=DifferenceBet)
    under: Bet = field(default_factory=Bet)
    over: Bet = field(default_factory=Bet)
    lately: float = 1.0  # on the treated side

    def add(self, unit: Unit, x: float, limit: float) -> None:
        """Count a unit whose share of bad events was `x`."""
        self.caused.holdout_worse(x, unit.held, unit.holdout)
        if not unit.held:
            self.under.under(x, limit)
            self.over.over(x, limit)
            self.lately += (x - self.lately) / 15


@dataclass(slots=True, kw_only=True)
class Counts:
    """One trial's design, and all that it has counted."""

    # Fixed when the cure is applied
    lease_id: str
    limit: float
    guarded: bool  # guards apply the cure; otherwise it is an outside action
    by_run: bool  # there are too few sessions to count
    late: bool  # the measure's events may come after the run's end, as scores and logs do
    narrow: bool  # the cure touches only the runs that use its target
    run_names: list[str]  # those that use it
    window: float  # the seconds over which a session's runs make up its unit
    stops_runs: bool  # cutting bad runs short is the cure's purpose
    usual_score: str | None  # the score that the service gives most, if it normally scores
    has_endings: bool = True  # false for a service that is known by its logs alone
    began: float | None  # None until an outside action has been delivered

    served: Reading = field(default_factory=Reading)  # a stopped call or run is bad
    waste: Reading = field(default_factory=Reading)  # it is not
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    treated: Figures = field(default_factory=Figures)
    holdout: Figures = field(default_factory=Figures)
    recovery: Cusum = field(default_factory=Cusum)  # of the fault itself, apart from the cure
    lopsided: Bet = field(default_factory=Bet)  # that fewer treated units start than the split assigns
    judged: bool = False  # it has had a verdict, and is now only monitored
    worked_around: bool = False  # it was healed with calls refused, on the word of the scores
    acted: int = 0
    overdue: int = 0
    last_unit_at: float = 0.0

    ended_seq: int = -1  # the last start whose ending is counted,
    done_seq: int = -1  # and whose scores are
    resume_from: float | None = None
    saved_at: float = 0.0
    void_until: float = 0.0  # starts that were reported before this do not count
    sessions: list[str] = field(default_factory=list)

    def awaits(self, unit: Unit, key: Key) -> bool:
        """Whether something that the verdict needs may still come."""
        return any(
            (self.late and key not in run.tallies) or (self.usual_score and self.usual_score not in run.scores)
            for run in unit.runs
            if run not in unit.overdue
        )

    def count_ending(self, unit: Unit, key: Key, baseline: Baseline, now: float) -> None:
        """Count how a unit's runs ended."""
        figures = self.holdout if unit.held else self.treated
        self.last_unit_at = now
        self.overdue += len(unit.overdue)
        if unit.holdout:
            self.lopsided.over(unit.held, unit.holdout)
        if not self.late:
            self._count_measure(unit, key, now)
        endings: list[tuple[float, float, float | None]] = []
        for run in self._concerned(unit, key):
            if run in unit.overdue:
                figures.failures.add(1)
            else:
                figures.add_ending(run)
            failed = run in unit.overdue or run.failed
            if failed is not None:
                # A run that was going to be bad anyway is not harmed by being stopped.
                harm = failed or (self.stops_runs and run.suffered(key))
                endings.append((failed, harm, baseline.mean(loss_series(SUCCESS, run.name))))
        if endings:
            self._outcome(SUCCESS).add(unit, endings)

    def count_scores(self, unit: Unit, key: Key, baseline: Baseline, now: float) -> None:
        """Count a unit's scores, and any other events that come after its runs' ends."""
        if self.late:
            self._count_measure(unit, key, now)
        losses: dict[str, list[tuple[float, float, float | None]]] = {}
        for run in self._concerned(unit, key):
            (self.holdout if unit.held else self.treated).add_scores(run)
            for name, value in run.scores.items():
                losses.setdefault(name, []).append((1 - value, 1 - value, baseline.mean(loss_series(name, run.name))))
        for name, runs in losses.items():
            if name in self.outcomes or len(self.outcomes) < _MAX_OUTCOMES:
                self._outcome(name).add(unit, runs)

    def _count_measure(self, unit: Unit, key: Key, now: float) -> None:
        tallies = [_OVERDUE if run in unit.overdue else run.tallies.get(key) for run in unit.runs]
        shares = [(tally.unserved / tally.events, tally.wasted / tally.events) for tally in tallies if tally]
        if not shares:
            return
        unserved, wasted = (sum(column) / len(shares) for column in zip(*shares, strict=True))
        (self.holdout if unit.held else self.treated).share.add(unserved)
        self.served.add(unit, unserved, self.limit)
        self.waste.add(unit, wasted, self.limit)
        acted = any(run.lists(names.ACTED, self.lease_id) for run in unit.runs)
        self.acted += acted
        if unit.held:
            self.recovery.add(recovery_step(unserved, self.limit), now)
        elif self.guarded and not unit.holdout:
            # With no holdout, the sign that the fault has gone is that the cure finds nothing to do.
            self.recovery.add(recovery_step(max(unserved, acted), self.limit), now)

    def _concerned(self, unit: Unit, key: Key) -> list[ObservedRun]:
        """Runs that the cure cannot have touched would only dilute what it did to the others."""
        return [run for run in unit.runs if not self.narrow or key in run.tallies or run in unit.overdue]

    def _outcome(self, name: str) -> Outcome:
        if name not in self.outcomes:
            self.outcomes[name] = Outcome()
        return self.outcomes[name]
