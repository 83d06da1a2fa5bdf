"""Which of SigNoz's records a feed reads, and how much of each."""

from collections.abc import Sequence
from typing import Protocol

from reknit.evidence.signoz import rows
from reknit.evidence.signoz.fields import TYPES
from reknit.evidence.signoz.filters import COLUMNS, Filter, Signal, both, compiled, either, negated
from reknit.evidence.signoz.queries import Json
from reknit.measures.definitions import Measure
from reknit.measures.predicates import Test, keys
from reknit.protocol import names
from reknit.protocol.records import Span


class Selection(Protocol):
    """Some of SigNoz's records."""

    def wanted(self, signal: Signal) -> Filter:
        """The filter for them. It may widen from one poll to the next, and narrow after `Arrivals.leave_out`."""

    def span_queries(self, where: Filter) -> list[Json]:
        """The queries that together read the spans under a filter, each once."""

    def read_span(self, row: Json) -> Span:
        """The span in a row that those queries gave."""


class MeasuredRecords:
    """The guard's spans, and whatever else the user's own modes match."""

    def __init__(self, measures: Sequence[Measure]) -> None:
        # Runs are read whole, since diagnosis contrasts their attributes; so is what a user's own mode looks at.
        own = (compiled(one.event) for one in measures if one.signal == "traces" and unknown_keys(one))
        self._whole = either(compiled(Test(names.KIND, "=", names.RUN)), *own)
        events = (compiled(one.event) for one in measures if one.signal == "traces" and not _has_kind(one))
        self._wanted: dict[Signal, Filter] = {
            "traces": either(compiled(Test(names.KIND, "exists")), *events),
            "logs": either(*(compiled(one.event, "logs") for one in measures if one.signal == "logs")),
        }

    def wanted(self, signal: Signal) -> Filter:
        """The filter for a signal's records."""
        return self._wanted[signal]

    def span_queries(self, where: Filter) -> list[Json]:
        """One query for the spans that are read whole, and one for the rest."""
        return [rows.whole("A", both(where, self._whole)), rows.essentials("B", both(where, negated(self._whole)))]

    def read_span(self, row: Json) -> Span:
        """The span in a row."""
        return rows.read_span(row)


def unknown_keys(measure: Measure) -> set[str]:
    """The attributes that a measure reads, other than Reknit's own."""
    used = {*keys(measure.event), *keys(measure.bad), *keys(measure.stopped), measure.target_key or names.KIND}
    return used - {*TYPES, *COLUMNS}


def _has_kind(measure: Measure) -> bool:
    parts = getattr(measure.event, "parts", ())
    return any(isinstance(part, Test) and part.key == names.KIND for part in parts)
