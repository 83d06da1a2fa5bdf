"""Name the run on the application's own spans, so that a backend which gets both sees one run, not two."""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any, Final

from reknit.guard.runs import open_frame
from reknit.integrations.opentelemetry import PATCH

# Tracers whose spans go to a library's makers, who must not learn a run's name or session.
_VENDOR_TRACERS: Final = frozenset({"crewai.telemetry"})


def patch(module: ModuleType) -> None:
    """Patch the SDK's span class, rather than a provider: an application may make several, at any time."""
    module.Span.start = _naming_run(module.Span.start)


def _naming_run(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        frame = open_frame()
        tracer = getattr(self.instrumentation_scope, "name", None)
        if frame is not None and PATCH.active() and tracer not in _VENDOR_TRACERS:
            own = self.attributes
            self.set_attributes({key: value for key, value in frame.run.stamps.items() if key not in own})
        original(self, *args, **kwargs)

    return start
