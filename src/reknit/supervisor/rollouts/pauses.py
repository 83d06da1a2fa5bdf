"""When a rollout's units prove nothing: a fault that fails both sides alike makes them look the same."""

from dataclasses import dataclass, field
from typing import Final

from reknit.measures.stats import Mean
from reknit.supervisor.trials.outcomes import Unit

_MEMORY: Final = 30  # units, for "lately"
_DISTURBED: Final = 0.1  # the rise in the control's loss from which a fault hides a difference
_WORST_USUAL: Final = 0.5  # a larger loss is a fault that began before the rollout
_MAX_CURES: Final = 50


@dataclass(slots=True)
class ControlLevel:
    """The control's loss in one outcome."""

    usual: Mean = field(default_factory=Mean)  # outside faults
    lately: float = 0.0
    is_disturbed: bool = False

    def note(self, loss: float, unit: Unit, *, in_fault: bool) -> None:
        """Take a unit, and decide for the next one."""
        if unit.held:
            if not in_fault or self.usual.count < _MEMORY:
                self.usual.add(loss)
            self.lately += (loss - self.lately) / _MEMORY
        rise = self.lately - min(self.usual.value or 0.0, _WORST_USUAL)
        self.is_disturbed = in_fault and rise > (_DISTURBED / 2 if self.is_disturbed else _DISTURBED)


@dataclass(slots=True)
class Pauses:
    """Decides from earlier units alone, so it biases no test. Units may be counted long after their fault is over."""

    levels: dict[str, ControlLevel] = field(default_factory=dict)  # by outcome
    fault_seen_at: float = 0.0  # units that started by then may have been struck
    cures: list[tuple[float, float | None]] = field(default_factory=list)  # the times for which one was on trial
    new_overdue: float = 0.0  # the share of runs, lately
    control_overdue: float = 0.0
    is_announced: bool = False  # the rollout's history says that it is waiting

    @property
    def has_cure_on_trial(self) -> bool:
        """Whether one is now."""
        return bool(self.cures) and self.cures[-1][1] is None

    @property
    def is_losing_runs(self) -> bool:
        """Whether many runs of both sides never end, as when their telemetry is lost."""
        return min(self.new_overdue, self.control_overdue) > _DISTURBED

    def is_disturbed(self, outcome: str) -> bool:
        """Whether a fault is hurting the control in this outcome."""
        return outcome in self.levels and self.levels[outcome].is_disturbed

    def proves(self, outcome: str, unit: Unit) -> bool:
        """Whether a unit is evidence that the sides are alike in this outcome."""
        started = unit.reported_at
        is_cured = any(since <= started and (until is None or started < until) for since, until in self.cures)
        return not is_cured and not self.is_disturbed(outcome)

    def note_loss(self, outcome: str, loss: float, unit: Unit) -> None:
        """Take a unit that has been counted in an outcome."""
        if outcome not in self.levels:
            self.levels[outcome] = ControlLevel()
        self.levels[outcome].note(loss, unit, in_fault=unit.reported_at < self.fault_seen_at)

    def note_overdue(self, unit: Unit) -> None:
        """Take a unit whose ending has been counted. Lost telemetry is a fault, with or without an incident."""
        share = sum(run in unit.overdue for run in unit.runs) / len(unit.runs)
        if unit.held:
            self.control_overdue += (share - self.control_overdue) / _MEMORY
        else:
            self.new_overdue += (share - self.new_overdue) / _MEMORY
        if self.is_losing_runs:
            self.fault_seen_at = max(self.fault_seen_at, unit.due)

    def note_cure(self, now: float, *, is_on_trial: bool) -> None:
        """Take whether any cure is on trial."""
        if is_on_trial and not self.has_cure_on_trial:
            self.cures = [*self.cures[-_MAX_CURES:], (now, None)]
        elif self.has_cure_on_trial and not is_on_trial:
            self.cures[-1] = (self.cures[-1][0], now)
