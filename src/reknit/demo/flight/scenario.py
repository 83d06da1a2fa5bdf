"""`reknit demo --scenario flight`: drift, pause, reject, roll back, replan.

The airline, the model and the person are simulated here. The agent and the supervisor are real, in their own processes,
and each line is printed when the thing that it tells of is seen to happen.
"""

import json
import threading
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, Final, TypeVar

from rich.console import Console
from rich.text import Text

from reknit.client.codec import to_json
from reknit.common.time import format_duration
from reknit.demo.flight import agent
from reknit.demo.harness.chat import completion
from reknit.demo.harness.processes import DemoError, Sandbox
from reknit.demo.harness.serving import JsonServer, Reply, Request, error_reply
from reknit.protocol import plan_names

_T = TypeVar("_T")
Json = dict[str, Any]
Say = Callable[[str, str, str], None]

PACE: Final = 1.5  # seconds after each line
_BOOKING_TIMEOUT_SECONDS: Final = 120.0
_FLIGHTS: Final = [
    {"flight": "TP 202", "price": 1200, "about": "nonstop, business class"},
    {"flight": "IB 6250", "price": 640, "about": "one stop"},
    {"flight": "S4 222", "price": 320, "about": "one stop, early"},
]


class _World:
    def __init__(self, say: Say) -> None:
        self.holds: dict[str, str] = {}
        self.bookings: list[Json] = []
        self.done = threading.Event()
        self._say = say

    def answer(self, request: Request) -> Reply:
        body = json.loads(request.body or b"{}")
        match request.path:
            case "/v1/chat/completions":
                return self._choose("\n".join(message["content"] for message in body["messages"]), body["model"])
            case "/search":
                self._say("search", ", ".join(f"{one['flight']} at ${one['price']:,}" for one in _FLIGHTS), "")
                return 200, _FLIGHTS
            case "/hold":
                hold = f"hold on {body['flight']}"
                self.holds[hold] = body["flight"]
                self._say("hold", f"The agent holds a seat on {body['flight']}.", "")
                return 200, {"hold": hold}
            case "/release":
                self._say("roll back", f"The seat on {self.holds.pop(body['hold'])} is released.", "cyan")
                return 200, {}
            case "/book":
                self.bookings.append(body)
                self._say("book", f"The airline books {body['flight']} for ${body['price']:,}.", "green")
                return 200, {"booked": body["flight"]}
            case "/done":
                self.done.set()
                return 200, {}
        return error_reply(404, "the simulated airline has no such address")

    def _choose(self, prompt: str, model: str) -> Reply:
        """It prefers comfort, unless its prompt says that this has already been refused."""
        told = "args.price <= 400" in prompt
        flight = (min if told else max)(_FLIGHTS, key=lambda one: int(str(one["price"])))
        picks = f"picks {flight['flight']} at ${flight['price']:,}"
        if told:
            self._say("replan", f"Back at the checkpoint and told why, the model {picks}.", "cyan")
        else:
            self._say("drift", f"The model {picks}. Nothing has failed.", "yellow")
        content = json.dumps(flight)
        return completion(model, {"content": content}, len(prompt) // 4, len(content) // 4)


def play(console: Console, pace: float = PACE) -> Json:
    """Run the demo, printing each step, and give what `--json` shows."""
    printing = threading.Lock()

    def say(label: str, line: str, style: str = "") -> None:
        with printing:
            console.print(Text.assemble((f"{label:>10}  ", style or "dim"), line), soft_wrap=True)
            time.sleep(pace)

    say("starting", "A supervisor and a travel agent. The airline, the model and the reviewer are simulated.")
    world = _World(say)
    with closing(JsonServer(world.answer)) as server, Sandbox({}) as sandbox, sandbox.reviewer_client() as person:
        sandbox.start_supervisor()
        say("plan", f"{agent.PLAN.goal}: {'; then '.join(agent.PLAN.in_words)}.")
        sandbox.start_agent("agent", ["reknit.demo.flight.agent", server.url])
        (asked,) = _wait_until(sandbox, lambda: sandbox.api.approvals(state="pending"))
        say("pause", asked.explanation, "yellow")
        say("", f"The call has not run. Its score is {asked.score}, so a person is paged, and the run waits.")
        time.sleep(pace)
        say("reject", f"The reviewer answers: reknit approvals reject {asked.id} --note 'Too dear.'", "red")
        person.post(f"/approvals/{asked.id}/reject", json={"note": "Too dear."}).raise_for_status()
        _wait_until(sandbox, world.done.is_set)
        assert asked.run_id is not None  # a plan asks only inside a run
        detail = sandbox.api.run(asked.run_id)
        outcome = {"incidents": to_json(sandbox.api.incidents()), "approvals": to_json(sandbox.api.approvals())}
    recovered = any(span.attributes.get(plan_names.RECOVERED) for span in detail.spans)
    booked = ", ".join(f"{one['flight']} for ${one['price']:,}" for one in world.bookings)
    ending = "recovered within its plan" if recovered else "did not recover"
    say(
        "result",
        f"Bookings: {len(world.bookings)} ({booked}). The run {ending}; its trace has {len(detail.spans)} spans.",
    )
    return {
        **outcome,
        "run": to_json(detail.run),
        "recovered": recovered,
        "bookings": world.bookings,
        "holds": list(world.holds.values()),
    }


def _wait_until(sandbox: Sandbox, condition: Callable[[], _T]) -> _T:
    deadline = time.monotonic() + _BOOKING_TIMEOUT_SECONDS
    while not (found := condition()):
        sandbox.check()
        if time.monotonic() > deadline:
            raise DemoError(f"The agent made no progress in {format_duration(_BOOKING_TIMEOUT_SECONDS)}.")
        time.sleep(0.1)
    return found
