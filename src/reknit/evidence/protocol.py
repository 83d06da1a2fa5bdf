"""What Reknit asks of a source of telemetry."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Final, Literal, Protocol

from reknit.common.time import Time
from reknit.evidence.samples import Sample, Stream
from reknit.measures.definitions import Measure
from reknit.measures.predicates import Test
from reknit.protocol.records import Log, RunSummary, Scope, Span

Dimension = Literal["service", "model", "run_name", "session"]  # what spend may be grouped by

MINUTE: Final = 60
HOUR: Final = 3600
NO_SESSION: Final = ""  # the name, among sessions' spend, of the runs that have none
MAX_STEPS: Final = 5000  # of a series


class EvidenceError(Exception):
    """The source could not answer, or its answer cannot be trusted. Never read as recovery."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    """What one read of a feed gives."""

    spans: Sequence[Span] = ()  # events and links may be left out
    logs: Sequence[Log] = ()
    more: bool = False  # the reader is behind, so a missing span proves nothing yet
    trouble: str | None = None  # records still come, but too few or too late to act on; a person should know
    samples: Mapping[Scope, Sample] | None = None  # of the services that are not read whole; None is no news


class Feed(Protocol):
    """Telemetry in the order of its arrival."""

    def read(self) -> Batch:
        """What has arrived since the last read, each record once. After an error, the next read loses nothing."""

    def attend(self, streams: Collection[Stream]) -> None:
        """Give these streams, and no others, more of the next samples. Only a feed that samples is asked to."""

    def close(self) -> None:
        """Release the feed, whose reader has gone."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Point:
    """A measure over one step of time. A step with no events has no point."""

    time: Time  # the step's start
    events: int
    bad: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Signals:
    """When each signal last arrived from a service."""

    service: str
    environment: str
    traces: Time | None = None
    metrics: Time | None = None
    logs: Time | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Visible:
    """A service's runs over the last minutes."""

    service: str
    environment: str
    started: int  # by its guards' own count
    found: int  # in SigNoz
    skewed: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class RunDetail:
    """A run with its spans and logs."""

    run: RunSummary
    spans: tuple[Span, ...]  # by start time; its scores too, whenever they came
    logs: tuple[Log, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Spend:
    """What the runs of one service, model, run name or session used."""

    name: str
    runs: int
    model_calls: int
    unpriced_calls: int
    input_tokens: int
    output_tokens: int
    priced_usd: float  # a lower bound, unless unpriced_calls is 0
    estimated_calls: int = 0  # whose tokens the guard estimated, since the provider gave no count
    judge_calls: int = 0  # `reknit.judge`'s, which the figures above include
    judge_usd: float = 0.0

    @classmethod
    def total(cls, spends: Sequence["Spend"], name: str = "") -> "Spend":
        """The sum of some spends."""
        return cls(name=name, **{key: sum(getattr(one, key) for one in spends) for key in _SPEND_FIGURES})

    def less(self, part: "Spend") -> "Spend":
        """What is left of it without a part. No figure goes below zero."""
        left = {key: max(0, round(getattr(self, key) - getattr(part, key), 9)) for key in _SPEND_FIGURES}
        return Spend(name=self.name, **left)


_SPEND_FIGURES: Final = [field.name for field in fields(Spend) if field.name != "name"]


def judge_name(model: str) -> str:
    """The name, among models' spend, of a model's calls as a judge."""
    return f"{model} (judge)"


class Source(Protocol):
    """The part of `Evidence` that the supervisor's loop needs."""

    @property
    def lag(self) -> float:
        """The seconds that a span may take from its end to a feed."""

    def follow(self, since: float, measures: Sequence[Measure]) -> Feed:
        """Everything that arrives from `since` on. It may be narrowed to spans that have a kind or close a run, and
        records that are events of these measures."""

    def record(self, spans: Sequence[Span]) -> None:
        """Add the supervisor's own spans. A repeat is harmless."""

    def trace_url(self, trace_id: str) -> str | None:
        """Where a person can see a trace, if the source has pages of its own."""


class Evidence(Source, Protocol):
    """A source of telemetry that can be asked about the past.

    Every method raises EvidenceError rather than give a partial answer.
    """

    def series(
        self, measure: Measure, scope: Scope, target: str, *, start: float, end: float, step: float, where: Test | None
    ) -> list[Point]:
        """The measure over time, by each event's start. `where` narrows it, as to one side of a lease.

        SigNoz widens the step to a multiple of 5 s, and counts steps from the epoch rather than from `start`.
        """

    def history(self, since: float, measures: Sequence[Measure]) -> Iterator[Batch]:
        """What `follow` would give from `since` up to now, with no sampling and in no set order."""

    def runs(self, *, limit: int, service: str | None = None) -> list[RunSummary]:
        """The latest runs, newest first."""

    def run(self, run_id: str) -> RunDetail | None:
        """A run by its id or its trace's, or None."""

    def own_spans(self, trace_id: str) -> list[Span]:
        """What the supervisor recorded in an incident's trace, by start time."""

    def spend(self, by: Dimension, *, since: float = 0.0, service: str | None = None, limit: int = 100) -> list[Spend]:
        """Spend by a dimension, costliest first, from the start of the minute of `since`."""

    def signals(self) -> list[Signals]:
        """When each signal last arrived from each service."""


def check_steps(start: float, end: float, step: float) -> None:
    """Raise EvidenceError for a series that would have too many steps."""
    if step <= 0 or (end - start) / step > MAX_STEPS:
        raise EvidenceError(f"A series has at most {MAX_STEPS:,} steps; ask for a longer step or a shorter time.")
