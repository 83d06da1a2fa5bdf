"""OTLP's JSON encoding of traces and logs, with the field names of the protobuf classes so that one reader serves both.

Protobuf's own JSON parser is many times slower, and reads hex ids as base64.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

Nanos = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class _Message(Struct, rename="camel", gc=False):
    """Unknown fields are ignored, and null is any field's default."""


class AnyValue(_Message):
    """An attribute's value or a log's body; at most one field is set."""

    string_value: str | None = None
    int_value: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    bytes_value: str | None = None
    array_value: "ArrayValue | None" = None
    kvlist_value: "KeyValueList | None" = None


class KeyValue(_Message):
    """One attribute."""

    key: str = ""
    value: AnyValue | None = None


class ArrayValue(_Message):
    """A value that is a list."""

    values: list[AnyValue] | None = None


class KeyValueList(_Message):
    """A value that is a map."""

    values: list[KeyValue] | None = None


class _Attributed(_Message):
    attributes: list[KeyValue] | None = None


class JsonEvent(_Attributed):
    """A span's event."""

    name: str | None = None
    time_unix_nano: Nanos | None = None


class JsonLink(_Message):
    """A span's link to another."""

    trace_id: str | None = None
    span_id: str | None = None


class JsonStatus(_Message):
    """A span's status."""

    code: int | str | None = None  # the specification says a number, but exporters also write the name
    message: str | None = None


class JsonSpan(_Attributed):
    """One span."""

    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    name: str | None = None
    start_time_unix_nano: Nanos | None = None
    end_time_unix_nano: Nanos | None = None
    events: list[JsonEvent] | None = None
    links: list[JsonLink] | None = None
    status: JsonStatus | None = None


class LogRecord(_Attributed):
    """One log record."""

    time_unix_nano: Nanos | None = None
    observed_time_unix_nano: Nanos | None = None
    severity_number: int | str | None = None
    body: AnyValue | None = None
    event_name: str | None = None
    trace_id: str | None = None
    span_id: str | None = None


class JsonScope(_Message):
    """The instrumentation that made some spans."""

    name: str | None = None


class ScopeSpans(_Message):
    """The spans of one instrumentation."""

    scope: JsonScope | None = None
    spans: list[JsonSpan] | None = None


class ScopeLogs(_Message):
    """The log records of one instrumentation."""

    log_records: list[LogRecord] | None = None


class JsonResource(_Attributed):
    """What sent the records."""


class ResourceSpans(_Message):
    """The spans of one resource."""

    resource: JsonResource | None = None
    scope_spans: list[ScopeSpans] | None = None


class ResourceLogs(_Message):
    """The log records of one resource."""

    resource: JsonResource | None = None
    scope_logs: list[ScopeLogs] | None = None


class Traces(_Message):
    """A request to export spans."""

    resource_spans: list[ResourceSpans] | None = None


class Logs(_Message):
    """A request to export log records."""

    resource_logs: list[ResourceLogs] | None = None


Metrics = dict[str, Any]
