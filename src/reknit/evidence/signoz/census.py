"""Has ClickHouse count all the traffic, by service and by target."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any, Final

from reknit.evidence.sampler import WINDOW, Census, Count
from reknit.evidence.samples import Stream, Target
from reknit.evidence.signoz.arrivals import AHEAD
from reknit.evidence.signoz.client import Client
from reknit.evidence.signoz.filters import Filter, both, compiled, either, named, negated
from reknit.evidence.signoz.queries import COUNT, Json, query
from reknit.measures.definitions import Measure
from reknit.measures.predicates import Test
from reknit.protocol import names
from reknit.protocol.records import Scope

_MAX_SERVICES: Final = 2000
_MAX_TARGETS: Final = 200  # of each kind: the commonest, and those with most bad events
_LENGTHS: Final = (0, 30, 120, 480, 1920)  # the edges of bands of duration, in seconds
_SCOPE: Final = (names.SERVICE, names.ENVIRONMENT)
_RUNS: Final = "countIf(span.parent_span_id = '')"
_HEARTBEAT: Final = compiled(Test(names.KIND, "=", names.HEAL))

_Rows = list[list[Any]]


class CensusQueries:
    """The queries of a census: two for the services, and at most three for each attribute that names targets."""

    def __init__(self, client: Client, measures: Sequence[Measure]) -> None:
        self._client = client
        of_spans = [one for one in measures if one.signal == "traces"]
        self._any_bad = _bad(of_spans)
        self._by_key: defaultdict[str, list[Measure]] = defaultdict(list)
        for measure in of_spans:
            if measure.target_key:
                self._by_key[measure.target_key].append(measure)

    def take(self, wanted: Filter, since: float, until: float, followed: Collection[Stream]) -> Census:
        """A census of the `wanted` spans that ended in this time, which always counts the streams that are followed."""
        window = since - _LENGTHS[-1], until + AHEAD
        within = _ended_in(since, until)
        of_agents = both(within, wanted, negated(_HEARTBEAT))
        asked = {
            "spans": query("spans", of_agents, COUNT, _RUNS, by=_SCOPE, limit=_MAX_SERVICES),
            "runs": _count("runs", both(within, compiled(Test(names.KIND, "=", names.RUN))), None),
            "bad": _count("bad", both(within, self._any_bad), None),
        }
        for number, (key, measures) in enumerate(self._by_key.items()):
            if bad := _bad(measures):
                asked[f"bad {key}"] = _count(f"bad{number}", both(within, bad), key)
            if key != names.SESSION:  # they are too many, and none has a past
                asked[f"events {key}"] = _count(f"events{number}", both(within, _events(measures)), key)
        answers = dict(zip(asked, self._client.scalars(*window, *asked.values()), strict=True))
        scale = WINDOW / (until - since)
        census = Census()
        with self._client.reading():
            spans = _counts([row[:-1] for row in answers["spans"]], None)
            roots = _counts([[*row[:-2], row[-1]] for row in answers["spans"]], None)
            runs = _counts(answers["runs"], None)
            bad_spans = _counts(answers["bad"], None)
            for key, measures in self._by_key.items():
                bad_events = _counts(answers.get(f"bad {key}", []), key)
                listed = answers.get(f"events {key}", [])
                spans |= bad_events | _counts(listed, key)
                bad_spans |= bad_events
                left_out = {*bad_events, *followed} - _counts(listed, key).keys()
                values = {target.value for _, target in left_out if target and target.key == key}
                if values and (len(listed) == _MAX_TARGETS or key == names.SESSION):
                    chosen = either(*(compiled(named(key, value)) for value in sorted(values)))
                    more = _count("A", both(within, _events(measures), chosen), key, _MAX_SERVICES)
                    spans |= _counts(self._client.scalars(*window, more)[0], key)
        for stream, count in spans.items():
            if (stream[0], None) in spans:
                census.streams[stream] = Count(count * scale, bad_spans.get(stream, 0) * scale)
        # Another instrumentor's run is a trace, and has no kind.
        census.runs = {scope: (runs.get((scope, None)) or count) * scale for (scope, _), count in roots.items()}
        return census


def _count(name: str, where: Filter, key: str | None, limit: int = _MAX_TARGETS) -> Json:
    """The groups with the largest counts come first."""
    if key is None:
        return query(name, where, COUNT, by=_SCOPE, limit=_MAX_SERVICES)
    return query(name, where, COUNT, by=(*_SCOPE, key), limit=limit)


def _counts(rows: _Rows, key: str | None) -> dict[Stream, float]:
    found: defaultdict[Stream, float] = defaultdict(float)
    for service, environment, *value, count in rows:
        scope = Scope(str(service or ""), str(environment or names.DEFAULT_ENVIRONMENT))
        found[scope, Target(key, str(value[0] or "")) if key else None] += float(count)
    return dict(found)


def _events(measures: Sequence[Measure]) -> Filter:
    return either(*(compiled(one.event) for one in measures))


def _bad(measures: Sequence[Measure]) -> Filter:
    return either(*(both(compiled(one.event), compiled(one.bad)) for one in measures))


def _ended_in(since: float, until: float) -> Filter:
    """SigNoz knows spans by their starts, so each band of long ones is counted over as long a time, but earlier."""
    bands = []
    for low, high in pairwise(_LENGTHS):
        earlier = high if low else 0
        lasted = f"span.duration_nano >= {low * 10**9} AND span.duration_nano < {high * 10**9}"
        began = f"span.timestamp >= {int(since) - earlier} AND span.timestamp < {int(until) + 1 - earlier}"
        bands.append(both(lasted, began))
    return either(*bands)
