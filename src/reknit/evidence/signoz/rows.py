"""Raw queries, and their rows as records."""

from collections.abc import Iterable
from datetime import datetime
from functools import lru_cache
from typing import Any, Final

import msgspec

from reknit.evidence.attributes import label
from reknit.evidence.signoz.fields import SELECTED
from reknit.evidence.signoz.filters import Filter, Signal
from reknit.evidence.signoz.queries import Json, column, field, query
from reknit.protocol import names
from reknit.protocol.records import Event, Link, Log, Scope, Span

ID: Final[dict[Signal, str]] = {"traces": "span_id", "logs": "id"}

_OF_ANY_SPAN: Final = [
    *map(column, ("parent_span_id", "name", "duration_nano", "has_error", "status_message")),
    *map(field, (names.SERVICE, names.ENVIRONMENT, names.VERSION)),
]


class _SpanColumns(msgspec.Struct, gc=False):
    """Checked here, since a value of another type would fail only later, in the supervisor's loop."""

    trace_id: str
    span_id: str
    parent_span_id: str | None
    name: str
    has_error: bool
    status_message: str
    attributes: dict[str, Any] | None = None


def whole(name: str, where: Filter, signal: Signal = "traces") -> Json:
    """The query for whole records, oldest first."""
    return query(name, where, signal=signal, order=_oldest_first(signal))


def essentials(name: str, where: Filter) -> Json:
    """The query for spans without their content, oldest first."""
    return with_attributes(name, where, SELECTED)


def with_attributes(name: str, where: Filter, keys: Iterable[str]) -> Json:
    """The query for spans with only these attributes, oldest first."""
    return query(name, where, order=_oldest_first("traces"), selectFields=[*_OF_ANY_SPAN, *map(field, keys)])


def listing(name: str, where: Filter, signal: Signal) -> Json:
    """The query for only what tells records apart, and when they began and ended."""
    fields = [column("duration_nano" if signal == "traces" else "id", signal)]
    return query(name, where, signal=signal, order=_oldest_first(signal), selectFields=fields)


def nanoseconds(time: str | int) -> int:
    """A row's time in nanoseconds since the epoch.

    A span's time is RFC 3339 with up to nine decimals, and a log record's is a number.
    """
    if not isinstance(time, str):
        return int(time)
    zone = time[19:].lstrip(".0123456789")
    return _second(time[:19] + zone) * 10**9 + int(time[20 : len(time) - len(zone)].ljust(9, "0"))


def read_span(row: Json, keys: Iterable[str] = SELECTED) -> Span:
    """The span in a row of `whole` or `essentials`, or in one of `with_attributes` for these keys."""
    msgspec.convert(row, _SpanColumns)
    resource = row.get("resource", row) or {}
    version = resource.get(names.VERSION)
    parent_id = row["parent_span_id"] or None
    if "attributes" in row:
        attributes = row["attributes"] or {}
    else:
        attributes = {key: value for key in keys if (value := row.get(key)) is not None}
    return Span(
        service=label(resource.get(names.SERVICE) or "unknown_service"),
        environment=label(resource.get(names.ENVIRONMENT) or names.DEFAULT_ENVIRONMENT),
        version=label(version) if version else None,
        trace_id=row["trace_id"],
        span_id=row["span_id"],
        parent_id=parent_id,
        name=row["name"],
        start=nanoseconds(row["timestamp"]) / 10**9,
        duration=row["duration_nano"] / 10**9,
        error=row["has_error"],
        message=row["status_message"],
        attributes=attributes,
        events=tuple(
            Event(one["name"], one["timeUnixNano"] / 10**9, one.get("attributes") or {})
            for one in row.get("events") or ()
        ),
        # SigNoz lists the parent among the links.
        links=tuple(
            Link(one["traceId"], one["spanId"]) for one in row.get("links") or () if one.get("spanId") != parent_id
        ),
    )


def read_scope(service: str | None, environment: str | None) -> Scope:
    """The scope of a group of rows."""
    return Scope(label(service or "unknown_service"), label(environment or names.DEFAULT_ENVIRONMENT))


def read_log(row: Json) -> Log:
    """The log record in a row."""
    resource = row["resources_string"]
    return Log(
        service=label(resource.get(names.SERVICE) or "unknown_service"),
        environment=label(resource.get(names.ENVIRONMENT) or names.DEFAULT_ENVIRONMENT),
        time=nanoseconds(row["timestamp"]) / 10**9,
        severity=int(row["severity_number"]),
        body=str(row["body"]),
        trace_id=str(row["trace_id"] or "") or None,
        span_id=str(row["span_id"] or "") or None,
        attributes=row["attributes_string"] | row["attributes_number"] | row["attributes_bool"],
    )


def _oldest_first(signal: Signal) -> list[Json]:
    return [{"key": column(name, signal), "direction": "asc"} for name in ("timestamp", ID[signal])]


@lru_cache(maxsize=1024)
def _second(time: str) -> int:
    return int(datetime.fromisoformat(time).timestamp())
