"""Mark the work that a run with limits hands to another process, so that its calls are refused there."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, wraps
from types import ModuleType
from typing import Any

from reknit import startup
from reknit.guard.lost_runs import LostRun, lost, lost_by_leaving
from reknit.guard.runs import current
from reknit.integrations.handoffs import NO_RUN, outside_any_run
from reknit.integrations.processes import PATCH
from reknit.integrations.threads.patches import POOL_METHODS, starting_workers

_arrived: ContextVar[LostRun | None] = ContextVar("reknit_arrived", default=None)  # the run of the item just received


def patch(module: ModuleType) -> None:
    """Patch one of the modules that start processes or feed them."""
    match module.__name__:
        case "multiprocessing.process":
            module.BaseProcess.start = _start(module.BaseProcess.start)
        case "multiprocessing.queues":
            for kind in (module.Queue, module.SimpleQueue):
                kind.get = _get(kind.get)
            for kind in (module.Queue, module.SimpleQueue, module.JoinableQueue):
                kind.put = _put(kind.put)
        case "multiprocessing.connection":
            module._ConnectionBase.recv = _receive(module._ConnectionBase.recv)
        case "multiprocessing.managers":
            module.BaseProxy._callmethod = _call_manager(module.BaseProxy._callmethod)
        case "concurrent.futures.process":
            module.ProcessPoolExecutor.submit = _submit(module.ProcessPoolExecutor.submit, ())
        case "multiprocessing.pool":
            module.Pool.__init__ = starting_workers(module.Pool.__init__)
            for name in POOL_METHODS:
                setattr(module.Pool, name, _submit(getattr(module.Pool, name), module.ThreadPool))


def leaving() -> LostRun | None:
    """The run that work would lose by going to another process from here."""
    return lost_by_leaving(current.get()) if PATCH.enabled else None


def _call_as_lost(run: LostRun, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    startup.start_unconnected()  # a spawned worker may never call `init`
    return NO_RUN._replace(lost_run=run).call(function, *args, **kwargs)


def _start(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def start(self: Any) -> None:
        run = leaving()
        if run is None or "run" in vars(self):
            return original(self)
        self.run = partial(_call_as_lost, run, type(self).run, self)
        try:
            return original(self)
        finally:
            with suppress(AttributeError):
                del self.run

    return start


def _submit(original: Callable[..., Any], of_threads: type | tuple[()]) -> Callable[..., Any]:
    @wraps(original)
    def submit(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = None if isinstance(self, of_threads) else leaving()
        if run is None or not (args or "func" in kwargs):
            return original(self, *args, **kwargs)
        function = args[0] if args else kwargs.pop("func")
        return outside_any_run(original, self, partial(_call_as_lost, run, function), *args[1:], **kwargs)

    return submit


class _Job:
    """An item that a run with limits puts in a queue between processes. It is unpickled as the item itself."""

    def __init__(self, run: LostRun, item: object) -> None:
        self._arguments = (run, os.getpid(), item)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._arguments


def _arrive(run: LostRun, sender: int, item: object) -> object:
    """What a parent sends its child is a job. What goes any other way may be a result, and binds nobody."""
    from multiprocessing import parent_process  # late: it keeps `init` light

    parent = parent_process()
    if parent is not None and parent.pid == sender:
        _arrived.set(run)
    return item


def _put(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def put(self: Any, obj: object, *args: Any, **kwargs: Any) -> None:
        run = leaving()
        original(self, obj if run is None else _Job(run, obj), *args, **kwargs)

    return put


def _get(original: Callable[..., Any]) -> Callable[..., Any]:
    """A process that takes jobs from a queue or a pipe serves whoever sends them, not only the run that started it."""

    @wraps(original)
    def get(*args: Any, **kwargs: Any) -> Any:
        _arrived.set(None)
        item = original(*args, **kwargs)
        lost.set(_arrived.get())
        return item

    return get


def _receive(original: Callable[..., Any]) -> Callable[..., Any]:
    """A manager's answers come through a pipe too, and are no jobs."""
    get = _get(original)

    @wraps(original)
    def receive(self: Any) -> Any:
        is_answer = sys._getframe(1).f_globals.get("__name__") == "multiprocessing.managers"
        return original(self) if is_answer else get(self)

    return receive


def _call_manager(original: Callable[..., Any]) -> Callable[..., Any]:
    get = _get(original)

    @wraps(original)
    def call(self: Any, methodname: str, *args: Any, **kwargs: Any) -> Any:
        takes_job = methodname.startswith("get") and "Queue" in self._token.typeid
        return (get if takes_job else original)(self, methodname, *args, **kwargs)

    return call
