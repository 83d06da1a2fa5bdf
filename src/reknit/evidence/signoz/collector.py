"""The supervisor's own telemetry, on its way to SigNoz's collector."""

import logging
import threading
from collections.abc import Sequence
from typing import Any, Final
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import Link, SpanContext, TraceFlags

from reknit.config.signoz import SigNoz, SigNozSetupError
from reknit.evidence.protocol import EvidenceError
from reknit.guard.telemetry import collector
from reknit.guard.telemetry.destinations import SIGNALS
from reknit.guard.telemetry.sdk import SCOPE, exporter_class
from reknit.protocol import names
from reknit.protocol.records import Span

_TIMEOUT: Final = 5.0


class Collector:
    """The OTLP exporters to SigNoz's collector.

    Headers, certificates and compression come from the standard OTEL_EXPORTER_OTLP_* variables.
    """

    def __init__(self, settings: SigNoz) -> None:
        self._exporters = _exporters(settings.otlp, settings.otlp_protocol) if settings.otlp else _from_variables()
        if "traces" not in self._exporters:
            raise SigNozSetupError(
                "Say where SigNoz's collector is, for the supervisor's own spans: set signoz.otlp in the "
                "configuration, or OTEL_EXPORTER_OTLP_ENDPOINT."
            )
        self._lock = threading.Lock()  # an exporter takes one batch at a time
        logging.getLogger("opentelemetry.exporter").setLevel(logging.CRITICAL)  # they log every retry

    def send_spans(self, spans: Sequence[Span]) -> None:
        """Export the supervisor's spans."""
        self.send("traces", [_readable(span) for span in spans])

    def send(self, signal: str, batch: Any) -> None:
        """Export one batch of a signal. Raises EvidenceError if the collector does not take it."""
        with self._lock:
            if signal in self._exporters and self._exporters[signal].export(batch).name != "SUCCESS":
                raise EvidenceError(f"SigNoz's collector did not take the supervisor's {signal}.")

    def close(self) -> None:
        """Shut the exporters down."""
        for exporter in self._exporters.values():
            exporter.shutdown()


def _exporters(url: str, protocol: str | None) -> dict[str, Any]:
    protocol = protocol or ("grpc" if urlsplit(url).port == 4317 else "http")
    exporters = {}
    for signal in SIGNALS:
        endpoint = url if protocol == "grpc" else f"{url}/v1/{signal}"
        exporters[signal] = exporter_class(protocol, signal)(endpoint=endpoint, timeout=_TIMEOUT)
    return exporters


def _from_variables() -> dict[str, Any]:
    protocols = {signal: collector.protocol(signal) for signal in SIGNALS}
    return {signal: exporter_class(protocol, signal)() for signal, protocol in protocols.items() if protocol}


def _context(trace_id: str, span_id: str) -> SpanContext:
    return SpanContext(int(trace_id, 16), int(span_id, 16), False, TraceFlags(TraceFlags.SAMPLED))


def _readable(span: Span) -> ReadableSpan:
    return ReadableSpan(
        span.name,
        _context(span.trace_id, span.span_id),
        _context(span.trace_id, span.parent_id) if span.parent_id else None,
        Resource({names.SERVICE: span.service, names.ENVIRONMENT: span.environment}),
        {key: value for key, value in span.attributes.items() if value is not None},
        links=[Link(_context(link.trace_id, link.span_id)) for link in span.links if link.trace_id and link.span_id],
        start_time=round(span.start * 1e6) * 1000,
        end_time=round((span.start + span.duration) * 1e6) * 1000,
        instrumentation_scope=SCOPE,
    )
