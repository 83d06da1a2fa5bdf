"""How one figure, such as the cost, is spread over a service's runs, sessions or days."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from itertools import chain


class Spread:
    """One figure of each run, session or day: in all of them, and in the healthy ones of each kind."""

    def __init__(self) -> None:
        self.used = array("d")
        self.needed = array("d")  # of a budget: what was used, and reserved beyond that
        self.unknown = 0
        self._healthy_used = defaultdict[str, "array[float]"](lambda: array("d"))
        self._healthy_reserved = defaultdict[str, "array[float]"](lambda: array("d"))

    def add(self, used: float | None, reserved: float, *, kind: str, is_healthy: bool) -> None:
        """Add a figure, which may not be known."""
        if used is None:
            self.unknown += 1
            return
        self.used.append(used)
        self.needed.append(used + reserved)
        if is_healthy:
            self._healthy_used[kind].append(used)
            self._healthy_reserved[kind].append(reserved)

    def healthy(self) -> list[float]:
        """What each healthy one used."""
        return list(chain.from_iterable(self._healthy_used.values()))

    def p99_used(self) -> float:
        """The healthy 99th percentile of the kind that uses most, so that no limit stops all of a rare kind."""
        return _highest_p99(self._healthy_used.values())

    def p99_reserved(self) -> float:
        """The same of what was reserved beyond that."""
        return _highest_p99(self._healthy_reserved.values())


def _highest_p99(kinds: Iterable["array[float]"]) -> float:
    return max((sorted(values)[int(0.99 * len(values))] for values in kinds), default=0.0)
