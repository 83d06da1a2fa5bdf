"""Fit the application's own spans to the guard's.

They name their run, so that a backend which gets both sees one run, and they are sampled as they would be without it.
"""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any, Final

from opentelemetry import trace

from reknit.guard.runs import open_frame
from reknit.guard.telemetry import application
from reknit.guard.telemetry.current_span import CurrentSpan
from reknit.guard.telemetry.spans import application_sampler
from reknit.integrations.opentelemetry import PATCH

# Tracers whose spans go to a library's makers, who must not learn a run's name or session.
_VENDOR_TRACERS: Final = frozenset({"crewai.telemetry"})


def patch(module: ModuleType) -> None:
    """Patch the SDK's span class, rather than a provider: an application may make several, at any time."""
    module.Span.start = _naming_run(module.Span.start)
    sampler = module.sampling.ParentBased
    sampler.should_sample = _ignoring_guard(sampler.should_sample)


def _ignoring_guard(original: Callable[..., Any]) -> Callable[..., Any]:
    """The global provider's sampler chose for the guard's span. Any other must still choose for itself."""

    @wraps(original)
    def should_sample(self: Any, parent_context: Any, *args: Any, **kwargs: Any) -> Any:
        parent = trace.get_current_span(parent_context)
        if type(parent) is CurrentSpan and parent.span.begins_trace and self is not application_sampler():
            parent_context = trace.set_span_in_context(trace.INVALID_SPAN, parent_context)
        return original(self, parent_context, *args, **kwargs)

    return should_sample


def _naming_run(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        frame = open_frame()
        tracer = getattr(self.instrumentation_scope, "name", None)
        if frame is not None and PATCH.active() and tracer not in _VENDOR_TRACERS:
            own = self.attributes
            self.set_attributes({key: value for key, value in frame.run.stamps.items() if key not in own})
        if PATCH.enabled:
            application.note_start(self)
        original(self, *args, **kwargs)

    return start
