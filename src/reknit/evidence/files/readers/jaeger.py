"""Jaeger's traces, from its API or its page."""

from typing import Any

import msgspec
from msgspec import Struct, field

from reknit.evidence.attributes import INSTRUMENTOR
from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import make_span, seconds
from reknit.protocol import names
from reknit.protocol.records import Event


class _Tag(Struct, gc=False):
    key: str
    value: Any = None


class _JaegerLog(Struct):
    timestamp: float = 0
    fields: list[_Tag] | None = None


class _Process(Struct, rename="camel"):
    service_name: str | None = None
    tags: list[_Tag] | None = None


class _Reference(Struct, rename={"trace_id": "traceID", "span_id": "spanID", "type": "refType"}):
    trace_id: str
    span_id: str
    type: str = "CHILD_OF"


class _JaegerSpan(Struct, rename="camel"):
    trace_id: str = field(name="traceID")
    span_id: str = field(name="spanID")
    parent_id: str | None = field(name="parentSpanID", default=None)
    process_id: str = field(name="processID", default="")
    process: _Process | None = None
    operation_name: str = ""
    references: list[_Reference] | None = None
    start_time: float = 0  # microseconds
    duration: float = 0
    tags: list[_Tag] | None = None
    logs: list[_JaegerLog] | None = None


class _JaegerTrace(Struct):
    spans: list[_JaegerSpan]
    processes: dict[str, _Process] | None = None


class Jaeger(FileReader):
    """Reads a trace with its spans and their processes."""

    name = "jaeger"

    def claims(self, document: Json) -> bool:
        """By its spelling of the trace's id."""
        return "traceID" in document and "spans" in document

    def read(self, document: Json, place: Place) -> Records:
        """The trace's spans."""
        trace = msgspec.convert(document, _JaegerTrace, strict=False)
        resources = {key: _resource(process) for key, process in (trace.processes or {}).items()}
        for raw in trace.spans:
            attributes = _tags(raw.tags)
            if library := attributes.get("otel.library.name"):
                attributes.setdefault(INSTRUMENTOR, library)
            parents = [one for one in raw.references or () if one.trace_id == raw.trace_id]
            logs = [(log.timestamp, _tags(log.fields)) for log in raw.logs or ()]
            start = seconds(raw.start_time / 1e6)
            yield make_span(
                name=raw.operation_name,
                trace_id=raw.trace_id,
                span_id=raw.span_id,
                parent_id=min(parents, key=lambda one: one.type != "CHILD_OF").span_id if parents else raw.parent_id,
                start=start,
                end=start + raw.duration / 1e6,
                resource=resources.get(raw.process_id) or _resource(raw.process or _Process()),
                attributes=attributes,
                error=attributes.get("error") in (True, "true") or attributes.get("otel.status_code") == "ERROR",
                message=attributes.get("otel.status_description"),
                events=tuple(Event(str(fields.get("event", "log")), time / 1e6, fields) for time, fields in logs),
            )


def _tags(tags: list[_Tag] | None) -> Json:
    return {tag.key: tag.value for tag in tags or ()}


def _resource(process: _Process) -> Json:
    return {**_tags(process.tags), names.SERVICE: process.service_name}
