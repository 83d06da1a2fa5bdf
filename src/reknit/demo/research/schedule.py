"""The order of the demo: healthy runs, then each fault in turn until its verdict."""

import threading
import time
from collections.abc import Sequence
from typing import Final

from reknit.demo.harness.processes import DemoError
from reknit.demo.research.display import Display
from reknit.demo.research.faults import Fault
from reknit.demo.research.processes import DemoProcesses
from reknit.protocol.records import RunSummary
from reknit.store.incidents import Incident

_TICK_SECONDS: Final = 0.4
_HEALTHY_RUNS: Final = 110  # the supervisor learns a service from its first hundred
_RUNS_FOR_A_VERDICT: Final = 1200  # several times what the slowest fault takes
_MIN_VERDICT_TIMEOUT_SECONDS: Final = 180.0
_LONGEST_PAUSE: Final = 300.0  # seconds without a finished run


class DemoStopped(Exception):
    """A person asked the demo to stop."""


class FaultSchedule:
    """Switches the faults on in turn, and follows the supervisor's incidents."""

    def __init__(self, processes: DemoProcesses, display: Display, stop: threading.Event) -> None:
        self._stop = stop
        self._processes = processes
        self._display = display
        self._seen_runs: set[str] = set()
        self._finished = 0
        self._last_run_at = time.monotonic()
        self._runs: list[RunSummary] = []
        self.incidents: list[Incident] = []
        self.unjudged: list[str] = []  # the faults that got no verdict

    def play(self, faults: Sequence[Fault]) -> None:
        """Wait for healthy runs, and then inject each fault until it has a verdict."""
        self._warm_up(faults)
        for fault in faults:
            self._inject(fault)

    def watch(self) -> None:
        """Keep the display current until a person stops the demo."""
        self._display.activity = "Watching"
        while True:
            self._tick()

    def _warm_up(self, faults: Sequence[Fault]) -> None:
        # A real model's runs are slow or dear, so wait for a hundred only when a size has to be learned.
        short = self._processes.model_url is not None and not any(fault.limits for fault in faults)
        wanted = 20 if short else _HEALTHY_RUNS
        while self._finished < wanted:
            self._display.activity = f"Measuring {wanted} healthy runs"
            self._tick()
            broken = len(self._runs) >= 5 and not any(run.status == "ok" for run in self._runs)
            if (broken and not self._processes.switches.on) or self._stalled():
                raise DemoError(
                    f"The crew cannot answer questions, before any fault:\n{self._processes.crew.output_tail()}"
                )
        self._display.say("healthy", f"{self._finished} runs measured before the first fault")

    def _inject(self, fault: Fault) -> None:
        """The fault stays on afterwards: whatever improves, the cure did it."""
        self._processes.switches.set(fault.name, True)
        started = time.monotonic()
        runs_before = self._finished
        self._display.activity = f"Waiting for a verdict on {fault.name}"
        while fault.name in self._processes.switches.on:  # or else a person has switched it off
            self._tick()
            if any(found.failure == fault.name and found.verdict for found in self.incidents):
                return
            overdue = self._finished - runs_before > _RUNS_FOR_A_VERDICT
            if (overdue and time.monotonic() - started > _MIN_VERDICT_TIMEOUT_SECONDS) or self._stalled():
                self.unjudged.append(fault.name)
                self._display.say("gave up", f"{fault.name} got no verdict", style="red")
                return

    def _stalled(self) -> bool:
        return time.monotonic() - self._last_run_at > _LONGEST_PAUSE + 1 / self._processes.rate

    def _tick(self) -> None:
        self._display.show_switches(self._processes.switches.on)
        time.sleep(_TICK_SECONDS)
        if self._stop.is_set():
            raise DemoStopped
        self._processes.check()
        self.incidents = self._processes.incidents()
        self._runs = self._processes.finished_runs(max(60, int(self._processes.rate * 2)))
        latest = {run.id for run in self._runs}
        if new := latest - self._seen_runs:
            self._finished += len(new)
            self._last_run_at = time.monotonic()
        self._seen_runs = latest
        self._display.show(self.incidents, self._runs, self._finished)
