"""A span that costs the caller a few microseconds: the SDK's objects are built later, on another thread.

It is an OpenTelemetry span, so an application's own spans nest above and below it.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar, Token
from itertools import islice
from numbers import Integral, Real
from random import Random
from time import time_ns
from typing import Any, Final

import msgspec
from opentelemetry import context, trace
from opentelemetry.trace import SpanContext, Status, StatusCode, TraceFlags, TraceState

from reknit.guard.large_values import is_large
from reknit.guard.telemetry.current_span import CurrentSpan

ATTEMPT: Final = "reknit.attempt"  # 2 on the first repeat of a call that failed
CLIENT_RETRIES: Final = "reknit.client_retries"  # made by the provider's client, inside one call
SCOPE_NAME: Final = "reknit"  # of the instrumentation
_CONTENT_LIMIT: Final = 16_384  # characters of each captured text
_MOST_ITEMS: Final = 128  # of a large list or mapping that is captured
_MOST_NESTING: Final = 3  # of lists within an attribute; a deeper one becomes text

_ids = Random()  # our own, since applications seed the shared one
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ids.seed)


def _context_variable() -> ContextVar[Any]:
    token = context.attach(context.get_current())
    context.detach(token)
    return token.var


# OpenTelemetry's own variable and key, since its functions around them take a tenth of the guard's time on a call.
_otel_context: Final = _context_variable()
_SPAN_KEY: Final = next(iter(trace.set_span_in_context(trace.INVALID_SPAN, context.Context())))


class LiveSpan(trace.Span):
    """A span of the guard's, as plain fields."""

    events: tuple[tuple[str, int, Mapping[str, Any]], ...] = ()
    links: tuple[SpanContext, ...] = ()
    error: str | None = None  # the status's description, if it failed
    ended = 0
    later: Callable[["LiveSpan"], dict[str, Any]] | None = None  # gives attributes too slow for the caller's thread
    flags = TraceFlags(TraceFlags.SAMPLED)
    trace_state: TraceState | None = None
    application_span: trace.Span | None = None  # the nearest one around it
    annotations: tuple[Callable[[trace.Span], object], ...] = ()  # what the application wrote while it was current
    begins_trace = True  # no span of the application's, here or in another service, is above it
    reported_elsewhere = False  # a model call that another instrumentor has a span of
    _context: SpanContext | None = None
    _token: Token[context.Context] | None = None
    _attached: context.Context | None = None

    def __init__(self, name: str, attributes: dict[str, Any], parent: trace.Span | None = None) -> None:
        """Without a parent, it is a child of the current span."""
        self.name = name
        self.attributes = attributes
        self.span_id = _ids.getrandbits(64) or 1
        self.trace_id: int
        self.parent_id: int | None
        if parent is None:
            parent = _otel_context.get().get(_SPAN_KEY)
            if type(parent) is CurrentSpan:
                # A thread that a run once started is not in its trace for ever.
                parent = trace.INVALID_SPAN if parent.span.ended else parent.span
        if type(parent) is LiveSpan:
            self.join_trace(parent)
        else:
            self._begin_under(parent if isinstance(parent, trace.Span) else trace.INVALID_SPAN)
        self.started = time_ns()

    def join_trace(self, parent: "LiveSpan") -> None:
        """Become a child of another of the guard's spans."""
        self.trace_id = parent.trace_id
        self.parent_id = parent.span_id
        self.flags = parent.flags
        if not parent.begins_trace:
            self.begins_trace = False
            self.trace_state = parent.trace_state
            self.application_span = parent.application_span

    def _begin_under(self, parent: trace.Span) -> None:
        """The sampled flag is the application's choice, and binds only its own spans and exporters."""
        above = parent.get_span_context()
        if above.is_valid:
            self.trace_id = above.trace_id
            self.parent_id = above.span_id
            self.flags = above.trace_flags
            self.trace_state = above.trace_state
            self.application_span = parent
            self.begins_trace = False
            if not above.is_remote:
                return
        else:
            self.trace_id = _ids.getrandbits(128) or 1
            self.parent_id = None
        sampler = application_sampler()
        if sampler is not None:
            around = trace.set_span_in_context(parent)
            decision = sampler.should_sample(around, self.trace_id, self.name, trace.SpanKind.INTERNAL, self.attributes)
            self.flags = TraceFlags(TraceFlags.SAMPLED if decision.decision.is_sampled() else TraceFlags.DEFAULT)

    @property
    def id(self) -> str:
        """The span's id, in hex."""
        return f"{self.span_id:016x}"

    def add_later_attributes(self) -> None:
        """Add what `later` gives, to a copy: the application's exporters may be reading the first attributes."""
        later = self.later
        if later is not None:
            self.later = None
            self.attributes = self.attributes | later(self)

    def activate(self) -> None:
        """Make it OpenTelemetry's current span."""
        self._attached = context.Context({**_otel_context.get(), _SPAN_KEY: CurrentSpan(self)})
        self._token = _otel_context.set(self._attached)

    def deactivate(self) -> None:
        """Put back the span that was current before, if this one still is."""
        token = self._token
        attached = self._attached
        self._token = None
        self._attached = None
        # It is not current in another task that closes its generator. The first test is only quicker than the second.
        if token is not None and (token.var.get() is attached or current_span() is self):
            try:
                token.var.reset(token)
            except ValueError:  # ended in a copy of the context that began it
                previous = token.old_value
                context.attach(context.Context() if previous is Token.MISSING else previous)

    def get_span_context(self) -> SpanContext:
        """Its ids, as OpenTelemetry holds them."""
        if self._context is None:
            self._context = SpanContext(self.trace_id, self.span_id, False, self.flags, self.trace_state)
        return self._context

    def is_recording(self) -> bool:
        """Whether it is still open."""
        return not self.ended

    def end(self, end_time: int | None = None) -> None:
        """Do nothing: the guard ends its own spans."""

    def update_name(self, name: str) -> None:
        """Rename it."""
        self.name = text(name)

    def set_attribute(self, key: str, value: Any) -> None:
        """Set an attribute, unless the value is None or the span has ended."""
        if not self.ended and value is not None:
            self.attributes[text(key)] = attribute(value)

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Set several attributes."""
        for key, value in attributes.items():
            self.set_attribute(key, value)

    def add_event(self, name: str, attributes: Mapping[str, Any] | None = None, timestamp: int | None = None) -> None:
        """Add an event, unless it has 128 already."""
        if len(self.events) < 128:
            kept = {text(key): attribute(value) for key, value in (attributes or {}).items()}
            when = int(timestamp) if timestamp and 0 < timestamp < 2**63 else time_ns()
            self.events += ((text(name), when, kept),)

    def add_link(self, context: SpanContext, attributes: Mapping[str, Any] | None = None) -> None:
        """Link it to another span."""
        self.links += (context,)

    def set_status(self, status: Status | StatusCode, description: str | None = None) -> None:
        """Mark it as failed, or as not failed."""
        if isinstance(status, Status):
            description = status.description
            status = status.status_code
        self.error = text(description or "") if status is StatusCode.ERROR else None

    def record_exception(self, exception: BaseException, *args: Any, **kwargs: Any) -> None:
        """Add an event with the exception's type. Its message may quote content, and is left out."""
        self.add_event("exception", {"exception.type": type(exception).__name__})


def current_span() -> trace.Span:
    """OpenTelemetry's current span; if it stands for one of the guard's, that one itself."""
    span = trace.get_current_span()
    return span.span if type(span) is CurrentSpan else span


def application_provider() -> Any:
    """The global tracer provider, if the application has set one."""
    return trace._TRACER_PROVIDER  # `get_tracer_provider` searches the environment each time that there is none


def application_sampler() -> Any:
    """The sampler of the application's global tracer provider, if it has set one."""
    return getattr(application_provider(), "sampler", None)


def text(value: object, limit: int = 4096) -> str:
    """Text that protobuf and JSON can carry: one lone surrogate would fail a whole batch."""
    try:
        short = str(value)[:limit]
    except Exception:  # also for an integer of thousands of digits
        short = f"<{type(value).__name__}>"
    return short if short.isascii() else short.encode(errors="replace").decode()


def attribute(value: Any, depth: int = 0) -> Any:
    """A value in a form that an attribute can hold."""
    if type(value) is str:
        return text(value)
    if isinstance(value, bool | float) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    if isinstance(value, Real) and not isinstance(value, int):  # such as NumPy's numbers
        with suppress(TypeError, OverflowError):  # its timedelta is an Integral that no `int` can be made of
            return attribute(int(value)) if isinstance(value, Integral) else float(value)
    if isinstance(value, list | tuple) and depth < _MOST_NESTING:
        return tuple(attribute(item, depth + 1) for item in value[:128])
    return text(value)


def captured(value: Any) -> str:
    """A prompt, an answer, or a tool's arguments or result."""
    try:
        if not isinstance(value, str) and is_large(value):
            value = _shortened(value)
        whole = value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=_describe).decode()
    except Exception:
        whole = f"<{type(value).__name__}>"
    return text(whole, _CONTENT_LIMIT)


def _shortened(value: Any) -> Any:
    """A large value with its large members left out or, if they are text, cut."""
    if isinstance(value, dict):
        return {key: _cut(item) for key, item in islice(value.items(), _MOST_ITEMS)}
    return [_cut(item) for item in value[:_MOST_ITEMS]] if isinstance(value, list | tuple) else _cut(value)


def _cut(value: Any) -> Any:
    if isinstance(value, str):
        return value[:_CONTENT_LIMIT]
    return f"<a large {type(value).__name__}>" if is_large(value) else value


def _describe(value: Any) -> Any:
    return value.model_dump() if hasattr(value, "model_dump") else repr(value)
