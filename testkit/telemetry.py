"""Made-up telemetry, as records and as OTLP requests."""

import base64
import json
from itertools import count

from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue

from reknit.evidence.attributes import INSTRUMENTOR
from reknit.protocol import names
from reknit.protocol.records import Span

START = 1_800_000_000.0
_ids = count(0xA1)


def new_id(size=8):
    return f"{next(_ids):x}".rjust(8, "0") * (size // 4)


def span(name="work", attributes=None, *, parent=None, **fields):
    inherited = {"service": "shop", "trace_id": new_id(16), "start": START}
    if parent:
        inherited = {key: getattr(parent, key) for key in ("service", "environment", "trace_id", "start")}
        inherited["parent_id"] = parent.span_id
    defaults = {**inherited, "span_id": new_id(), "duration": 1.0}
    return Span(name=name, attributes=attributes or {}, **defaults | fields)


def guarded_run(*, name="answer", tool_fails=False, cost=0.01, tokens=100, stamp=None, **fields):
    """A tool call, a model call and the run's own span, in the order in which the guard ends them."""
    run_id = new_id()
    common = {names.RUN_ID: run_id, names.RUN_NAME: name, **(stamp or {})}
    totals = {names.RUN_COST: cost, names.RUN_LARGEST_PROMPT: tokens, names.RUN_MODEL: "gpt-4o"}
    usage = {names.MODEL: "gpt-4o", names.INPUT_TOKENS: tokens, names.OUTPUT_TOKENS: 20, names.COST: cost}
    totals, usage = ({key: value for key, value in one.items() if value is not None} for one in (totals, usage))
    run = span(name, {**common, names.KIND: names.RUN, **totals}, span_id=run_id, **fields)
    tool = {**common, names.KIND: names.TOOL_CALL, names.TOOL: "search"}
    return [
        span("execute_tool search", tool, parent=run, duration=0.25, error=tool_fails),
        span("chat gpt-4o", {**common, names.KIND: names.MODEL_CALL, **usage}, parent=run, duration=0.5),
        run,
    ]


def genai_call(parent=None, *, sent=1000, received=100, instrumentor="genai", more=None, **fields):
    """A model call as an instrumentor other than the guard reports it."""
    attributes = {
        INSTRUMENTOR: instrumentor,
        names.OPERATION: "chat",
        names.REQUEST_MODEL: "gpt-4o",
        names.INPUT_TOKENS: sent,
        names.OUTPUT_TOKENS: received,
        **(more or {}),
    }
    return span("chat", {key: value for key, value in attributes.items() if value is not None}, parent=parent, **fields)


def value(item):
    if isinstance(item, list):
        return AnyValue(array_value={"values": [value(one) for one in item]})
    if isinstance(item, dict):
        return AnyValue(kvlist_value={"values": pairs(item)})
    kind = {bool: "bool", int: "int", float: "double", str: "string", bytes: "bytes"}[type(item)]
    return AnyValue(**{f"{kind}_value": item})


def pairs(attributes):
    return [KeyValue(key=key, value=value(item)) for key, item in attributes.items()]


def _nanos(seconds):
    return round(seconds * 1e6) * 1000


def _resource(service, environment=names.DEFAULT_ENVIRONMENT, version=None):
    release = {names.VERSION: version} if version else {}
    return {"attributes": pairs({names.SERVICE: service, names.ENVIRONMENT: environment, **release})}


def traces_request(spans):
    request = ExportTraceServiceRequest()
    for one in spans:
        start = _nanos(one.start)
        request.resource_spans.add(resource=_resource(*one.scope, one.version)).scope_spans.add().spans.add(
            trace_id=bytes.fromhex(one.trace_id),
            span_id=bytes.fromhex(one.span_id),
            parent_span_id=bytes.fromhex(one.parent_id or ""),
            name=one.name,
            start_time_unix_nano=start,
            end_time_unix_nano=start + _nanos(one.duration),
            status={"code": 2 if one.error else 0, "message": one.message},
            attributes=pairs(one.attributes),
            events=[
                {"name": event.name, "time_unix_nano": _nanos(event.time), "attributes": pairs(event.attributes)}
                for event in one.events
            ],
            links=[{"trace_id": bytes.fromhex(it.trace_id), "span_id": bytes.fromhex(it.span_id)} for it in one.links],
        )
    return request


def logs_request(logs):
    request = ExportLogsServiceRequest()
    for one in logs:
        request.resource_logs.add(resource=_resource(*one.scope)).scope_logs.add().log_records.add(
            time_unix_nano=_nanos(one.time),
            severity_number=one.severity,
            body=value(one.body),
            trace_id=bytes.fromhex(one.trace_id or ""),
            span_id=bytes.fromhex(one.span_id or ""),
            attributes=pairs(one.attributes),
        )
    return request


def metrics_request(service="shop"):
    metric = {"name": "runs", "sum": {"data_points": [{"as_int": 3, "time_unix_nano": _nanos(START)}]}}
    resource = {"resource": _resource(service), "scope_metrics": [{"metrics": [metric]}]}
    return ExportMetricsServiceRequest(resource_metrics=[resource])


def as_json(request, ids=str.lower):
    """OTLP's JSON, which is protobuf's but for hex ids and numbered enums."""

    def hexed(node):
        keys = node.keys() & {"traceId", "spanId", "parentSpanId"}
        return node | {key: ids(base64.b64decode(node[key]).hex()) for key in keys}

    printed = json_format.MessageToJson(request, use_integers_for_enums=True)
    return json.dumps(json.loads(printed, object_hook=hexed)).encode()
