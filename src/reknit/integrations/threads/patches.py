"""Carry a run into the threads that it starts, as Python does only for tasks: else they would escape its budget."""

from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

from opentelemetry import context

from reknit.common.background import THREAD_PREFIX
from reknit.guard.runs import Frame, current, open_frame
from reknit.integrations.threads import PATCH


def patch(module: ModuleType) -> None:
    """Patch `threading` or `concurrent.futures.thread`."""
    if module.__name__ == "threading":
        module.Thread.start = _start(module.Thread.start)
    else:
        module.ThreadPoolExecutor.submit = _submit(module.ThreadPoolExecutor.submit)


def _within(frame: Frame, spans: context.Context, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    frame_token = current.set(frame)
    spans_token = context.attach(spans)
    try:
        return function(*args, **kwargs)
    finally:
        context.detach(spans_token)
        current.reset(frame_token)


def _start(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def start(self: Any) -> None:
        frame = open_frame()
        if frame is not None and PATCH.enabled and not self.name.startswith(THREAD_PREFIX):
            _run_within(self, frame)
        original(self)

    return start


def _run_within(thread: Any, frame: Frame) -> None:
    own = "run" in vars(thread)
    run = thread.run
    spans = context.get_current()

    def run_once() -> None:
        # The thread is the user's object, and must not keep the run alive.
        if own:
            thread.run = run
        else:
            del thread.run
        _within(frame, spans, run)

    thread.run = run_once


def _submit(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def submit(self: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        frame = current.get()
        if frame is None or not PATCH.enabled:
            return original(self, function, *args, **kwargs)
        token = current.set(None)  # a worker that starts now will serve other runs too
        try:
            return original(self, partial(_within, frame, context.get_current(), function), *args, **kwargs)
        finally:
            current.reset(token)

    return submit
