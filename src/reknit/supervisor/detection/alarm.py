"""An alarm: a stream that seems to be over its limit."""

from collections import Counter
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Final

from reknit.measures.definitions import Measure
from reknit.measures.stats import confidence_over
from reknit.store.incidents import Side
from reknit.supervisor.detection.runs import Key, ObservedRun, side_of

_CLEARLY: Final = 0.9  # a limit that follows a healthy share near 100% is passed by any few units


@dataclass(frozen=True, slots=True, kw_only=True)
class Alarm:
    """A stream that seems to be over its limit, with the runs that show it."""

    key: Key
    measure: Measure  # if it is relative, with the limit that the healthy share of these runs gives
    onset: float
    runs: tuple[ObservedRun, ...]  # those since the onset, good and bad
    before: Side

    @classmethod
    def over(cls, runs: tuple[ObservedRun, ...], key: Key, measure: Measure, onset: float) -> "Alarm":
        """An alarm whose figures are those of these runs."""
        if measure.is_relative and (usual := [run.tallies[key].usual for run in runs if key in run.tallies]):
            measure = replace(measure, limit=measure.limit_above(fmean(usual)))
        return cls(key=key, measure=measure, onset=onset, runs=runs, before=side_of(runs, key))

    @property
    def confidence(self) -> float:
        """How sure it is that the true share is over the limit."""
        return confidence_over(self.before.bad, self.before.units, self.measure.limit)

    @property
    def over_limit(self) -> bool:
        """Whether the measured share is over the limit."""
        if self.measure.is_relative:
            return self.confidence >= _CLEARLY
        return (self.before.share or 0.0) > self.measure.limit

    @property
    def bad_runs(self) -> list[ObservedRun]:
        """The runs with a bad event in the stream."""
        return [run for run in self.runs if run.share(self.key)]

    @property
    def run_name(self) -> str:
        """The commonest name among its bad runs."""
        names = Counter(run.name for run in self.bad_runs or self.runs)
        return max(names, key=names.__getitem__, default="")
