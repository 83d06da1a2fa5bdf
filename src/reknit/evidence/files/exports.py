"""The JSON in which tracing systems export spans, as records. What is wrong raises ValueError or ValidationError."""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from hashlib import blake2b
from typing import Any, Final, TypeVar

import msgspec
from msgspec import Struct, field

from reknit.evidence.attributes import ARGUMENTS, INSTRUMENTOR, RESULT, count
from reknit.evidence.otlp import decoding
from reknit.protocol import names
from reknit.protocol.records import Event, Log, Span

Json = dict[str, Any]
Id = str | int | None
Moment = str | float

_HEX: Final = re.compile(r"(?:0x)?([0-9a-f]+)")
_R = TypeVar("_R")


def exported(document: Json) -> Iterable[Span | Log] | None:
    """The records of an OTLP, Tempo, Jaeger or Langfuse document. None if it is none of these."""
    if "resource_spans" in document or "resource_logs" in document:
        document = _camel(document)
    if "resourceSpans" in document or "batches" in document:  # Tempo's name
        resources = msgspec.convert(document.get("resourceSpans") or document.get("batches") or [], list[Json])
        return whole(decoding.read_traces({"resourceSpans": [_current(resource) for resource in resources]}))
    if "resourceLogs" in document:
        return whole(decoding.read_logs(document))
    if "resourceMetrics" in document:
        return ()
    if "traceID" in document and "spans" in document:
        return _jaeger(msgspec.convert(document, _JaegerTrace, strict=False))
    if "observations" in document:
        return [_langfuse(one) for one in msgspec.convert(document["observations"], list[_Observation], strict=False)]
    return None


def whole(decoded: decoding.Decoded[_R]) -> list[_R]:
    """The decoded records. Raises ValueError if any was rejected, since a total without it would be wrong."""
    if decoded.rejected:
        raise ValueError(decoded.reason)
    return decoded.records


def _current(resource: Json) -> Json:
    """Before OTLP 1.0, a scope was called an instrumentation library."""
    if groups := msgspec.convert(resource.get("instrumentationLibrarySpans"), list[Json] | None):
        return {**resource, "scopeSpans": [{"scope": one.get("instrumentationLibrary"), **one} for one in groups]}
    return resource


def _camel(node: Any) -> Any:
    """Protobuf's JSON may keep the fields' own names. Attribute names are values, so none is touched."""
    if isinstance(node, dict):
        return {re.sub("_(.)", lambda found: found[1].upper(), key): _camel(value) for key, value in node.items()}
    return [_camel(item) for item in node] if isinstance(node, list) else node


def hex_id(given: Id, size: int) -> str | None:
    """An id as `size` bytes of hex. One that is not a number in hex, such as a UUID, is hashed to one."""
    text = f"{given:x}" if isinstance(given, int) else (given or "").lower()
    if text in ("", "none"):
        return None
    if (found := _HEX.fullmatch(text)) and len(found[1]) <= 2 * size:
        return found[1].zfill(2 * size) if found[1].strip("0") else None
    return blake2b(text.encode(errors="replace"), digest_size=size).hexdigest()


def _ids(name: str, trace_id: Id, span_id: Id, parent_id: Id) -> Json:
    ids = {"trace_id": hex_id(trace_id, 16), "span_id": hex_id(span_id, 8), "parent_id": hex_id(parent_id, 8)}
    if not ids["trace_id"] or not ids["span_id"]:
        raise ValueError(f"the span {name[:80]!r} lacks a trace id or a span id")
    return ids


def _seconds(moment: Moment) -> float:
    """ISO 8601, or a count since the epoch whose size tells its unit."""
    if isinstance(moment, str) and not moment.isdecimal():
        parsed = datetime.fromisoformat(moment)
        readings = [(parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()]
    else:
        readings = [float(moment) / unit for unit in (1, 1e3, 1e6, 1e9)]
    for seconds in readings:
        if 0 <= seconds < 1e10:
            return seconds
    raise ValueError(f"{moment} is not a time")


def _where(resource: Json) -> Json:
    scope, version = decoding.origin(resource)
    return {"service": scope.service, "environment": scope.environment, "version": version}


class _Context(Struct):
    trace_id: Id = None
    span_id: Id = None


class _Named(Struct):
    name: str | None = None
    timestamp: Moment | None = None
    attributes: Json | None = None


class _Printed(_Context):
    """A span as the Python SDK prints it, or as programs dump the same object's fields."""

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


def is_printed(document: Json) -> bool:
    """Whether the document is a span, a log record or metrics as the Python SDK's console exporter prints them."""
    if "start_time" in document:
        return "name" in document and ("context" in document or "span_id" in document)
    return "resource_metrics" in document or ("body" in document and "severity_number" in document)


def printed(document: Json) -> Iterator[Span]:
    """The span that the console exporter printed. Its logs and metrics are passed over."""
    if "start_time" not in document:
        return
    raw = msgspec.convert(document, _Printed)
    own = raw.context or raw
    status = raw.status or {}
    resource = raw.resource or {}
    parent = raw.parent.span_id if raw.parent else raw.parent_id or raw.parent_span_id
    start = _seconds(raw.start_time)
    attributes = raw.attributes or {}
    if raw.scope and raw.scope.name:
        attributes.setdefault(INSTRUMENTOR, raw.scope.name)
    code = str(status.get("status_code", status.get("code"))).upper()
    yield Span(
        **_where(msgspec.convert(resource.get("attributes", resource), Json)),
        **_ids(raw.name, own.trace_id, own.span_id, parent),
        name=raw.name,
        start=start,
        duration=max(0.0, _seconds(raw.end_time or start) - start),
        error=code == "2" or code.endswith("ERROR"),
        message=str(status.get("description") or status.get("message") or ""),
        attributes=attributes,
        events=tuple(
            Event(event.name or "", _seconds(event.timestamp or start), event.attributes or {})
            for event in raw.events or raw.span_events or ()
        ),
    )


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


def _tags(tags: list[_Tag] | None) -> Json:
    return {tag.key: tag.value for tag in tags or ()}


def _jaeger(trace: _JaegerTrace) -> Iterator[Span]:
    def where(process: _Process) -> Json:
        return _where({**_tags(process.tags), names.SERVICE: process.service_name})

    places = {key: where(process) for key, process in (trace.processes or {}).items()}
    for raw in trace.spans:
        attributes = _tags(raw.tags)
        if library := attributes.get("otel.library.name"):
            attributes.setdefault(INSTRUMENTOR, library)
        parents = [one for one in raw.references or () if one.trace_id == raw.trace_id]
        parent = min(parents, key=lambda one: one.type != "CHILD_OF").span_id if parents else raw.parent_id
        logs = [(log.timestamp, _tags(log.fields)) for log in raw.logs or ()]
        yield Span(
            **(places.get(raw.process_id) or where(raw.process or _Process())),
            **_ids(raw.operation_name, raw.trace_id, raw.span_id, parent),
            name=raw.operation_name,
            start=_seconds(raw.start_time / 1e6),
            duration=max(0.0, raw.duration / 1e6),
            error=attributes.get("error") in (True, "true") or attributes.get("otel.status_code") == "ERROR",
            message=str(attributes.get("otel.status_description") or ""),
            attributes=attributes,
            events=tuple(Event(str(fields.get("event", "log")), time / 1e6, fields) for time, fields in logs),
        )


class _Observation(Struct, rename="camel"):
    id: str
    trace_id: str
    start_time: str
    end_time: str | None = None
    parent_observation_id: str | None = None
    type: str = "SPAN"
    name: str | None = None
    environment: str | None = None
    level: str | None = None
    status_message: str | None = None
    model: str | None = None
    usage_details: dict[str, float | None] | None = None
    total_cost: float | None = None
    input: Any = None
    output: Any = None


def _langfuse(raw: _Observation) -> Span:
    """By Langfuse's own reading of each span, since the attributes that it came with do not always survive."""
    name = raw.name or ""
    usage = raw.usage_details or {}
    start = _seconds(raw.start_time)
    attributes: Json = {names.OPERATION: raw.type.lower()}
    if raw.type == "TOOL":
        attributes = {names.OPERATION: "execute_tool", ARGUMENTS: raw.input, RESULT: raw.output}
    elif raw.type in ("GENERATION", "EMBEDDING"):
        attributes = {names.OPERATION: "chat", names.REQUEST_MODEL: raw.model, names.COST: raw.total_cost or None}
        # It takes cached and reasoning tokens out of the main counts, and lists them beside.
        for key, part in ((names.INPUT_TOKENS, "input"), (names.OUTPUT_TOKENS, "output")):
            attributes[key] = sum(count(tokens) for kind, tokens in usage.items() if part in kind) if usage else None
        if beside := count(usage.get("total")):  # some providers' reasoning shows only in the total
            attributes[names.OUTPUT_TOKENS] = max(
                attributes[names.OUTPUT_TOKENS], beside - attributes[names.INPUT_TOKENS]
            )
    return Span(
        **_where({names.ENVIRONMENT: raw.environment}),
        **_ids(name, raw.trace_id, raw.id, raw.parent_observation_id),
        name=name,
        start=start,
        duration=max(0.0, _seconds(raw.end_time or start) - start),
        error=raw.level == "ERROR",
        message=raw.status_message or "",
        attributes={key: value for key, value in attributes.items() if value is not None},
    )
