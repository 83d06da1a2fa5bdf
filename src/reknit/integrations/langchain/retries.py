"""LangChain's retry and fallback middleware.

The latch refuses their further attempts anyway. But they would sleep between them, try a model that the guard does not
see, and write the refusal into the history as the assistant's answer.
"""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from reknit.guard.errors import ReknitError


def patch(module: ModuleType) -> None:
    name = "should_fallback_on" if module.__name__.endswith("fallback") else "should_retry_exception"
    setattr(module, name, unless_refused(getattr(module, name)))


def unless_refused(again: Callable[..., bool]) -> Callable[..., bool]:
    @wraps(again)
    def decide(*args: Any, **kwargs: Any) -> bool:
        return not any(isinstance(arg, ReknitError) for arg in args) and again(*args, **kwargs)

    return decide
