"""One run of `reknit demo`, from start to clean-up."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from rich.console import Console

from reknit.client.api import Api
from reknit.demo.research import keys
from reknit.demo.research.display import Display
from reknit.demo.research.faults import Fault, available
from reknit.demo.research.processes import DemoProcesses
from reknit.demo.research.schedule import DemoStopped, FaultSchedule
from reknit.store.incidents import Incident


@dataclass(frozen=True, slots=True)
class DemoResult:
    """How a demo ended."""

    incidents: list[Incident]
    unjudged: list[str]  # the faults that got no verdict
    cut_short: bool


def run(processes: DemoProcesses, faults: Sequence[Fault], console: Console, *, watch: bool) -> DemoResult:
    """Start the processes, inject the faults, and print the outcome. With `watch`, stay up until stopped."""
    among = available(real_model=processes.model_url is not None)
    display = Display(console, among, planned=[fault.name for fault in faults], keys=watch)
    stop = threading.Event()
    schedule = FaultSchedule(processes, display, stop)
    cut_short = False
    with ExitStack() as stack:
        stack.enter_context(_signals_set(stop))
        stack.enter_context(display)
        display.say("starting", _introduction(processes))
        stack.enter_context(processes)
        _offer_console(processes, display)
        if watch:
            _offer_switches(processes, display)
            stack.enter_context(keys.listening(processes.switches, lambda text: display.say("refused", text), stop.set))
        try:
            schedule.play(faults)
            if watch:
                schedule.watch()
        except DemoStopped:
            cut_short = not watch
    display.conclude(schedule.incidents)
    return DemoResult(schedule.incidents, schedule.unjudged, cut_short)


def _introduction(processes: DemoProcesses) -> str:
    world = (
        f"The model is real ({processes.model}); the search service is simulated."
        if processes.model_url
        else "The model provider and the search service are simulated, and so is the spend."
    )
    runs = "run" if processes.rate == 1 else "runs"
    pace = f"{processes.rate:g} {runs} a second"
    if processes.model_url:
        pace = f"up to {pace}"
    return f"A supervisor in live mode, and a crew of four agents at {pace}. {world}"


def _offer_console(processes: DemoProcesses, display: Display) -> None:
    with closing(Api(processes.sandbox.url, processes.sandbox.tokens["operator"])) as api:
        path = api.sign_in_link().path
    display.say("console", "Watch it in a browser; this link signs you in, once:")
    display.offer(processes.sandbox.url + path)


def _offer_switches(processes: DemoProcesses, display: Display) -> None:
    display.say("switches", f"Give a fault's number or name, or q to quit: {', '.join(processes.switches.faults)}")
    display.offer(f"curl -H 'Authorization: Bearer {processes.control.token}' {processes.control.url}/faults")
    display.say("commands", "To look at this supervisor from another terminal:")
    display.offer(
        f"REKNIT_URL={processes.sandbox.url} REKNIT_OPERATOR_TOKEN={processes.sandbox.tokens['operator']} reknit status"
    )


@contextmanager
def _signals_set(stop: threading.Event) -> Iterator[None]:
    """Ctrl-C only asks to stop, so that no exception can land in the middle of a start or a clean-up."""
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
