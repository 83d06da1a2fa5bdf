"""A cure's trial: its units, and how far the cure reaches."""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Final

from reknit.evidence.samples import ON_EVERY_SPAN, Target
from reknit.measures.stats import Mean, wilson
from reknit.protocol import names
from reknit.protocol.run_names import without_ids
from reknit.supervisor.detection.aggregator import RunAggregator
from reknit.supervisor.detection.runs import Key, ObservedRun
from reknit.supervisor.trials.comparison import is_excused
from reknit.supervisor.trials.counts import Counts
from reknit.supervisor.trials.units import MAX_RUN_NAMES, UnitCounter

_PROPAGATION: Final = 1.0  # a run that began this soon after the cure is not held against its coverage


@dataclass(frozen=True, slots=True)
class Coverage:
    """How far a cure reaches, in the latest runs that began after it, each counted by itself."""

    share: float | None = None  # that began in an agent holding the lease
    treated_bad: float = 0.0  # the share of bad events in the treated ones
    uncovered_bad: float = 0.0  # what the rest add to the service's share,
    uncovered_high: float = 0.0  # and the most that they may add
    drop_by_run: float = 0.0  # in users served, from the healthy level, on the treated side
    drop_by_session: float = 0.0
    other_faults: bool = False  # the service has another fault just now


class Trial(UnitCounter[Counts]):
    """Feeds units to one cure's counts, and measures its coverage."""

    def __init__(self, counts: Counts, aggregator: RunAggregator, lag: float) -> None:
        super().__init__(counts, aggregator, lag)
        self.key = counts.key
        target = aggregator.target_of(self.key)
        # Until it calls a narrow cure's target, a run is alike on both sides. Another cure may decide that it does.
        by_call = (counts.narrow or not counts.guarded) and target and target.key in (names.TOOL, names.MODEL)
        if by_call or (target and target.key in ON_EVERY_SPAN):
            self.target = target
        self._since_cure = deque[tuple[float, float | None]](maxlen=500)  # a run's start, and its share if uncovered
        self._treated = deque[float](maxlen=200)
        self._drops = deque[tuple[str, float]](maxlen=200)  # a treated run's unit, and its drop from healthy
        self._coverage: Coverage | None = None
        self._has_other_faults = False

    def sample_levels(self) -> tuple[int, int]:
        """The level of the runs that guards are to report as they start, and of those to report at the target."""
        sample = self._aggregator.sample
        is_known_at_start = self.target is not None and self.target.key in ON_EVERY_SPAN
        return sample.level(self.target if is_known_at_start else None), sample.level(self.target)

    def advance(self, now: float) -> None:
        """Count the units that are ready, and the treated ones outside the sample that they stand for."""
        treated = self.counts.treated.share
        before = treated.count
        super().advance(now)
        self.counts.unread_treated += (treated.count - before) * (self._aggregator.sample.one_in(self.target) - 1)

    def _target_of(self, run: ObservedRun) -> Target | None:
        return self.target if not self.counts.guarded and self.key in run.tallies else super()._target_of(run)

    def note_other_faults(self, others: Collection[Key], independent: Iterable[Key]) -> None:
        """Take the service's other faults. Those that are `independent` of the cure are not held against it."""
        self._independent_faults = self._independent_faults.union(independent).intersection(others)
        if self._has_other_faults != bool(others):
            self._has_other_faults = bool(others)
            self._coverage = None

    def finished(self, run: ObservedRun) -> None:
        """Count a finished run towards the cure's coverage."""
        counts = self.counts
        tally = run.tallies.get(self.key)
        if counts.began is None or run.began < counts.began + _PROPAGATION:
            return
        if not self._aggregator.is_sampled(run, self.key):
            return
        self._coverage = None
        self._note_run_name(run)
        treated = not counts.guarded or run.lists(names.TREATED, self.lease_id)
        if treated and run.closing and counts.concerns(run) and not is_excused(run, False, self._independent_faults):
            loss = counts.loss_of(run, self._aggregator.baseline)
            self._drops.append((run.unit, loss.loss - (loss.healthy or 0.0)))
        if tally is None or not tally.events:
            return
        covered = treated or run.lists(names.HOLDOUT, self.lease_id)
        self._since_cure.append((run.began, None if covered else tally.bad / tally.events))
        if treated:
            self._treated.append(tally.wasted / tally.events)

    def _note_run_name(self, run: ObservedRun) -> None:
        """Count the later runs of a name that turns out to use the cure's target, such as a nightly batch."""
        counts = self.counts
        name = without_ids(run.name)
        if not counts.narrow or not counts.run_names or name in counts.run_names or not counts.concerns(run):
            return
        # With too many names to list, every run counts.
        counts.run_names = [*counts.run_names, name] if len(counts.run_names) < MAX_RUN_NAMES else []

    def coverage(self) -> Coverage:
        """How far the cure reaches."""
        if self._coverage is None:
            self._coverage = self._measure_coverage()
        return self._coverage

    def _measure_coverage(self) -> Coverage:
        # A lease that no agent had yet, as when the supervisor was away, says nothing of how far it will reach.
        reached_at = min((began for began, share in self._since_cure if share is None), default=0.0)
        shares = [share for began, share in self._since_cure if began >= reached_at]
        runs = len(shares)
        if not runs:
            return Coverage(None if self.counts.guarded else 1.0, other_faults=self._has_other_faults)
        covered = shares.count(None)
        bad = sum(filter(None, shares))
        high = wilson(bad, runs, z=2.6)[1] if covered < runs else 0.0
        sessions: dict[str, Mean] = {}
        for unit, drop in self._drops:
            sessions.setdefault(unit, Mean()).add(drop)
        return Coverage(
            share=covered / runs,
            treated_bad=sum(self._treated) / max(1, len(self._treated)),
            uncovered_bad=bad / runs,
            uncovered_high=high,
            drop_by_run=sum(drop for _, drop in self._drops) / max(1, len(self._drops)),
            drop_by_session=sum(mean.total / mean.count for mean in sessions.values()) / max(1, len(sessions)),
            other_faults=self._has_other_faults,
        )

    def should_be_well(self, run: ObservedRun) -> bool:
        """Whether a bad run would speak against a verdict of healed."""
        tally = run.tallies[self.key]
        refused = self.counts.worked_around and tally.unserved > tally.wasted
        return not refused and not run.lists(names.HOLDOUT, self.lease_id)
