"""The frame of the run under way: a context variable that also follows generators.

A generator has no context of its own. It runs in that of whoever advances it, so a variable that it sets stays with
its first reader, and is missing for the next. A block that a generator opens is therefore tied to the generator's
Python frame, and each read first brings the variable into agreement with the call stack.
"""

import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar, Token
from dis import opname
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import TYPE_CHECKING, Any, Final

from opentelemetry import context, trace

if TYPE_CHECKING:
    from reknit.guard.runs import Frame

_GENERATOR: Final = CO_GENERATOR | CO_ASYNC_GENERATOR
_ENTERING: Final = frozenset({"__enter__", "__aenter__", "enter_context", "enter_async_context"})
# These run a generator to its `yield` as a set-up, whose block is meant to cover the code that follows.
_FIXTURE_RUNNERS: Final = frozenset(
    {"_pytest", "pluggy", "pytest_asyncio", "behave", "litestar", "dishka", "taskiq_dependencies"}
)
_FRAME_ATTRIBUTES: Final[dict[type, str]] = {
    GeneratorType: "gi_frame",
    AsyncGeneratorType: "ag_frame",
    CoroutineType: "cr_frame",
}
_MOST_PARTS: Final = 64
_SUSPENDS_ITS_BLOCK: Final = "reknit.guard.generators"


class StackScope:
    """A run's frame that is current wherever one Python frame is on the call stack."""

    __slots__ = ("_previous", "code", "frame", "is_discarded", "span")

    def __init__(self, code: FrameType, frame: "Frame | None", span: trace.Span) -> None:
        self.code = code
        self.frame = frame
        self.span = span
        self.is_discarded = False
        self._previous = _scopes.get(code)  # an outer block of the same generator
        _scopes[code] = self

    def close(self) -> None:
        """Untie the frame from the Python frame."""
        if self._previous is None or self._previous.is_discarded:
            _scopes.pop(self.code, None)
        else:
            _scopes[self.code] = self._previous
        _settled()

    def discard(self) -> None:
        """Untie it from a generator that is being collected. This touches no context, so a finaliser may call it."""
        self.is_discarded = True
        if _scopes.get(self.code) is self:
            del _scopes[self.code]


class _Visit:
    """A scope's stay in one context."""

    __slots__ = ("_spans", "_spans_token", "_token", "scope")

    def __init__(self, scope: StackScope) -> None:
        self.scope = scope
        self._token = _variable.set((scope.frame, self))
        self._spans = trace.set_span_in_context(scope.span)
        self._spans_token = context.attach(self._spans)

    def leave(self) -> bool:
        """Put back what the context had before. False in a copy of it, which is work that the scope started."""
        try:
            _variable.reset(self._token)
        except (ValueError, RuntimeError):
            return False
        if context.get_current() is self._spans:
            with suppress(ValueError, RuntimeError):
                self._spans_token.var.reset(self._spans_token)
        return True


_Entry = tuple["Frame | None", _Visit | None]
_variable: ContextVar[_Entry] = ContextVar("reknit_frame", default=(None, None))
_scopes: dict[FrameType, StackScope] = {}


def _settled() -> _Entry:
    """The variable's value, once it has left the scopes that are off the stack and entered the innermost on it."""
    running = _running_scopes()
    entry = _variable.get()
    while entry[1] is not None and entry[1].scope not in running and entry[1].leave():
        entry = _variable.get()
    if running and (entry[1] is None or entry[1].scope is not running[0]):
        _Visit(running[0])
        return _variable.get()
    return entry


def _running_scopes() -> list[StackScope]:
    """Innermost first."""
    running = []
    code: FrameType | None = sys._getframe(2) if _scopes else None
    while code is not None:
        scope = _scopes.get(code)
        while scope is not None:
            running.append(scope)
            scope = scope._previous
        code = code.f_back
    return running


class CurrentFrame:
    """The frame under way, with the methods of a context variable."""

    def get(self) -> "Frame | None":
        """The frame, whether or not its run has ended."""
        frame, visit = _variable.get()
        return _settled()[0] if visit or _scopes else frame

    def set(self, frame: "Frame | None") -> Token[_Entry]:
        """Make a frame the current one."""
        visit = _variable.get()[1]
        return _variable.set((frame, _settled()[1] if visit or _scopes else None))

    def pin(self, frame: "Frame | None") -> None:
        """Give this context a frame, whatever generator happens to be on the call stack."""
        _variable.set((frame, None))

    def reset(self, token: Token[_Entry]) -> None:
        """Undo the `set` that gave this token."""
        _variable.reset(token)

    def was_stale(self) -> bool:
        """Bring the context up to date. True if it was not, so that a copy made just now has the wrong frame."""
        entry = _variable.get()
        return bool(entry[1] or _scopes) and _settled() is not entry


def call_in_scope(frame: "Frame | None", function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function in a frame, even if the function goes on to enter another context."""
    scope = StackScope(sys._getframe(), frame, trace.get_current_span())
    try:
        return function(*args, **kwargs)
    finally:
        scope.close()


def tie_to_frame(frame: "Frame", span: trace.Span, result: object) -> None:
    """Make a frame current whenever a result's code runs, if it is or holds a generator or a coroutine."""
    for part in (result, *_parts_of(result)):
        name = _FRAME_ATTRIBUTES.get(type(part))
        code = getattr(part, name) if name else None
        if code is not None and code not in _scopes and (part is result or _is_unstarted(code)):
            weakref.finalize(part, StackScope(code, frame, span).discard).atexit = False


def _parts_of(result: object) -> Iterable[object]:
    """The first items or attributes of a result. The collector lists them without running any of the user's code."""
    if type(result) in _FRAME_ATTRIBUTES or (isinstance(result, list | tuple | dict) and len(result) > _MOST_PARTS):
        return ()
    parts = gc.get_referents(result)[:_MOST_PARTS]
    attributes = [part for part in parts if type(part) is dict and len(part) <= _MOST_PARTS]
    return parts + gc.get_referents(*attributes)


def _is_unstarted(code: FrameType) -> bool:
    return opname[code.f_code.co_code[code.f_lasti]] in ("RETURN_GENERATOR", "POP_TOP")  # the second from Python 3.13


def generator_around(code: FrameType | None) -> FrameType | None:
    """The generator whose `with` statement this Python frame serves, if it is one that yields items to a reader."""
    while code is not None:
        if code.f_code.co_flags & _GENERATOR:
            caller = code.f_back
            if code.f_globals.get("__name__") == _SUSPENDS_ITS_BLOCK or _runs_fixtures(caller):
                return None
            if caller is None or caller.f_code.co_name not in _ENTERING:
                return code
        elif code.f_code.co_name not in _ENTERING:
            return None
        code = code.f_back
    return None


def _runs_fixtures(code: FrameType | None) -> bool:
    module = "" if code is None else str(code.f_globals.get("__name__"))
    return module.partition(".")[0] in _FIXTURE_RUNNERS or module == "anyio.pytest_plugin"


def task_or_thread() -> object:
    """The asyncio task that is running here, or else the thread."""
    asyncio = sys.modules.get("asyncio")
    loop = asyncio._get_running_loop() if hasattr(asyncio, "current_task") and asyncio else None
    task = asyncio.current_task(loop) if asyncio and loop else None
    return task or threading.current_thread()
