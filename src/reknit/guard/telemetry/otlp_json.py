"""Spans, logs and metrics as OTLP requests in JSON.

JSON spares the agent protobuf and OpenTelemetry's exporters, whose versions frameworks pin.
"""

from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any, Final

import msgspec
from opentelemetry.sdk.metrics.export import Histogram, Metric, MetricsData, Sum
from opentelemetry.sdk.resources import Resource

from reknit.guard.telemetry.logs import LogEntry
from reknit.guard.telemetry.spans import SCOPE_NAME, LiveSpan, text
from reknit.protocol import names

CONTENT_TYPE: Final = "application/json"

_LARGEST_BODY: Final = 4 * 2**20  # bytes; receivers refuse much more
_SPAN_KIND_INTERNAL: Final = 1
_SPAN_KIND_CLIENT: Final = 3
_STATUS_CODE_ERROR: Final = 2
_LONGEST_KEPT: Final = 128  # characters of an attribute that is kept encoded
_MOST_KEPT: Final = 4096
_NOT_FINITE: Final = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}

_encoded_pairs: dict[tuple[str, str], msgspec.Raw] = {}


def encode_in_parts(signal: str, resource: Resource, batch: Any) -> list[bytes]:
    """The bodies of as many requests as the batch needs, so that a receiver refuses none for another record's size."""
    body = encode(signal, resource, batch)
    if len(body) <= _LARGEST_BODY or signal == "metrics" or len(batch) == 1:
        return [body]
    middle = len(batch) // 2
    return encode_in_parts(signal, resource, batch[:middle]) + encode_in_parts(signal, resource, batch[middle:])


def encode(signal: str, resource: Resource, batch: Any) -> bytes:
    """The body of a request to `/v1/traces`, `/v1/logs` or `/v1/metrics`."""
    if signal == "traces":
        return _request(resource, "Spans", "spans", [_span(span) for span in batch])
    if signal == "logs":
        return _request(resource, "Logs", "logRecords", [_log(entry) for entry in batch])
    return _request(resource, "Metrics", "metrics", _metrics(batch))


def _request(resource: Resource, noun: str, key: str, records: Sequence[Any]) -> bytes:
    group = {"scope": {"name": SCOPE_NAME}, key: records}
    request = {"resource": {"attributes": _attributes(resource.attributes)}, f"scope{noun}": [group]}
    document = {f"resource{noun}": [request]}
    try:
        return msgspec.json.encode(document, enc_hook=text)
    except UnicodeError:  # a name that a model or a framework gave; too rare to check each one beforehand
        return msgspec.json.encode(_without_surrogates(document), enc_hook=text)


def _without_surrogates(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _without_surrogates(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_without_surrogates(item) for item in node]
    return text(node, len(node)) if isinstance(node, str) else node


def _span(span: LiveSpan) -> dict[str, Any]:
    is_model_call = span.attributes.get(names.KIND) == names.MODEL_CALL
    encoded: dict[str, Any] = {
        "traceId": f"{span.trace_id:032x}",
        "spanId": span.id,
        "name": span.name,
        "kind": _SPAN_KIND_CLIENT if is_model_call else _SPAN_KIND_INTERNAL,
        "startTimeUnixNano": str(span.started),
        "endTimeUnixNano": str(span.ended),
        "attributes": _attributes(span.attributes),
    }
    if span.parent_id:
        encoded["parentSpanId"] = f"{span.parent_id:016x}"
    if span.error is not None:
        encoded["status"] = {"code": _STATUS_CODE_ERROR, "message": span.error}
    if span.events:
        encoded["events"] = [
            {"name": name, "timeUnixNano": str(time), "attributes": _attributes(details)}
            for name, time, details in span.events
        ]
    if span.links:
        encoded["links"] = [_ids(link.trace_id, link.span_id) for link in span.links]
    return encoded


def _log(entry: LogEntry) -> dict[str, Any]:
    encoded: dict[str, Any] = {
        "timeUnixNano": str(entry.time),
        "observedTimeUnixNano": str(entry.time),
        "severityNumber": entry.severity.value,
        "severityText": entry.severity.name,
        "body": {"stringValue": entry.body},
        "attributes": _attributes(entry.attributes),
    }
    if entry.span.is_valid:
        encoded |= _ids(entry.span.trace_id, entry.span.span_id)
        encoded["flags"] = int(entry.span.trace_flags)
    return encoded


def _metrics(data: MetricsData) -> list[dict[str, Any]]:
    groups = [group for resource in data.resource_metrics for group in resource.scope_metrics]
    return [_metric(metric) for group in groups for metric in group.metrics]


def _metric(metric: Metric) -> dict[str, Any]:
    data = metric.data
    assert isinstance(data, Histogram | Sum)  # all that `Metrics` makes
    content: dict[str, Any] = {
        "aggregationTemporality": data.aggregation_temporality.value,
        "dataPoints": [_point(point, isinstance(data, Histogram)) for point in data.data_points],
    }
    if isinstance(data, Histogram):
        return {"name": metric.name, "unit": metric.unit, "histogram": content}
    return {"name": metric.name, "unit": metric.unit, "sum": {**content, "isMonotonic": data.is_monotonic}}


def _point(point: Any, of_histogram: bool) -> dict[str, Any]:
    encoded = {
        "attributes": _attributes(point.attributes or {}),
        "startTimeUnixNano": str(point.start_time_unix_nano),
        "timeUnixNano": str(point.time_unix_nano),
    }
    if not of_histogram:
        return {**encoded, "asInt": str(point.value)}
    return {
        **encoded,
        "count": str(point.count),
        "sum": point.sum,
        "min": point.min,
        "max": point.max,
        "bucketCounts": [str(count) for count in point.bucket_counts],
        "explicitBounds": point.explicit_bounds,
    }


def _ids(trace_id: int, span_id: int) -> dict[str, str]:
    return {"traceId": f"{trace_id:032x}", "spanId": f"{span_id:016x}"}


def _attributes(attributes: Mapping[str, Any]) -> list[Any]:
    """Most pairs recur from span to span, and are encoded once."""
    return [(type(pair[1]) is str and _encoded_pairs.get(pair)) or _attribute(*pair) for pair in attributes.items()]


def _attribute(key: str, value: Any) -> Any:
    if type(value) is int:  # most of the rest are counts
        return {"key": key, "value": {"intValue": str(value)}}
    if type(value) is not str:
        return {"key": key, "value": _value(value)}
    pair = {"key": key, "value": {"stringValue": value}}
    if len(value) > _LONGEST_KEPT or not (type(key) is str and key.isascii() and value.isascii()):
        return pair
    if len(_encoded_pairs) >= _MOST_KEPT:
        _encoded_pairs.clear()
    encoded = _encoded_pairs[key, value] = msgspec.Raw(msgspec.json.encode(pair))
    return encoded


def _value(value: Any) -> dict[str, Any]:
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(int(value))}
    if isinstance(value, float):
        number = float(value)  # NumPy's is a subclass, which msgspec refuses
        return {"doubleValue": number if isfinite(number) else _NOT_FINITE[str(number)]}
    if isinstance(value, list | tuple):
        return {"arrayValue": {"values": [_value(item) for item in value]}}
    return {"stringValue": str(value)}
