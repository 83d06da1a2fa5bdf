"""Carry a run into the threads and greenlets that it starts, as Python does only for tasks."""

from collections.abc import Callable
from contextvars import Context
from functools import partial, wraps
from types import ModuleType
from typing import Any, Final

from reknit.common.background import THREAD_PREFIX
from reknit.guard.current_frame import call_in_scope
from reknit.guard.runs import current
from reknit.integrations.handoffs import NO_RUN, Handoff, handoff, outside_any_run
from reknit.integrations.threads import PATCH

POOL_METHODS: Final = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")


def patch(module: ModuleType) -> None:
    """Patch one of the modules that start threads or greenlets."""
    match module.__name__:
        case "threading":
            module.Thread.start = _start(module.Thread.start)
        case "concurrent.futures.thread":
            module.ThreadPoolExecutor.submit = _submit(module.ThreadPoolExecutor.submit)
        case "multiprocessing.pool":
            module.ThreadPool.__init__ = starting_workers(module.ThreadPool.__init__)
            for name in POOL_METHODS:
                setattr(module.ThreadPool, name, _submit(getattr(module.ThreadPool, name)))
        case "gevent.threadpool":
            module.ThreadPool.spawn = _submit(module.ThreadPool.spawn)
        case _:  # gevent.greenlet, which takes the name of its compiled twin
            module.Greenlet.add_spawn_callback(_carry_into_greenlet)


def _start(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def start(self: Any) -> None:
        origin = handoff()
        if origin is not None and PATCH.enabled and not self.name.startswith(THREAD_PREFIX):
            _run_within(self, origin)
        original(self)

    return start


def _run_within(thread: Any, origin: Handoff) -> None:
    own = "run" in vars(thread)
    run = thread.run

    def run_once() -> None:
        # The thread is the user's object, and must not keep the run alive.
        if own:
            thread.run = run
        else:
            del thread.run
        origin.adopt()
        run()

    thread.run = run_once


def starting_workers(original: Callable[..., None]) -> Callable[..., None]:
    """Wrap a pool's constructor, so that its workers belong to no run."""

    @wraps(original)
    def start(*args: Any, **kwargs: Any) -> None:
        outside_any_run(original, *args, **kwargs)

    return start


def _submit(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def submit(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # The job may bring a copy of the context, as `asyncio.to_thread` makes, that a generator had left out of date.
        stale = current.was_stale()
        origin = handoff() or (NO_RUN if stale else None)
        if origin is None or not PATCH.enabled or not (args or "func" in kwargs):
            return original(self, *args, **kwargs)
        function = args[0] if args else kwargs.pop("func")
        if stale:
            function = partial(call_in_scope, origin.frame, function)
        return outside_any_run(original, self, partial(origin.call, function), *args[1:], **kwargs)

    return submit


def _carry_into_greenlet(greenlet: Any) -> None:
    origin = handoff()
    if origin is not None and PATCH.enabled and greenlet.gr_context is None:
        greenlet.gr_context = Context()
        greenlet.gr_context.run(origin.adopt)
