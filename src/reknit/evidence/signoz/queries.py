"""The parts of a v5 query. Requests, alert rules and panels are all made of these."""

from collections.abc import Sequence
from typing import Any, Final

from reknit.evidence.signoz.fields import TYPES
from reknit.evidence.signoz.filters import COLUMNS, CONTEXTS, Filter, Signal, both, compiled, expression
from reknit.measures.definitions import Measure
from reknit.measures.predicates import Not, Test, all_of
from reknit.protocol import names

Json = dict[str, Any]

BAD: Final = "A"
EVENTS: Final = "B"
SHARE: Final = "F1"
COUNT: Final = "count()"
SPANS: Final = "count_distinct(span.span_id)"  # SigNoz keeps a span that was sent twice, twice
RUNS: Final = f"count_distinct(attribute.{names.RUN_ID})"
GUARD_METRIC: Final = "reknit.guard.up"
IN_A_RUN: Final = compiled(all_of(Test(names.RUN_ID, "exists"), Not(Test(names.KIND, "=", names.SCORE))))

_RESOURCES: Final = (names.SERVICE, names.ENVIRONMENT, names.VERSION, names.INSTANCE)


def field(key: str, signal: Signal = "traces") -> Json:
    """A key to group by or to select."""
    if key in COLUMNS:
        return column(COLUMNS[key][0], signal)
    if key in _RESOURCES:
        return {"name": key, "fieldContext": "resource", "fieldDataType": "string"}
    return {"name": key, "fieldContext": "attribute"} | ({"fieldDataType": TYPES[key]} if key in TYPES else {})


def column(name: str, signal: Signal = "traces") -> Json:
    """One of SigNoz's own columns, to group by or to select."""
    return {"name": name, "fieldContext": CONTEXTS[signal]}


def order(*keys: str, direction: str = "asc") -> list[Json]:
    """A query's sort order, by its aggregations."""
    return [{"key": {"name": key}, "direction": direction} for key in keys]


def query(
    name: str, where: Filter, *aggregations: str, signal: Signal = "traces", by: Sequence[str] = (), **more: Any
) -> Json:
    """A builder query of spans or logs. `more` goes into its spec as it is."""
    spec: Json = {"name": name, "signal": signal}
    if text := expression(where, signal):
        spec["filter"] = {"expression": text}
    if aggregations:
        spec["aggregations"] = [{"expression": one} for one in aggregations]
    if by:
        spec["groupBy"] = [field(key, signal) for key in dict.fromkeys(by)]
    return {"type": "builder_query", "spec": spec | more}


def metric(name: str, metric_name: str, by: Sequence[str] = (), over_time: str = "max") -> Json:
    """A builder query of a metric, by the minute, summed over its series."""
    aggregation = {"metricName": metric_name, "timeAggregation": over_time, "spaceAggregation": "sum"}
    spec: Json = {"name": name, "signal": "metrics", "stepInterval": 60, "aggregations": [aggregation]}
    return {"type": "builder_query", "spec": spec | ({"groupBy": [{"name": key} for key in by]} if by else {})}


def counts(measure: Measure, where: Filter = True, **more: Any) -> list[Json]:
    """A measure's bad events, and all its events."""
    signal = measure.signal
    events = both(where, compiled(measure.event, signal))
    count = SPANS if signal == "traces" else COUNT
    return [
        query(BAD, both(events, compiled(measure.bad, signal)), count, signal=signal, **more),
        query(EVENTS, events, count, signal=signal, **more),
    ]


def share(measure: Measure, where: Filter = True, *, fewest: int = 0, **more: Any) -> list[Json]:
    """A measure in per cent. A step with under `fewest` events has no value."""
    bad, events = counts(measure, where, disabled=True, **more)
    if fewest:
        events["spec"]["having"] = {"expression": f"{events['spec']['aggregations'][0]['expression']} >= {fewest}"}
    return [bad, events, {"type": "builder_formula", "spec": {"name": SHARE, "expression": f"{BAD} / {EVENTS} * 100"}}]
