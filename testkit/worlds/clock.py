"""A simulated clock for asyncio and for the guard."""

import asyncio
import selectors
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import Random
from typing import Any
from unittest.mock import patch

import reknit.guard.plans.runner  # noqa: F401  # the guard loads it late, and its clock must be replaced too
from reknit.guard.telemetry import spans

EPOCH = 1_800_000_000


class _JumpingSelector(selectors.SelectSelector):
    """Moves its clock on where a selector would wait."""

    elapsed = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("every task waits for something other than the clock")
        self.elapsed += timeout
        return []


class SimulatedLoop(asyncio.SelectorEventLoop):
    """An event loop that jumps to its next timer. Tasks, sleeps, timeouts and cancellation are asyncio's own."""

    def __init__(self) -> None:
        self._jumper = _JumpingSelector()
        super().__init__(self._jumper)

    def time(self) -> float:
        """The seconds since it was made."""
        return self._jumper.elapsed

    def wall_time(self) -> float:
        """In place of `time.time`."""
        return EPOCH + self._jumper.elapsed

    def wall_time_ns(self) -> int:
        """In place of `time.time_ns`."""
        return EPOCH * 10**9 + int(self._jumper.elapsed * 1e9)


@contextmanager
def simulated(seed: int) -> Iterator[asyncio.Runner]:
    """Inside, the guard's spans take their times from the runner's loop, and all ids follow from the seed.

    The guard's modules hold `time_ns` under their own name. Rebinding that name costs the product nothing.
    """
    loop = SimulatedLoop()
    ids = Random(seed)
    spans._ids.seed(f"{seed} spans")
    _rebind(time.time_ns, loop.wall_time_ns)
    try:
        # Lease ids decide the sides.
        with (
            patch("secrets.token_hex", lambda size: ids.randbytes(size).hex()),
            asyncio.Runner(debug=False, loop_factory=lambda: loop) as runner,
        ):
            yield runner
    finally:
        _rebind(loop.wall_time_ns, time.time_ns)
        spans._ids.seed()


def _rebind(old: Callable[[], int], new: Callable[[], int]) -> None:
    for name, module in sys.modules.copy().items():
        if name.startswith("reknit.") and vars(module).get("time_ns") == old:
            vars(module)["time_ns"] = new
