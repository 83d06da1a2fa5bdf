"""The openai client's WebSocket transports pass by the guard, which notes an unseen call when one is opened."""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from reknit.guard.active import active_guard
from reknit.guard.model_calls.unseen import note_unseen_call


def patch(module: ModuleType) -> None:
    """Note an unseen call whenever a resource of this module opens a WebSocket."""
    name = module.__name__.rpartition(".")[2].title()
    for resource in (getattr(module, name), getattr(module, f"Async{name}")):
        resource.connect = reported(resource.connect, "openai")


def reported(original: Callable[..., Any], library: str) -> Callable[..., Any]:
    """Wrap a library's method that opens a WebSocket to a model."""

    @wraps(original)
    def connect(*args: Any, **kwargs: Any) -> Any:
        if active_guard().on:
            note_unseen_call(active_guard(), f"{library} calls over a WebSocket")
        return original(*args, **kwargs)

    return connect
