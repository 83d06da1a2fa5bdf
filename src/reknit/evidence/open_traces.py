"""Other instrumentors' traces, added up into runs in memory, for a source that cannot store what it translates."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Final

from reknit.evidence.dialects import CONTENT, translate
from reknit.evidence.repeats import call_kind
from reknit.evidence.totals import SETTLE, RunTotals, fold, needs_totals, under_its_run
from reknit.protocol.records import Span

_MAX_TRACES: Final = 10_000
_MAX_HELD: Final = 50_000  # spans
_MAX_EARLIER: Final = 30  # calls of one trace, among which a later span's repeats are sought


@dataclass(slots=True)
class _Trace:
    totals: dict[str, RunTotals] = field(default_factory=dict)
    roots: dict[str, Span] = field(default_factory=dict)
    calls: dict[str, Span] = field(default_factory=dict)

    def add(self, spans: list[Span]) -> list[Span]:
        """Fold in translated spans. Gives them, and the earlier ones that they have changed."""
        changed = [*spans, *fold(self.totals, spans, [*(self.roots | self.calls).values()])]
        for span in changed:
            if call_kind(span):
                self.calls[span.span_id] = span
            elif needs_totals(span):
                self.roots[span.span_id] = span
        self.calls = dict(list(self.calls.items())[-_MAX_EARLIER:])
        return changed


class OpenTraces:
    """Translates spans, and holds each back for as long as the embedded store does, so that its run is whole."""

    def __init__(self) -> None:
        self._traces = OrderedDict[str, _Trace]()  # the longest unseen first
        self._held = OrderedDict[tuple[str, str], Span]()

    def add(self, spans: Iterable[Span]) -> None:
        """Take spans as they were recorded, each once. What their signs were read from is not kept."""
        by_trace: dict[str, list[Span]] = {}
        for span in map(translate, spans):
            kept = {key: value for key, value in span.attributes.items() if key not in CONTENT}
            by_trace.setdefault(span.trace_id, []).append(replace(span, attributes=kept))
        for trace_id, new in by_trace.items():
            trace = self._traces.pop(trace_id, None) or _Trace()
            self._traces[trace_id] = trace
            given_out = {*trace.calls, *trace.roots}
            for span in trace.add(new):
                if span.span_id not in given_out or (trace_id, span.span_id) in self._held:
                    self._held[trace_id, span.span_id] = span
        while len(self._traces) > _MAX_TRACES:
            self._traces.popitem(last=False)

    def take_settled(self, now: float) -> list[Span]:
        """The spans that have been held for long enough, as of a time up to which all have been added."""
        settled = []
        while self._held:
            key, span = next(iter(self._held.items()))
            if (span.received or now) + SETTLE > now and len(self._held) <= _MAX_HELD:
                break
            del self._held[key]
            span = under_its_run(span)
            settled.append(span)
            if span.closes_run:
                self._traces.pop(span.trace_id, None)
        return settled
