"""What each service in a recording uses, and how much its runs take."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Final

from reknit.backtest.recording import Recording
from reknit.backtest.report import WouldBeIncident
from reknit.backtest.traces import RecordedRun
from reknit.evidence.attributes import count, label
from reknit.measures.modes import is_absence
from reknit.protocol import names
from reknit.protocol.records import Scope, Span
from reknit.protocol.run_names import without_ids
from reknit.supervisor.inventory.record import MAX_NAMES, Inventory

UNNAMED: Final = "unknown_service"  # OpenTelemetry's name for a service that gives none
_DAY: Final = 86400
_CHRONIC: Final = 0.9  # of a service's runs; an incident that lasts for so many is how the service usually is


@dataclass(slots=True)
class Use:
    """The calls to one model or tool."""

    calls: int = 0
    failed: int = 0
    provider: str | None = None
    answers: bool = False  # a model that has produced output, so no embedding model


@dataclass(slots=True)
class Spread:
    """One figure of each run, session or day: in all of them, and in the healthy ones."""

    every: "array[float]" = field(default_factory=lambda: array("d"))
    healthy: "array[float]" = field(default_factory=lambda: array("d"))
    unknown: int = 0

    def add(self, value: float | None, *, is_healthy: bool) -> None:
        """Add a figure, which may not be known."""
        if value is None:
            self.unknown += 1
            return
        self.every.append(value)
        if is_healthy:
            self.healthy.append(value)


@dataclass(slots=True)
class _Sum:
    usd: float | None = 0.0
    is_healthy: bool = True

    def add(self, usd: float | None, is_healthy: bool) -> None:
        self.usd = None if usd is None or self.usd is None else self.usd + usd
        self.is_healthy &= is_healthy


class ServiceProfile:
    """One service, over all its environments."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.runs = 0
        self.healthy_runs = 0
        self.guarded = False
        self.marks_tools = False  # its tool calls pass a guard
        self.has_plans = False
        self.has_scores = False
        self.run_names: set[str] = set()
        self.models: dict[str, Use] = {}
        self.tools: dict[str, Use] = {}
        self.inventory = Inventory(Scope(name), 0.0)
        self.incidents: list[WouldBeIncident] = []
        self.chronic_incidents: list[WouldBeIncident] = []
        self.usd = Spread()
        self.steps = Spread()
        self.tokens = Spread()
        self.largest_prompt = Spread()
        self._sessions = defaultdict[str, _Sum](_Sum)
        self._days = defaultdict[int, _Sum](_Sum)

    def add_span(self, span: Span) -> None:
        """Note what a span shows of the service."""
        attributes = span.attributes
        kind = span.kind
        if kind == names.SCORE:
            self.has_scores = True
            return
        is_guards = names.RUN_ID in attributes
        self.guarded |= is_guards
        if kind == names.RUN:
            self.has_plans |= names.RUN_DRIFTED in attributes
            self.inventory.add(span, 0.0)
        elif kind == names.TOOL_CALL:
            self.marks_tools |= is_guards
            _count_call(self.tools, attributes.get(names.TOOL), span)
        elif kind == names.MODEL_CALL and (use := _count_call(self.models, attributes.get(names.MODEL), span)):
            use.provider = use.provider or (label(attributes[names.PROVIDER]) if names.PROVIDER in attributes else None)
            use.answers = use.answers or count(attributes.get(names.OUTPUT_TOKENS)) > 0

    def add_incidents(self, incidents: Iterable[WouldBeIncident], run_ends: Iterable[float]) -> None:
        """Note its incidents, given when its runs ended. A chronic one would leave no run to learn from."""
        ends = sorted(run_ends)
        for incident in incidents:
            during = bisect_right(ends, _end_of(incident)) - bisect_left(ends, incident.onset - 1)
            (self.chronic_incidents if during >= _CHRONIC * len(ends) else self.incidents).append(incident)

    def add_run(self, run: RecordedRun) -> None:
        """Note what a run used. The incidents must be known by now, since a run during one is not healthy."""
        is_healthy = not run.troubled and not (run.timed and any(_overlaps(run, one) for one in self.incidents))
        self.runs += 1
        self.healthy_runs += is_healthy
        if len(self.run_names) < MAX_NAMES:
            self.run_names.add(without_ids(run.name))
        self.usd.add(run.cost_usd, is_healthy=is_healthy)
        self.steps.add(run.steps, is_healthy=is_healthy)
        self.tokens.add(run.tokens or None, is_healthy=is_healthy)
        self.largest_prompt.add(run.largest_prompt or None, is_healthy=is_healthy)
        if run.session is not None:
            self._sessions[run.session].add(run.cost_usd, is_healthy)
        if run.timed:  # every day has a failed run or two, and only an incident makes it unusual
            self._days[int(run.start // _DAY)].add(run.cost_usd, is_healthy or run.troubled)

    def session_usd(self) -> Spread:
        """The cost of each session; of none, where a session is only ever one run."""
        return _spread_of(list(self._sessions.values()) if 0 < len(self._sessions) < self.runs else [])

    def daily_usd(self) -> Spread:
        """The cost of each day in UTC, without the first and the last, which may be cut short."""
        return _spread_of([self._days[day] for day in sorted(self._days)[1:-1]])


def profiles(recording: Recording, incidents: Sequence[WouldBeIncident]) -> list[ServiceProfile]:
    """The services that called a model or a tool, the busiest first. Transcripts, which name none, count as one."""
    found: dict[str, ServiceProfile] = {}

    def profile_of(service: str, timed: bool = True) -> ServiceProfile:
        name = service if timed else UNNAMED
        return found.get(name) or found.setdefault(name, ServiceProfile(name))

    faults = [incident for incident in incidents if not is_absence(incident.failure)]
    run_ends = {incident.service: array("d") for incident in faults}
    for run in recording.runs() if faults else ():
        if run.timed and run.steps and run.service in run_ends:
            run_ends[run.service].append(run.end)
    for service, ends in run_ends.items():
        profile_of(service).add_incidents((one for one in faults if one.service == service), ends)
    for span, timed in recording.unordered_spans():
        if span.kind and names.FORK_OF not in span.attributes:
            profile_of(span.service, timed).add_span(span)
    for run in recording.runs():
        if run.steps:
            profile_of(run.service, run.timed).add_run(run)
    return sorted((one for one in found.values() if one.runs), key=lambda one: (-one.runs, one.name))


def _count_call(uses: dict[str, Use], name: object, call: Span) -> Use | None:
    if name is None:
        return None
    key = label(name)
    if key not in uses and len(uses) >= MAX_NAMES:
        return None
    use = uses.get(key) or uses.setdefault(key, Use())
    use.calls += 1
    use.failed += call.error and names.BLAMELESS not in call.attributes
    return use


def _end_of(incident: WouldBeIncident) -> float:
    return incident.recovered_at or incident.closed_at or inf


def _overlaps(run: RecordedRun, incident: WouldBeIncident) -> bool:
    return run.end >= incident.onset - 1 and run.start <= _end_of(incident) and run.environment == incident.environment


def _spread_of(sums: Sequence[_Sum]) -> Spread:
    spread = Spread()
    for one in sums:
        spread.add(one.usd, is_healthy=one.is_healthy)
    return spread
