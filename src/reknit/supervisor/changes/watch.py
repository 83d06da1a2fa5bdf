"""Follows a service's changes, and sends a notice when its behaviour changes with one."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Final

from reknit.presentation.change_wording import describe_together
from reknit.protocol import names
from reknit.protocol.records import Scope
from reknit.protocol.run_names import without_ids
from reknit.store.changes import Change
from reknit.store.incidents import Incident
from reknit.supervisor.changes.behaviour import Behaviour, differences
from reknit.supervisor.changes.timeline import Timeline
from reknit.supervisor.changes.versions import versions_of
from reknit.supervisor.detection.runs import ObservedRun
from reknit.supervisor.outbox.unit_of_work import UnitOfWork

_RUNS_A_TURN: Final = 32  # that are looked at, however many have finished
_LOOKS: Final = (20, 60)  # the sessions with a change at which they are compared
_FEWEST_BEFORE: Final = 15
_MOST_BEFORE: Final = 150
_MAX_COMPARISONS: Final = 8  # under way
_MAX_RUN_NAMES: Final = 10
_LONGEST: Final = 86400.0
_TOGETHER: Final = 2.0  # seconds within which changes came as one


@dataclass(slots=True, eq=False)
class _Comparison:
    """The runs before a change and those with it, by run name and then by session."""

    change: Change
    before: dict[str, dict[str, Behaviour]] = field(default_factory=dict)
    after: dict[str, dict[str, Behaviour]] = field(default_factory=dict)

    def add_earlier(self, run: ObservedRun) -> None:
        name = without_ids(run.name)
        if self._uses(run, self.change.before) and (name in self.before or len(self.before) < _MAX_RUN_NAMES):
            sessions = self.before.setdefault(name, {})
            if len(sessions) < _MOST_BEFORE:
                sessions.setdefault(_unit(run), Behaviour.of(run))

    def add_later(self, run: ObservedRun) -> list[str]:
        """Count a run, and give the differences if it is time to look and there are any."""
        name = without_ids(run.name)
        before = self.before.get(name, {})
        if len(before) < _FEWEST_BEFORE or not self._uses(run, self.change.after):
            return []
        after = self.after.setdefault(name, {})
        if _unit(run) in after:
            return []
        after[_unit(run)] = Behaviour.of(run)
        found = list(differences([*before.values()], [*after.values()])) if len(after) in _LOOKS else []
        if len(after) == _LOOKS[-1]:
            del self.before[name]
        return found

    def _uses(self, run: ObservedRun, value: str | None) -> bool:
        """With no earlier version to pick runs by, the new one must not pick them either: it may mark a rare path."""
        change = self.change
        if change.before is None and change.kind != "release":
            return True
        wanted = (change.kind, change.subject, value)
        return value is None or any(version[:3] == wanted for version in versions_of(run))


class ChangeWatch:
    """Keeps one service's timeline, and compares the runs before each change with the first runs after it."""

    def __init__(self, scope: Scope, work: UnitOfWork) -> None:
        self.timeline = Timeline(scope, work)
        self._work = work
        self._comparisons: list[_Comparison] = []

    def add_runs(
        self, finished: Sequence[ObservedRun], recent: Sequence[ObservedRun], incidents: Collection[Incident]
    ) -> list[Change]:
        """Take in the runs that finished in one turn, and give the changes that they confirm."""
        touched = {
            applied.id: applied.kind.touches(applied.params, incident)
            for incident in incidents
            for applied in incident.treatments
        }
        confirmed = []
        for run in finished[:: 1 + len(finished) // (_RUNS_A_TURN + 1)]:
            for comparison in list(self._comparisons):
                self._compare(comparison, run, incidents)
            for change in self.timeline.add_run(run, touched):
                confirmed.append(change)
                self._begin(change, recent)
        return confirmed

    def _begin(self, change: Change, recent: Sequence[ObservedRun]) -> None:
        if change.is_rollback:  # its behaviour is one that the service has had
            return
        comparison = _Comparison(change)
        for run in filter(_is_natural, reversed(recent)):
            if run.began < change.at:
                comparison.add_earlier(run)
        self._comparisons = [*self._comparisons[1 - _MAX_COMPARISONS :], comparison]

    def _compare(self, comparison: _Comparison, run: ObservedRun, incidents: Iterable[Incident]) -> None:
        change = comparison.change
        if comparison not in self._comparisons:
            return
        found = comparison.add_later(run) if run.began >= change.at and _is_natural(run) else []
        if found:
            together = [one for one in self.timeline.changes if _came_together(one, change)] or [change]
            self._comparisons = [one for one in self._comparisons if not _came_together(one.change, change)]
            self._tell(together, found, incidents)
        elif run.began > change.at + _LONGEST or all(len(one) < _FEWEST_BEFORE for one in comparison.before.values()):
            self._comparisons.remove(comparison)

    def _tell(self, together: Sequence[Change], found: Sequence[str], incidents: Iterable[Incident]) -> None:
        behaviour = "; ".join(found)
        change = next((one for one in together if one.kind != "release"), together[0])
        self.timeline.note_behaviour(change, behaviour)
        blamed = (one.diagnosis.change for one in incidents if one.diagnosis)
        if any(one and _came_together(one, change) for one in blamed):
            return  # its incident has told of it
        about = blake2b(ascii((change.scope, change.at, change.after)).encode(), digest_size=8).hexdigest()
        self._work.outbox.add_notification(
            "notice",
            about=about,
            key="behaviour",
            title=f"{change.scope}: a change in behaviour",
            text=(
                f"Since {describe_together(together)}, {behaviour}. If that was meant, there is nothing to do.\n"
                "See: reknit changes"
            ),
            severity="info",
        )


def _unit(run: ObservedRun) -> str:
    return run.id if run.heavy else run.unit


def _is_natural(run: ObservedRun) -> bool:
    """A cure changes what a run does, and a failure cuts it short."""
    return run.closing is not None and not run.closing.error and not run.attributes.get(names.ACTED)


def _came_together(one: Change, other: Change) -> bool:
    releases = [change.after if change.kind == "release" else change.release for change in (one, other)]
    return abs(one.at - other.at) <= _TOGETHER or (releases[0] is not None and releases[0] == releases[1])
