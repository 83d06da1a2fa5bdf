"""For your own tests: switch the guard off, or put a cure in force. Neither reaches a supervisor or a collector."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import inf
from typing import Any, Final

from reknit import integrations
from reknit.guard import state
from reknit.guard.state import Guard, Mode, Settings
from reknit.protocol.leases import Lease

__all__ = ["cure", "off"]

# For each cure, the options that it needs and those that it may have.
_OPTIONS: Final[dict[str, tuple[set[str], set[str]]]] = {
    "break_circuit": ({"tool"}, set()),
    "trim_context": ({"max_tokens"}, set()),
    "set_knob": ({"values"}, set()),
    "switch_model": ({"models"}, set()),
    "limit_runs": (set(), {"max_steps", "max_usd"}),
    "roll_back_prompt": ({"prompts"}, set()),
    "require_approval": (set(), set()),
}


@contextmanager
def off() -> Iterator[None]:
    """Inside, the guard does nothing, even if the code under test calls `reknit.init`."""
    with _standing_in("off", ()):
        yield


@contextmanager
def cure(name: str, /, **options: Any) -> Iterator[None]:
    """Inside, every run has the cure: `cure("break_circuit", tool="search")`, `cure("set_knob", values={...})`."""
    if name not in _OPTIONS:
        raise ValueError(f"there is no cure {name!r}; there are {', '.join(_OPTIONS)}")
    needed, optional = _OPTIONS[name]
    if not needed <= options.keys() <= needed | optional:
        raise TypeError(f"{name} takes {', '.join(sorted(needed | optional)) or 'no options'}")
    outer = state.guard.leases.current() if state.stand_in else ()
    tool = options.pop("tool", "")
    lease = Lease(
        id=f"test-{len(outer) + 1}",
        cure=name,
        params=options,
        target_kind="tool" if tool else "service",
        target=tool,
        seconds_left=inf,
    )
    with _standing_in("enforce", (*outer, lease)):
        integrations.install()
        yield


@contextmanager
def _standing_in(mode: Mode, leases: tuple[Lease, ...]) -> Iterator[None]:
    def make(settings: Settings) -> Guard:
        guard = Guard(replace(settings, mode=mode))
        guard.leases.replace(leases)
        return guard

    before = state.guard, state.stand_in
    state.guard = make(state.guard.settings)
    state.stand_in = make
    try:
        yield
    finally:
        state.guard, state.stand_in = before
