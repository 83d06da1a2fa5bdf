"""Bring the context up to date before a task or an AnyIO worker copies it, since a generator may have moved."""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any, Final

from opentelemetry import context

from reknit.guard.runs import current
from reknit.integrations.handoffs import NO_RUN, Handoff, handoff
from reknit.integrations.threads import PATCH

_CONTEXT_MANAGER_METHODS: Final = ("__enter__", "__exit__")


def patch(module: ModuleType) -> None:
    """Patch one of the modules that copy a context."""
    owner: Any = module
    match module.__name__:
        case "contextvars":
            owner.copy_context = _updating_first(owner.copy_context)
        case "asyncio.base_events":
            owner.BaseEventLoop.create_task = _updating_first(owner.BaseEventLoop.create_task)
        case "uvloop":
            owner.Loop.create_task = _updating_first(owner.Loop.create_task)
        case _:
            backend = owner.AsyncIOBackend
            backend.run_sync_in_worker_thread = staticmethod(_run_sync(backend.run_sync_in_worker_thread))


def _updating_first(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def copying(*args: Any, **kwargs: Any) -> Any:
        current.get()
        return original(*args, **kwargs)

    return copying


def _run_sync(original: Callable[..., Any]) -> Callable[..., Any]:
    """FastAPI enters a plain dependency in a worker's copy of the context. A run that it opens is brought back."""

    @wraps(original)
    async def run_sync(func: Callable[..., Any], args: tuple[Any, ...], *more: Any, **kwargs: Any) -> Any:
        before = current.get()
        name = getattr(getattr(func, "func", func), "__name__", None)
        if name not in _CONTEXT_MANAGER_METHODS or not PATCH.enabled:
            return await original(func, args, *more, **kwargs)
        after: list[Handoff] = []

        def call() -> Any:
            try:
                return func(*args)
            finally:
                if current.get() is not before:
                    after.append(handoff() or NO_RUN._replace(spans=context.get_current()))

        try:
            return await original(call, (), *more, **kwargs)
        finally:
            if after:
                after[0].adopt()

    return run_sync
