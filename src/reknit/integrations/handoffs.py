"""What a run hands to the work that it starts elsewhere in the process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Final, NamedTuple

from opentelemetry import context

from reknit.guard.lost_runs import LostRun, lost
from reknit.guard.runs import Frame, current


class Handoff(NamedTuple):
    """Where some work was started: its frame, OpenTelemetry's context, and the run that it has lost, if any."""

    frame: Frame | None
    spans: context.Context
    lost_run: LostRun | None

    def adopt(self) -> None:
        """Carry on from there, for good."""
        current.pin(self.frame)
        lost.set(self.lost_run)
        context.attach(self.spans)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Carry on from there, for the length of a block."""
        frame_token = current.set(self.frame)
        lost_token = lost.set(self.lost_run)
        spans_token = context.attach(self.spans)
        if self.frame is not None:
            self.frame.run.count_jobs(1)
        try:
            yield
        finally:
            if self.frame is not None:
                self.frame.run.count_jobs(-1)
            context.detach(spans_token)
            lost.reset(lost_token)
            current.reset(frame_token)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function as if from there."""
        with self.entered():
            return function(*args, **kwargs)


NO_RUN: Final = Handoff(None, context.Context(), None)


def handoff() -> Handoff | None:
    """What to hand to work that is started here. None outside any run."""
    frame = current.get()
    lost_run = lost.get()
    if frame is None and lost_run is None:
        return None
    return Handoff(frame, context.get_current(), lost_run)


def outside_any_run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that may start a pool's workers, which will serve other runs too."""
    frame_token = current.set(None)
    lost_token = lost.set(None)
    try:
        return function(*args, **kwargs)
    finally:
        lost.reset(lost_token)
        current.reset(frame_token)
