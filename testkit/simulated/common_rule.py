"""The rule to compare with: a fixed five-minute threshold, then one more look after 90 seconds."""

from collections import deque
from typing import Any

from reknit.protocol.leases import Lease
from testkit.simulated.world import EXPORT_DELAY, Behaviour, Ending, World

_WINDOW = 300.0
_SECOND_LOOK = 90.0


class CommonRule(World):
    """It cures every run at once, and calls an empty window recovered, as an alert that resolves does."""

    def __init__(self, behaviour: Behaviour, config: dict[str, Any], **options: Any) -> None:
        super().__init__(behaviour, config, **options)
        ((failure, settings),) = config["failures"].items()
        self._on_cost = failure == "cost_spike"
        self._limit = 0.2 if self._on_cost else 0.3
        cure = settings["cures"][0]
        self._cure = cure if isinstance(cure, str) else next(iter(cure))
        self._pending: list[tuple[float, bool]] = []
        self._window = deque[tuple[float, bool]]()
        self._bad = 0
        self.step = max(1.0, self.step)
        self._verdicts: list[str] = []

    @property
    def verdicts(self) -> list[str]:
        """The rule's one verdict, once it has given it."""
        return self._verdicts

    def warm_up(self, runs: int = 0) -> "World":
        """Fill the rule's window with healthy runs."""
        self.run(_WINDOW, step=30)
        self.cured_at = None
        self.leases = {}  # an alert on the window's first few runs is not held against it
        self._verdicts.clear()
        return self

    def emit(self, run_id: str, ending: Ending, common: dict[str, Any]) -> None:
        """Note whether a run was bad, and when that will be known."""
        bad = ending.cost > 0.018 if self._on_cost else [*ending.tools, *ending.models][0].failed
        self._pending.append((self.now + self.length * ending.slowness + EXPORT_DELAY, bad))

    def pull(self, *, leaving: bool = False) -> None:
        """Apply the rule to what has arrived."""
        arrived = [(self.now, bad) for time, bad in self._pending if time <= self.now]
        self._pending = [event for event in self._pending if event[0] > self.now]
        if self.exporting and not self.source.down:
            self._window += arrived
            self._bad += sum(bad for _, bad in arrived)
        while self._window and self._window[0][0] <= self.now - _WINDOW:
            self._bad -= self._window.popleft()[1]
        if self.cured_at is None:
            if self._bad > self._limit * len(self._window):
                self.cured_at = self.now
                self.leases = {"all": (Lease(id="all", cure=self._cure, seconds_left=600), self.now + 600)}
        elif not self._verdicts and self.now >= self.cured_at + _SECOND_LOOK:
            since = [bad for time, bad in self._window if time > self.cured_at]
            self._verdicts.append("failed" if sum(since) > self._limit * len(since) else "healed")
