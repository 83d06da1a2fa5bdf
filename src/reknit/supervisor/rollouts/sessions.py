"""The sessions that a rollout has seen, so that none changes side when its share widens."""

from dataclasses import dataclass, field
from typing import Final, NamedTuple

from reknit.protocol.leases import POSITIONS

_MAX_SESSIONS: Final = 20_000
_MAX_HELD: Final = 10_000  # that a lease names


class FirstRun(NamedTuple):
    """How a session joined a rollout."""

    holdout: float  # the share that was being held out
    at: float
    later_run: int | None = None  # the number of the one start, after its unit was complete, that is counted


@dataclass(slots=True)
class KnownSessions:
    """The latest sessions by their positions in the split, the longest idle first."""

    first_runs: dict[int, FirstRun] = field(default_factory=dict)

    def note(self, position: int, holdout: float, at: float) -> FirstRun:
        """Take a session's run, and say how the session joined."""
        first = self.first_runs.pop(position, None) or FirstRun(holdout, at)
        self.first_runs[position] = first
        if len(self.first_runs) > _MAX_SESSIONS + _MAX_SESSIONS // 10:
            self.first_runs = dict(list(self.first_runs.items())[-_MAX_SESSIONS:])
        return first

    def picks_later_run(self, position: int, seq: int) -> bool:
        """Whether this start is the one later run of its session that counts. A restart reads it again."""
        first = self.first_runs[position]
        if first.later_run is None:
            self.first_runs[position] = first._replace(later_run=seq)
        return first.later_run in (None, seq)

    def to_hold(self, holdout: float) -> tuple[int, ...]:
        """The sessions that began in the control, and that this smaller holdout would let go."""
        held = [position for position, first in self.first_runs.items() if would_cross(position, first, holdout)]
        return tuple(sorted(held[-_MAX_HELD:]))


def would_cross(position: int, first: FirstRun, holdout: float) -> bool:
    """Whether a session began in the control, and would be treated at this holdout."""
    return holdout <= position / POSITIONS < first.holdout
