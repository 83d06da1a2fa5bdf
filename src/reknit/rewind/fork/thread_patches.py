"""Follow a fork's work into threads that are older than it, in a process that has other work too.

The guard carries a run into the threads that it starts, and through a `ThreadPoolExecutor`. This does so for a fork
through a `queue.Queue` and a `ThreadPool`, job by job, so that the same worker still serves production.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, wraps
from multiprocessing.pool import ThreadPool
from queue import Queue
from typing import Any, Final, NamedTuple
from weakref import WeakSet

from langchain_core.runnables.config import var_child_runnable_config

from reknit.guard.runs import Frame, current
from reknit.protocol import names
from reknit.rewind.names import FORK_OF

_SUBMITTING: Final = ("apply_async", "_map_async", "imap", "imap_unordered")  # the others call these


@dataclass(frozen=True, slots=True)
class _ForkItem:
    """What a fork put in a queue, until it is taken out."""

    item: Any
    frame: Frame


class _Job(NamedTuple):
    """What this thread is working on."""

    source: object
    fork: Frame | None
    outer: Frame | None  # the thread's own, from before


_job: ContextVar[_Job | None] = ContextVar("reknit_job", default=None)
# A fork takes from these, so what it puts there is no job but something borrowed, such as a connection.
_resource_pools: WeakSet[Queue[Any]] = WeakSet()


def is_other_work() -> bool:
    """Whether the code under way is known not to be a fork's."""
    if current.get() is not None:
        return _fork() is None
    if (config := var_child_runnable_config.get()) is not None:  # a graph that began while the guard was off
        return FORK_OF not in config.get("metadata", {})
    return _job.get() is not None


def _fork() -> Frame | None:
    frame = current.get()
    return frame if frame is not None and names.FORK_OF in frame.run.stamps else None


@cache
def install() -> None:
    """Patch queues and thread pools, once.

    For the life of the process, since a job may wait in its queue until after the fork has ended.
    """
    _follow_queues(Queue)
    for pool, name in ((ThreadPoolExecutor, "submit"), *((ThreadPool, name) for name in _SUBMITTING)):
        setattr(pool, name, _submitting(getattr(pool, name)))


def _follow_queues(kind: Any) -> None:
    store = kind._put
    take = kind._get
    put = kind.put
    get = kind.get
    task_done = kind.task_done

    def stored(queue: Any, item: Any) -> None:
        frame = _fork()
        store(
            queue,
            _ForkItem(item, frame) if frame and type(queue)._get is taken and queue not in _resource_pools else item,
        )

    # A worker from before the first fork may hold on to the old `get`, but comes through here.
    def taken(queue: Any) -> Any:
        _leave(queue)
        item = take(queue)
        if not isinstance(item, _ForkItem):
            if _job.get() is None and queue not in _resource_pools:
                _job.set(_Job(queue, None, None))
            return item
        if _fork() is None:
            _job.set(_Job(queue, item.frame, current.get()))
            current.set(item.frame)
        return item.item

    def putting(queue: Any, *args: Any, **kwargs: Any) -> None:
        if (job := _job.get()) and job.fork is None:
            _leave(queue)  # it was a loan, and says nothing of whose work this is
        put(queue, *args, **kwargs)

    def getting(queue: Any, *args: Any, **kwargs: Any) -> Any:
        _leave(queue)
        if _fork():
            _resource_pools.add(queue)
        return get(queue, *args, **kwargs)

    def done(queue: Any) -> None:
        _leave(queue)
        task_done(queue)

    kind._get = taken
    kind._put = stored
    kind.put = wraps(put)(putting)
    kind.get = wraps(get)(getting)
    kind.task_done = wraps(task_done)(done)


def _leave(source: object) -> None:
    if (job := _job.get()) is not None and job.source is source:
        _job.set(None)
        if job.fork is not None:
            current.set(job.outer)


def _submitting(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def submit(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = args[0] if args else kwargs.pop("func")
        fork = _fork()
        job = _Job(pool, fork, None) if fork or is_other_work() else None

        def work(*args: Any, **kwargs: Any) -> Any:
            # Even for a job that is nobody's: it may take a fork's from a queue, which must not stay with the thread.
            job_token = _job.set(job)
            frame_token = current.set(fork or current.get())
            try:
                return function(*args, **kwargs)
            finally:
                current.reset(frame_token)
                _job.reset(job_token)

        return original(pool, work, *args[1:], **kwargs)

    return submit
