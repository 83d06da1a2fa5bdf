"""A service's traffic over the last day, from which a saving is worked out."""

from dataclasses import dataclass, field
from typing import Final

_HOUR: Final = 3600
_HOURS: Final = 24


@dataclass(slots=True)
class TrafficRate:
    """The runs that ended in each of the last hours, with the seconds of that hour that were watched."""

    hours: dict[int, tuple[float, float]] = field(default_factory=dict)

    def add(self, runs: float, seconds: float, now: float) -> None:
        """Count more runs, and more seconds that were watched."""
        hour = int(now // _HOUR)
        if hour not in self.hours:
            self.hours = {earlier: seen for earlier, seen in self.hours.items() if earlier >= hour - _HOURS}
        runs_before, seconds_before = self.hours.get(hour, (0.0, 0.0))
        self.hours[hour] = (runs_before + runs, seconds_before + seconds)

    @property
    def seconds(self) -> float:
        """How long was watched."""
        return sum(seconds for _, seconds in self.hours.values())

    @property
    def per_second(self) -> float:
        """Runs a second; 0 before any time was watched."""
        seconds = self.seconds
        return sum(runs for runs, _ in self.hours.values()) / seconds if seconds else 0.0
