"""What each service in a recording uses, and how much its runs take."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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
from reknit.suggest.spread import Spread
from reknit.supervisor.inventory.record import MAX_NAMES, Inventory

UNNAMED: Final = "unknown_service"  # OpenTelemetry's name for a service that gives none
_DAY: Final = 86400
_LAG: Final = 10.0  # seconds by which an onset may be late, since a run is judged only once its calls have arrived
_CHRONIC: Final = 0.9  # of a service's runs; an incident that lasts for so many is how the service usually is


@dataclass(slots=True)
class Use:
    """The calls to one model or tool."""

    calls: int = 0
    failed: int = 0
    provider: str | None = None
    answers: bool = False  # a model that has produced output, so no embedding model


@dataclass(slots=True)
class _Sum:
    usd: float | None = 0.0
    reserved: float = 0.0
    is_healthy: bool = True

    def add(self, run: RecordedRun, is_healthy: bool) -> None:
        self.usd = None if run.cost_usd is None or self.usd is None else self.usd + run.cost_usd
        self.reserved = max(self.reserved, run.reserved.usd)
        self.is_healthy &= is_healthy

    def add_to(self, spread: Spread, kind: str = "") -> None:
        spread.add(self.usd, self.reserved, kind=kind, is_healthy=self.is_healthy)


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
        self.has_assumed_caps = False
        self.usd = Spread()
        self.steps = Spread()
        self.tokens = Spread()
        self.largest_prompt = Spread()
        self.cure_usd = Spread()  # with what `limit_runs` reserves
        self._sessions = defaultdict[str, _Sum](_Sum)
        self._runs_in_sessions = 0
        self._days = defaultdict[str, defaultdict[int, _Sum]](lambda: defaultdict(_Sum))  # by environment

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
        elif kind == names.MODEL_CALL and (use := _count_call(self.models, _model_of(span), span)):
            use.provider = use.provider or (label(attributes[names.PROVIDER]) if names.PROVIDER in attributes else None)
            use.answers = use.answers or count(attributes.get(names.OUTPUT_TOKENS)) > 0

    def add_incidents(self, incidents: Iterable[WouldBeIncident], run_ends: Iterable[float]) -> None:
        """Note its incidents, given when its runs ended. A chronic one would leave no run to learn from."""
        ends = sorted(run_ends)
        for incident in incidents:
            during = bisect_right(ends, _end_of(incident)) - bisect_left(ends, incident.onset - _LAG)
            (self.chronic_incidents if during >= _CHRONIC * len(ends) else self.incidents).append(incident)

    def add_run(self, run: RecordedRun) -> None:
        """Note what a run used. The incidents must be known by now, since a run during one is not healthy."""
        in_incident = run.timed and any(_overlaps(run, one) for one in self.incidents)
        is_healthy = not (run.troubled or in_incident)
        self.runs += 1
        self.healthy_runs += is_healthy
        self.has_assumed_caps |= run.reserved.has_assumed_cap
        name = without_ids(run.name)
        if len(self.run_names) < MAX_NAMES:
            self.run_names.add(name)
        kind = name if name in self.run_names else ""
        nothing = 0 if run.cost_usd == 0 else None  # a run with no tokens may only have had no count of them
        figures = (
            (self.usd, run.cost_usd, run.reserved.usd),
            (self.cure_usd, run.cost_usd, run.reserved.prompt_usd),
            (self.steps, run.steps, 0),
            (self.tokens, run.tokens or nothing, run.reserved.tokens),
            (self.largest_prompt, run.largest_prompt or nothing, 0),
        )
        for spread, used, reserved in figures:
            spread.add(used, reserved, kind=kind, is_healthy=is_healthy)
        if run.session is not None:
            self._runs_in_sessions += 1
            self._sessions[run.session].add(run, is_healthy)
        if run.timed:  # every day has a failed run or two, and only an incident makes it unusual
            self._days[run.environment][int(run.start // _DAY)].add(run, not in_incident)

    @property
    def has_long_sessions(self) -> bool:
        """Whether any session has more than one run."""
        return len(self._sessions) < self._runs_in_sessions

    def session_usd(self) -> Spread:
        """The cost of each session; of none, where a session is only ever one run."""
        spread = Spread()
        for session in self._sessions.values() if self.has_long_sessions else ():
            session.add_to(spread)
        return spread

    def daily_usd(self) -> Spread:
        """The cost of each day in UTC in each environment. One beside a day with no run may be cut short."""
        spread = Spread()
        for environment, days in self._days.items():
            for day, cost in days.items():
                if day - 1 in days and day + 1 in days:
                    cost.add_to(spread, environment)
        return spread


def profiles(recording: Recording, incidents: Sequence[WouldBeIncident]) -> list[ServiceProfile]:
    """The services that called a model or a tool, the busiest first. Transcripts, which name none, count as one."""
    found: dict[str, ServiceProfile] = {}

    def profile_of(service: str, timed: bool = True) -> ServiceProfile:
        name = service if timed else UNNAMED
        return found.get(name) or found.setdefault(name, ServiceProfile(name))

    faults = [incident for incident in incidents if not is_absence(incident.failure)]
    run_ends = defaultdict[str, "array[float]"](lambda: array("d"))
    callers = defaultdict[str, set[str]](set)  # an incident on whole runs opens in the service where they begin
    for run in recording.runs() if faults else ():
        if run.timed and run.calls:
            run_ends[run.agent].append(run.end)
            callers[run.agent].add(run.service)
    for service, ends in run_ends.items():
        own = (one for one in faults if one.service == service or one.service in callers[service])
        profile_of(service).add_incidents(own, ends)
    for span, timed in recording.unordered_spans():
        if span.kind and names.FORK_OF not in span.attributes:
            profile_of(span.service, timed).add_span(span)
    for run in recording.runs():
        if run.calls:
            profile_of(run.agent, run.timed).add_run(run)
    return sorted((one for one in found.values() if one.runs), key=lambda one: (-one.runs, one.name))


def _model_of(call: Span) -> object:
    """A transcript's calls need no translation, and so have only the name that was sent."""
    return call.attributes.get(names.MODEL) or call.attributes.get(names.REQUEST_MODEL)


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
    return (
        run.end >= incident.onset - _LAG and run.start <= _end_of(incident) and run.environment == incident.environment
    )
