"""What the service's own code does with the thing that a rollout changes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Final

from reknit.evidence.attributes import label
from reknit.measures.stats import Mean
from reknit.protocol import names
from reknit.protocol.run_names import without_ids
from reknit.store.rollouts import RolloutChange
from reknit.supervisor.detection.runs import ObservedRun
from reknit.supervisor.rollouts import changes

_ADOPTED_RUNS: Final = 30
_ADOPTED_SECONDS: Final = 60.0
_HAS_VALUE: Final = ("prompt", "knob")
_LATEST: Final = 20  # runs, that say what the code was at the start
_MOVED_SESSIONS: Final = 5
_MAX_RUN_NAMES: Final = 100


@dataclass(slots=True)
class CodeWatch:
    """Sees when the code adopts a change, or gives the prompt or the knob a third value."""

    old_seen_at: float = 0.0  # when a run last used the old side by itself,
    runs_since_old: int = 0  # all the runs since,
    adopted_runs: int = 0  # and those of them that made the change by themselves
    run_names: list[str] = field(default_factory=list)  # that have used the old side
    old_values: dict[str, str | None] = field(default_factory=dict)  # by run name; None where the code varies it
    other_value: str | None = None  # which the latest runs' code had instead,
    other_sessions: list[str] = field(default_factory=list)  # in these sessions

    @classmethod
    def after(cls, change: RolloutChange, earlier: Sequence[ObservedRun], now: float) -> "CodeWatch":
        """A watch that knows the code from earlier runs which used what is changed."""
        run_names = sorted({without_ids(run.name) for run in earlier})[:_MAX_RUN_NAMES]
        watch = cls(old_seen_at=now, run_names=run_names)
        for run in earlier[-_LATEST:]:
            if change.kind in _HAS_VALUE and not run.attributes.get(names.ACTED):
                value = label(changes.value_in(change, run))
                if watch.old_values.setdefault(without_ids(run.name), value) != value:
                    watch.old_values[without_ids(run.name)] = None
        return watch

    @property
    def moved_to(self) -> str | None:
        """The third value that the code now has, if it has one."""
        return self.other_value if len(self.other_sessions) >= _MOVED_SESSIONS else None

    def is_adopted(self, concerned: Mean, now: float) -> bool:
        """Whether runs make the change by themselves, and the old way has not shown for far longer than is usual."""
        usual_share = (concerned.total + 1) / (max(0, concerned.count - self.runs_since_old) + 1)
        is_overdue = self.runs_since_old * min(1.0, usual_share) >= _ADOPTED_RUNS
        return self.adopted_runs >= _ADOPTED_RUNS and is_overdue and now >= self.old_seen_at + _ADOPTED_SECONDS

    def note(self, change: RolloutChange, lease_id: str, run: ObservedRun) -> None:
        """Take a finished run."""
        name = without_ids(run.name)
        self.runs_since_old += 1
        if changes.is_in_code(change, lease_id, run):
            # Runs of another name may always have used the new model.
            self.adopted_runs += change.kind != "model" or name in self.run_names
        elif changes.concerns(change, run):
            self.adopted_runs = 0
            self.runs_since_old = 0
            self.old_seen_at = run.finished_at or self.old_seen_at
            if name not in self.run_names and len(self.run_names) < _MAX_RUN_NAMES:
                self.run_names.append(name)
            if change.kind in _HAS_VALUE and name in self.run_names and not run.lists(names.ACTED, lease_id):
                self._note_value(name, label(changes.value_in(change, run)), run.unit)

    def _note_value(self, run_name: str, value: str, session: str) -> None:
        old_value = self.old_values.setdefault(run_name, value)
        if value != self.other_value:
            self.other_sessions = []
        self.other_value = None if old_value in (None, value) else value
        if self.other_value is not None and session not in self.other_sessions:
            self.other_sessions.append(session)
