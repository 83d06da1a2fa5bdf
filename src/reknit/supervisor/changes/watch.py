"""Follows a service's changes, and sends a notice when its behaviour changes with one."""

from collections.abc import Collection, Iterable, Sequence
from hashlib import blake2b
from typing import Final

from reknit.presentation.change_wording import describe_together
from reknit.protocol.records import Scope
from reknit.store.changes import Change
from reknit.store.incidents import Incident
from reknit.supervisor.changes.comparison import Comparison, Difference, came_together
from reknit.supervisor.changes.timeline import Timeline
from reknit.supervisor.detection.runs import ObservedRun
from reknit.supervisor.outbox.unit_of_work import UnitOfWork

_RUNS_A_TURN: Final = 32  # that are looked at, however many have finished
_MAX_COMPARISONS: Final = 8  # under way


class ChangeWatch:
    """Keeps one service's timeline, and compares the runs before each change with the first runs after it."""

    def __init__(self, scope: Scope, work: UnitOfWork) -> None:
        self.timeline = Timeline(scope, work)
        self._work = work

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
            self._compare(run, incidents)
            for change in self.timeline.add_run(run, touched):
                confirmed.append(change)
                self._begin(change, recent)
        return confirmed

    def _begin(self, change: Change, recent: Sequence[ObservedRun]) -> None:
        if change.is_rollback:  # its behaviour is one that the service has had
            return
        if comparison := Comparison.begin(change, recent, self.timeline.changes):
            self.timeline.comparisons.append(comparison)
            del self.timeline.comparisons[:-_MAX_COMPARISONS]

    def _compare(self, run: ObservedRun, incidents: Iterable[Incident]) -> None:
        comparisons = self.timeline.comparisons
        for comparison in comparisons:
            if found := comparison.add(run, self.timeline.with_unconfirmed):
                comparisons[:] = [one for one in comparisons if not _is_among(one.change, found.changes)]
                self._tell(found, incidents)
                break
        comparisons[:] = [one for one in comparisons if not one.is_over(run.began)]

    def _tell(self, found: Difference, incidents: Iterable[Incident]) -> None:
        listed = [one for one in found.changes if one in self.timeline.changes] or found.changes
        change = next((one for one in listed if one.kind != "release"), listed[0])
        self.timeline.note_behaviour(change, found.behaviour)
        blamed = (one.diagnosis.change for one in incidents if one.diagnosis)
        if any(one and _is_among(one, found.changes) for one in blamed):
            return  # its incident has told of it
        about = blake2b(ascii((change.scope, change.at, change.after)).encode(), digest_size=8).hexdigest()
        self._work.outbox.add_notification(
            "notice",
            about=about,
            key="behaviour",
            title=f"{change.scope}: a change in behaviour",
            text=(
                f"Since {describe_together(found.changes)}, {found.behaviour}. "
                "If that was meant, there is nothing to do.\nSee: reknit changes"
            ),
            severity="info",
        )


def _is_among(change: Change, changes: Sequence[Change]) -> bool:
    return any(came_together(change, one) for one in changes)
