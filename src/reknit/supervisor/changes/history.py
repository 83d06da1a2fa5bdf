"""The versions seen of one thing, such as an agent's system prompt, and when a new one is a change.

An agent may have many prompts at once, some of them rare, and only a sample of its runs may be seen. So a version is
a change only once it is too common for chance to explain why the earlier runs lacked it.
"""

from collections.abc import Collection
from math import log
from typing import Final
from zlib import crc32

import msgspec

_MAX_VERSIONS: Final = 24
_FEWEST_SESSIONS: Final = 3
_RUNS_FOR_A_SESSION: Final = 8  # more runs of one session say less
_CHANCE: Final = 0.001
_GIVE_UP: Final = 60.0  # sessions, after which a version is taken to have been there all along
_MISSED: Final = 5.0  # sightings that were to be expected, without which a version is no longer in use
_GONE_CHANCE: Final = -20.0  # the logarithm of the chance of an absence, for a version to have gone
_LARGEST_SHARE: Final = 0.87  # so that this takes at least ten runs
_GONE_SECONDS: Final = 20.0  # processes export in turn, so one's runs may be missing for a moment
_MOST_RETURNS: Final = 3  # in a day; a version that comes and goes more often is part of the traffic
_DAY: Final = 86400.0


class Arrival(msgspec.Struct):
    """What is known of a version that has appeared, or come back, until it is clear whether that is a change."""

    at: float
    absent: int  # from how many runs before it
    release: str | None
    is_return: bool
    replaces: list[str]  # the versions in use before it that no run has used beside it
    sessions: list[int] = msgspec.field(default_factory=list)  # checksums of the latest
    weight: float = 0.0  # its sightings, in sessions
    is_final: bool = False


class SeenVersion(msgspec.Struct):
    """When a version was used, by the clock and by the count of runs."""

    first_run: int
    last_run: int
    last_at: float
    runs: int = 0
    release: str | None = None  # of its latest run
    returns: list[float] = msgspec.field(default_factory=list)
    arrival: Arrival | None = None

    @property
    def share(self) -> float:
        """Its share of the runs while it was in use."""
        return (self.runs - 1) / (self.last_run - self.first_run + 1)

    def runs_without(self, run: int) -> int:
        """How many runs have gone by since it was last seen."""
        return run - self.last_run - 1


class VersionHistory(msgspec.Struct):
    """The versions seen of one thing."""

    first_at: float
    last_at: float = 0.0
    runs: int = 0
    complete_from: int = 0  # the run after which no version has been forgotten
    versions: dict[str, SeenVersion] = msgspec.field(default_factory=dict)

    def add_run(self, used: Collection[str], final: Collection[str], unit: str, release: str | None, at: float) -> None:
        """Count a run that `used` these versions, of which those not `final` are provisional."""
        self.runs += 1
        self.last_at = max(self.last_at, at)
        for value in used:
            seen = self.versions.get(value)
            if seen is None or self._had_gone(seen, at):
                seen = self._arrive(value, seen, release, at)
            seen.runs += 1
            seen.last_run = self.runs
            seen.last_at = max(seen.last_at, at)
            seen.release = release
            if arrival := seen.arrival:
                _count(arrival, unit, at)
                arrival.is_final |= value in final
                arrival.replaces = [other for other in arrival.replaces if other not in used]
                if arrival.weight > _GIVE_UP and not self.is_change(seen):
                    seen.arrival = None

    def is_change(self, seen: SeenVersion) -> bool:
        """Whether a version that has arrived is too common to have been there, unseen, before."""
        arrival = seen.arrival
        if arrival is None or arrival.weight < _FEWEST_SESSIONS:
            return False
        since = self.runs - seen.first_run
        return bool((since / (since + arrival.absent + 1)) ** (arrival.weight - 1) <= _CHANCE)

    def has_taken_over(self, seen: SeenVersion) -> bool:
        """Whether every run has used a new version since it came, though in too few sessions for it to be a change."""
        arrival = seen.arrival
        # Until a fingerprint is final, each session may have its own.
        if arrival is None or not (arrival.is_final or len(self.versions) == 2):
            return False
        since = self.runs - seen.first_run
        return seen.runs > since and bool((since / (since + arrival.absent + 1)) ** since <= _CHANCE)

    def _had_gone(self, seen: SeenVersion, at: float) -> bool:
        by_chance = seen.runs_without(self.runs) * log(1 - min(seen.share, _LARGEST_SHARE))
        return at > seen.last_at + _GONE_SECONDS and by_chance <= _GONE_CHANCE

    def _arrive(self, value: str, earlier: SeenVersion | None, release: str | None, at: float) -> SeenVersion:
        absent = self.runs - 1 - (earlier.last_run if earlier else self.complete_from)
        in_use = [
            other
            for other, seen in self.versions.items()
            if other != value and seen.runs >= _FEWEST_SESSIONS and seen.share * seen.runs_without(self.runs) < _MISSED
        ]
        seen = SeenVersion(self.runs, self.runs, at)
        if earlier:
            seen.returns = [*(time for time in earlier.returns[-_MOST_RETURNS:] if time > at - _DAY), at]
        if absent and len(seen.returns) <= _MOST_RETURNS:
            is_return = earlier is not None and earlier.arrival is None
            seen.arrival = Arrival(at, absent, release, is_return, in_use)
        self.versions[value] = seen
        if len(self.versions) > _MAX_VERSIONS:
            oldest = min(self.versions, key=lambda other: self.versions[other].last_run)
            self.complete_from = max(self.complete_from, self.versions.pop(oldest).last_run)
        return seen


def _count(arrival: Arrival, unit: str, at: float) -> None:
    session = crc32(unit.encode(errors="replace"))
    arrival.at = min(arrival.at, at)
    if session in arrival.sessions:
        arrival.weight += 1 / _RUNS_FOR_A_SESSION
    else:
        arrival.weight += 1
        arrival.sessions = [*arrival.sessions[1 - _RUNS_FOR_A_SESSION :], session]
