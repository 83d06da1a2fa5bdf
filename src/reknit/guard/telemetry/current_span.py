"""What the application gets from `trace.get_current_span()` while one of the guard's spans is current."""

from collections.abc import Mapping
from operator import methodcaller
from time import time_ns
from typing import TYPE_CHECKING, Any, Final

from opentelemetry import trace

if TYPE_CHECKING:
    from reknit.guard.telemetry.spans import LiveSpan

_MOST_ANNOTATIONS: Final = 512


class CurrentSpan(trace.Span):
    """Stands for a span of the guard's, so that the application's spans nest under it.

    What the application writes here may hold its users' text. So it goes to the application's own span around the
    guard's, where it would have gone without Reknit, and is otherwise kept apart as the span's `annotations`.
    """

    def __init__(self, span: "LiveSpan") -> None:
        self.span = span

    @property
    def name(self) -> str:
        """The name of the guard's span."""
        return self.span.name

    @property
    def attributes(self) -> Mapping[str, Any]:
        """A copy of the attributes of the guard's span."""
        return dict(self.span.attributes)

    def get_span_context(self) -> trace.SpanContext:
        """The ids of the guard's span."""
        return self.span.get_span_context()

    def is_recording(self) -> bool:
        """Whether the guard's span is still open."""
        return not self.span.ended

    def end(self, end_time: int | None = None) -> None:
        """Do nothing: the guard ends its own spans."""

    def update_name(self, name: str) -> None:
        """Rename the application's span."""
        self._annotate("update_name", name)

    def set_attribute(self, key: str, value: Any) -> None:
        """Set an attribute for the application."""
        self._annotate("set_attribute", key, value)

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        """Set several attributes for the application."""
        self._annotate("set_attributes", dict(attributes))

    def add_event(self, name: str, attributes: Mapping[str, Any] | None = None, timestamp: int | None = None) -> None:
        """Add an event for the application."""
        self._annotate("add_event", name, attributes, timestamp or time_ns())

    def add_link(self, context: trace.SpanContext, attributes: Mapping[str, Any] | None = None) -> None:
        """Add a link for the application."""
        self._annotate("add_link", context, attributes)

    def set_status(self, status: trace.Status | trace.StatusCode, description: str | None = None) -> None:
        """Set the status for the application."""
        self._annotate("set_status", status, description)

    def record_exception(self, exception: BaseException, *args: Any, **kwargs: Any) -> None:
        """Record an exception for the application."""
        self._annotate("record_exception", exception, *args, **kwargs)

    def _annotate(self, method: str, *args: Any, **kwargs: Any) -> None:
        span = self.span
        write = methodcaller(method, *args, **kwargs)
        if span.application_span is not None and span.application_span.is_recording():
            write(span.application_span)
        elif not span.ended and len(span.annotations) < _MOST_ANNOTATIONS:
            span.annotations += (write,)
