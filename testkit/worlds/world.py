"""One world under way: users arrive, agent processes serve them, and the supervisor takes its turns."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from itertools import count
from random import Random
from typing import NamedTuple

from reknit.config.model import Config
from reknit.protocol.leases import Lease
from reknit.store.incidents import Incident
from reknit.store.state import StateChanges, StateStore
from reknit.supervisor import Supervisor
from testkit.simulated.memory import MemorySource
from testkit.worlds.backends import Backends
from testkit.worlds.choices import Choices
from testkit.worlds.clock import SimulatedLoop
from testkit.worlds.guarded_agent import GuardedAgent
from testkit.worlds.link import GuardLink
from testkit.worlds.visits import Visit, new_visit

_RESTART_SECONDS = 3.0  # of the supervisor, or of the agent's process
_DEAD_SECONDS = 200.0  # added to a passing fault that is a dead process, since silence takes minutes to tell
_SECOND_FAULT_RUNS = 80


class _Process(NamedTuple):
    agent: GuardedAgent
    link: GuardLink


class World:
    """A simulated service with real guards and a real supervisor. Its times are the loop's, in seconds from zero."""

    def __init__(self, choices: Choices, state_store: StateStore, *, full: bool) -> None:
        loop = asyncio.get_running_loop()
        assert isinstance(loop, SimulatedLoop)
        self.choices = choices
        self.loop = loop
        self.visits: list[Visit] = []
        self.source = MemorySource()
        self.fault_began: float | None = None
        self.fault_ended: float | None = None
        self.cured_at: float | None = None  # when a guard first held a lease, or the webhook was called
        self.log: list[tuple[float, str]] = []
        self._state_store = state_store
        self._full = full
        self._backends = Backends(choices)
        self._arrivals = Random(f"{choices.seed} arrivals")
        self._next_arrival: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._versions = count(1)
        self._processes: list[_Process] = []  # the last takes new runs, and the others are draining
        self._was_restarted = False  # by the webhook, which is then the cure of every later run
        self._supervisor: Supervisor | None = None
        self._start_supervisor()
        self._start_process()

    @property
    def incidents(self) -> list[Incident]:
        """Every incident, oldest first."""
        return self._state_store.incidents()[::-1]

    @property
    def leases(self) -> tuple[Lease, ...]:
        """Those that the newest process holds."""
        return self._processes[-1].link.guard.leases.current() if self._processes else ()

    @property
    def is_dead(self) -> bool:
        """Whether no process is serving users."""
        return not self._processes

    async def run(self, seconds: float, step: Callable[[], float], until: Callable[[], object] = bool) -> bool:
        """Play for some seconds, with a turn after each step. True if it stopped early, because `until` held."""
        end = self.loop.time() + seconds
        while self.loop.time() < end:
            await asyncio.sleep(step())
            self._turn()
            if until():
                return True
        return False

    def begin_fault(self) -> None:
        """Begin the fault, and set the times of its end and of the world's event."""
        choices = self.choices
        self._note("the fault begins")
        self.fault_began = self.loop.time()
        self._backends.fault_is_on = True
        lead = 0.0
        if choices.fault.strikes == "process":
            lead = _DEAD_SECONDS
            self._kill_processes()
        if choices.fault_runs is not None:
            self.loop.call_later(lead + choices.fault_runs / choices.rate, self._end_fault)
        if choices.event != "none":
            self.loop.call_later(lead + choices.run_seconds + choices.event_runs / choices.rate, self._begin_event)

    def close(self) -> None:
        """Let no more users arrive."""
        if self._next_arrival:
            self._next_arrival.cancel()
            self._next_arrival = None

    def _note(self, what: str) -> None:
        self.log.append((self.loop.time(), what))

    def _turn(self) -> None:
        supervisor = self._supervisor
        if supervisor is None:
            return
        now = self.loop.wall_time()
        for process in self._processes:
            for span in process.link.export(now):
                self.source.add(span, now)
            process.link.pull(supervisor)
        while supervisor.tick():
            pass
        for process in self._processes[:-1]:
            if process.link.is_idle and self.loop.time() > self._drained_at:
                process.link.pull(supervisor, leaving=True)
                self._processes.remove(process)
        for process in self._processes:
            process.link.pull(supervisor)
        self._deliver_messages()
        if self.cured_at is None and self.leases:
            self.cured_at = self.loop.time()

    def _deliver_messages(self) -> None:
        messages = [message for _, message in self._state_store.outbox()]
        for message in messages:
            if message.kind in ("page", "notice"):
                self._note(f"{message.kind}: {message.body.get('title')}")
            if message.kind == "apply":
                self.cured_at = self.cured_at or self.loop.time()
                self.loop.call_later(_RESTART_SECONDS, self._restart_by_webhook)
        if messages:
            self._state_store.commit(StateChanges(withdrawn=[message.id for message in messages]))

    def _await_arrival(self) -> None:
        gap = self._arrivals.expovariate(self.choices.rate)
        self._next_arrival = self.loop.call_later(gap, self._arrive)

    def _arrive(self) -> None:
        self._await_arrival()
        visit = new_visit(self.choices, len(self.visits))
        visit.began = self.loop.time()
        visit.began_in_fault = self._backends.fault_is_on
        visit.treated = self._was_restarted
        self.visits.append(visit)
        handling = self._processes[-1].agent.handle(visit, "v1" if self.fault_began is None else "v2")
        task = self.loop.create_task(handling, context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _start_supervisor(self) -> None:
        config = Config.model_validate(self.choices.config())
        self._supervisor = Supervisor(config, self.source, self._state_store, clock=self.loop.wall_time)

    def _start_process(self) -> None:
        agent = GuardedAgent(self._backends, full=self._full)
        link = GuardLink(agent.guard._state(), next(self._versions), full=self._full)
        if self._supervisor:  # as `init` waits for its first leases
            link.pull(self._supervisor)
        self._processes.append(_Process(agent, link))
        # An old process stays for the late scores of its runs.
        self._drained_at = self.loop.time() + 2 * self.choices.score_delay + self.choices.run_seconds
        if self._next_arrival is None:
            self._await_arrival()

    def _kill_processes(self) -> None:
        """With no goodbye. Their runs end unseen, and the users who come meanwhile reach nothing."""
        self.close()
        self._processes.clear()
        for task in self._tasks:
            task.cancel()

    def _restart_by_webhook(self) -> None:
        if self.is_dead and self.choices.effect.ends_fault:
            self._note("the webhook restarts the agent")
            self._was_restarted = True
            self._start_process()

    def _end_fault(self) -> None:
        self._note("the fault ends")
        self.fault_ended = self.loop.time()
        self._backends.fault_is_on = False
        if self.is_dead:
            self._start_process()

    def _begin_event(self) -> None:
        event = self.choices.event
        supervisor = self._supervisor
        assert supervisor is not None
        self._note(f"event: {event}")
        if event == "reload":
            other_service = {"services": {"billing": {"protect": ["refund"]}}}
            supervisor.reconfigure(Config.model_validate(self.choices.config() | other_service))
        elif event in ("restart", "crash"):
            if event == "restart":
                supervisor.stop()
            self._supervisor = None
            self.loop.call_later(_RESTART_SECONDS, self._start_supervisor)
        elif event == "deploy" and not self.is_dead:
            self._start_process()
        elif event == "second fault":
            self._backends.second_fault_is_on = True
            self.loop.call_later(_SECOND_FAULT_RUNS / self.choices.rate, self._end_second_fault)

    def _end_second_fault(self) -> None:
        self._note("the second fault ends")
        self._backends.second_fault_is_on = False
