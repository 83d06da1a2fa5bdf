"""Hear what a function returns from inside a `with` block, which Python does not tell the context manager."""

import sys
from collections.abc import Callable
from dis import opname
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, Final

# The instructions between a context manager's exit and the return of a value that is already computed.
_ON_THE_WAY: Final = frozenset(
    {
        *("CACHE", "NOP", "POP_TOP", "SWAP", "LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"),
        *("YIELD_VALUE", "RESUME", "JUMP_BACKWARD_NO_INTERRUPT", "END_SEND"),
    }
)
_FARTHEST: Final = 64  # instructions, with their caches
_TOOL: Final = 4  # an id of `sys.monitoring` that is not reserved for debuggers, coverage or profilers
_waiting: dict[FrameType, Callable[[object], None]] = {}


def on_return(caller: FrameType, hear: Callable[[object], None]) -> None:
    """Have `hear` called with the value that this Python frame returns, if that is the next thing that it does.

    Nothing is heard while a profiler holds the hook.
    """
    if not _returns_next(caller.f_code, caller.f_lasti):
        return
    monitoring = getattr(sys, "monitoring", None)
    if monitoring is None:
        _through_profile(caller, hear)
        return
    if monitoring.get_tool(_TOOL) is None:
        monitoring.use_tool_id(_TOOL, __name__)
        monitoring.register_callback(_TOOL, monitoring.events.PY_RETURN, _returned)
    if monitoring.get_tool(_TOOL) == __name__:
        _waiting[caller] = hear
        monitoring.set_local_events(_TOOL, caller.f_code, monitoring.events.PY_RETURN)


@lru_cache(maxsize=1024)
def _returns_next(code: CodeType, offset: int) -> bool:
    instructions = code.co_code
    for _ in range(_FARTHEST):
        offset += 2
        name = opname[instructions[offset]]
        if name == "JUMP_FORWARD":
            offset += 2 * instructions[offset + 1]
        elif name not in _ON_THE_WAY:
            return name == "RETURN_VALUE"
    return False


def _returned(code: CodeType, offset: int, value: object) -> None:
    hear = _waiting.pop(sys._getframe(1), None)
    if hear is not None:
        hear(value)


def _through_profile(caller: FrameType, hear: Callable[[object], None]) -> None:
    """Python 3.11's way. The hook is this thread's alone, and is held for a few instructions."""

    def profile(frame: FrameType, event: str, value: Any) -> None:
        if frame is caller and event == "return":
            sys.setprofile(None)
            hear(value)

    if sys.getprofile() is None:
        sys.setprofile(profile)
