"""A stream's runs in the order that they began, grouped into units.

Runs arrive in the order that they end, which depends on how they went. When a batch starts, its quick failures come
first; when a burst is over, its slow runs come last. Either looks like a fault until the runs are put back in order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from statistics import fmean
from typing import Final, NamedTuple

from reknit.protocol.run_names import without_ids
from reknit.supervisor.detection.aggregator import RunAggregator
from reknit.supervisor.detection.baseline import duration_series
from reknit.supervisor.detection.healthy_values import FEWEST
from reknit.supervisor.detection.runs import Key, ObservedRun

_COUNT_ANEW: Final = 600.0  # a run or session that goes on for hours is evidence more than once
_LONGEST_WAIT: Final = 60.0  # for runs that are known to be under way
_LONGEST_FIRST_WAIT: Final = 600.0  # in a new service
_REPORTED_EVERY: Final = 12.0  # seconds within which a guard says how many runs it has under way
_UNSEEN: Final = 0.5  # runs under way for each that has ended, up to which those that have can speak for all
_LATEST: Final = 12  # bad runs that are looked at; earlier ones may be from another time
_QUICKER: Final = 0.8  # than a healthy run, for a bad one to have overtaken others
_SURGE: Final = 3.0  # times the usual traffic
_RARE: Final = 0.2  # of the limit: a healthy share that no surge of that size can bring over it


class Sighting(NamedTuple):
    """The share of bad events that a run showed at one look."""

    start: float  # its place in the order
    run: ObservedRun
    share: float
    seen_at: float


@dataclass(slots=True)
class CohortUnit:
    """A run, or a session's runs."""

    start: float
    stands_for_session: bool  # it is one run of a session, since sessions are too few or that one is too heavy
    sightings: list[Sighting] = field(default_factory=list)

    @property
    def share(self) -> float:
        """Its share of bad events."""
        return sum(sighting.share for sighting in self.sightings) / len(self.sightings)

    def events(self, key: Key) -> tuple[float, float]:
        """The bad events and all events of its average run."""
        events = [sighting.run.tallies[key].events_shown for sighting in self.sightings]
        bad = sum(sighting.share * count for sighting, count in zip(self.sightings, events, strict=True))
        return bad / len(events), sum(events) / len(events)


def cohort(key: Key, own: Sequence[Sighting], first: float, aggregator: RunAggregator) -> list[Sighting]:
    """What began from this time on, in order: of these sightings, and of the runs that were seen before them."""
    later_looks = [one for one in own if one.start > one.run.began + _COUNT_ANEW]
    runs = dict.fromkeys(one.run for one in own if one.start <= one.run.began + _COUNT_ANEW)
    runs |= dict.fromkeys(chain(aggregator.finished_since(first), aggregator.open_runs()))
    sightings = [*later_looks, *filter(None, (_whole(run, key) for run in runs))]
    # When a sample narrows, it loses some slow runs of a time whose quick ones have all been seen.
    sampled = (one for one in sightings if one.start >= first and aggregator.is_sampled(one.run, key))
    return sorted(sampled, key=attrgetter("start"))


def start_of(run: ObservedRun, last_look: float, now: float) -> float:
    """Where in the order a run's new events belong: at its start, unless it has gone on for long."""
    return last_look if last_look > run.began + _COUNT_ANEW else min(run.began, now)


def _whole(run: ObservedRun, key: Key) -> Sighting | None:
    tally = run.tallies.get(key)
    if tally is None or not tally.watched_at:
        return None
    return Sighting(start_of(run, 0.0, tally.watched_at), run, tally.bad_shown / tally.events_shown, tally.watched_at)


def groupings(sightings: Sequence[Sighting], *, by_run: bool) -> Iterator[list[CohortUnit]]:
    """The units, with each session as one. If some session is much of the traffic, also with its runs apart."""
    yield _units(sightings, [one.run.id if by_run else one.run.unit for one in sightings])
    if not by_run and any(one.run.heavy for one in sightings):
        yield _units(sightings, [one.run.id if one.run.heavy else one.run.unit for one in sightings])


def _units(sightings: Sequence[Sighting], unit_ids: list[str]) -> list[CohortUnit]:
    units = []
    latest: dict[str, CohortUnit] = {}
    for sighting, unit_id in zip(sightings, unit_ids, strict=True):
        unit = latest.get(unit_id)
        if unit is None or sighting.start > unit.start + _COUNT_ANEW:
            unit = CohortUnit(sighting.start, unit_id != sighting.run.unit)
            latest[unit_id] = unit
            units.append(unit)
        unit.sightings.append(sighting)
    return units


def wait_for_good_runs(key: Key, bad: Sequence[Sighting], aggregator: RunAggregator, now: float) -> float:
    """The seconds after these bad runs began by which the good ones that began with them will have been seen.

    It is 0 where they cannot have overtaken enough good ones to matter, so that an outage is not kept waiting.
    """
    return max(_wait_for_first_runs(key, bad, aggregator, now), _wait_for_usual_runs(key, bad[-_LATEST:], aggregator))


def _wait_for_usual_runs(key: Key, bad: Sequence[Sighting], aggregator: RunAggregator) -> float:
    ended = [(one, one.run.closing.duration) for one in bad if one.run.closing]
    if not ended:
        return 0.0
    latest, duration = ended[-1]
    rate = aggregator.baseline.rate(key, latest.run.name)
    rare = rate.runs >= FEWEST and rate.share <= _RARE * aggregator.measures[key.measure].limit
    earlier = [run for run in aggregator.recent if run.finished_at and run.finished_at < bad[0].seen_at]
    if rare and not _is_surge(bad, earlier):
        return 0.0
    healthy = aggregator.baseline.get(duration_series(latest.run.name))
    usual = healthy.usual()
    if not healthy.count:
        if _are_outnumbered(bad, aggregator):
            return _LONGEST_WAIT
        # The few runs of a new name that have ended may all be the quick ones, so the service's others stand in.
        if durations := sorted(run.closing.duration for run in earlier if run.closing):
            usual = max(usual or (0.0, 0.0), (fmean(durations), durations[int(0.9 * len(durations))]))
    if usual is None or fmean(seconds for _, seconds in ended) >= _QUICKER * usual[0]:
        return 0.0
    return usual[1] + max(0.0, latest.seen_at - latest.run.began - duration)


def _wait_for_first_runs(key: Key, bad: Sequence[Sighting], aggregator: RunAggregator, now: float) -> float:
    """The same wait for a run name that is new, of which only its guards can say how many runs are still under way."""
    first = bad[0]
    unreported = now - aggregator.runs_open_at
    if unreported > _REPORTED_EVERY or aggregator.baseline.rate(key, first.run.name).runs >= FEWEST:
        return 0.0
    name = without_ids(first.run.name)
    earlier = [run for run in aggregator.recent if run.finished_at and run.finished_at < first.seen_at]
    if sum(without_ids(run.name) == name for run in earlier) >= FEWEST:
        return 0.0
    ended = sum((run.finished_at or 0) <= aggregator.runs_open_at for run in aggregator.finished_since(first.seen_at))
    if aggregator.runs_open <= _UNSEEN * ended:
        return unreported
    # In a service that has other runs, those that are under way may all be theirs.
    return _LONGEST_WAIT if len(earlier) >= FEWEST else _LONGEST_FIRST_WAIT


def _are_outnumbered(bad: Sequence[Sighting], aggregator: RunAggregator) -> bool:
    """Whether more runs that began among these are still open, and have not been looked at."""
    first = min(one.start for one in bad)
    last = max(one.start for one in bad)
    return sum(first <= run.began <= last and not run.shown for run in aggregator.open_runs()) > len(bad)


def _is_surge(bad: Sequence[Sighting], earlier: Sequence[ObservedRun]) -> bool:
    """Whether bad runs alone begin far faster than all runs did before them."""
    if not earlier:
        return True
    starts = sorted(one.start for one in bad)
    usual_rate = len(earlier) / (bad[0].seen_at - (earlier[0].finished_at or 0))
    return len(starts) - 1 > _SURGE * usual_rate * (starts[-1] - starts[0])
