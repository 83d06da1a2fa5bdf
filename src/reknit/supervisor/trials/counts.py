"""What a cure's trial has measured so far. It is stored as it goes, so a restart loses and repeats nothing."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Final

from reknit.measures.stats import Bet, Cusum, DifferenceBet, Mean, fault_step, recovery_step, wilson
from reknit.protocol import names
from reknit.protocol.run_names import without_ids
from reknit.supervisor.detection.baseline import Baseline
from reknit.supervisor.detection.runs import EventCount, Key, ObservedRun
from reknit.supervisor.detection.served import signs_apart_from, skipped_tools, skipped_tools_series
from reknit.supervisor.trials.comparison import PriceName
from reknit.supervisor.trials.outcomes import MARGINS, Loss, Outcome, Unit
from reknit.supervisor.trials.units import MAX_RUN_NAMES, TrialCounts

# The failure modes that are about a price, and which.
PRICE_MODES: Final[Mapping[str, PriceName]] = {"slow_calls": "seconds", "cost_spike": "usd"}

_MASKED: Final = 0.25  # of a spared unit
_UNITS_OF_NAME: Final = 5  # to say that a run name is not served
_UNSET: Final = Key("", "")
_OVERDUE: Final = EventCount(events=1, bad=1, unserved=1, wasted=1)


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
class Counts(TrialCounts):
    """One cure's trial: its design, the comparison of its sides, and what is particular to its incident."""

    # Fixed when the cure is applied
    key: Key = _UNSET  # the incident's stream
    limit: float
    healthy: float = 0.0  # the stream's share before the fault
    late: bool  # the measure's events may come after the run's end, as scores and logs do
    stops_runs: bool  # cutting bad runs short is the cure's purpose
    scores_lost_runs: bool = True  # a run that failed or was cancelled may get a score, which is then waited for
    full_holdout: float = 0.0  # the most that may go without the cure
    aim: PriceName | None = None  # the price that the cure must lower, if the fault is slowness or cost
    fault_reasons: list[str] = field(default_factory=list)  # how the fault left users unserved

    served: Reading = field(default_factory=Reading)  # the incident's measure, where a stopped call or run is bad
    waste: Reading = field(default_factory=Reading)  # and where it is not
    new_failures: Outcome = field(default_factory=Outcome)  # users left unserved in ways that the fault did not
    decline: Cusum = field(default_factory=Cusum)  # that those have begun since the verdict
    spared: float = 0.0  # holdout units that have escaped them meanwhile
    drop_by_name: dict[str, Mean] = field(default_factory=dict)  # in treated users served, from the healthy level
    without_tools: Outcome = field(default_factory=Outcome)  # runs that ended well and used no tool
    excess: dict[str, Mean] = field(default_factory=dict)  # by measure: treated runs' share of slow or costly events
    ignored: Mean = field(default_factory=Mean)  # treated runs whose switched calls the first model answered
    refused: Mean = field(default_factory=Mean)  # and those in which a provider refused the changed request
    recovery: Cusum = field(default_factory=Cusum)  # of the fault itself, apart from the cure
    lopsided: Bet = field(default_factory=Bet)  # that fewer treated units start than the split assigns
    worked_around: bool = False  # it was healed with calls refused, on the word of the scores
    prices_told: list[str] = field(default_factory=list)  # the modes over whose limits a notice has said it is
    acted: int = 0
    unread_treated: int = 0  # about how many treated units were outside the sample
    overdue: int = 0

    def awaits(self, unit: Unit) -> bool:
        """Whether something that the verdict needs may still come."""
        return any(
            (self.late and self.key not in run.tallies) or self._awaits_score(run)
            for run in unit.runs
            if run not in unit.overdue
        )

    def _awaits_score(self, run: ObservedRun) -> bool:
        may_be_scored = self.scores_lost_runs or run.failed is False
        return may_be_scored and self.usual_score is not None and self.usual_score not in run.scores

    def count_ending(self, unit: Unit, baseline: Baseline, other_faults: Collection[Key], now: float) -> None:
        """Count how a unit's runs ended."""
        self.last_unit_at = now
        self.overdue += len(unit.overdue)
        if unit.holdout:
            self.lopsided.over(unit.held, unit.holdout)
        if not self.late:
            self._count_measure(unit, now)
        unit = self._concerned(unit)
        losses = self.add_ending(unit, baseline, other_faults)
        self._count_new_failures(unit, losses, now)
        self._count_by_name(unit, losses)
        self._count_tool_use(unit, baseline)
        if not unit.held:
            for run in unit.runs:
                self._note_treated_run(run)

    def count_scores(self, unit: Unit, baseline: Baseline, other_faults: Collection[Key], now: float) -> None:
        """Count a unit's scores, and any other events that come after its runs' ends."""
        if self.late:
            self._count_measure(unit, now)
        self.add_scores(self._concerned(unit), baseline, other_faults)

    def was_doomed(self, run: ObservedRun) -> bool:
        """Whether the run had the fault that the cure is meant to stop runs for."""
        return self.stops_runs and run.suffered(self.key)

    def usual_signs(self, run: ObservedRun, shown_signs: Mapping[str, float]) -> Mapping[str, float]:
        """Those weak signs of a run without the cure that the fault cannot have brought about."""
        return signs_apart_from(self.key, run, shown_signs)

    def concerns(self, run: ObservedRun) -> bool:
        """Whether the cure can have touched a run. Others would only dilute what it did."""
        return not self.narrow or self.key in run.tallies or self.key.called in run.last_calls

    def unserved_name(self, drop: float) -> str | None:
        """A run name that is served this much less than in healthy times, though the others may outweigh it."""
        for name, mean in self.drop_by_name.items():
            is_low = mean.count >= _UNITS_OF_NAME and mean.total >= drop * mean.count
            if is_low and len(self.drop_by_name) > 1 and wilson(mean.total, mean.count, z=2.6)[0] > MARGINS[-1]:
                return name
        return None

    def _count_by_name(self, unit: Unit, losses: Sequence[Loss]) -> None:
        ended = [run for run in unit.runs if run.closing or run in unit.overdue]
        latest = {without_ids(run.name): (run, loss) for run, loss in zip(ended, losses, strict=True) if run.name}
        for name, (run, loss) in latest.items():
            drop = loss.loss - (loss.healthy or 0.0)
            if unit.held:
                if drop > 0.5 and not run.suffered(self.key):  # it fails without the cure too, and not of the fault
                    self.drop_by_name.pop(name, None)
            elif not loss.excused and (name in self.drop_by_name or len(self.drop_by_name) < MAX_RUN_NAMES):
                self.drop_by_name.setdefault(name, Mean()).add(drop)

    def _count_tool_use(self, unit: Unit, baseline: Baseline) -> None:
        losses = []
        for run in unit.runs:
            skipped = skipped_tools(run)
            healthy = baseline.mean(skipped_tools_series(run.name))
            if skipped is not None and healthy is not None:
                losses.append(Loss(skipped, skipped, healthy))
        self.without_tools.add(unit, losses)

    def _count_measure(self, unit: Unit, now: float) -> None:
        tallies = [_OVERDUE if run in unit.overdue else run.tallies.get(self.key) for run in unit.runs]
        shares = [(one.unserved / one.events, one.wasted / one.events) for one in tallies if one and one.events]
        if not shares:
            return
        unserved, wasted = (sum(column) / len(shares) for column in zip(*shares, strict=True))
        (self.holdout if unit.held else self.treated).share.add(unserved)
        self.served.add(unit, unserved, self.limit)
        self.waste.add(unit, wasted, self.limit)
        acted = any(run.lists(names.ACTED, self.lease_id) for run in unit.runs)
        self.acted += acted
        if unit.held:
            self.recovery.add(recovery_step(unserved, self.limit, self.healthy), now)
        elif self.guarded and not unit.holdout:
            # With no holdout, the sign that the fault has gone is that the cure finds nothing to do.
            self.recovery.add(recovery_step(max(unserved, acted), self.limit, self.healthy), now)

    def _count_new_failures(self, unit: Unit, losses: Sequence[Loss], now: float) -> None:
        known = set(self.fault_reasons)
        new = [one._replace(loss=0.0, harm=0.0) if known.issuperset(one.reasons) else one for one in losses]
        self.new_failures.add(unit, new)
        own = [one.loss for one in new if not one.excused]
        if not own or not self.judged:
            return
        loss = sum(own) / len(own)
        if not unit.held:
            limit = min(0.9, 3 * (self.by_signs.level.value or 0.0) + MARGINS[-1])
            self.decline.add(fault_step(loss, limit), now)
        elif loss > 0.5:  # it is not the cure's doing
            self.decline = Cusum()
        else:  # a run that the old fault struck may not have got as far as the new one
            self.spared += _MASKED if any(one.loss for one in losses) else 1.0
        if not self.decline.score:
            self.spared = 0.0

    def _note_treated_run(self, run: ObservedRun) -> None:
        self.refused.add(run.lists(names.REFUSED_LEASES, self.lease_id))
        if run.switch_ignored is not None:
            self.ignored.add(run.switch_ignored)
        worst: dict[str, float] = {}
        for key in run.tallies:
            if key.measure.partition("/")[0] in PRICE_MODES:
                worst[key.measure] = max(worst.get(key.measure, 0.0), run.share(key) or 0.0)
        for measure, share in worst.items():
            self.excess.setdefault(measure, Mean()).add(share)

    def _concerned(self, unit: Unit) -> Unit:
        return replace(unit, runs=[run for run in unit.runs if run in unit.overdue or self.concerns(run)])
