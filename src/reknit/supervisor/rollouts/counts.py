"""What a rollout's trial has measured so far. It is stored as it goes, so a restart loses and repeats nothing."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Final

from reknit.measures.stats import Mean
from reknit.protocol import names
from reknit.protocol.run_names import without_ids
from reknit.store.rollouts import RolloutChange
from reknit.supervisor.detection import served
from reknit.supervisor.detection.baseline import Baseline
from reknit.supervisor.detection.runs import SUCCESS, Key, ObservedRun
from reknit.supervisor.rollouts import changes
from reknit.supervisor.rollouts.adoption import CodeWatch
from reknit.supervisor.rollouts.outcomes import GainTest, LossTest, PriceTest
from reknit.supervisor.rollouts.pauses import Pauses
from reknit.supervisor.rollouts.traffic import TrafficRate
from reknit.supervisor.trials.comparison import BY_SIGNS, WITH_SCORES, PriceName
from reknit.supervisor.trials.outcomes import Loss, Unit
from reknit.supervisor.trials.units import TrialCounts

# Outcomes besides those of any comparison. No score is called either.
EMPTY_RESULTS: Final = "\nempty results"
LATER_RUNS: Final = "\nlater runs"
LATER_SCORE: Final = "\nlater score "  # + its name
EARLY_SCORE: Final = "\nearly score "  # + its name: as it stood at its unit's end, for harm alone
UNSCORED: Final = "\nunscored"  # which is no harm, but may hide some
GOAL_PRICES: Final[dict[str, PriceName]] = {"cost": "usd", "time": "seconds"}
REFUSED: Final = "the provider refused the changed request"

_MAX_OUTCOMES: Final = 70
_MAX_RUN_NAMES: Final = 200
_MOSTLY_EARLY: Final = 0.8  # of a score's values; fewer may be only the quick ones
COMMON_SCORE: Final = 0.05  # of units; a rarer score is watched for harm, but could not be proved in time
COMMON_LATER_RUNS: Final = 0.25  # of sessions
_SELDOM_UNSCORED: Final = 0.1  # of the control's runs; a larger share is too noisy to prove in time


@dataclass(slots=True)
class LaterRun(Unit):
    """A run of a session whose unit is complete. It is compared apart: a change may fail only in long conversations."""

    session_reported_at: float = 0.0


@dataclass(slots=True, kw_only=True)
class RolloutCounts(TrialCounts):
    """One rollout's trial. Its sides are compared with each other, and never with healthy times."""

    change: RolloutChange
    margin: float
    goal: str | None = None
    judge_share: float | None = None  # of runs, if the judge was asked for,
    judge_score: str | None = None  # and its score's name, once one has come
    known_scores: dict[str, float] = field(default_factory=dict)  # that are waited for, with their shares of runs
    has_long_sessions: bool = False  # before the rollout, many outlasted their units
    answering_directly: list[str] = field(default_factory=list)  # run names that seldom end on a call for a tool

    tests: dict[str, LossTest] = field(default_factory=lambda: {BY_SIGNS: LossTest()})
    price_tests: dict[PriceName, PriceTest] = field(
        default_factory=lambda: {"seconds": PriceTest(), "usd": PriceTest()}
    )
    score_gain: GainTest = field(default_factory=GainTest)  # in the score that is the goal
    applied: Mean = field(default_factory=Mean)  # treated runs that are seen to have had the change
    new_runs: int = 0
    control_runs: int = 0
    scored_units: int = 0  # whose scores are in
    unplaced_runs: int = 0  # that hung before they gave their release
    pauses: Pauses = field(default_factory=Pauses)
    holding: bool = False  # it is proved

    traffic: TrafficRate = field(default_factory=TrafficRate)
    concerned: Mean = field(default_factory=Mean)  # the service's runs that use what is changed
    first_unit_rate: float = 0.0  # a second, as the runs before the rollout suggested
    had_fixed_sessions: bool = False  # hardly any of those runs began a session
    place_in_code: str | None = None
    code: CodeWatch = field(default_factory=CodeWatch)
    lapse_notices: int = 0

    @property
    def units(self) -> int:
        """How many have been compared."""
        return self.tests[BY_SIGNS].difference.count

    @property
    def awaits_judge(self) -> bool:
        """Whether the judge was asked for, and has scored no run yet."""
        return self.judge_share is not None and self.judge_score is None

    def note_judge(self, run: ObservedRun) -> None:
        """Learn from a run which score is the judge's. It is no part of what the service usually gives."""
        if self.judge_share and self.judge_score is None and run.judge_score:
            self.judge_score = run.judge_score
            if self.usual_score is None:
                self.usual_score = run.judge_score
                self.scored_share = self.judge_share

    def scores(self) -> Iterator[str]:
        """The names of the scores that have been compared."""
        return (name for name in self.tests if name != SUCCESS and not name.startswith("\n"))

    def required_scores(self) -> list[str]:
        """The scores that must be shown to be no worse, whether or not any has come."""
        common = (name for name in self.scores() if self._seen_in(name) >= COMMON_SCORE * self.scored_units)
        goal = None if self.goal in GOAL_PRICES else self.goal
        return list(dict.fromkeys(filter(None, (self.usual_score, self.judge_score, goal, *common))))

    def required_tests(self) -> dict[str, LossTest]:
        """The outcomes that must be shown to be no worse. One that has not been seen has an empty test."""
        required = [BY_SIGNS, *(name for name in (SUCCESS, EMPTY_RESULTS) if name in self.tests)]
        required += self.required_scores()
        if self.usual_score:
            required.append(WITH_SCORES)
        later_runs = self._seen_in(LATER_RUNS)
        if self.has_long_sessions or later_runs > COMMON_LATER_RUNS * self.scored_units:
            later_scores = (LATER_SCORE + name for name in self.required_scores())
            required += [LATER_RUNS, *(one for one in later_scores if self._seen_in(one) > COMMON_SCORE * later_runs)]
        unscored = self.tests.get(UNSCORED)
        if unscored and (unscored.difference.holdout.value or 0.0) <= _SELDOM_UNSCORED:
            required.append(UNSCORED)
        return {name: self.tests.get(name) or LossTest() for name in required}

    def may_show_harm(self, name: str) -> bool:
        """Whether a drop in this outcome is harm."""
        if not name.startswith(EARLY_SCORE):
            return name != UNSCORED
        share = self.known_scores.get(name.removeprefix(EARLY_SCORE), 1.0)
        return self._seen_in(name) >= _MOSTLY_EARLY * share * self.units

    def awaits(self, unit: Unit) -> bool:
        """Whether a score that the verdict needs may still come."""
        expected = {*self.required_scores(), *self.known_scores}
        runs = [run for run in unit.runs if run not in unit.overdue and changes.concerns(self.change, run)]
        if self.awaits_judge and any(run.judge_score is None for run in runs):
            return True
        return any(name not in run.scores for run in runs for name in expected)

    def count_ending(self, unit: Unit, baseline: Baseline, other_faults: Collection[Key], now: float) -> None:
        """Count how a unit's runs ended."""
        unit = self._concerned(unit)
        if not unit.runs or isinstance(unit, LaterRun):
            return
        self.last_unit_at = now
        self.add_ending(unit, baseline)
        self.pauses.note_overdue(unit)
        ended = [run for run in unit.runs if run.closing and run not in unit.overdue]
        self.add_losses(EMPTY_RESULTS, unit, [_empty_results(run) for run in ended])
        if len(self.known_scores) > 1:
            self._count_early_scores(unit)
        if unit.held:
            self.control_runs += len(unit.runs)
            return
        self.new_runs += len(unit.runs)
        for run in ended:
            self.applied.add(changes.was_applied(self.change, self.lease_id, run))
            self.place_in_code = changes.place_in_code(self.change, run) or self.place_in_code

    def count_scores(self, unit: Unit, baseline: Baseline, other_faults: Collection[Key], now: float) -> None:
        """Count a unit's scores."""
        unit = self._concerned(unit)
        for run in unit.runs:
            self.note_judge(run)
        if isinstance(unit, LaterRun):
            self._count_later_run(unit, baseline)
            return
        self.scored_units += bool(unit.runs)
        self.add_scores(unit, baseline)
        if self.usual_score and not self.holding:
            missing = (float(self.usual_score not in run.scores) for run in unit.runs)
            self.add_losses(UNSCORED, unit, [Loss(loss, loss, None) for loss in missing])

    def add_losses(self, name: str, unit: Unit, losses: Sequence[Loss]) -> None:
        """Count a unit's runs in one outcome. A unit whose side was certain says nothing of the difference."""
        if not losses or not 0 < unit.holdout < 1:
            return
        if name not in self.tests:
            is_needed = name in (SUCCESS, WITH_SCORES, LATER_RUNS, self.usual_score, self.judge_score, self.goal)
            if len(self.tests) >= _MAX_OUTCOMES and not is_needed:
                return
            self.tests[name] = LossTest()
        runs = len(losses)
        loss = sum(one.loss for one in losses) / runs
        proves = self.pauses.proves(name, unit)
        self.tests[name].add(loss, unit, runs, self.margin, proves=proves, holding=self.holding)
        if name == self.goal and proves and name not in GOAL_PRICES:
            self.score_gain.add(loss, unit, 1, self.margin / 2)
        self.pauses.note_loss(name, loss, unit)

    def add_prices(self, name: PriceName, unit: Unit, prices: Sequence[float]) -> None:
        """Count the time or the cost of a unit's runs."""
        if 0 < unit.holdout < 1:
            proves = self.pauses.proves(BY_SIGNS, unit)
            self.price_tests[name].add(sum(prices) / len(prices), unit, len(prices), proves=proves)

    def has_seen(self, name: PriceName) -> bool:
        """Whether both sides have shown this price."""
        return self.price_tests[name].difference.fewest > 0

    def loss_of(self, run: ObservedRun, baseline: Baseline, *, scored: bool = False) -> Loss:
        """How far a finished run failed its user.

        The control shows the usual share of each weak sign, so one counts in full: a discount would shrink the
        difference too. Empty results are common in good runs and would hide the rest, so they are compared apart.
        """
        reasons = served.failures(run)
        if run.lists(names.REFUSED_LEASES, self.lease_id):  # the guard fell back on the old request; the code would not
            reasons.append(REFUSED)
        shown = served.signs_against(run, scored=scored, by_tool=self.answers_by_tool(run, baseline))
        empty = {served.empty_sign(target) for target in run.last_calls}
        reasons += [sign for sign, share in shown.items() if share and sign not in empty]
        loss = float(bool(reasons))
        return Loss(loss, loss, None, reasons=tuple(reasons))

    def begin_holding(self) -> None:
        """Look from now on only for a decline by more than the margin."""
        self.holding = True
        for bets in (bets for test in self.tests.values() for bets in test.bets):
            bets.gross_harm = 1.0
            bets.near_harm = 1.0

    @property
    def is_paused(self) -> bool:
        """Whether units prove nothing for now, in an outcome that the verdict needs."""
        pauses = self.pauses
        disturbed = [name for name in pauses.levels if pauses.is_disturbed(name)]
        return pauses.has_cure_on_trial or any(name in self.required_tests() for name in disturbed)

    def answers_by_tool(self, run: ObservedRun, baseline: Baseline) -> bool | None:
        """Whether such runs answer through a tool. A no is final, since the baseline learns from changed runs too."""
        name = without_ids(run.name)
        if name in self.answering_directly:
            return False
        by_tool = served.answers_by_tool(run.name, baseline)
        if by_tool is False and len(self.answering_directly) < _MAX_RUN_NAMES:
            self.answering_directly.append(name)
        return by_tool

    def _seen_in(self, name: str) -> int:
        return self.tests[name].difference.count if name in self.tests else 0

    def _count_early_scores(self, unit: Unit) -> None:
        """A unit waits for its slowest score, and harm in another must not."""
        for name in self.known_scores:
            losses = [1 - run.scores[name] for run in unit.runs if name in run.scores]
            self.add_losses(EARLY_SCORE + name, unit, [Loss(loss, loss, None) for loss in losses])

    def _count_later_run(self, unit: LaterRun, baseline: Baseline) -> None:
        for run in unit.runs:
            if run.began <= unit.session_reported_at:  # the first run, whose start a guard has sent again
                continue
            if run in unit.overdue:
                self.add_losses(LATER_RUNS, unit, [Loss(1.0, 1.0, None)])
            elif run.closing:
                self.add_losses(LATER_RUNS, unit, [self.loss_of(run, baseline)])
            for name, value in run.scores.items():
                self.add_losses(LATER_SCORE + name, unit, [Loss(1 - value, 1 - value, None)])

    def _concerned(self, unit: Unit) -> Unit:
        runs = [run for run in unit.runs if run in unit.overdue or changes.concerns(self.change, run)]
        return unit if len(runs) == len(unit.runs) else replace(unit, runs=runs)


def _empty_results(run: ObservedRun) -> Loss:
    calls = run.last_calls.values()
    share = sum(call.empty_results for call in calls) / max(1, sum(call.results for call in calls))
    return Loss(share, share, None)
