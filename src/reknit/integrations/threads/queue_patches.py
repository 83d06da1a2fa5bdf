"""Have a worker that one run happened to start serve each job from its queue in the run that queued that job.

A queue may also hold results, or things that are borrowed and given back. So a thread or task leaves the run that
started it only once the queue has brought it a job of that run's, or a new item after that run has ended.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import wraps
from types import FrameType, ModuleType
from typing import Any, Final
from weakref import WeakSet

from reknit.guard.current_frame import task_or_thread
from reknit.guard.runs import Frame, current
from reknit.integrations.handoffs import NO_RUN, Handoff, handoff
from reknit.integrations.threads import PATCH
from reknit.protocol import names

_ATTRIBUTE: Final = "_reknit_jobs"
_POOLS: Final = ("concurrent.futures.", "multiprocessing.")
_WRAPPERS: Final = ("queue", "asyncio", "reknit")  # the queue's other methods, and rewind's patch of `get`
_MOST_ORPHANS: Final = 1024  # origins of items that left the queue by some other way than `get`
_UNRECORDED: Final = Handoff(None, NO_RUN.spans, None)  # of an item that was queued before any run touched the queue


class _Jobs:
    """Where the items in one queue came from, and who takes them."""

    def __init__(self) -> None:
        self.origins: dict[int, deque[Handoff | None]] = {}  # by the item's id; None for one that was given back
        self.lock = threading.RLock()
        self.takers: WeakSet[object] = WeakSet()
        self.workers: WeakSet[object] = WeakSet()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Jobs, ()  # so that the user's queue can still be copied

    def forget(self, item: object, *, latest: bool = False) -> Handoff | None:
        """Remove an item's origin, and give it."""
        origins = self.origins.get(id(item))
        if not origins:
            return _UNRECORDED
        origin = origins.pop() if latest else origins.popleft()
        if not origins:
            del self.origins[id(item)]
        return origin


def patch(module: ModuleType) -> None:
    """Patch `queue` or `asyncio.queues`."""
    if module.__name__ == "queue" and module.SimpleQueue.__module__ == "_queue":
        vars(module)["SimpleQueue"] = _followed_simple_queue(module.SimpleQueue)
    kind = module.Queue
    if kind.__module__ != module.__name__:  # gevent's, which cannot be changed
        return
    put, get = ("put", "get") if module.__name__ == "queue" else ("put_nowait", "get_nowait")
    setattr(kind, put, _put(getattr(kind, put), module.LifoQueue))
    setattr(kind, get, _get(getattr(kind, get), module.LifoQueue))


def _followed_simple_queue(original: Any) -> type:
    """A subclass to stand in for `SimpleQueue`, whose own methods cannot be changed."""

    class StandIn(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is followed else super().__instancecheck__(instance)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        # A pool's jobs are followed as they are submitted, and its queues must stay safe to use in a finaliser.
        for_pool = str(sys._getframe(1).f_globals.get("__name__")).startswith(_POOLS)
        return original() if for_pool else original.__new__(cls)

    members = {"__new__": new, "__module__": "queue", "__doc__": original.__doc__}
    members |= {name: _put(getattr(original, name), ()) for name in ("put", "put_nowait")}
    members |= {name: _get(getattr(original, name), ()) for name in ("get", "get_nowait")}
    followed = StandIn("SimpleQueue", (original,), members)
    return followed


def _jobs_of(queue: Any) -> _Jobs | None:
    """Nothing is kept for a queue that no run has touched."""
    jobs: _Jobs | None = vars(queue).get(_ATTRIBUTE)
    if jobs is None and PATCH.enabled and current.get() is not None:
        jobs = vars(queue).setdefault(_ATTRIBUTE, _Jobs())
    return jobs


def _put(original: Callable[..., None], stack: type | tuple[()]) -> Callable[..., None]:
    @wraps(original)
    def put(self: Any, item: Any, *args: Any, **kwargs: Any) -> None:
        jobs = None if isinstance(self, stack) else _jobs_of(self)  # a stack is how connections are pooled
        if jobs is None:
            return original(self, item, *args, **kwargs)
        origin = None if task_or_thread() in jobs.takers else handoff() or NO_RUN
        with jobs.lock:
            if len(jobs.origins) > _MOST_ORPHANS and not self.qsize():
                jobs.origins.clear()
            jobs.origins.setdefault(id(item), deque()).append(origin)
        try:
            return original(self, item, *args, **kwargs)
        except BaseException:
            with jobs.lock:
                jobs.forget(item, latest=True)
            raise

    return put


def _get(original: Callable[..., Any], stack: type | tuple[()]) -> Callable[..., Any]:
    @wraps(original)
    def get(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, stack):
            return original(self, *args, **kwargs)
        jobs = _jobs_of(self)  # before the wait, so that what is put meanwhile is recorded
        item = original(self, *args, **kwargs)
        jobs = jobs or vars(self).get(_ATTRIBUTE)
        if jobs is not None:
            _take(jobs, item, sys._getframe(1))
        return item

    return get


def _take(jobs: _Jobs, item: object, taker: FrameType) -> None:
    caller = task_or_thread()
    with jobs.lock:
        origin = jobs.forget(item)
        jobs.takers.add(caller)
    frame = current.get()
    if origin is None or _is_fork(frame) or _is_fork(origin.frame):  # rewind follows a fork's jobs itself
        return
    if frame is not None and frame.run.opener == id(caller) and frame.run.ended is None:
        return
    if caller in jobs.workers or _serves_others(frame, origin) or _is_standing_worker(caller, frame, origin, taker):
        jobs.workers.add(caller)
        origin.adopt()


def _serves_others(own: Frame | None, origin: Handoff) -> bool:
    if own is None or origin is _UNRECORDED:
        return False
    return own.run.ended is not None or (origin.frame is not None and origin.frame.run is own.run)


def _is_standing_worker(caller: Any, own: Frame | None, origin: Handoff, taker: FrameType) -> bool:
    """Whether a thread or task that no run started takes a limited run's job, in the function that it began with.

    A request's handler that reads a run's results is deeper in its thread or task, and must not be bound.
    """
    if own is not None or origin.frame is None or not origin.frame.limits:
        return False
    while taker.f_back is not None and _package_of(taker) in _WRAPPERS:
        taker = taker.f_back
    if isinstance(caller, threading.Thread):
        return taker.f_back is not None and _package_of(taker.f_back) == "threading"
    return getattr(caller.get_coro(), "cr_frame", None) is taker and not _is_main_task(caller)


def _is_main_task(task: Any) -> bool:
    """Whether this is the task that `asyncio.run` waits for: like a main thread, it reads results."""
    code = sys._getframe()
    while code.f_back is not None:
        code = code.f_back
        waits = _package_of(code) == "asyncio" and code.f_code.co_name in ("run", "run_until_complete")
        if waits and any(local is task for local in code.f_locals.values()):
            return True
    return False


def _package_of(code: FrameType) -> str:
    return str(code.f_globals.get("__name__")).partition(".")[0]


def _is_fork(frame: Frame | None) -> bool:
    return frame is not None and names.FORK_OF in frame.run.stamps
