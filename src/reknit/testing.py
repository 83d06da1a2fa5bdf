"""For your own tests: switch the guard off, or put a cure in force. Neither reaches a supervisor or a collector."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import inf
from typing import Any

from reknit import integrations
from reknit.cures import cure_named, cures_applied_by
from reknit.guard import state
from reknit.guard.state import GuardState, Mode, Settings
from reknit.protocol.leases import Lease

__all__ = ["cure", "off"]


@contextmanager
def off() -> Iterator[None]:
    """Inside, the guard does nothing, even if the code under test calls `reknit.init`. Nor does a `reknit.Guard`.

    Example:
        with reknit.testing.off():
            assert agent.answer("Are returns free?")
    """
    with _standing_in("off", ()):
        yield


@contextmanager
def cure(name: str, /, **options: Any) -> Iterator[None]:
    """Inside, every run of every guard has the cure.

    Args:
        name: A cure that the guard applies.
        options: The cure's, as in the configuration. `tool` names the tool, for a cure that needs one.

    Example:
        with reknit.testing.cure("break_circuit", tool="search"):
            assert search("returns") == search_cache("returns")
    """
    known = cures_applied_by("guard")
    if name not in known:
        raise ValueError(f"there is no cure {name!r}; there are {', '.join(known)}")
    cure_named(name).check_lease_options(options)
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
    def make(settings: Settings) -> GuardState:
        guard = GuardState(replace(settings, mode=mode))
        guard.leases.replace(leases)
        return guard

    guard_before = state.guard
    stand_in_before = state.stand_in
    state.guard = make(state.guard.settings)
    state.stand_in = make
    try:
        yield
    finally:
        state.guard = guard_before
        state.stand_in = stand_in_before
