"""The openai client's WebSocket transports pass by the guard, which says so when one is opened."""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from reknit.guard.active import active_guard


def patch(module: ModuleType) -> None:
    """Warn whenever a resource of this module opens a WebSocket."""
    name = module.__name__.rpartition(".")[2].title()
    for resource in (getattr(module, name), getattr(module, f"Async{name}")):
        resource.connect = _reported(resource.connect)


def _reported(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def connect(*args: Any, **kwargs: Any) -> Any:
        if active_guard().on:
            active_guard().warn("openai calls over a WebSocket are not guarded, and count in no budget")
        return original(*args, **kwargs)

    return connect
