"""The guard's records as the OpenTelemetry SDK's, for an application's span processors and the SDK's exporters."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any, Final

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, SpanKind, Status, StatusCode

from reknit.guard.telemetry.logs import LogEntry
from reknit.guard.telemetry.spans import SCOPE_NAME, LiveSpan
from reknit.protocol import names

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

SCOPE: Final = InstrumentationScope(SCOPE_NAME)

_UNSET: Final = Status(StatusCode.UNSET)
_modules: dict[tuple[str, str], ModuleType] = {}


def readable_span(span: LiveSpan, resource: Resource) -> "ReadableSpan":
    """A finished span, as a span processor or an exporter takes it."""
    from opentelemetry.sdk.trace import Event, ReadableSpan  # late: only a process that has loaded it comes here

    return ReadableSpan(
        span.name,
        span.get_span_context(),
        SpanContext(span.trace_id, span.parent_id, False) if span.parent_id else None,
        resource,
        span.attributes,
        [Event(name, attributes, at) for name, at, attributes in span.events],
        [Link(context) for context in span.links],
        SpanKind.CLIENT if span.attributes.get(names.KIND) == names.MODEL_CALL else SpanKind.INTERNAL,
        status=_UNSET if span.error is None else Status(StatusCode.ERROR, span.error),
        start_time=span.started,
        end_time=span.ended,
        instrumentation_scope=SCOPE,
    )


def readable_log(entry: LogEntry, resource: Resource) -> Any:
    """A log entry, as a log exporter takes it."""
    api = _module("opentelemetry", "logs")
    record = api.LogRecord(
        timestamp=entry.time,
        context=trace.set_span_in_context(trace.NonRecordingSpan(entry.span), Context()),
        severity_number=api.SeverityNumber(entry.severity.value),
        severity_text=entry.severity.name,
        body=entry.body,
        attributes=entry.attributes,
    )
    return _module("opentelemetry.sdk", "logs").ReadableLogRecord(record, resource, SCOPE)


def exporter_class(protocol: str, signal: str) -> Any:
    """The SDK's OTLP exporter of a signal, over `http` or `grpc`. Raises ImportError unless a usable one is there."""
    package = f"opentelemetry.exporter.otlp.proto.{protocol}"
    if signal == "traces":
        return _module(package, "trace_exporter").OTLPSpanExporter
    if signal == "metrics":
        return _module(package, "metric_exporter").OTLPMetricExporter
    if not hasattr(_module("opentelemetry.sdk", "logs"), "ReadableLogRecord"):
        raise ImportError("the exporters of logs are used from OpenTelemetry 1.39")
    return _module(package, "log_exporter").OTLPLogExporter


def _module(package: str, name: str) -> ModuleType:
    """Until OpenTelemetry 1.46 the names of its log modules began with an underscore."""
    if (package, name) not in _modules:
        prefix = "" if find_spec(f"{package}.{name}") else "_"
        _modules[package, name] = import_module(f"{package}.{prefix}{name}")
    return _modules[package, name]
