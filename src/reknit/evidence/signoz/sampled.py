"""Keeps what is read from SigNoz within a budget of rows, however much it holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import Final

from reknit.evidence.sampler import CENSUS_EVERY, WINDOW, Sampler
from reknit.evidence.samples import Sample
from reknit.evidence.signoz.arrivals import (
    AHEAD,
    LATEST,
    STRIDE,
    SWEEP_EVERY,
    Arrivals,
    Record,
    Surge,
    spans_ended_since,
)
from reknit.evidence.signoz.census import CensusQueries
from reknit.evidence.signoz.client import Client
from reknit.evidence.signoz.filters import (
    Filter,
    among,
    attribute,
    both,
    compiled,
    either,
    in_environment,
    named,
    negated,
    one_of,
    quote,
)
from reknit.evidence.signoz.selection import MeasuredRecords
from reknit.evidence.signoz.unguarded import WithUnguarded
from reknit.evidence.target_runs import TargetRuns
from reknit.measures.definitions import Measure
from reknit.measures.predicates import Test
from reknit.protocol import names
from reknit.protocol.records import Scope, Span
from reknit.protocol.sampling import DIGITS, HEX, endings

ROWS_A_SECOND: Final = 1500.0
_FEWEST_ROWS_A_SPAN: Final = 3.0  # A span's id is listed again for as long as its cell grows,
_MOST_ROWS_A_SPAN: Final = 30.0  # so long spans cost more rows than short ones.
_SURGE_SECONDS: Final = 5.0  # of the budget, arriving at once, call for a census
_IDS_A_QUERY: Final = 1000
_RUN_ID: Final = attribute(names.RUN_ID, "string")
_SCORE: Final = compiled(Test(names.KIND, "=", names.SCORE))


class SampledArrivals:
    """What has arrived: all of it while that fits the budget, and otherwise each service's sample."""

    def __init__(
        self, client: Client, measures: Sequence[Measure], since: float, lag: float, budget: float = ROWS_A_SECOND
    ) -> None:
        self.sampler = Sampler()
        self._client = client
        self._lag = lag
        self._budget = budget
        self._selection = MeasuredRecords(measures)
        self._arrivals = WithUnguarded(Arrivals(client, self._selection, since, lag), client, measures, lag)
        self._census = CensusQueries(client, measures)
        self._sampled: Filter = True
        self._target_runs = TargetRuns()
        self._followed_until = since
        self._swept_at = -inf
        self._rows_a_span = _FEWEST_ROWS_A_SPAN
        self._period_from = since
        self._rows = 0  # in this period,
        self._spans = 0  # and the spans that they gave

    @property
    def read_until(self) -> float:
        """The time up to which all of the sample that had arrived has been fetched."""
        return min(self._arrivals.read_until, self._followed_until)

    @property
    def unread_services(self) -> int:
        """How many active services with no guard there is no room to read."""
        return self._arrivals.unread_services

    def poll(self, now: float) -> Iterator[list[Record]]:
        """Each new record once. After an error, the next poll takes up what this one did not give."""
        if now >= self._period_from + CENSUS_EVERY:
            self._end_period(now)
        rows_before = self._client.rows_read
        try:
            yield from self._read(now, _SURGE_SECONDS * self._spans_a_second)
        except Surge:
            self._choose(now)
            yield from self._read(now, inf)
        yield from self._follow_target_runs(now)
        self._rows += self._client.rows_read - rows_before

    @property
    def _spans_a_second(self) -> float:
        return self._budget / self._rows_a_span

    def _end_period(self, now: float) -> None:
        seconds = now - self._period_from
        if self._spans >= self._spans_a_second:
            lately = min(_MOST_ROWS_A_SPAN, max(_FEWEST_ROWS_A_SPAN, self._rows / self._spans))
            self._rows_a_span = (self._rows_a_span + lately) / 2
        if self.sampler.samples or self._spans > self._spans_a_second * seconds:
            self._choose(now)
        self._period_from = now
        self._rows = 0
        self._spans = 0

    def _choose(self, now: float) -> None:
        """After an outage, the traffic that matters is that of the time which is about to be read."""
        until = min(now, self.read_until + STRIDE)
        since = min(self.read_until, until - WINDOW)
        census = self._census.take(self._arrivals.wanted(), since, until, self.sampler.followed)
        self.sampler.choose(census, self._spans_a_second, now)
        self._sampled = sample_filter(self.sampler.samples)

    def _read(self, now: float, most: float) -> Iterator[list[Record]]:
        for records in self._arrivals.poll(now, self._sampled, most):
            spans = [record for record in records if isinstance(record, Span)]
            yield [*self._take(spans, now), *(record for record in records if not isinstance(record, Span))]

    def _take(self, spans: Iterable[Span], now: float) -> list[Span]:
        new = self._target_runs.take(spans, self.sampler.samples, now)
        self._spans += len(new)
        return new

    def _follow_target_runs(self, now: float) -> Iterator[list[Record]]:
        """Find the own spans of those that have ended, then their other spans, and later their scores."""
        runs = self._target_runs
        until = self._arrivals.read_until
        sweep = until >= self._swept_at + SWEEP_EVERY
        oldest = self._followed_until - (LATEST if sweep else 2 * self._lag)
        start, end, lately = spans_ended_since(oldest, until + AHEAD, with_long=sweep)
        sought = [among("span.span_id", some) for some in _in_parts([*runs.open])]
        if sweep and runs.closed:
            sought.append(both(_SCORE, among(_RUN_ID, runs.closed)))
        for where in sought:
            yield self._fetch(start, end, both(lately, where), now)
        for some in _in_parts([*runs.unfetched]):
            began = min(runs.unfetched[run_id] for run_id in some)
            yield self._fetch(began - 1, max(began, now) + AHEAD, among(_RUN_ID, some), now)
            for run_id in some:
                del runs.unfetched[run_id]
        self._followed_until = until
        if sweep:
            self._swept_at = until

    def _fetch(self, start: float, end: float, where: Filter, now: float) -> list[Record]:
        queries = self._selection.span_queries(both(where, self._selection.wanted("traces")))
        with self._client.reading():
            spans = [self._selection.read_span(row) for row in self._client.rows(start, end, *queries)]
        dated = (replace(span, received=min(now, span.start + span.duration + self._lag)) for span in spans)
        return [*self._take(dated, now)]


def sample_filter(samples: Mapping[Scope, Sample]) -> Filter:
    """The filter for the spans that are read under these samples."""
    by_level = defaultdict(list)
    for scope, sample in samples.items():
        if sample.level():
            by_level[sample.level()].append(scope)
    of_services = (both(_in_scopes(scopes), _at_level(level)) for level, scopes in sorted(by_level.items()))
    of_targets = (
        both(_in_scopes([scope]), compiled(named(*target)), _at_level(share.level))
        for scope, sample in sorted(samples.items())
        for target, share in sorted(sample.targets.items())
    )
    others = negated(_in_scopes(scope for scopes in by_level.values() for scope in scopes))
    return either(others, *of_services, *of_targets)


def _in_scopes(scopes: Iterable[Scope]) -> Filter:
    services = defaultdict(list)
    for service, environment in scopes:
        services[environment].append(service)
    field = f"resource.{names.SERVICE}"
    return either(*(both(one_of(field, services[place]), in_environment(place)) for place in sorted(services)))


def _at_level(level: int) -> Filter:
    if not level:
        return True
    not_hex = f"[^{HEX}].{{0,{DIGITS - 1}}}|^.{{0,{DIGITS - 1}}}"
    pattern = quote(f"({'|'.join(endings(level))}|{not_hex})$")
    return either(f"{_RUN_ID} REGEXP {pattern}", both(f"{_RUN_ID} NOT EXISTS", f"span.trace_id REGEXP {pattern}"))


def _in_parts(ids: list[str]) -> Iterator[list[str]]:
    return (ids[first : first + _IDS_A_QUERY] for first in range(0, len(ids), _IDS_A_QUERY))
