"""Runs arrive at random, a simulated guard applies its leases to them, and their spans reach the supervisor."""

import heapq
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from unittest.mock import patch

from reknit.config.model import Config
from reknit.guard.held_leases import HeldLeases
from reknit.protocol import names
from reknit.protocol.leases import Lease, Pull, Start
from reknit.protocol.records import Log, Span
from reknit.store.incidents import Incident, Message
from reknit.store.state import StateStore
from reknit.supervisor import Supervisor
from testkit.simulated.memory import MemorySource, MemoryStateStore

EPOCH = 1_800_000_000.0
EXPORT_DELAY = 0.25
SERVICE = "support"


@dataclass(slots=True)
class Call:
    """How one model or tool call goes."""

    failed: bool = False
    seconds: float = 0.01
    short_circuit: str | None = None
    target: str | None = None  # the usual tool or model unless given
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Ending:
    """How one run goes."""

    tools: list[Call] = field(default_factory=list)
    models: list[Call] = field(default_factory=list)
    failed: bool = False
    cost: float = 0.01
    tokens: int = 1000
    score: float | None = None
    score_delay: float = 0.0
    slowness: float = 1.0  # times the usual length of a run
    acted: bool = True  # the cures that it was given changed something
    version: str | None = None  # of the service
    logs: list[str] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)


Cures = Mapping[str, Lease]  # those that a run is treated with, by name
Behaviour = Callable[["World", Cures], Ending]


def _usual_step(rate: float) -> float:
    if rate < 0.1:
        return 5.0
    return 1.0 if rate < 2 else 0.25


class World:
    """A simulated service and its guard, with the real supervisor, on a simulated clock."""

    def __init__(
        self,
        behaviour: Behaviour,
        config: Mapping[str, Any] | None = None,
        *,
        seed: int = 0,
        rate: float = 5.0,
        length: float = 0.3,
        calls: int = 1,
        state_store: StateStore | None = None,
    ) -> None:
        self.behaviour = behaviour
        self.rate = rate
        self.length = length
        self.calls = calls
        self.random = random.Random(seed)
        self._ids = random.Random(-seed - 1)
        self.now = EPOCH
        self.step = _usual_step(rate)  # between the supervisor's turns
        self.fault = False
        self.guarded = 1.0  # the share of runs whose agent has the guard
        self.hung = 0  # runs that the guard says are under way
        self.reports_open_runs = False  # it adds those that really are
        self.pulling = True
        self.exporting = True
        self.session: Callable[[], str | None] = lambda: None
        self.run_name: Callable[[], str] = lambda: "answer"
        self.source = MemorySource(keep=state_store is not None)
        self.state_store = state_store or MemoryStateStore()
        self.leases: dict[str, tuple[Lease, float]] = {}  # with when each runs out
        self._held = HeldLeases(lambda: self.now)  # which keeps sessions on their sides
        self.cured_at: float | None = None  # when the agent first held a lease
        self.endings: list[tuple[float, Ending]] | None = None  # set to a list to keep them, with their starts
        self._in_flight: list[tuple[float, int, Span | Log]] = []
        self._serial = count(1)
        self._starts: list[Start] = []
        self._started = 0
        self._config = Config.model_validate(config or {})
        self.restart()

    def restart(self, config: Mapping[str, Any] | None = None) -> None:
        """Start a new supervisor, with nothing but what the last one stored."""
        self._config = self._config if config is None else Config.model_validate(config)
        self.supervisor = Supervisor(self._config, self.source, self.state_store, clock=lambda: self.now)

    @property
    def incidents(self) -> list[Incident]:
        """Every incident, oldest first."""
        return self.state_store.incidents(limit=10_000)[::-1]

    @property
    def verdicts(self) -> list[str]:
        """Every verdict that was ever given."""
        stages = (stage for incident in self.incidents for stage in incident.stages)
        return [stage.evidence["judgement"]["verdict"] for stage in stages if "judgement" in stage.evidence]

    def told(self, kind: str) -> list[Message]:
        """The undelivered messages of one kind."""
        return [message for _, message in self.state_store.outbox() if message.kind == kind]

    def chance(self, probability: float) -> bool:
        """True with this probability."""
        return self.random.random() < probability

    def warm_up(self, runs: int = 120) -> "World":
        """Play about this many runs, so that the supervisor learns what is healthy."""
        seconds = runs / self.rate
        self.run(seconds, step=min(seconds / 8, 60))
        return self

    def run(self, seconds: float, *, until: Callable[[], object] | None = None, step: float | None = None) -> bool:
        """Play for some seconds. True if it stopped early, because `until` held."""
        end = self.now + seconds
        # Lease ids decide the sides, so they too must follow from the seed.
        with patch("secrets.token_hex", lambda size: self._ids.randbytes(size).hex()):
            while self.now < end:
                self._step(min(step or self.step, max(end - self.now, 0.01)))
                if until and until():
                    return True
        return False

    def pull(self, *, leaving: bool = False) -> None:
        """Report to the supervisor as a guard would, give it a turn, and take its leases."""
        pull = Pull(
            agent="simulated",
            service=SERVICE,
            environment=names.DEFAULT_ENVIRONMENT,
            keeps_sides=True,
            applied=tuple(self.leases),
            starts=tuple(self._starts),
            runs_started=self._started,
            runs_open=self.hung + (self._open_runs() if self.reports_open_runs else 0),
            leaving=leaving,
        )
        self._starts = []
        self.supervisor.report(pull)
        self.tick()
        self.leases = {one.id: (one, self.now + one.seconds_left) for one in self.supervisor.reply_to(pull).leases}
        self._held.replace(lease for lease, _ in self.leases.values())
        if self.leases and self.cured_at is None:
            self.cured_at = self.now

    def tick(self) -> None:
        """Give the supervisor one turn."""
        self.supervisor.tick()

    def _open_runs(self) -> int:
        spans = (record for _, _, record in self._in_flight if isinstance(record, Span))
        return sum(span.closes_run and span.start + span.duration > self.now for span in spans)

    def _step(self, seconds: float) -> None:
        end = self.now + seconds
        while self.rate:
            self.now += self.random.expovariate(self.rate)
            if self.now >= end:
                break
            self._start_run()
        self.now = end
        while self._in_flight and self._in_flight[0][0] <= end:
            record = heapq.heappop(self._in_flight)[2]
            if self.exporting:
                self.source.add(record, end)
        if self.pulling:
            self.pull()
        else:
            self.tick()

    def new_run_id(self, session: str | None) -> str:
        """The id of the run that is about to start."""
        return f"{next(self._serial):016x}"

    def _start_run(self) -> None:
        session = self.session()
        run_id = self.new_run_id(session)
        name = self.run_name()
        leases = []
        if self.guarded == 1 or self.chance(self.guarded):
            self._started += 1
            leases = [one for one, ends in self.leases.values() if ends > self.now and one.covers(name, session)]
            leases = [self._held.for_session(lease, session) for lease in leases]
        treated = [lease for lease in leases if not lease.holds_out(run_id, session)]
        ending = self.behaviour(self, {lease.cure: lease for lease in treated})
        if self.endings is not None:
            self.endings.append((self.now, ending))
        common: dict[str, Any] = {names.RUN_ID: run_id, names.RUN_NAME: name}
        if session:
            common[names.SESSION] = session
        if leases:
            self._starts.append(Start.under(leases, run_id, name, session))
            common[names.TREATED] = ",".join(lease.id for lease in treated)
            common[names.HOLDOUT] = ",".join(lease.id for lease in leases if lease not in treated)
        self.emit(run_id, ending, common)

    def emit(self, run_id: str, ending: Ending, common: dict[str, Any]) -> None:
        """Put a run's spans and logs on their way."""
        start = self.now
        trace_id = run_id * 2
        length = self.length * ending.slowness * self.random.lognormvariate(0, 0.3)

        def send(kind: str, ends: float, seconds: float, failed: bool, attributes: dict[str, Any]) -> None:
            serial = next(self._serial)
            span = Span(
                service=SERVICE,
                version=ending.version,
                trace_id=trace_id,
                span_id=run_id if kind == names.RUN else f"{serial:016x}",
                parent_id=None if kind == names.RUN else run_id,
                name=kind,
                start=ends - seconds,
                duration=seconds,
                error=failed,
                attributes={names.KIND: kind, **common, **attributes},
                received=ends + EXPORT_DELAY,
            )
            heapq.heappush(self._in_flight, (ends + EXPORT_DELAY, serial, span))

        calls = [(names.TOOL_CALL, names.TOOL, "search", call) for call in ending.tools]
        calls += [(names.MODEL_CALL, names.MODEL, "large", call) for call in ending.models]
        length = max(length, sum(call.seconds for *_, call in calls))
        for index, (kind, key, usual, call) in enumerate(calls, 1):
            attributes = {key: call.target or usual, **call.attributes}
            if call.short_circuit:
                attributes[names.SHORT_CIRCUIT] = call.short_circuit
            send(
                kind,
                start + max(call.seconds, length * index / (len(calls) + 1)),
                call.seconds,
                call.failed,
                attributes,
            )
        totals = {
            names.RUN_COST: ending.cost,
            names.RUN_LARGEST_PROMPT: ending.tokens,
            names.RUN_MODEL: "large",
            names.RUN_TOOL_CALLS: len(ending.tools),
            names.RUN_MODEL_CALLS: len(ending.models),
            names.ACTED: common.get(names.TREATED, "") if ending.acted else "",
        }
        send(names.RUN, start + length, length, ending.failed, totals | ending.attributes)
        if ending.score is not None:
            score = {names.SCORE_NAME: "quality", names.SCORE_VALUE: ending.score}
            send(names.SCORE, start + length + ending.score_delay, 0.0, False, score)
        for body in ending.logs:
            record = Log(service=SERVICE, time=start, body=body, trace_id=trace_id, span_id=run_id)
            heapq.heappush(self._in_flight, (start + length + 2 * EXPORT_DELAY, next(self._serial), record))
