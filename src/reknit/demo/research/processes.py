"""Everything that a demo runs, started and stopped as one."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, Final, Self

import msgspec

from reknit.demo.harness.processes import Sandbox
from reknit.demo.research import faults
from reknit.demo.research.control import ControlServer, FaultSwitches
from reknit.demo.research.reviewer import reviewing
from reknit.demo.research.world import World
from reknit.measures.modes import plan_drift
from reknit.protocol.records import RunSummary
from reknit.store.incidents import Incident

SERVICE: Final = "research-crew"

Json = dict[str, Any]


class DemoProcesses:
    """The running parts of the research demo.

    The world and the controls live in this process; the supervisor and the crew each have their own.
    """

    def __init__(
        self,
        *,
        rate: float,
        model_url: str | None = None,
        model: str | None = None,
        configure: Callable[[Json], None] = lambda config: None,
    ) -> None:
        self.rate = rate
        self.model_url = model_url
        self.model = model
        self._configure = configure
        self._crew_lock = threading.RLock()  # the webhook restarts the crew from another thread
        self._running = False

    def __enter__(self) -> Self:
        real_model = self.model_url is not None
        with ExitStack() as stack:
            self._world = stack.enter_context(closing(World(abstracts=real_model)))
            self.switches = FaultSwitches(faults.available(real_model=real_model), self._world.set)
            self.control = stack.enter_context(closing(ControlServer(self.switches, self._restart_crew)))
            config = faults.configuration(restart_url=f"{self.control.url}/restart", real_model=real_model)
            self._configure(config)
            variables = {
                "REKNIT_CURE_TOKEN": self.control.cure_token,
                "REKNIT_DEMO_URL": self.control.url,  # where the console's fault switches lead
                "REKNIT_DEMO_TOKEN": self.control.token,
            }
            self.sandbox = stack.enter_context(Sandbox(config, variables))
            self.sandbox.start_supervisor()
            stack.enter_context(reviewing(self.sandbox, lambda: plan_drift.MODE.name in self.switches.on))
            self._start_crew()
            self._running = True
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._crew_lock:
            self._running = False
            self._stack.close()

    def check(self) -> None:
        """Raise DemoError if a process has died."""
        with self._crew_lock:
            self.sandbox.check()

    def incidents(self) -> list[Incident]:
        """The supervisor's incidents, oldest first."""
        return list(reversed(self.sandbox.api.incidents()))

    def finished_runs(self, limit: int) -> list[RunSummary]:
        """The finished runs among the latest `limit`, oldest first."""
        runs = self.sandbox.api.runs(limit=limit, service=SERVICE)
        return [run for run in reversed(runs) if run.status != "running"]

    def _start_crew(self) -> None:
        settings = {
            "service": SERVICE,
            "world_url": self._world.url,
            "rate": self.rate,
            "model_url": self.model_url,
            "model": self.model,
        }
        self.crew = self.sandbox.start_agent(
            "crew", ["reknit.demo.research.worker", msgspec.json.encode(settings).decode()]
        )

    def _restart_crew(self) -> None:
        with self._crew_lock:
            if self._running:
                self.sandbox.kill("crew")
                self._start_crew()
