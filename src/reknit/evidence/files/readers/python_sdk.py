"""Spans as the Python SDK's console exporter prints them, or as programs dump the same objects' fields."""

import msgspec
from msgspec import Struct

from reknit.evidence.attributes import INSTRUMENTOR
from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import Id, Moment, make_span, seconds
from reknit.protocol.records import Event


class _Context(Struct):
    trace_id: Id = None
    span_id: Id = None


class _Named(Struct):
    name: str | None = None
    timestamp: Moment | None = None
    attributes: Json | None = None


class _Printed(_Context):
    name: str = ""
    start_time: Moment = 0
    end_time: Moment | None = None
    context: _Context | None = None
    parent: _Context | None = None
    parent_id: Id = None
    parent_span_id: Id = None
    status: Json | None = None
    attributes: Json | None = None
    events: list[_Named] | None = None
    span_events: list[_Named] | None = None
    resource: Json | None = None
    scope: _Named | None = None


class PythonSdk(FileReader):
    """Reads one printed span."""

    name = "python-sdk"
    has_other_text = True

    def claims(self, document: Json) -> bool:
        """A span with its attributes, or the logs and metrics that are printed beside it."""
        if "start_time" in document:
            return "name" in document and "attributes" in document and ("context" in document or "span_id" in document)
        return "resource_metrics" in document or ("body" in document and "severity_number" in document)

    def read(self, document: Json, place: Place) -> Records:
        """The span. Logs and metrics are passed over."""
        if "start_time" not in document:
            return
        raw = msgspec.convert(document, _Printed)
        own = raw.context or raw
        status = raw.status or {}
        resource = raw.resource or {}
        start = seconds(raw.start_time)
        attributes = raw.attributes or {}
        if raw.scope and raw.scope.name:
            attributes.setdefault(INSTRUMENTOR, raw.scope.name)
        code = str(status.get("status_code", status.get("code"))).upper()
        yield make_span(
            name=raw.name,
            trace_id=own.trace_id,
            span_id=own.span_id,
            parent_id=raw.parent.span_id if raw.parent else raw.parent_id or raw.parent_span_id,
            start=start,
            end=seconds(raw.end_time) if raw.end_time else None,
            resource=msgspec.convert(resource.get("attributes", resource), Json),
            attributes=attributes,
            error=code == "2" or code.endswith("ERROR"),
            message=status.get("description") or status.get("message"),
            events=tuple(
                Event(event.name or "", seconds(event.timestamp or start), event.attributes or {})
                for event in raw.events or raw.span_events or ()
            ),
        )
