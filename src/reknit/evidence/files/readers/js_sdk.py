"""Spans as the JavaScript SDK's console exporter prints them, or as programs dump the same objects' fields."""

from typing import Any

import msgspec
from msgspec import Struct, field

from reknit.evidence.attributes import INSTRUMENTOR
from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import Moment, make_span, present, seconds
from reknit.formats.members import members_of
from reknit.protocol.records import Event

_Time = tuple[float, float] | Moment  # the SDK's own is seconds and nanoseconds


class _Context(Struct, rename="camel"):
    trace_id: str | None = None
    span_id: str | None = None


class _Event(Struct):
    name: str = ""
    time: _Time | None = None
    attributes: Json | None = None


class _JsSpan(_Context, rename="camel"):
    name: str = ""
    id: str | None = None
    span_context: _Context | None = None
    private_context: _Context | None = field(name="_spanContext", default=None)
    parent_span_context: _Context | None = None
    parent_span_id: str | None = None
    parent_id: str | None = None
    start_time: _Time | None = None
    start_time_unix_nano: Moment | None = None
    end_time: _Time | None = None
    end_time_unix_nano: Moment | None = None
    timestamp: float | None = None  # microseconds, as is a duration beside it
    duration: tuple[float, float] | float | None = None
    status: Json | None = None
    attributes: Json | None = None
    events: list[_Event | None] | None = None
    resource: Json | None = None
    scope: Json | None = None
    instrumentation_scope: Json | None = None
    instrumentation_library: Json | None = None


class JsSdk(FileReader):
    """Reads one span."""

    name = "js-sdk"
    has_other_text = True

    def claims(self, document: Json) -> bool:
        """By a name, attributes, and ids in the SDK's spelling."""
        if "name" not in document or "attributes" not in document:
            return False
        has_ids = "traceId" in document and ("id" in document or "spanId" in document)
        return has_ids or "spanContext" in document or "_spanContext" in document

    def read(self, document: Json, place: Place) -> Records:
        """The span."""
        raw = msgspec.convert(document, _JsSpan, strict=False)
        own = raw.span_context or raw.private_context or raw
        status = raw.status or {}
        attributes = present(raw.attributes or {})
        if scope := (raw.instrumentation_scope or raw.instrumentation_library or raw.scope or {}).get("name"):
            attributes.setdefault(INSTRUMENTOR, scope)
        start = _seconds(raw.start_time or raw.start_time_unix_nano or raw.timestamp or "")
        yield make_span(
            name=raw.name,
            trace_id=own.trace_id,
            span_id=own.span_id or raw.id,
            parent_id=(raw.parent_span_context or _Context()).span_id or raw.parent_span_id or raw.parent_id,
            start=start,
            end=_end(raw, start),
            resource=_resource(raw.resource or {}),
            attributes=attributes,
            error=str(status.get("code")).endswith(("2", "ERROR")),
            message=status.get("message"),
            events=tuple(
                Event(event.name, _seconds(event.time or start), event.attributes or {})
                for event in raw.events or ()
                if event
            ),
        )


def _seconds(time: _Time) -> float:
    return seconds(time[0] + time[1] / 1e9 if isinstance(time, tuple) else time)


def _end(raw: _JsSpan, start: float) -> float | None:
    """Until a span ends, its end is [0, 0] and its duration [-1, -1]."""
    if end := raw.end_time or raw.end_time_unix_nano:
        return _seconds(end) or None
    if isinstance(raw.duration, tuple):
        return start + _seconds(raw.duration) if raw.duration[0] >= 0 else None
    return None if raw.duration is None or raw.duration < 0 else start + raw.duration / 1e6


def _resource(resource: Json) -> Json:
    pairs: Any = resource.get("_rawAttributes")
    if isinstance(pairs, list):
        return dict(reversed(msgspec.convert(pairs, list[tuple[str, Any]])))  # the first of a name wins
    return dict(members_of(resource.get("attributes") or resource.get("_attributes") or resource))
