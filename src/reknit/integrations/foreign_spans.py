"""Name the run on the application's own spans, so that a backend which gets both sees one run, not two."""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from reknit.guard.active import active_guard
from reknit.guard.runs import open_frame


def patch(module: ModuleType) -> None:
    """On the SDK's class rather than a provider: an application may have several, and make them at any time."""
    module.Span.start = _stamping(module.Span.start)


def _stamping(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        if active_guard().on and (frame := open_frame()) is not None:
            own = self.attributes
            self.set_attributes({key: value for key, value in frame.run.stamps.items() if key not in own})
        original(self, *args, **kwargs)

    return start
