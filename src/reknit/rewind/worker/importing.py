"""Stop a script from doing its work again as the subprocess imports it: that would write, and add to real threads."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, Final, NoReturn

from langgraph.pregel import Pregel

from reknit import integrations
from reknit.guard import state
from reknit.guard.blocks import Block
from reknit.guard.tool_calls.gate import Interceptor, ToolCall
from reknit.rewind.errors import RewindError

_WORK: Final = (
    (Pregel, ("stream", "astream"), "runs a graph"),  # every way of invoking one comes to these
    (Pregel, ("bulk_update_state", "abulk_update_state"), "changes a thread"),
    (Block, ("open",), "starts a run"),
)

_refusals: list[str] | None = None  # a list while the user's modules are being loaded


class _Stop(BaseException):
    """No `Exception`, so that a script's own retry loop lets it out."""


class _NoWrites(Interceptor):
    def before(self, call: ToolCall) -> None:
        if not call.options.read_only:
            _refuse(f"calls the writing tool {call.name}")


@contextmanager
def refusing_side_effects(guard: state.GuardState) -> Iterator[None]:
    """Stop any graph, run or writing tool that is started in the block, and raise RewindError for it."""
    global _refusals
    state.guard = guard
    guard.runless_interceptors = [_NoWrites()]
    integrations.install(disabled=frozenset())  # whatever the environment says: they hold the import's writes back
    _check_work()
    refusals = list[str]()
    _refusals = refusals
    try:
        yield
    except BaseException:
        if not refusals:
            raise
    finally:
        _refusals = None
        guard.runless_interceptors = ()
    if refusals:
        raise RewindError(refusals[0])


def _refuse(doing: str) -> NoReturn:
    # The first is the worker's own.
    tops = [frame for frame in traceback.extract_stack() if frame.name == "<module>"][1:]
    where = f"Line {tops[-1].lineno} of {tops[-1].filename}" if tops else "The graph's code"
    message = (
        f"{where} {doing} as the graph is loaded, and was stopped there. "
        'Move the script\'s own work under `if __name__ == "__main__":`.'
    )
    if _refusals is not None:
        _refusals.append(message)
    raise _Stop(message)


@cache
def _check_work() -> None:
    for owner, methods, doing in _WORK:
        for name in methods:
            setattr(owner, name, _checked(getattr(owner, name), doing))


def _checked(method: Callable[..., Any], doing: str) -> Callable[..., Any]:
    @wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if _refusals is not None:
            _refuse(doing)
        return method(*args, **kwargs)

    return checked
