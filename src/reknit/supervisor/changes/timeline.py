"""One service's timeline of changes, learned from the versions that its runs use."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Final

import msgspec

from reknit.protocol import names
from reknit.protocol.records import Scope
from reknit.protocol.run_names import without_ids
from reknit.store.changes import Change, ChangeKind
from reknit.store.state import StateStore
from reknit.supervisor.changes.comparison import Comparison
from reknit.supervisor.changes.history import SeenVersion, VersionHistory
from reknit.supervisor.changes.versions import FINGERPRINTED, UsedVersion, release_of, versions_of
from reknit.supervisor.detection.runs import ObservedRun
from reknit.supervisor.outbox.unit_of_work import UnitOfWork

MAX_CHANGES: Final = 100  # of one service
VERSIONS: Final = "versions "  # the prefixes of its keys in the state store
CHANGES: Final = "changes "
_MAX_HISTORIES: Final = 100
_SAVE_EVERY: Final = 600.0
_WITH_RELEASE: Final = 60.0  # seconds after a release within which a version that replaces none came with it
_SAME_CHANGE: Final = 3600.0  # seconds within which another kind of run may show the same one
_FIRST_RUNS: Final = 5  # releases that a service shows among these were all there at the start
_FIRST_SECONDS: Final = 60.0


class TrackedThing(msgspec.Struct):
    """Something that has versions, with those seen so far."""

    kind: ChangeKind
    subject: str
    history: VersionHistory


class SeenVersions(msgspec.Struct):
    """What is kept across restarts, so that a change made meanwhile is seen, and its behaviour compared."""

    scope: Scope
    things: dict[str, TrackedThing] = msgspec.field(default_factory=dict)
    comparisons: list[Comparison] = msgspec.field(default_factory=list)


class Timeline:
    """Finds and stores one service's changes."""

    def __init__(self, scope: Scope, work: UnitOfWork) -> None:
        self.changes: list[Change] = []  # oldest first
        self._seen = SeenVersions(scope)
        self._work = work
        self._saved_at = 0.0
        self._unsaved = False

    @property
    def comparisons(self) -> list[Comparison]:
        """The comparisons of behaviour that are under way. They are stored with the timeline."""
        return self._seen.comparisons

    def resume(self, seen: SeenVersions, changes: Sequence[Change]) -> None:
        """Take up what was stored."""
        self._seen = seen
        self.changes = list(changes)

    def add_run(self, run: ObservedRun, touched: Mapping[str, Collection[str]]) -> list[Change]:
        """Take in a finished run, and give the changes that it confirms.

        What a lease changed is not the service's doing. `touched` is what each known one holds.
        """
        acted = [touched.get(lease) for lease in str(run.attributes.get(names.ACTED) or "").split(",") if lease]
        by_thing: dict[str, list[UsedVersion]] = {}
        for version in sorted(versions_of(run), key=lambda one: (one.kind != "release", one)):
            if not any(_may_have_set(held, version) for held in acted):
                by_thing.setdefault(_thing_key(version, run), []).append(version)
        self._unsaved = True
        found: list[Change] = []
        for key, versions in by_thing.items():
            thing = self._thing(key, versions[0], run.began)
            used = dict.fromkeys(version.value for version in versions)
            final = {version.value for version in versions if not version.is_provisional}
            thing.history.add_run(used, final, run.unit, release_of(run), run.began)
            for value in used:
                seen = thing.history.versions.get(value)
                if seen and seen.arrival and seen.arrival.is_final and _is_change(thing, seen):
                    found += self._record(self._change(thing, value))
                    seen.arrival = None
        return found

    def with_unconfirmed(self) -> list[Change]:
        """Its changes, and those that only wait for more sessions, or for a process to settle a fingerprint."""
        waiting = (
            self._change(thing, value)
            for thing in self._seen.things.values()
            for value, seen in thing.history.versions.items()
            if seen.arrival and (_is_change(thing, seen) or thing.history.has_taken_over(seen))
        )
        return sorted([*self.changes, *waiting], key=lambda change: change.at)

    def watched_since(self, time: float) -> set[ChangeKind]:
        """The kinds of change that would have been seen at this time."""
        in_use = (one for one in self._seen.things.values() if one.history.last_at >= time - _SAME_CHANGE)
        return {one.kind for one in in_use if one.history.first_at <= time}

    def note_behaviour(self, change: Change, behaviour: str) -> None:
        """Record how runs with a change differ."""
        self.changes = [replace(one, behaviour=behaviour) if one == change else one for one in self.changes]
        self._store()

    def save(self, now: float) -> None:
        """Store the versions seen, if that is due."""
        is_young = any(thing.history.first_at >= self._saved_at - _SAVE_EVERY for thing in self._seen.things.values())
        if self._unsaved and (is_young or now >= self._saved_at + _SAVE_EVERY):
            self._work.remember(VERSIONS + _suffix(self._seen.scope), self._seen)
            self._saved_at = now
            self._unsaved = False

    def forget(self) -> None:
        """Delete all that is stored of the service."""
        for prefix in (VERSIONS, CHANGES):
            self._work.forget(prefix + _suffix(self._seen.scope))

    def _thing(self, key: str, version: UsedVersion, at: float) -> TrackedThing:
        things = self._seen.things
        thing = things.pop(key, None)
        if thing is None:
            thing = TrackedThing(version.kind, version.subject, VersionHistory(at))
            if version.kind == "release":  # the first is a change too, after runs that named none
                thing.history.runs = max((other.history.runs for other in things.values()), default=0)
        things[key] = thing  # the longest unused comes first
        if len(things) > _MAX_HISTORIES:
            del things[next(iter(things))]
        return thing

    def _change(self, thing: TrackedThing, value: str) -> Change:
        versions = thing.history.versions
        arrival = versions[value].arrival
        assert arrival is not None
        before = arrival.replaces[0] if len(arrival.replaces) == 1 and arrival.replaces[0] in versions else None
        releases = (one for one in reversed(self.changes) if one.kind == "release" and one.after == arrival.release)
        release = next(releases, None)
        if release is None or thing.kind in ("release", "answering_model"):
            came_with_release = False
        elif before is not None:
            came_with_release = versions[before].release != arrival.release
        else:
            came_with_release = arrival.at <= release.at + _WITH_RELEASE
        return Change(
            at=arrival.at,
            service=self._seen.scope.service,
            environment=self._seen.scope.environment,
            kind=thing.kind,
            subject=thing.subject,
            before=before,
            after=value,
            release=arrival.release if came_with_release else None,
            is_rollback=arrival.is_return,
        )

    def _record(self, change: Change) -> Iterator[Change]:
        alike = (one for one in reversed(self.changes) if (one.kind, one.subject) == (change.kind, change.subject))
        last = next(alike, None)
        if last and last.after == change.after and change.at < last.at + _SAME_CHANGE:
            return
        self.changes = sorted([*self.changes, change], key=lambda one: one.at)[-MAX_CHANGES:]
        self._store()
        yield change

    def _store(self) -> None:
        suffix = _suffix(self._seen.scope)
        self._work.remember(VERSIONS + suffix, self._seen)
        self._work.remember(CHANGES + suffix, self.changes)


def stored_timelines(state_store: StateStore) -> Iterator[tuple[SeenVersions, list[Change]]]:
    """What each service's timeline resumes from."""
    changes = state_store.recall(CHANGES, list[Change])
    return ((seen, changes.get(suffix, [])) for suffix, seen in state_store.recall(VERSIONS, SeenVersions).items())


def stored_changes(state_store: StateStore, service: str | None, limit: int) -> list[Change]:
    """The latest changes, of one service or of all, newest first."""
    prefix = CHANGES if service is None else f"{CHANGES}({service!r},"
    found = [change for changes in state_store.recall(prefix, list[Change]).values() for change in changes]
    wanted = [change for change in found if service in (None, change.service)]  # SQLite's prefixes ignore case
    return sorted(wanted, key=lambda change: change.at)[::-1][:limit]


def _suffix(scope: Scope) -> str:
    return repr(tuple(scope))


def _thing_key(version: UsedVersion, run: ObservedRun) -> str:
    """Each kind of run has prompts and models of its own, and fingerprints compare only under one key."""
    parts = [version.kind, version.subject]
    if version.kind in (*FINGERPRINTED, "model"):
        parts.append(without_ids(run.name))
    if version.kind in FINGERPRINTED:
        parts.append(version.value.partition("-")[0])
    return "\n".join(parts)


def _may_have_set(held: Collection[str] | None, version: UsedVersion) -> bool:
    """Whether a lease that holds these things, or unknown ones, may have set a version."""
    if version.kind in ("prompt", "knob"):
        return held is None or f"the {version.kind} {version.subject}" in held
    # Any prompt or knob may go into a request.
    alters_requests = held is None or any(thing.startswith(("the prompt ", "the knob ")) for thing in held)
    return version.kind in FINGERPRINTED and alters_requests


def _is_change(thing: TrackedThing, seen: SeenVersion) -> bool:
    """A release says that it is a new version, so its first run is enough. One that is back may be a straggler."""
    arrival = seen.arrival
    if thing.kind == "release" and arrival and not seen.returns:
        return arrival.absent >= _FIRST_RUNS or arrival.at > thing.history.first_at + _FIRST_SECONDS
    return thing.history.is_change(seen)
