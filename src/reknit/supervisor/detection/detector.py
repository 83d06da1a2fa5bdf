"""Detect: a CUSUM for each stream of events, over units rather than calls."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import exp, log
from typing import Final

from reknit.measures.definitions import Measure
from reknit.measures.stats import Mean, confidence_over, fault_step
from reknit.store.incidents import Side
from reknit.supervisor.detection.aggregator import Observation, RunAggregator
from reknit.supervisor.detection.runs import Key, ObservedRun, side_of

_MONTH: Final = 30 * 86400
_RATE_MEMORY: Final = 86400.0  # a daily cycle should not move the threshold
_FEWEST_A_MONTH: Final = 300_000
_MAX_EXCURSIONS: Final = 10_000
_MAX_UNITS: Final = 2000
_COUNT_ANEW: Final = 600.0  # a run or session that goes on for hours is evidence more than once


@dataclass(frozen=True, slots=True, kw_only=True)
class Alarm:
    """A stream that seems to be over its limit, with the runs that show it."""

    key: Key
    measure: Measure
    onset: float
    runs: tuple[ObservedRun, ...]  # those since the onset, good and bad
    before: Side

    @classmethod
    def over(cls, runs: tuple[ObservedRun, ...], key: Key, measure: Measure, onset: float) -> "Alarm":
        """An alarm whose figures are those of these runs."""
        return cls(key=key, measure=measure, onset=onset, runs=runs, before=side_of(runs, key))

    @property
    def confidence(self) -> float:
        """How sure it is that the true share is over the limit."""
        return confidence_over(self.before.bad, self.before.units, self.measure.limit)

    @property
    def over_limit(self) -> bool:
        """Whether the measured share is over the limit."""
        return (self.before.share or 0.0) > self.measure.limit

    @property
    def bad_runs(self) -> list[ObservedRun]:
        """The runs with a bad event in the stream."""
        return [run for run in self.runs if run.share(self.key)]


@dataclass(slots=True)
class _Excursion:
    onset: float
    score: float = 0.0
    runs: deque[ObservedRun] = field(default_factory=lambda: deque(maxlen=1000))
    units: dict[str, tuple[float, Mean]] = field(default_factory=dict)  # each one's first time, and its share so far

    def add(self, run: ObservedRun, share: float, limit: float, by_run: bool, now: float) -> None:
        """A unit counts once: what more is seen of it corrects its step, and adds no other."""
        unit = run.id if by_run else run.unit
        self.runs.append(run)
        since, mean = self.units.pop(unit, (now, Mean()))
        if now > since + _COUNT_ANEW:
            since = now
            mean = Mean()
        if mean.count:
            self.score -= fault_step(mean.total / mean.count, limit)
        mean.add(share)
        self.score += fault_step(mean.total / mean.count, limit)
        self.units[unit] = since, mean
        if len(self.units) > _MAX_UNITS:
            del self.units[next(iter(self.units))]

    def missed_runs(self, key: Key, recent: Iterable[ObservedRun]) -> list[tuple[ObservedRun, float]]:
        """Runs that began among the bad ones, and were over before the first of those was seen.

        When traffic falls, the slow runs of a burst end with few quick ones beside them, and look like a fault.
        """
        began = sorted(run.began for run in self.runs if run.share(key))
        counted = set(self.runs)
        since = began[len(began) // 4] if began else float("inf")
        missed = (run for run in recent if since <= run.began and (run.finished_at or 0) < self.onset)
        return [(run, share) for run in missed if run not in counted and (share := run.share(key)) is not None]


class Detector:
    """A change detector, which raises an alarm when a stream's CUSUM passes the threshold.

    Holds state only for streams that have lately been bad, so a healthy target costs nothing.
    """

    def __init__(self, now: float) -> None:
        self._excursions: dict[Key, _Excursion] = {}
        self._observations = 0.0
        self._seconds = 10.0
        self._at = now
        self.threshold = 0.0
        self.count(0, now)

    def count(self, observations: int, now: float) -> None:
        """Set the threshold so that all streams together give half a false alarm a month, at the very most."""
        elapsed = max(0.0, now - self._at)
        self._at = now
        kept = exp(-elapsed / _RATE_MEMORY)
        self._observations = self._observations * kept + observations
        self._seconds = self._seconds * kept + elapsed
        self.threshold = log(2 * max(_FEWEST_A_MONTH, _MONTH * self._observations / self._seconds))

    def observe(self, observation: Observation, aggregator: RunAggregator, now: float) -> Alarm | None:
        """Add an observation to its stream, and give the alarm if it raises one."""
        key = observation.key
        excursion = self._excursions.get(key)
        if excursion is None:
            if not observation.share:
                return None
            if len(self._excursions) >= _MAX_EXCURSIONS:
                del self._excursions[next(iter(self._excursions))]
            excursion = _Excursion(now)
            self._excursions[key] = excursion
        measure = aggregator.measures[key.measure]
        by_run = aggregator.fixed_sessions or measure.target_kind == "session"
        excursion.add(observation.run, observation.share, measure.limit, by_run, now)
        if excursion.score >= self.threshold:
            for run, share in excursion.missed_runs(key, aggregator.recent):
                excursion.add(run, share, measure.limit, by_run, now)
        if 0 < excursion.score < self.threshold:
            return None
        del self._excursions[key]
        if excursion.score <= 0:
            return None
        alarm = Alarm.over(tuple(dict.fromkeys(excursion.runs)), key, measure, excursion.onset)
        return alarm if alarm.over_limit else None

    def forget(self, key: Key) -> None:
        """Start a stream afresh."""
        self._excursions.pop(key, None)
