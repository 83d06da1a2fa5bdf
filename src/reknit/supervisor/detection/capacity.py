"""How the services share the supervisor's memory, and which of them give way when there are too many."""

from collections.abc import Collection, Mapping
from typing import Final, TypeVar

from reknit.supervisor.detection.aggregator import MAX_RUNS, RunAggregator
from reknit.supervisor.detection.silence import ReportingRate

TOTAL_RUNS: Final = 36_000  # that are kept, of all services together; each takes about 4 KB
_FEWEST_RUNS: Final = 30
_ESTABLISHED: Final = 100  # runs, after which a service has learned something that is worth keeping
_IDLE: Final = 5.0  # seconds, after which one that has not gives way
_LONG_IDLE: Final = 3600.0  # and after which any does

_K = TypeVar("_K")


def share_memory(aggregators: Collection[RunAggregator]) -> None:
    """Let each service keep as many runs as it has, up to an equal part of what the quieter ones leave."""
    left = TOTAL_RUNS
    allowed = MAX_RUNS
    for done, kept in enumerate(sorted(aggregator.kept_runs for aggregator in aggregators)):
        allowed = left // (len(aggregators) - done)
        if kept >= allowed:
            break
        left -= kept
    for aggregator in aggregators:
        aggregator.allow(max(_FEWEST_RUNS, min(MAX_RUNS, allowed)))


def idle_services(services: Mapping[_K, ReportingRate], now: float) -> list[_K]:
    """Those that may give way to a new one: the least used first, and among those the longest idle."""
    idle = [
        (min(reporting.runs, _ESTABLISHED), reporting.last_heard, key)
        for key, reporting in services.items()
        if now - reporting.last_heard > (_LONG_IDLE if reporting.runs >= _ESTABLISHED else _IDLE)
    ]
    return [key for *_, key in sorted(idle, key=lambda entry: entry[:2])]
