"""The services in SigNoz that have no guard: their spans are another instrumentor's, and are translated as read."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import Final

from reknit.evidence import dialects
from reknit.evidence.open_traces import OpenTraces
from reknit.evidence.signoz import rows
from reknit.evidence.signoz.arrivals import AHEAD, LATEST, SWEEP_EVERY, Arrivals, Record, spans_ended_since
from reknit.evidence.signoz.client import PAGE, Client
from reknit.evidence.signoz.filters import (
    Filter,
    Signal,
    attribute,
    both,
    compiled,
    either,
    negated,
    of_service,
    one_of,
)
from reknit.evidence.signoz.queries import COUNT, IN_A_RUN, Json, query
from reknit.evidence.signoz.selection import MeasuredRecords, unknown_keys
from reknit.measures.definitions import Measure
from reknit.measures.predicates import Test
from reknit.protocol import names
from reknit.protocol.records import Scope, Span

MAX_UNGUARDED: Final = 500  # services, each of which every query names
_HELD_WEIGHT: Final = 2  # a service that is being read gives way only to one that is this many times as busy


def _marked_as(*kinds: str) -> Filter:
    """The filter for at least those spans that a dialect gives one of these kinds."""
    found: list[Filter] = []
    for marker in dialects.MARKERS:
        if marker.instrumentor:  # SigNoz keeps that apart from a span's attributes
            continue
        if marker.otherwise in kinds:
            found.append(f"{attribute(marker.key, 'string')} EXISTS")
        else:
            values = (value for value, kind in marker.kinds.items() if kind in kinds)
            found += (compiled(Test(marker.key, "contains", value)) for value in values)
    return either(*found)


_OF_AN_AGENT: Final = _marked_as(names.MODEL_CALL, names.TOOL_CALL, names.STEP)
_OF_A_TOOL: Final = _marked_as(names.TOOL_CALL)
_UNTRANSLATED: Final = negated(compiled(Test(names.KIND, "exists")))
_ROOT: Final = "span.parent_span_id = ''"


class _DialectSpans:
    """The `Selection` of some services' calls, steps and roots, without their prompts or their tools' arguments."""

    def __init__(self, measures: Sequence[Measure]) -> None:
        self.services: set[str] = set()
        self._spans = both(_UNTRANSLATED, either(_OF_AN_AGENT, _ROOT, MeasuredRecords(measures).wanted("traces")))
        of_own_modes = (key for one in measures if one.signal == "traces" for key in unknown_keys(one))
        self._keys = sorted({*dialects.READ, *of_own_modes})
        # A step's output is under the same key as a tool's result, and may be the whole conversation.
        self._keys_of_tools = sorted({*self._keys, *dialects.TOOL_RESULTS})

    def wanted(self, signal: Signal) -> Filter:
        services = either(*map(of_service, sorted(self.services)))
        return signal == "traces" and both(services, self._spans)

    def span_queries(self, where: Filter) -> list[Json]:
        return [
            rows.with_attributes("A", both(where, _OF_A_TOOL), self._keys_of_tools),
            rows.with_attributes("B", both(where, negated(_OF_A_TOOL)), self._keys),
        ]

    def read_span(self, row: Json) -> Span:
        return rows.read_span(row, self._keys_of_tools)


class WithUnguarded:
    """Arrivals, joined by those of the services that only another instrumentor reports.

    Where there is a guard, another instrumentor's spans mostly repeat its own, so they are not read.
    """

    def __init__(self, measured: Arrivals, client: Client, measures: Sequence[Measure], lag: float) -> None:
        self._measured = measured
        self._client = client
        self._lag = lag
        self._selection = _DialectSpans(measures)
        self._arrivals: Arrivals | None = None  # until such a service is found
        self._unguarded: set[Scope] = set()
        self._looked_at = measured.read_until
        self._next_look = float("-inf")
        self._next_thorough_look = float("-inf")
        self._guarded: set[Scope] = set()  # though another instrumentor reports them too
        self._traces = OpenTraces()
        self.unread_services = 0  # that were active at the last look, and for which there was no room

    @property
    def read_until(self) -> float:
        """The time up to which all that had arrived has been fetched."""
        return min(self._measured.read_until, (self._arrivals or self._measured).read_until)

    def wanted(self) -> Filter:
        """The filter for its spans, in a sample or not."""
        return either(self._measured.wanted(), self._selection.wanted("traces"))

    def poll(self, now: float, sampled: Filter = True, most: float = inf) -> Iterator[list[Record]]:
        """Each new record once, as `Arrivals.poll` gives them."""
        if now >= self._next_look:
            self._look_for_services(now)
        for records in self._measured.poll(now, sampled, most):
            yield [record for record in records if not self._is_unguarded(record)] if self._unguarded else records
        if self._arrivals is None:
            return
        for records in self._arrivals.poll(now, sampled, most):
            self._traces.add(record for record in records if isinstance(record, Span) and self._is_unguarded(record))
        yield [*self._traces.take_settled(self.read_until)]

    def _is_unguarded(self, record: Record) -> bool:
        return isinstance(record, Span) and record.kind is None and record.scope in self._unguarded

    def _look_for_services(self, now: float) -> None:
        """ClickHouse reads the attributes of every span that is looked at, so most looks go back only a little."""
        since = min(self._looked_at, now)
        is_thorough = now >= self._next_thorough_look
        start, _, lately = spans_ended_since(
            since - (LATEST if is_thorough else self._lag), now + AHEAD, with_long=True
        )
        found = self._scopes(both(lately, _OF_AN_AGENT, _UNTRANSLATED), start, now)
        known = set() if is_thorough else self._guarded
        doubtful = sorted({scope.service for scope in (found.keys() | self._unguarded) - known})
        of_doubtful = len(doubtful) > MAX_UNGUARDED or either(*map(of_service, doubtful))
        guarded = known.union(self._scopes(both(IN_A_RUN, of_doubtful), since - LATEST, now))
        self._guarded = guarded
        if is_thorough:
            self._next_thorough_look = now + LATEST / 2
        self._choose_services({scope: spans for scope, spans in found.items() if scope not in guarded}, now)
        self._unguarded.difference_update(guarded)
        if self._selection.services and self._arrivals is None:
            self._arrivals = Arrivals(self._client, self._selection, self._looked_at, self._lag)
        self._looked_at = now
        self._next_look = now + SWEEP_EVERY

    def _choose_services(self, active: Mapping[Scope, float], now: float) -> None:
        """Read the busiest, so that one-off names give way. One that comes back is read from where it was left."""
        held = self._selection.services
        weights = Counter(dict.fromkeys(sorted(held), 0))
        for scope, spans in sorted(active.items()):
            weights[scope.service] += int(spans) * (_HELD_WEIGHT if scope.service in held else 1)
        chosen = {service for service, _ in weights.most_common(MAX_UNGUARDED)}
        if self._arrivals and (dropped := held - chosen):
            self._arrivals.leave_out(one_of(f"resource.{names.SERVICE}", dropped), now)
        self._selection.services = chosen
        self._unguarded = {scope for scope in self._unguarded.union(active) if scope.service in chosen}
        self.unread_services = len({scope.service for scope in active} - chosen)

    def _scopes(self, where: Filter, since: float, now: float) -> dict[Scope, float]:
        """The scopes that have such spans, and how many."""
        if not where:
            return {}
        asked = query("A", where, COUNT, by=(names.SERVICE, names.ENVIRONMENT), limit=PAGE)
        (found,) = self._client.scalars(since, now + AHEAD, asked)
        with self._client.reading():
            return {rows.read_scope(service, environment): float(spans) for service, environment, spans in found}
