"""How soon each server is ready, and what it uses with nothing to do."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from benchmarks.speed.processes import cpu_seconds, phoenix, scratch, shares_of_a_core
from testkit.exporting import megabytes
from testkit.serving import own_process

_SETTLE = 3  # seconds, for what either finishes after it has begun to answer


def _ready(stack: ExitStack, starting: AbstractContextManager[Any]) -> tuple[Any, str]:
    began = time.perf_counter()
    server = stack.enter_context(starting)
    server.http.get("/healthz").raise_for_status()
    return server.process, f"{time.perf_counter() - began:.2f} s ({cpu_seconds(server.process):.2f} s)"


def measure(python: str | None, seconds: float) -> Iterator[tuple[str, ...]]:
    yield "Idle", "Ready, first start (processor time)", "Ready, second start", "Share of a core", "Memory"
    yield "Target", "2 s", "2 s", "2%", "150 MB"
    starters = {"Reknit": own_process} | ({"Phoenix": partial(phoenix, python)} if python else {})
    rows = []
    processes = []
    with ExitStack() as stack:
        for name, start in starters.items():
            folder = stack.enter_context(scratch())
            with ExitStack() as once:
                _, first = _ready(once, start(folder))
            process, second = _ready(stack, start(folder))
            rows.append((name, first, second))
            processes.append(process)
        time.sleep(_SETTLE)
        for row, process, share in zip(rows, processes, shares_of_a_core(seconds, *processes), strict=True):
            yield *row, f"{share:.1%}", f"{megabytes(process):.0f} MB"
