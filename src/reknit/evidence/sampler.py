"""Chooses each service's sample from counts of the whole traffic, so that a feed reads no more than its budget.

The counts are of the past, and a sample applies to the runs that begin after it is chosen. So although trouble
attracts a larger share, no run's own outcome decides whether it counts.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from math import ceil, exp, inf, log2
from typing import Final, NamedTuple, TypeVar

from reknit.evidence.attributes import label
from reknit.evidence.samples import WHOLE, Sample, Stream, Target
from reknit.protocol.records import Scope
from reknit.protocol.sampling import MAX_LEVEL

WINDOW: Final = 30.0  # seconds of traffic in a census
CENSUS_EVERY: Final = 10.0
MAX_TARGETS: Final = 50  # with shares of their own, in all services together

_FOR_TARGETS: Final = 0.3  # of the budget, at most
_USUAL_EVENTS: Final = 1.0  # a second, that are read of a rare target,
_TROUBLED_EVENTS: Final = 10.0  # and of one in trouble
_LARGEST_RUN: Final = 100.0  # spans, that a service's average run is taken to have
_TROUBLED_WEIGHT: Final = 20.0  # times the part of the budget that any other gets
_TROUBLE_LASTS: Final = 300.0
_RISE: Final = 0.05  # over the usual share of bad spans, which is trouble
_MOSTLY: Final = 0.5
_USUAL_MEMORY: Final = 600.0
_FORGOTTEN: Final = 3600.0  # seconds after which an idle target, or an old change of level, no longer matters
_MAX_REMEMBERED: Final = 5000
_REPEATED: Final = 3  # events in one census, by which a target's name shows that it is no id
_OVER: Final = 1.25  # A level stays while it reads between these parts of its allowance,
_UNDER: Final = 0.35  # so that steady traffic keeps a steady share.

_K = TypeVar("_K")


class Count(NamedTuple):
    """What a census found of one stream, in `WINDOW` seconds."""

    spans: float
    bad: float = 0.0


@dataclass(slots=True)
class Census:
    """Counts of all the traffic. Of targets it may list only the commonest, and those with most bad events."""

    streams: dict[Stream, Count] = field(default_factory=dict)
    runs: dict[Scope, float] = field(default_factory=dict)


@dataclass(slots=True)
class _Past:
    first_seen: float
    last_seen: float
    repeats: bool = False
    usual_bad: float = 0.0
    troubled_at: float = -inf


class _Claim(NamedTuple):
    wanted: float  # spans a second
    weight: float


class Sampler:
    """The samples of one feed. `samples` lacks the services that have long been read whole, and is never changed."""

    def __init__(self) -> None:
        self.samples: Mapping[Scope, Sample] = {}
        self.attended: Collection[Stream] = ()  # those with open incidents
        self._past: dict[Stream, _Past] = {}

    @property
    def is_sampling(self) -> bool:
        """Whether any run goes unread."""
        return any(sample.level() for sample in self.samples.values())

    @property
    def followed(self) -> set[Stream]:
        """The streams whose counts a census must not leave out."""
        held = ((scope, target) for scope, sample in self.samples.items() for target in sample.targets)
        return {*held, *self.attended}

    def choose(self, census: Census, budget: float, now: float) -> None:
        """Choose samples that take about `budget` spans a second. They hold from now."""
        # A name that the loop spells in another way would not be known there to be sampled.
        counts = {stream: count for stream, count in census.streams.items() if _is_plain(stream)}
        self._remember(counts, now)
        rates = {scope: count.spans / WINDOW for (scope, target), count in counts.items() if target is None}
        claims = {scope: _Claim(rate, self._weight((scope, None), now)) for scope, rate in rates.items()}
        fits = not self.is_sampling and sum(rates.values()) <= budget
        allowed = rates if fits else _share_out(budget * (1 - _FOR_TARGETS), claims)
        levels = {scope: _level(rate, allowed[scope], self._of(scope).level()) for scope, rate in rates.items()}
        targets = self._target_levels(counts, census.runs, levels, budget * _FOR_TARGETS, now)
        samples = {}
        for scope in {*levels, *self.samples}:
            old = self._of(scope)
            shares = {
                target: old.targets.get(target, old.service).at(level, now)
                for target, level in targets.get(scope, {}).items()
            }
            service = old.service.at(levels.get(scope, 0), now)
            if service.level or max(service.since, default=-inf) > now - _FORGOTTEN:
                samples[scope] = Sample(service, shares)
        if samples != self.samples:
            self.samples = samples

    def _of(self, scope: Scope) -> Sample:
        return self.samples.get(scope, WHOLE)

    def _remember(self, counts: Mapping[Stream, Count], now: float) -> None:
        for stream, (spans, bad) in counts.items():
            past = self._past.setdefault(stream, _Past(now, now))
            past.repeats |= spans >= _REPEATED or now > past.first_seen + 2 * WINDOW
            # A target may be too rare for two of its events to fall in one census.
            fails_outright = past.repeats and bad >= spans > 0 and past.usual_bad < _MOSTLY
            if fails_outright or bad > (past.usual_bad + _RISE) * spans + 1:
                past.troubled_at = now
            past.usual_bad += (bad / max(spans, 1) - past.usual_bad) * (1 - exp((past.last_seen - now) / _USUAL_MEMORY))
            past.last_seen = now
        kept = [item for item in self._past.items() if item[1].last_seen > now - _FORGOTTEN]
        kept.sort(key=lambda item: (item[1].repeats, item[1].last_seen), reverse=True)
        self._past = dict(kept[:_MAX_REMEMBERED])

    def _is_troubled(self, stream: Stream, now: float) -> bool:
        past = self._past.get(stream)
        return stream in self.attended or (past is not None and past.troubled_at > now - _TROUBLE_LASTS)

    def _weight(self, stream: Stream, now: float) -> float:
        return _TROUBLED_WEIGHT if self._is_troubled(stream, now) else 1.0

    def _target_levels(
        self,
        counts: Mapping[Stream, Count],
        runs: Mapping[Scope, float],
        levels: Mapping[Scope, int],
        budget: float,
        now: float,
    ) -> dict[Scope, dict[Target, int]]:
        """The targets of which their service's share would show too little, each with a level of its own."""
        candidates = []
        for stream, past in self._past.items():
            scope, target = stream
            troubled = self._is_troubled(stream, now)
            if target is None or not levels.get(scope) or not (troubled or past.repeats):
                continue
            rate = counts.get(stream, Count(0)).spans / WINDOW
            wanted = _TROUBLED_EVENTS if troubled else _USUAL_EVENTS
            if rate / 2 ** levels[scope] < wanted * _UNDER:
                is_held = target in self._of(scope).targets
                candidates.append(((stream in self.attended, troubled, is_held, rate), scope, target, rate, wanted))
        chosen = sorted(candidates, reverse=True)[:MAX_TARGETS]
        # Each event brings its whole run with it. A call that is made outside any run is a run of its own.
        sizes = {scope: _run_size(counts[scope, None].spans, runs.get(scope, 0)) for _, scope, *_ in chosen}
        claims = {
            (scope, target): _Claim(min(rate, wanted) * sizes[scope], self._weight((scope, target), now))
            for _, scope, target, rate, wanted in chosen
        }
        allowed = _share_out(budget, claims)
        found: dict[Scope, dict[Target, int]] = {}
        for _, scope, target, rate, _ in chosen:
            level = _level(rate * sizes[scope], allowed[scope, target], self._of(scope).level(target))
            if level < levels[scope]:
                found.setdefault(scope, {})[target] = level
        return found


def _run_size(spans: float, runs: float) -> float:
    return min(_LARGEST_RUN, spans / runs) if runs else 1.0


def _is_plain(stream: Stream) -> bool:
    scope, target = stream
    names: Iterable[str] = (*scope, *(target or ()))
    return all(name and label(name) == name for name in names)


def _share_out(budget: float, claims: Mapping[_K, _Claim]) -> dict[_K, float]:
    """What each gets: all that it wants, up to its weight's part of what the more modest ones leave."""
    weights = sum(claim.weight for claim in claims.values())
    allowed = {}
    for key, claim in sorted(claims.items(), key=lambda item: item[1].wanted / item[1].weight):
        allowed[key] = min(claim.wanted, budget * claim.weight / weights)
        budget -= allowed[key]
        weights -= claim.weight
    return allowed


def _level(rate: float, allowed: float, current: int) -> int:
    if rate <= allowed:
        return 0
    if _UNDER * allowed <= rate / 2**current <= _OVER * allowed:
        return current
    return min(MAX_LEVEL, ceil(log2(rate / allowed)))
