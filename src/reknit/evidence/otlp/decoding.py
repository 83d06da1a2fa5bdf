"""OTLP export requests, protobuf or JSON, as records. No I/O."""

import base64
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Final, Generic, Literal, TypeVar

import msgspec
from google.protobuf import json_format
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.logs.v1.logs_pb2 import SeverityNumber

from reknit.evidence.attributes import EVENT_NAME, INSTRUMENTOR, UNENDED, label
from reknit.evidence.otlp import json_encoding, limits
from reknit.evidence.otlp.errors import Malformed
from reknit.evidence.otlp.salvage import Salvaged, parse_protobuf, salvage, without_lone_surrogates
from reknit.protocol import names
from reknit.protocol.records import Attributes, Event, Link, Log, Scope, Span

Encoding = Literal["protobuf", "json"]

MAX_DEPTH: Final = 24  # of lists and maps within one value

_ERROR: Final = (2, "2", "STATUS_CODE_ERROR")
_SEVERITIES: Final = dict(SeverityNumber.items())
_JSON_TRACES: Final = msgspec.json.Decoder(json_encoding.Traces, strict=False)  # lax: integers may come as strings
_JSON_LOGS: Final = msgspec.json.Decoder(json_encoding.Logs, strict=False)

_R = TypeVar("_R")


@dataclass(frozen=True, slots=True)
class ResourceMetrics:
    """One resource's metrics, kept as they came."""

    scope: Scope
    protobuf: bytes


@dataclass(slots=True)
class Decoded(Generic[_R]):
    """The records of one request, and how many were rejected."""

    records: list[_R] = field(default_factory=list)
    rejected: int = 0
    reason: str = ""  # for the first that was rejected, or else a warning


def decode_traces(body: bytes, encoding: Encoding) -> Decoded[Span]:
    """The spans of an export request.

    A span that cannot be read or identified is rejected alone; anything else wrong raises `Malformed`.
    """
    with _reading(encoding):
        parsed = _parse(body, encoding, "spans")
        if not (resources := parsed.resources):
            return Decoded(reason=_nothing_found(body, encoding, "resourceSpans"))
        groups = [group.spans or () for resource in resources for group in resource.scope_spans or ()]
        limits.check_count(sum(map(len, groups)), limits.MAX_RECORDS, "records")
        if len(body) > 2 * limits.MAX_EVENTS:
            events = sum(len(span.events or ()) + len(span.links or ()) for group in groups for span in group)
            limits.check_count(events, limits.MAX_EVENTS, "events and links")
        return _with_losses(_spans(resources, _READERS[encoding]), parsed)


def decode_logs(body: bytes, encoding: Encoding) -> Decoded[Log]:
    """The log records of an export request. Raises `Malformed`."""
    with _reading(encoding):
        parsed = _parse(body, encoding, "log_records")
        if not (resources := parsed.resources):
            return Decoded(reason=_nothing_found(body, encoding, "resourceLogs"))
        groups = [group.log_records or () for resource in resources for group in resource.scope_logs or ()]
        limits.check_count(sum(map(len, groups)), limits.MAX_RECORDS, "records")
        return _with_losses(_logs(resources, _READERS[encoding]), parsed)


def _parse(body: bytes, encoding: Encoding, records_key: Literal["spans", "log_records"]) -> Salvaged:
    of_spans = records_key == "spans"
    request: Any
    warning = ""
    if encoding == "protobuf":
        kind = ExportTraceServiceRequest if of_spans else ExportLogsServiceRequest
        limits.check_protobuf(body, kind.DESCRIPTOR)
        request, warning = parse_protobuf(body, kind)
    else:
        limits.check_json(body)
        try:
            request = (_JSON_TRACES if of_spans else _JSON_LOGS).decode(body)
        except (msgspec.DecodeError, UnicodeError):
            return salvage(body, records_key)
    resources = (request.resource_spans if of_spans else request.resource_logs) or ()
    limits.check_count(len(resources), limits.MAX_RECORDS, "resources")
    return Salvaged(list(resources), reason=warning)


def _with_losses(decoded: Decoded[_R], parsed: Salvaged) -> Decoded[_R]:
    decoded.rejected += parsed.rejected
    decoded.reason = decoded.reason or parsed.reason
    return decoded


def read_traces(request: bytes | dict[str, Any]) -> Decoded[Span]:
    """The spans of a request in a file, of any size: protobuf, or JSON that is already parsed."""
    if isinstance(request, bytes):
        with _reading("protobuf"):
            return _spans(ExportTraceServiceRequest.FromString(request).resource_spans, _READERS["protobuf"])
    return _spans(msgspec.convert(request, json_encoding.Traces, strict=False).resource_spans or (), _READERS["json"])


def read_logs(request: dict[str, Any]) -> Decoded[Log]:
    """The log records of a request in a file, whose JSON is already parsed."""
    return _logs(msgspec.convert(request, json_encoding.Logs, strict=False).resource_logs or (), _READERS["json"])


def decode_metrics(body: bytes, encoding: Encoding) -> Decoded[ResourceMetrics]:
    """The metrics of an export request, by resource. Raises `Malformed`."""
    with _reading(encoding):
        if encoding == "json":
            limits.check_json(body, limits.MAX_JSON_METRIC_ITEMS)
            document = msgspec.json.decode(without_lone_surrogates(body), type=json_encoding.Metrics)
            _exemplar_ids_to_base64(document)
            request = json_format.ParseDict(document, ExportMetricsServiceRequest(), ignore_unknown_fields=True)
        else:
            limits.check_protobuf(body, ExportMetricsServiceRequest.DESCRIPTOR)
            request, _ = parse_protobuf(body, ExportMetricsServiceRequest)
        limits.check_count(len(request.resource_metrics), limits.MAX_RECORDS, "resources")
        return Decoded(
            [
                ResourceMetrics(_origin(resource.resource, _READERS["protobuf"])[0], resource.SerializeToString())
                for resource in request.resource_metrics
                if any(group.metrics for group in resource.scope_metrics)
            ]
        )


@dataclass(frozen=True, slots=True)
class _Reader:
    """All that differs between the two encodings."""

    value: Callable[[Any, int], Any]
    id: Callable[[Any, int], str | None]  # lower-case hex; None if absent, all zeros or of the wrong length

    def attributes(self, pairs: Iterable[Any] | None) -> dict[str, Any]:
        read = self.value
        # Most values are text or counts, which is worth a short cut.
        return {
            pair.key: (raw := pair.value) and (raw.string_value or raw.int_value or read(raw, 0))
            for pair in pairs or ()
        }


def _spans(resources: Iterable[Any], read: _Reader) -> Decoded[Span]:
    decoded: Decoded[Span] = Decoded()
    for resource in resources:
        scope, version = _origin(resource.resource, read)
        for group in resource.scope_spans or ():
            instrumentor = label(group.scope.name or "") if group.scope else ""  # every span gets a copy
            for raw in group.spans or ():
                try:
                    decoded.records.append(_span(raw, scope, version, instrumentor, read))
                except Malformed as error:
                    decoded.rejected += 1
                    decoded.reason = decoded.reason or f"span {label(raw.name or '')!r}: {error}"
    return decoded


def _logs(resources: Iterable[Any], read: _Reader) -> Decoded[Log]:
    decoded: Decoded[Log] = Decoded()
    for resource in resources:
        scope, _ = _origin(resource.resource, read)
        for group in resource.scope_logs or ():
            for raw in group.log_records or ():
                try:
                    decoded.records.append(_log(raw, scope, read))
                except Malformed as error:
                    decoded.rejected += 1
                    decoded.reason = decoded.reason or f"a log record: {error}"
    return decoded


def _span(raw: Any, scope: Scope, version: str | None, instrumentor: str, read: _Reader) -> Span:
    trace_id = read.id(raw.trace_id, 16)
    span_id = read.id(raw.span_id, 8)
    if not trace_id or not span_id:
        raise Malformed("a trace id takes 16 bytes and a span id 8, not all zero; in JSON, 32 and 16 hex digits")
    attributes = read.attributes(raw.attributes)
    if instrumentor and names.KIND not in attributes:
        attributes[INSTRUMENTOR] = instrumentor
    start = raw.start_time_unix_nano or 0
    if start and not raw.end_time_unix_nano:
        attributes[UNENDED] = True
    status = raw.status
    events = raw.events
    links = raw.links
    return Span(
        service=scope.service,
        environment=scope.environment,
        version=version,
        trace_id=trace_id,
        span_id=span_id,
        parent_id=read.id(raw.parent_span_id, 8),
        name=raw.name or "",
        start=start / 10**9,
        duration=max(0, (raw.end_time_unix_nano or 0) - start) / 10**9,
        error=status is not None and status.code in _ERROR,
        message=(status and status.message) or "",
        attributes=attributes,
        events=tuple(_event(event, read) for event in events) if events else (),
        links=tuple(_links(links, read)) if links else (),
    )


def _event(raw: Any, read: _Reader) -> Event:
    return Event(raw.name or "", (raw.time_unix_nano or 0) / 10**9, read.attributes(raw.attributes))


def _links(links: Iterable[Any], read: _Reader) -> Iterator[Link]:
    for link in links:
        if (trace_id := read.id(link.trace_id, 16)) and (span_id := read.id(link.span_id, 8)):
            yield Link(trace_id, span_id)


def _log(raw: Any, scope: Scope, read: _Reader) -> Log:
    body = raw.body and read.value(raw.body, 0)
    attributes = read.attributes(raw.attributes)
    if raw.event_name:
        attributes.setdefault(EVENT_NAME, raw.event_name)
    severity = raw.severity_number or 0
    if isinstance(severity, str):
        severity = int(severity) if severity.isdecimal() else _SEVERITIES.get(severity, 0)
    return Log(
        service=scope.service,
        environment=scope.environment,
        time=(raw.time_unix_nano or raw.observed_time_unix_nano or 0) / 10**9,
        severity=severity,
        body=_body_text(body),
        trace_id=read.id(raw.trace_id, 16),
        span_id=read.id(raw.span_id, 8),
        attributes=attributes,
    )


def _body_text(body: Any) -> str:
    if body is None:
        return ""
    return body if isinstance(body, str) else msgspec.json.encode(body).decode()


def _origin(resource: Any, read: _Reader) -> tuple[Scope, str | None]:
    return origin(read.attributes(resource and resource.attributes))


def origin(found: Attributes) -> tuple[Scope, str | None]:
    """The scope and the version that a resource's attributes give."""
    environment = found.get(names.ENVIRONMENT) or found.get("deployment.environment") or names.DEFAULT_ENVIRONMENT
    version = found.get(names.VERSION)
    scope = Scope(label(found.get(names.SERVICE) or "unknown_service"), label(environment))
    return scope, None if version is None else label(version)


def _protobuf_value(raw: Any, depth: int) -> Any:
    kind = raw.WhichOneof("value")
    if kind == "array_value":
        return [_protobuf_value(item, _deeper(depth)) for item in raw.array_value.values]
    if kind == "kvlist_value":
        return {pair.key: _protobuf_value(pair.value, _deeper(depth)) for pair in raw.kvlist_value.values}
    if kind == "bytes_value":
        return base64.b64encode(raw.bytes_value).decode()
    return kind and getattr(raw, kind)


def _json_value(raw: json_encoding.AnyValue, depth: int) -> Any:
    for scalar in (raw.int_value, raw.double_value, raw.bool_value, raw.string_value, raw.bytes_value):
        if scalar is not None:
            return scalar
    if raw.array_value:
        return [_json_value(item, _deeper(depth)) for item in raw.array_value.values or ()]
    if raw.kvlist_value:
        pairs = raw.kvlist_value.values or ()
        return {pair.key: pair.value and _json_value(pair.value, _deeper(depth)) for pair in pairs}
    return None


def _deeper(depth: int) -> int:
    if depth >= MAX_DEPTH:
        raise Malformed(f"a value is nested more than {MAX_DEPTH} deep")
    return depth + 1


def _protobuf_id(raw: bytes, size: int) -> str | None:
    return raw.hex() if len(raw) == size and any(raw) else None


def _json_id(raw: str | None, size: int) -> str | None:
    """Hex, as OTLP says; or base64, as protobuf's own JSON printer writes. Their lengths tell them apart."""
    if raw:
        with suppress(ValueError):
            hexadecimal = len(raw) == 2 * size
            return _protobuf_id(bytes.fromhex(raw) if hexadecimal else base64.b64decode(raw, validate=True), size)
    return None


_READERS: Final = {"protobuf": _Reader(_protobuf_value, _protobuf_id), "json": _Reader(_json_value, _json_id)}


def _exemplar_ids_to_base64(node: object) -> None:
    if isinstance(node, dict):
        for key, size in (("traceId", 16), ("spanId", 8)):
            if isinstance(node.get(key), str):
                node[key] = base64.b64encode(bytes.fromhex(_json_id(node[key], size) or "")).decode()
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            _exemplar_ids_to_base64(child)


def _nothing_found(body: bytes, encoding: Encoding, key: str) -> str:
    """Unknown fields must be ignored, so a request of the wrong shape succeeds. OTLP allows a warning."""
    if encoding == "json" and msgspec.json.decode(body, type=dict[str, msgspec.Raw]).keys() - {key}:
        return f"nothing was stored, because the body has no {key}"
    return ""


@contextmanager
def _reading(encoding: Encoding) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise Malformed(f"the body is nested too deeply; values may nest {MAX_DEPTH} deep") from None
    except (DecodeError, msgspec.DecodeError, json_format.ParseError, UnicodeError) as error:
        raise Malformed(f"the body is not an OTLP request in {encoding}: {str(error)[:300]}") from None
