"""Celery, through its signals: mark a task that a run with limits sends, and flush as a worker's process ends."""

from types import ModuleType
from typing import Any, Final

from reknit import startup
from reknit.guard.lost_runs import LostRun, lost
from reknit.integrations.processes.patches import leaving

_HEADER: Final = "reknit_lost_run"


def patch(module: ModuleType) -> None:
    """Connect to `celery.signals`."""
    module.before_task_publish.connect(_mark)
    module.task_prerun.connect(_begin)
    module.task_postrun.connect(_end)
    module.worker_process_shutdown.connect(_flush)


def _mark(headers: dict[str, Any] | None = None, **_: Any) -> None:
    run = leaving()
    if run is not None and headers is not None:
        headers[_HEADER] = list(run)


def _begin(task: Any, **_: Any) -> None:
    if not task.request.is_eager:  # which is still in the caller's run
        mark = task.request.get(_HEADER)
        lost.set(LostRun(*mark[: len(LostRun._fields)]) if mark else None)


def _end(task: Any, **_: Any) -> None:
    if not task.request.is_eager:
        lost.set(None)


def _flush(**_: Any) -> None:
    """Such a process leaves by `os._exit`, which runs no exit handler."""
    startup.flush()
