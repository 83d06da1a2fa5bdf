"""LiteLLM's `num_retries`, whose tries must each be a call of their own under a budget or beside a backup."""

import sys
from collections.abc import Callable, Mapping
from functools import wraps
from types import ModuleType
from typing import Any, Final

from reknit.integrations.clients.exchanges import exchange_under_way

_FUNCTIONS: Final = ("completion", "acompletion", "responses", "aresponses")
_SETTINGS: Final = ("num_retries", "retry_strategy")


class RetriesDue(BaseException):
    """Takes a call out of LiteLLM as that begins to retry it. It is no `Exception`, which LiteLLM would swallow."""

    def __init__(self, error: BaseException, function: str, settings: Mapping[str, Any]) -> None:
        self.error = error
        self._function = function
        self._settings = settings

    def make(self, args: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
        """Have LiteLLM make its retries through its public function, which guards each. It may be a coroutine."""
        litellm = sys.modules["litellm"]
        retry = getattr(litellm, f"{self._function}_with_retries")
        function = getattr(litellm, self._function)
        return retry(*args, **{**options, **self._settings, "retry_policy": None, "original_function": function})


def patch(litellm: ModuleType) -> None:
    """Patch the functions that LiteLLM hands a failed call to."""
    for function in _FUNCTIONS:
        name = f"{function}_with_retries"
        wrap = _async if function.startswith("a") else _sync
        setattr(litellm, name, wrap(getattr(litellm, name), function))


def _sync(retry: Callable[..., Any], function: str) -> Callable[..., Any]:
    @wraps(retry)
    def with_retries(*args: Any, **kwargs: Any) -> Any:
        _leave_if_guarded(function, kwargs)
        return retry(*args, **kwargs)

    return with_retries


def _async(retry: Callable[..., Any], function: str) -> Callable[..., Any]:
    @wraps(retry)
    async def with_retries(*args: Any, **kwargs: Any) -> Any:
        _leave_if_guarded(function, kwargs)
        return await retry(*args, **kwargs)

    return with_retries


def _leave_if_guarded(function: str, options: Mapping[str, Any]) -> None:
    above = exchange_under_way()
    error = sys.exception()  # LiteLLM retries inside its handler
    if above is not None and error is not None and (above.call.bounded or above.exchange.has_backup):
        raise RetriesDue(error, function, {name: options[name] for name in _SETTINGS if name in options})
