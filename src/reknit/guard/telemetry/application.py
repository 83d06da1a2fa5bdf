"""Give the guard's spans to the application's own exporters, whose traces would otherwise have holes."""

import logging
from collections import OrderedDict, deque
from collections.abc import Collection
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from typing import Any, Final
from weakref import ref

from opentelemetry.sdk.resources import Resource

from reknit.guard.telemetry import sdk
from reknit.guard.telemetry.spans import LiveSpan
from reknit.protocol import names

_MOST_TRACES: Final = 4096
_MOST_SPANS: Final = 64  # of one trace
# How Langfuse, OpenInference, OpenLLMetry and the GenAI conventions mark the span of a model call.
_MODEL_CALL_MARKS: Final = {
    "langfuse.observation.type": ("generation",),
    "openinference.span.kind": ("LLM",),
    "llm.request.type": ("chat", "completion"),
    names.OPERATION: ("chat", "text_completion", "generate_content"),
}

# The application's latest spans. An instrumentor need not make its span current, nor put it in the guard's trace.
_by_trace: OrderedDict[int, deque[ref[Any]]] = OrderedDict()
_latest: ContextVar[tuple[ref[Any], ...]] = ContextVar("reknit_latest_application_spans", default=())


def note_start(span: Any) -> None:
    """Remember a span of the application's, which may turn out to be another instrumentor's record of a model call."""
    reference = ref(span)
    _latest.set((*_latest.get()[-3:], reference))
    trace_id = span.get_span_context().trace_id
    _by_trace.setdefault(trace_id, deque(maxlen=_MOST_SPANS)).append(reference)
    if len(_by_trace) > _MOST_TRACES:
        _by_trace.popitem(last=False)


def is_reported_elsewhere(call: LiveSpan) -> bool:
    """Whether another instrumentor's span of a model call overlaps this one, in its trace or in this context."""
    if not _by_trace:  # the application has begun no span
        return False
    for reference in (*_latest.get(), *_by_trace.get(call.trace_id, deque()).copy()):
        span = reference()
        if span is None or (span.end_time or call.ended) < call.started:
            continue
        if any(span.attributes.get(key) in values for key, values in _MODEL_CALL_MARKS.items()):
            return True
    return False


def without_repeated_usage(span: LiveSpan) -> LiveSpan:
    """The span, for a backend that adds up usage. If it gets the call's from elsewhere too, ours has other names."""
    if not span.reported_elsewhere:
        return span
    renamed = copy(span)
    renamed.attributes = {
        key.replace(names.USAGE_PREFIX, names.OWN_USAGE_PREFIX): value for key, value in span.attributes.items()
    }
    return renamed


def annotated(span: LiveSpan) -> LiveSpan:
    """A copy of a finished span, with what the application wrote while it was current."""
    if not span.annotations:
        return span
    whole = copy(span)
    whole.attributes = {}
    whole.annotations = ()
    whole.ended = 0
    for write in span.annotations:
        with suppress(Exception):  # OpenTelemetry's own spans ignore a bad value too
            write(whole)
    whole.attributes |= span.attributes
    whole.ended = span.ended
    whole.error = whole.error if span.error is None else span.error
    return whole


def share(span: LiveSpan, processors: Any, resource: Resource, served: Collection[str | None]) -> None:
    """Give a finished span to each of a provider's processors, but those whose endpoint the guard has `served`."""
    readable = sdk.readable_span(annotated(without_repeated_usage(span)), resource)
    for processor in getattr(processors, "_span_processors", ()):
        if getattr(getattr(processor, "span_exporter", None), "_endpoint", "") not in served:
            try:
                processor.on_end(readable)
            except Exception:
                logging.getLogger("reknit").debug("A span processor failed", exc_info=True)
