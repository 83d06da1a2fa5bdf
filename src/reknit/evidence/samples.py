"""What a feed reads of a busy service: a share of all its runs, and larger shares of those that use rare targets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from reknit.protocol import names
from reknit.protocol.records import Scope, Span
from reknit.protocol.sampling import depth

ON_EVERY_SPAN: Final = (names.RUN_NAME, names.SESSION)  # so a run is known to have such a target from its start


class Target(NamedTuple):
    """A tool, a model, a run name or the like: an attribute and its value."""

    key: str
    value: str


Stream = tuple[Scope, Target | None]  # a target of a service, or all of the service


@dataclass(frozen=True, slots=True)
class Share:
    """The runs that are read at a level, and since when.

    A run that began before its depth was read may lack its first spans. Only the slow ones of that time are seen at
    all, so none of them counts.
    """

    level: int = 0
    since: tuple[float, ...] = ()  # for each depth from the level up; those beyond have always been read

    def has(self, run_depth: int, began: float) -> bool:
        """Whether a run of this depth has been read ever since it began."""
        place = run_depth - self.level
        return place >= 0 and (place >= len(self.since) or began >= self.since[place])

    def at(self, level: int, now: float) -> "Share":
        """The share after a change to this level."""
        if level >= self.level:
            return Share(level, self.since[level - self.level :])
        return Share(level, (now,) * (self.level - level) + self.since)


@dataclass(frozen=True, slots=True)
class Sample:
    """The runs of one service that are read. One that is read only for a target counts only towards that target."""

    service: Share = Share()
    targets: Mapping[Target, Share] = field(default_factory=dict)

    def one_in(self, target: Target | None = None) -> int:
        """How many runs each one that is read stands for: of the service, or of those with a target."""
        return 1 << self.level(target)

    def level(self, target: Target | None = None) -> int:
        """The level of the service, or of its runs with a target."""
        return self.targets.get(target, self.service).level if target else self.service.level

    def has(self, run_id: str, began: float, target: Target | None = None) -> bool:
        """Whether a run counts: towards the service, or towards a target that it is known to have."""
        if self is WHOLE:
            return True
        run_depth = depth(run_id)
        if self.service.has(run_depth, began):
            return True
        return target is not None and self.targets.get(target, self.service).has(run_depth, began)

    def target_level(self, span: Span) -> int:
        """The lowest level at which a span is read, for its service or for any target that it names."""
        named = (share.level for (key, value), share in self.targets.items() if span.attributes.get(key) == value)
        return min(named, default=self.service.level)


WHOLE: Final = Sample()
