"""The services in SigNoz that have no guard: their spans are another instrumentor's, and are translated as read."""

from collections.abc import Iterator, Sequence
from typing import Final

from reknit.evidence import dialects
from reknit.evidence.open_traces import OpenTraces
from reknit.evidence.signoz import rows
from reknit.evidence.signoz.arrivals import AHEAD, LATEST, SWEEP_EVERY, Arrivals, Record
from reknit.evidence.signoz.client import PAGE, Client
from reknit.evidence.signoz.filters import Filter, Signal, attribute, both, compiled, either, negated, of_service
from reknit.evidence.signoz.queries import COUNT, IN_A_RUN, Json, query
from reknit.evidence.signoz.selection import MeasuredRecords, unknown_keys
from reknit.measures.definitions import Measure
from reknit.measures.predicates import Test
from reknit.protocol import names
from reknit.protocol.records import Scope, Span

MAX_UNGUARDED: Final = 500  # services, each of which every query names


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
        self._traces = OpenTraces()

    @property
    def read_until(self) -> float:
        """The time up to which all that had arrived has been fetched."""
        return min(self._measured.read_until, (self._arrivals or self._measured).read_until)

    def poll(self, now: float) -> Iterator[list[Record]]:
        """Each new record once. After an error, the next poll takes up what this one did not give."""
        if now >= self._next_look:
            self._look_for_services(now)
        for records in self._measured.poll(now):
            yield [record for record in records if not self._is_unguarded(record)] if self._unguarded else records
        if self._arrivals is None:
            return
        for records in self._arrivals.poll(now):
            self._traces.add(record for record in records if isinstance(record, Span) and self._is_unguarded(record))
        yield [*self._traces.take_settled(self.read_until)]

    def _is_unguarded(self, record: Record) -> bool:
        return isinstance(record, Span) and record.kind is None and record.scope in self._unguarded

    def _look_for_services(self, now: float) -> None:
        by = (names.SERVICE, names.ENVIRONMENT)
        foreign = both(_OF_AN_AGENT, _UNTRANSLATED)
        asked = query("A", foreign, COUNT, by=by, limit=PAGE), query("B", IN_A_RUN, COUNT, by=by, limit=PAGE)
        answers = self._client.scalars(min(self._looked_at, now) - LATEST, now + AHEAD, *asked)
        with self._client.reading():
            found, guarded = ({rows.read_scope(*row[:2]) for row in answer} for answer in answers)
        services = self._selection.services
        for scope in sorted(found - guarded):
            if scope.service in services or len(services) < MAX_UNGUARDED:
                services.add(scope.service)
                self._unguarded.add(scope)
        self._unguarded.difference_update(guarded)
        if services and self._arrivals is None:
            self._arrivals = Arrivals(self._client, self._selection, self._looked_at, self._lag)
        self._looked_at = now
        self._next_look = now + SWEEP_EVERY
