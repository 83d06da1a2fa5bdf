"""Two sides compared on all that users got: whether they were served, their scores, and a run's time and cost.

Nothing here knows of incidents, so it serves any change that is tried on some traffic and not on the rest.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, Literal

from reknit.measures.stats import Mean
from reknit.protocol import names, signs
from reknit.supervisor.detection import served
from reknit.supervisor.detection.baseline import Baseline, duration_series, loss_series
from reknit.supervisor.detection.runs import SUCCESS, Figures, Key, ObservedRun
from reknit.supervisor.trials.outcomes import Loss, Outcome, Price, Unit

PriceName = Literal["seconds", "usd"]
SERVED: Final = "serving users"  # what the combined outcome is called
# Its keys among the outcomes, as it is known when a run ends and once scores are in. No score is called either.
BY_SIGNS: Final = "\nby signs"
WITH_SCORES: Final = "\nwith scores"
OVERDUE: Final = "the run was overdue"

_MAX_OUTCOMES: Final = 20
_MAX_NAMES: Final = 200  # of weak signs, and of the reasons for which runs went unserved
_MOSTLY_SCORED: Final = 0.8


@dataclass(slots=True)
class WeakSign:
    """How often a weak sign, such as an empty result, has shown in healthy times and on each side."""

    healthy: float
    treated: Mean = field(default_factory=Mean)
    holdout: Mean = field(default_factory=Mean)
    usual: Mean | None = None  # with no healthy history: the runs without the change that stand in for it

    def add_usual(self, shown: float) -> None:
        """Count a run that shows what is usual, unless history has already said."""
        if self.usual is not None:
            self.usual.add(shown)
            self.healthy = self.usual.value or 0.0

    @property
    def weight(self) -> float:
        """How much of a loss it is: the part of its share that exceeds the healthy one, on the side that has more.

        Both sides use this one weight, which depends on earlier units alone, so it biases no test.
        """
        sides = [self.treated, self.holdout] if self.holdout.count else [self.treated]
        share = max((side.total + 1) / (side.count + 1) for side in sides)
        return max(0.0, 1 - self.healthy / share)


@dataclass(slots=True, kw_only=True)
class Comparison:
    """All that has been counted of both sides' outcomes. A unit is counted as its runs end, and again once scored."""

    usual_score: str | None  # the score that the service gives most, if it normally scores
    scored_share: float = 1.0  # of runs that get it
    has_endings: bool = True  # false for a service that is known by its logs alone

    by_signs: Outcome = field(default_factory=Outcome)  # users served, as far as can be told when a run ends
    with_scores: Outcome = field(default_factory=Outcome)  # the same, where a low score too is a loss
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # run success, and each score
    prices: dict[PriceName, Price] = field(default_factory=lambda: {"seconds": Price(), "usd": Price()})
    treated: Figures = field(default_factory=Figures)
    holdout: Figures = field(default_factory=Figures)
    weak_signs: dict[str, WeakSign] = field(default_factory=dict)
    reasons: dict[str, float] = field(default_factory=dict)  # why treated runs went unserved, and how many
    answers_read: int = 0  # treated runs in which an answer was checked for its form,
    results_read: int = 0  # and a tool's result
    early_stops_unchecked: bool = False  # a treated run ended on a call for a tool, and that could not be judged

    @property
    def users_served(self) -> Outcome:
        """The one outcome that says whether users were served."""
        return self.with_scores if self.usual_score else self.by_signs

    @property
    def noun(self) -> str:
        """What its units are, in the plural."""
        return "sessions" if self.treated.by_session or self.holdout.by_session else "runs"

    def named_outcomes(self) -> Iterator[tuple[str, Outcome]]:
        """Every outcome, with what it is called."""
        yield SERVED, self.by_signs
        for name, outcome in self.outcomes.items():
            yield "run success" if name == SUCCESS else f"the score {name}", outcome
        if self.usual_score:
            yield SERVED, self.with_scores

    def add_ending(self, unit: Unit, baseline: Baseline, other_faults: Collection[Key] = ()) -> list[Loss]:
        """Count how a unit's runs ended, and give each one's loss.

        A run that `is_excused` is compared between the sides, but not with healthy times.
        """
        figures = self.holdout if unit.held else self.treated
        figures.by_session = figures.by_session or bool(unit.session)
        losses = []
        failures = []
        for run in unit.runs:
            if run in unit.overdue:
                figures.failures.add(1)
                loss = Loss(1.0, 1.0, self._healthy_failures(run, baseline), reasons=(OVERDUE,))
            elif run.closing:
                figures.add_ending(run)
                loss = self.loss_of(run, baseline)
            else:
                continue
            excused = is_excused(run, unit.held, other_faults)
            losses.append(loss._replace(excused=excused))
            failed = run in unit.overdue or run.failed
            if failed is not None:
                healthy = baseline.mean(loss_series(SUCCESS, run.name))
                failures.append(Loss(failed, failed or self.was_doomed(run), healthy, excused))
        self.add_losses(BY_SIGNS, unit, losses)
        self.add_losses(SUCCESS, unit, failures)
        self._add_prices(unit)
        for run in unit.runs:
            if run.closing and run not in unit.overdue:
                self._note_signs(unit, run, served.weak_signs(run), baseline)
        if not unit.held:
            self._note_treated(unit, losses, baseline)
        if not self.usual_score:
            _add_served(figures, losses)
        return losses

    def add_scores(self, unit: Unit, baseline: Baseline, other_faults: Collection[Key] = ()) -> None:
        """Count a unit's scores, which may come long after its runs have ended."""
        figures = self.holdout if unit.held else self.treated
        scores: dict[str, list[Loss]] = {}
        losses = []
        for run in unit.runs:
            figures.add_scores(run)
            excused = is_excused(run, unit.held, other_faults)
            for name, value in run.scores.items():
                healthy = baseline.mean(loss_series(name, run.name))
                scores.setdefault(name, []).append(Loss(1 - value, 1 - value, healthy, excused))
            if run in unit.overdue:
                losses.append(Loss(1.0, 1.0, self._healthy_failures(run, baseline), excused))
            elif run.closing and self.usual_score:
                losses.append(self.loss_of(run, baseline, scored=True)._replace(excused=excused))
        for name, of_score in scores.items():
            self.add_losses(name, unit, of_score)
        if self.usual_score:
            self.add_losses(WITH_SCORES, unit, losses)
            _add_served(figures, losses)
            for run in unit.runs:
                self._note_signs(unit, run, served.low_scores(run), baseline)

    def add_losses(self, name: str, unit: Unit, losses: Sequence[Loss]) -> None:
        """Give a unit's losses to the tests on one outcome. A subclass may ask other questions of them."""
        if name in (BY_SIGNS, WITH_SCORES):
            (self.by_signs if name == BY_SIGNS else self.with_scores).add(unit, losses)
        elif name in self.outcomes or name == SUCCESS or len(self.outcomes) < _MAX_OUTCOMES:
            self._outcome(name).add(unit, losses)

    def add_prices(self, name: PriceName, unit: Unit, prices: Sequence[float]) -> None:
        """Give the times or the costs of a unit's runs to the tests on that price."""
        self.prices[name].add(unit, sum(prices) / len(prices))

    def has_seen(self, name: PriceName) -> bool:
        """Whether a treated unit has shown this price."""
        return self.prices[name].treated.count > 0

    def loss_of(self, run: ObservedRun, baseline: Baseline, *, scored: bool = False) -> Loss:
        """How far a finished run failed its user. With `scored`, its scores are in and count too."""
        # Only a score can show that the agent worked around a refused call.
        should_have_score = scored and self.scored_share >= _MOSTLY_SCORED
        excuses_refusals = bool(self.usual_score) and (bool(run.scores) or not should_have_score)
        reasons = served.failures(run, but_refusals=excuses_refusals)
        loss = float(bool(reasons))
        healthy_service = 1 - self._healthy_failures(run, baseline)
        shown_signs = served.signs_against(run, scored=scored, by_tool=self.answers_by_tool(run, baseline))
        for name, shown in shown_signs.items():
            sign = self._weak_sign(name, baseline)
            weight = sign.weight
            healthy_service *= 1 - weight * sign.healthy
            if shown and weight:
                loss = max(loss, weight * shown)
                reasons.append(name)
        return Loss(loss, max(loss, self.was_doomed(run)), 1 - healthy_service, reasons=tuple(reasons))

    def answers_by_tool(self, run: ObservedRun, baseline: Baseline) -> bool | None:
        """Whether such runs answer through a tool. None until enough healthy ones have shown."""
        return served.answers_by_tool(run.name, baseline)

    def was_doomed(self, run: ObservedRun) -> bool:
        """Whether the run counts as lost on either side, so that ending it early is no harm."""
        return False

    def usual_signs(self, run: ObservedRun, shown_signs: Mapping[str, float]) -> Mapping[str, float]:
        """Those weak signs of a run without the change that are as they would be in healthy times."""
        return shown_signs

    def note_usual(self, run: ObservedRun, shown_signs: Mapping[str, float], baseline: Baseline) -> None:
        """Learn from a run without the change how often each weak sign shows, where no history says."""
        for name, shown in self.usual_signs(run, shown_signs).items():
            self._weak_sign(name, baseline).add_usual(shown)

    def _healthy_failures(self, run: ObservedRun, baseline: Baseline) -> float:
        learned = baseline.mean(loss_series(served.FAILURES, run.name))
        return self.by_signs.healthy if learned is None else learned

    def _weak_sign(self, name: str, baseline: Baseline) -> WeakSign:
        sign = self.weak_signs.get(name)
        if sign is None:
            learned = baseline.mean(served.sign_series(name))
            sign = WeakSign(0.0, usual=Mean()) if learned is None else WeakSign(learned)
            if len(self.weak_signs) < _MAX_NAMES:
                self.weak_signs[name] = sign
        return sign

    def _note_signs(self, unit: Unit, run: ObservedRun, shown_signs: Mapping[str, float], baseline: Baseline) -> None:
        if unit.held:
            self.note_usual(run, shown_signs, baseline)
        for name, shown in shown_signs.items():
            sign = self._weak_sign(name, baseline)
            (sign.holdout if unit.held else sign.treated).add(shown)

    def _note_treated(self, unit: Unit, losses: Sequence[Loss], baseline: Baseline) -> None:
        for run in unit.runs:
            self.answers_read += signs.RUN_ANSWER in run.attributes
            self.results_read += bool(run.attributes.get(signs.RUN_RESULTS))
            if served.ended_on_tool_call(run) and self.answers_by_tool(run, baseline) is not False:
                self.early_stops_unchecked = True
        for loss in losses:
            for reason in loss.reasons:
                if reason in self.reasons or len(self.reasons) < _MAX_NAMES:
                    self.reasons[reason] = self.reasons.get(reason, 0.0) + loss.loss

    def _add_prices(self, unit: Unit) -> None:
        for name in self.prices:
            values = [value for run in unit.runs if (value := price_of(run, name)) is not None]
            if values:
                self.add_prices(name, unit, values)

    def _outcome(self, name: str) -> Outcome:
        if name not in self.outcomes:
            self.outcomes[name] = Outcome()
        return self.outcomes[name]


PRICE_SERIES: Final[dict[PriceName, Callable[[str], str]]] = {"seconds": duration_series, "usd": served.cost_series}


def is_excused(run: ObservedRun, held: bool, other_faults: Collection[Key]) -> bool:
    """Whether a run went without another lease's cure, or was lost to one of these other faults."""
    holdouts = [lease for lease in str(run.attributes.get(names.HOLDOUT, "")).split(",") if lease]
    return len(holdouts) > held or any(map(run.was_lost_to, other_faults))


def price_of(run: ObservedRun, name: PriceName) -> float | None:
    """A run's time or cost, if it is known."""
    if name == "usd":
        return run.cost
    return max(0.0, min(run.closing.duration, 1e9)) if run.closing else None


def _add_served(figures: Figures, losses: Sequence[Loss]) -> None:
    for loss in losses:
        figures.served.add(1 - loss.loss)
