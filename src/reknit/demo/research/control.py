"""The demo's switches over HTTP, and the webhook that restarts the crew."""

import hmac
import secrets
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec

from reknit.demo.harness.serving import JsonServer, Reply, Request, error_reply
from reknit.demo.research import faults
from reknit.demo.research.conditions import Conditions
from reknit.demo.research.faults import Fault


class FaultSwitches:
    """Which faults are on. Any thread may use it."""

    def __init__(self, among: Mapping[str, Fault], apply: Callable[[Conditions], None]) -> None:
        self.faults = among
        self.on: frozenset[str] = frozenset()
        self._apply = apply
        self._lock = threading.Lock()

    def set(self, name: str, on: bool | None) -> None:
        """Switch a fault on or off, or with None flip it. Raises ValueError for an unknown name."""
        name = faults.find(name, self.faults).name
        with self._lock:
            wanted = name not in self.on if on is None else on
            self.on = self.on | {name} if wanted else self.on - {name}
            self._apply(faults.conditions(self.faults[name] for name in self.on))


@dataclass(frozen=True, slots=True)
class _Position:
    on: bool


@dataclass(frozen=True, slots=True)
class _CureCall:
    id: str
    action: Literal["apply", "undo"]


class ControlServer:
    """The HTTP server of the fault switches and of the webhook that restarts the crew."""

    def __init__(self, switches: FaultSwitches, restart: Callable[[], None]) -> None:
        self.token = secrets.token_urlsafe()
        self.cure_token = secrets.token_urlsafe()  # the supervisor may restart the crew, but not end a fault
        self._switches = switches
        self._restart = restart
        self._restarted_for: set[str] = set()
        self._lock = threading.Lock()
        self._server = JsonServer(self._answer)
        self.url = self._server.url

    def close(self) -> None:
        """Stop serving."""
        self._server.close()

    def _answer(self, request: Request) -> Reply:
        token = self.cure_token if request.path == "/restart" else self.token
        if not hmac.compare_digest(request.headers.get("Authorization", "").encode(), f"Bearer {token}".encode()):
            return error_reply(401, "send the demo's token as 'Authorization: Bearer ...'")
        match request.method, request.path.split("/")[1:]:
            case "GET", ["faults"]:
                return 200, self._listing()
            case "POST", ["faults", name]:
                position = msgspec.json.decode(request.body, type=_Position)
                try:
                    self._switches.set(name, position.on)
                except ValueError as error:
                    return error_reply(404, str(error))
                return 200, self._listing()
            case "POST", ["restart"]:
                return self._cure(msgspec.json.decode(request.body, type=_CureCall))
        return error_reply(404, "use GET /faults or POST /faults/NAME")

    def _listing(self) -> list[dict[str, object]]:
        return [
            {"name": name, "story": fault.story, "cure": fault.cure, "on": name in self._switches.on}
            for name, fault in self._switches.faults.items()
        ]

    def _cure(self, call: _CureCall) -> Reply:
        with self._lock:
            # A delivery may be repeated, and a restart leaves nothing to undo.
            due = call.action == "apply" and call.id not in self._restarted_for
            if due:
                self._restart()
                self._restarted_for.add(call.id)
        return 200, {"restarted": due}
