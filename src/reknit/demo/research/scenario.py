"""One run of `reknit demo`, from start to clean-up."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from rich.console import Console

from reknit.client.api import Api
from reknit.demo.research import keys
from reknit.demo.research.director import Director, Stopped
from reknit.demo.research.display import Display
from reknit.demo.research.faults import Fault, available
from reknit.demo.research.processes import DemoProcesses, Json


@dataclass(frozen=True, slots=True)
class DemoResult:
    incidents: list[Json]
    unjudged: list[str]  # the faults that got no verdict
    cut_short: bool


def run(rig: DemoProcesses, faults: Sequence[Fault], console: Console, *, watch: bool) -> DemoResult:
    among = available(real_model=rig.model_url is not None)
    display = Display(console, among, planned=[fault.name for fault in faults], keys=watch)
    stop = threading.Event()
    director = Director(rig, display, stop)
    cut_short = False
    with ExitStack() as stack:
        stack.enter_context(_signals_set(stop))
        stack.enter_context(display)
        display.say("starting", _cast(rig))
        stack.enter_context(rig)
        _offer_console(rig, display)
        if watch:
            _invite(rig, display)
            stack.enter_context(keys.listening(rig.switches, lambda text: display.say("refused", text), stop.set))
        try:
            director.play(faults)
            if watch:
                director.watch()
        except Stopped:
            cut_short = not watch
    display.conclude(director.incidents)
    return DemoResult(director.incidents, director.unjudged, cut_short)


def _cast(rig: DemoProcesses) -> str:
    world = (
        f"The model is real ({rig.model}); the search service is simulated."
        if rig.model_url
        else "The model provider and the search service are simulated, and so is the spend."
    )
    pace = f"{'up to ' if rig.model_url else ''}{rig.rate:g} {'run' if rig.rate == 1 else 'runs'} a second"
    return f"A supervisor in live mode, and a crew of four agents at {pace}. {world}"


def _offer_console(rig: DemoProcesses, display: Display) -> None:
    with closing(Api(rig.sandbox.url, rig.sandbox.tokens["operator"])) as api:
        path = api.post("/api/v1/console/links")["path"]
    display.say("console", "Watch it in a browser; this link signs you in, once:")
    display.offer(rig.sandbox.url + path)


def _invite(rig: DemoProcesses, display: Display) -> None:
    display.say("switches", f"Give a fault's number or name, or q to quit: {', '.join(rig.switches.faults)}")
    display.offer(f"curl -H 'Authorization: Bearer {rig.control.token}' {rig.control.url}/faults")
    display.say("commands", "To look at this supervisor from another terminal:")
    display.offer(f"REKNIT_URL={rig.sandbox.url} REKNIT_OPERATOR_TOKEN={rig.sandbox.tokens['operator']} reknit status")


@contextmanager
def _signals_set(stop: threading.Event) -> Iterator[None]:
    """Ctrl-C only asks to stop, so that no exception can land in the middle of a start or a clean-up."""
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
