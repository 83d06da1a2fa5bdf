"""Detect: CUSUMs for each stream of events.

They run twice. As runs arrive, they say cheaply that a stream deserves a look. Then they are played again over the
same runs, in the order of their starts and with each session as one unit, and only that can raise an alarm.
"""

from collections import OrderedDict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from math import exp, inf, log
from statistics import fmean
from typing import Final

from reknit.measures.definitions import Measure
from reknit.measures.stats import confidence_over
from reknit.protocol.run_names import without_ids
from reknit.supervisor.detection.aggregator import Observation, RunAggregator
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.baseline import MAX_SERIES, HealthyRate
from reknit.supervisor.detection.cohort import CohortUnit, Sighting, cohort, groupings, start_of, wait_for_good_runs
from reknit.supervisor.detection.cusums import CusumTests, cusum_tests
from reknit.supervisor.detection.runs import Key, ObservedRun

_MONTH: Final = 30 * 86400
_RATE_MEMORY: Final = 86400.0  # a daily cycle should not move the threshold
_FEWEST_A_MONTH: Final = 300_000
_FEWEST_STREAMS: Final = 20  # that share the allowance for a false alarm at their start
_MAX_SIGHTINGS: Final = 1000  # of one excursion, and the most runs of an alarm
_SURE: Final = 0.95  # that a share which has risen is over the limit
_SETTLED: Final = 30  # units, with which a share that has risen and is under the limit is the new healthy one
_EARLY_TURNS: Final = 5  # a session's first runs
_LONGEST_PAUSE: Final = 5.0  # seconds between replays, while good runs are waited for
_REPLAY_COST: Final = 50  # sightings that may be played again for each new one


@dataclass(slots=True)
class _Excursion:
    """A stream since its scores left zero."""

    tests: CusumTests
    sightings: deque[Sighting]
    scores: list[float]
    early_scores: list[float]  # without the later runs of long sessions, which could drown the others
    first_start: float = inf  # of its bad runs
    rates: dict[str, HealthyRate] = field(default_factory=dict)  # by run name; learned if it ends with no alarm
    skip: int = 0  # sightings before the next replay


class Detector:
    """Raises an alarm when a stream's CUSUM passes the threshold, and learns each stream's healthy share."""

    def __init__(self, aggregator: RunAggregator, now: float) -> None:
        self._aggregator = aggregator
        self._baseline = aggregator.baseline
        self._excursions = OrderedDict[Key, _Excursion]()  # the longest unseen first
        self._waiting: dict[Key, float] = {}  # for good runs to end, until this time
        self._uncounted = 0
        self._observations = 0.0
        self._seconds = 10.0
        self._at = now
        self.threshold = log(2 * _FEWEST_A_MONTH)

    def observe(self, observation: Observation, now: float) -> Alarm | None:
        """Add an observation to its stream, and give the alarm if it raises one."""
        key, run, share = observation
        tally = run.tallies[key]
        start = start_of(run, tally.watched_at, now)
        tally.watched_at = now
        excursion = self._excursions.get(key)
        if excursion is None and not share:
            rate = self._rate_to_learn(key, run.name, now)
            rate.add(0.0, is_new_unit=self._is_new_unit(run.turn))
            self._uncounted += rate.bad > 0  # a stream that has never been bad cannot raise an alarm
            return None
        self._uncounted += 1
        excursion = excursion or self._begin(key, run.name)
        self._excursions.move_to_end(key)
        self._add(key, excursion, Sighting(start, run, share, now))
        if not any(excursion.scores) and not any(excursion.early_scores):
            self._end(key, excursion.rates, now)
            return None
        excursion.skip -= 1
        if not share or excursion.skip > 0:
            return None
        highest = list(map(max, excursion.scores, excursion.early_scores))
        return self._replay(key, excursion, now) if excursion.tests.passed(highest, self.threshold) else None

    def advance(self, now: float) -> list[Alarm]:
        """Keep the threshold in step with the traffic, and give the alarms that were waiting for good runs to end."""
        if self._uncounted:
            self._set_threshold(now)
        due = [key for key, until in self._waiting.items() if until <= now]
        return [alarm for key in due if (alarm := self._replay(key, self._excursions[key], now))]

    def forget(self, key: Key) -> None:
        """Start a stream afresh, and learn nothing from what it has lately shown."""
        self._excursions.pop(key, None)
        self._waiting.pop(key, None)

    def _set_threshold(self, now: float) -> None:
        """All streams together may give half a false alarm a month, for each way of grouping their runs."""
        elapsed = max(0.0, now - self._at)
        self._at = now
        kept = exp(-elapsed / _RATE_MEMORY)
        self._observations = self._observations * kept + self._uncounted
        self._seconds = self._seconds * kept + elapsed
        self._uncounted = 0
        self.threshold = log(2 * max(_FEWEST_A_MONTH, _MONTH * self._observations / self._seconds))

    def _is_new_unit(self, turn: int) -> bool:
        return not turn or self._aggregator.fixed_sessions

    def _is_learned(self, key: Key) -> bool:
        """A session is gone before it has a past, so what is learned of one is thrown away."""
        return not self._baseline.frozen and self._aggregator.measures[key.measure].target_kind != "session"

    def _rate_to_learn(self, key: Key, run_name: str, now: float) -> HealthyRate:
        if not self._is_learned(key):
            return replace(self._baseline.rate(key, run_name))
        return self._baseline.rate_in_use(key, run_name, now)

    def _begin(self, key: Key, run_name: str) -> _Excursion:
        allowed = self._aggregator.allowed_runs
        while len(self._excursions) >= max(50, allowed // 5):
            self.forget(next(iter(self._excursions)))
        measure = self._aggregator.measures[key.measure]
        tests = cusum_tests(measure.limit, measure.is_relative)
        # These scores only prompt a replay, so they take the most generous head start.
        scores = self._first_scores(key, tests, [self._baseline.rate(key, run_name).in_units()], streams=1)
        excursion = _Excursion(tests, deque(maxlen=min(_MAX_SIGHTINGS, 2 * allowed)), scores, scores)
        self._excursions[key] = excursion
        return excursion

    def _first_scores(self, key: Key, tests: CusumTests, past: Collection[HealthyRate], *, streams: int) -> list[float]:
        """A stream whose past is not being kept would seem new for ever, so it gets no head start."""
        if not self._is_learned(key) or len(self._baseline.rates) >= MAX_SERIES:
            return tests.start()
        return tests.head_start(self.threshold, streams, sum(one.runs for one in past), sum(one.bad for one in past))

    def _add(self, key: Key, excursion: _Excursion, sighting: Sighting) -> None:
        start, run, share, _ = sighting
        excursion.sightings.append(sighting)
        if share and start < excursion.first_start:
            excursion.first_start = start
        name = without_ids(run.name)
        rate = excursion.rates.get(name)
        if rate is None:
            rate = replace(self._baseline.rate(key, run.name))
            if len(excursion.rates) < _MAX_SIGHTINGS:
                excursion.rates[name] = rate
        rate.add(share, is_new_unit=self._is_new_unit(run.turn))
        scores = excursion.tests.add(excursion.scores, share, rate.share)
        if run.turn < _EARLY_TURNS:
            alike = excursion.early_scores == excursion.scores
            early_scores = scores if alike else excursion.tests.add(excursion.early_scores, share, rate.share)
            excursion.early_scores = early_scores
        elif not any(scores) and max(excursion.early_scores) < 1:
            excursion.early_scores = scores  # or it would last for as long as no new session came
        excursion.scores = scores

    def _end(self, key: Key, rates: dict[str, HealthyRate], now: float) -> None:
        self.forget(key)
        for run_name, rate in rates.items():
            self._rate_to_learn(key, run_name, now).become(rate)

    def _replay(self, key: Key, excursion: _Excursion, now: float) -> Alarm | None:
        self._waiting.pop(key, None)
        aggregator = self._aggregator
        bad = [sighting for sighting in excursion.sightings if sighting.share]
        if not bad:
            return None
        last = max(sighting.start for sighting in bad)
        wait = wait_for_good_runs(key, bad, aggregator, now)
        if wait and last > now - wait:
            last = now - wait
            self._waiting[key] = now + min(max(0.2, wait / 30), _LONGEST_PAUSE)
        sightings = cohort(key, excursion.sightings, excursion.first_start, aggregator)
        past = self._rates_before(key, excursion, sightings)
        excursion.skip = max(len(sightings), len(excursion.sightings)) // _REPLAY_COST
        measure = aggregator.measures[key.measure]
        by_run = aggregator.fixed_sessions or measure.target_kind == "session"
        risen = []
        for units in groupings([one for one in sightings if one.start <= last], by_run=by_run):
            window, is_over = self._find_rise(key, past, units, {sighting.run for sighting in bad})
            if is_over and (alarm := _alarm(key, measure, window)).over_limit:
                self.forget(key)
                return alarm
            risen.append(window)
        if risen[-1] and all(_has_settled(key, measure, window) for window in risen if window):
            self._end(key, _rates_of(risen[-1]), now)
        return None

    def _find_rise(
        self, key: Key, past: dict[str, HealthyRate], units: Sequence[CohortUnit], new: set[ObservedRun]
    ) -> tuple[Sequence[CohortUnit], bool]:
        """The units in which a test passes at one of the new bad runs, and whether they are over the limit."""
        measure = self._aggregator.measures[key.measure]
        tests = cusum_tests(measure.limit, measure.is_relative)
        # Where runs stand as units now, so did the same part of the earlier ones.
        part = sum(unit.stands_for_session for unit in units) / max(1, sum(len(unit.sightings) for unit in units))
        rates = {name: rate.in_units(part) for name, rate in past.items()}
        streams = max(_FEWEST_STREAMS, sum(rate.bad > 0 for rate in self._baseline.rates.values()))
        scores = self._first_scores(key, tests, rates.values(), streams=streams)
        starts = [0] * len(scores)
        bad_sums = [0.0]
        limit_sums = [0.0]
        event_sums = [(0.0, 0.0)]
        risen = slice(0, 0)
        over = None
        for index, unit in enumerate(units):
            share = unit.share
            run = unit.sightings[0].run
            rate = rates[without_ids(run.name)]
            rate.add(share, is_new_unit=True)
            starts = [start if score else index for start, score in zip(starts, scores, strict=True)]
            scores = tests.add(scores, share, rate.share)
            bad_sums.append(bad_sums[-1] + share)
            limit_sums.append(limit_sums[-1] + measure.limit_above(run.tallies[key].usual))
            bad_events, events = unit.events(key)
            event_sums.append((event_sums[-1][0] + bad_events, event_sums[-1][1] + events))
            if not share or new.isdisjoint(one.run for one in unit.sightings):
                continue
            for test in tests.passed(scores, self.threshold):
                start = starts[test]
                count = index + 1 - start
                risen = slice(start, index + 1)
                limit = (limit_sums[-1] - limit_sums[start]) / count
                bad = bad_sums[-1] - bad_sums[start]
                if bad > limit * count:
                    # Retries make a run's share understate that of calls: half of them failing is a third by run.
                    bad_events, events = (
                        end - begin for begin, end in zip(event_sums[start], event_sums[-1], strict=True)
                    )
                    bad = max(bad, count * bad_events / events)
                if confidence_over(bad, count, limit) >= _SURE:
                    over = risen
                    break
        return units[over or risen], over is not None

    def _rates_before(self, key: Key, excursion: _Excursion, sightings: Sequence[Sighting]) -> dict[str, HealthyRate]:
        """Each run name's past, without these runs."""
        rates: dict[str, HealthyRate] = {}
        for sighting in sightings:
            name = without_ids(sighting.run.name)
            if name not in rates:
                rates[name] = replace(excursion.rates.get(name) or self._baseline.rate(key, name))
            rates[name].remove(sighting.share, is_new_unit=self._is_new_unit(sighting.run.turn))
        return rates


def _alarm(key: Key, measure: Measure, units: Sequence[CohortUnit]) -> Alarm:
    sightings = [sighting for unit in units for sighting in unit.sightings]
    runs = tuple(dict.fromkeys(sighting.run for sighting in sightings))[-_MAX_SIGHTINGS:]
    return Alarm.over(runs, key, measure, min(sighting.seen_at for sighting in sightings if sighting.share))


def _has_settled(key: Key, measure: Measure, units: Sequence[CohortUnit]) -> bool:
    usual = fmean(unit.sightings[0].run.tallies[key].usual for unit in units)
    bad_events, events = map(sum, zip(*(unit.events(key) for unit in units), strict=True))
    share: float = max(fmean(unit.share for unit in units), bad_events / events)
    return len(units) >= _SETTLED and share <= measure.limit_above(usual)


def _rates_of(units: Sequence[CohortUnit]) -> dict[str, HealthyRate]:
    rates: dict[str, HealthyRate] = {}
    for unit in units:
        name = without_ids(unit.sightings[0].run.name)
        rates.setdefault(name, HealthyRate()).add(unit.share, is_new_unit=True)
    return rates
