"""The runs before a change and those with it, until their behaviour has been compared."""

from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import Final, NamedTuple
from zlib import crc32

import msgspec

from reknit.protocol import names
from reknit.protocol.run_names import without_ids
from reknit.store.changes import Change
from reknit.supervisor.changes.behaviour import Behaviour, differences
from reknit.supervisor.changes.versions import uses
from reknit.supervisor.detection.runs import ObservedRun

_LOOKS: Final = (20, 60)  # the sessions with a change at which they are compared
_FEWEST: Final = 15  # sessions on a side
_MOST_BEFORE: Final = 150
_LONGEST: Final = 86400.0
_TOGETHER: Final = 2.0  # seconds within which changes came as one
_TURNS: Final = (
    *(f"in the {place} run of a session" for place in ("first", "second", "third", "fourth")),
    "from the fifth run of a session on",
)


class Difference(NamedTuple):
    """How behaviour changed, with the changes that lie between the runs that were compared."""

    behaviour: str
    changes: list[Change]


class _Sample(msgspec.Struct, array_like=True):
    began: float
    behaviour: Behaviour


class _Group(msgspec.Struct):
    """Runs of one name and at one place in their sessions, by a checksum of the session.

    A conversation's first run is unlike its last, so only like is compared with like.
    """

    name: str
    turn: int
    before: dict[int, _Sample] = msgspec.field(default_factory=dict)
    after: dict[int, _Sample] = msgspec.field(default_factory=dict)


class Comparison(msgspec.Struct, eq=False):
    """The runs on each side of one change. Those beyond another change are left out, if enough remain."""

    change: Change
    since: float | None  # when the earlier change came at which the runs start
    groups: list[_Group]
    has_turns: bool  # sessions have more than one run

    @classmethod
    def begin(cls, change: Change, recent: Iterable[ObservedRun], changes: Sequence[Change]) -> "Comparison | None":
        """A change's comparison, if enough runs came before it."""
        runs = [run for run in recent if run.began < change.at and _counts(run, change, change.before)]
        earlier = [one.at for one in _apart_from(change, changes) if one.at < change.at]
        for since in (*reversed(earlier), None):
            if groups := _grouped(run for run in runs if since is None or run.began >= since):
                return cls(change, since, groups, has_turns=any(run.turn and not run.heavy for run in runs))
        return None

    def is_over(self, now: float) -> bool:
        """Whether there is nothing left to compare."""
        return not self.groups or now > self.change.at + _LONGEST

    def add(self, run: ObservedRun, changes: Callable[[], Sequence[Change]]) -> Difference | None:
        """Count a later run, and compare the two sides if that is due."""
        place = _place(run)
        group = next((one for one in self.groups if (one.name, one.turn) == place), None)
        if group is None or run.began < self.change.at or not _counts(run, self.change, self.change.after):
            return None
        session = _session(run)
        is_miscounted = session in group.before and group.turn < len(_TURNS) - 1  # a restart forgets sessions' runs
        if session in group.after or is_miscounted:
            return None
        group.after[session] = _Sample(run.began, Behaviour.of(run))
        if len(group.after) == _LOOKS[-1]:
            self.groups.remove(group)
        return self._compare(group, changes()) if len(group.after) in _LOOKS else None

    def _compare(self, group: _Group, changes: Sequence[Change]) -> Difference | None:
        change = self.change
        fewest_from = sorted(one.began for one in group.after.values())[_FEWEST - 1]
        until = min((one.at for one in _apart_from(change, changes) if one.at > fewest_from), default=inf)
        before = [one.behaviour for one in group.before.values()]
        after = [one.behaviour for one in group.after.values() if one.began < until]
        behaviour = "; ".join(differences(before, after))
        if not behaviour:
            return None
        since = max(self.since or 0.0, min(one.began for one in group.before.values()))
        between = [one for one in changes if since < one.at < until or came_together(one, change)]
        where = f"{_TURNS[group.turn]}, " if self.has_turns else ""
        return Difference(where + behaviour, between or [change])


def came_together(one: Change, other: Change) -> bool:
    """Whether two changes came at one time, or with one release."""
    releases = [change.after if change.kind == "release" else change.release for change in (one, other)]
    return abs(one.at - other.at) <= _TOGETHER or (releases[0] is not None and releases[0] == releases[1])


def _apart_from(change: Change, changes: Sequence[Change]) -> list[Change]:
    return [one for one in changes if not came_together(one, change)]


def _grouped(runs: Iterable[ObservedRun]) -> list[_Group]:
    """The groups that have enough sessions, each with its latest."""
    samples: dict[tuple[str, int], dict[int, _Sample]] = {}
    for run in runs:
        samples.setdefault(_place(run), {}).setdefault(_session(run), _Sample(run.began, Behaviour.of(run)))
    return [
        _Group(*place, before=dict(list(sessions.items())[-_MOST_BEFORE:]))
        for place, sessions in samples.items()
        if len(sessions) >= _FEWEST
    ]


def _counts(run: ObservedRun, change: Change, version: str | None) -> bool:
    """Whether a run stands for a version. A cure changes what a run does, and a failure cuts it short."""
    if run.closing is None or run.closing.error or run.attributes.get(names.ACTED):
        return False
    # With no earlier version to pick runs by, the new one must not pick them either: it may mark a rare path.
    is_addition = change.before is None and change.kind != "release"
    return is_addition or version is None or uses(run, change, version)


def _place(run: ObservedRun) -> tuple[str, int]:
    return without_ids(run.name), min(run.turn, len(_TURNS) - 1)


def _session(run: ObservedRun) -> int:
    return crc32((run.id if run.heavy else run.unit).encode(errors="replace"))
