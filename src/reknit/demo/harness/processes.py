"""A private supervisor and its agents, as real processes that cannot outlive their parent."""

import contextlib
import os
import random
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final, Self, TypeVar

import httpx2
import yaml

from reknit.client.api import Api
from reknit.protocol.roles import ROLES, token_variable
from reknit.protocol.tokens import USER_HEADER

T = TypeVar("T")

_START_SECONDS: Final = 90
_STEP_TIMEOUT_SECONDS: Final = 180.0


class DemoError(Exception):
    """The demo cannot go on; the message says why."""


class Child:
    """A Python module running in a process that ends with this one, with its output in a file."""

    def __init__(self, name: str, folder: Path, command: list[str], variables: Mapping[str, str]) -> None:
        self.name = name
        self._log = folder / f"{name}.log"
        # The user's own supervisor, tokens and collector have no part in a demo.
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("REKNIT_", "OTEL_"))}
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "reknit.demo.harness.child", str(folder), *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=folder,
                env={**inherited, "REKNIT_HOME": str(folder), **variables},
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )

    @property
    def pid(self) -> int:
        """Its process id."""
        return self._process.pid

    def output(self) -> str:
        """All that it has printed."""
        return self._log.read_text(errors="replace")

    def output_tail(self) -> str:
        """The last lines that it printed, for an error's message."""
        return "\n".join(self.output().splitlines()[-12:])

    def check(self) -> None:
        """Raise DemoError if it has ended."""
        if (code := self._process.poll()) is not None:
            raise DemoError(f"The {self.name} stopped with status {code}:\n{self.output_tail()}")

    def kill(self) -> None:
        """End it at once, since all that it holds is thrown away."""
        self._process.kill()
        self._process.communicate()


class Sandbox:
    """`reknit serve` with a temporary folder, fresh tokens and a free port."""

    def __init__(self, config: Mapping[str, Any], variables: Mapping[str, str] | None = None) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="reknit-demo-")
        self.folder = Path(self._scratch.name)
        self.tokens = {role: secrets.token_urlsafe() for role in ROLES}
        self._variables = {token_variable(role): token for role, token in self.tokens.items()} | dict(variables or {})
        self._port = free_port()
        self._children: dict[str, Child] = {}
        self.url = f"http://127.0.0.1:{self._port}"
        self.api = Api(self.url, self.tokens["viewer"])
        (self.folder / "reknit.yaml").write_text(yaml.safe_dump(dict(config)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self._children):
            self.kill(name)
        self.api.close()
        self._scratch.cleanup()

    def start_supervisor(self, *options: str, name: str = "supervisor", port: int | None = None) -> None:
        """Start a supervisor, and wait until it answers. After a `kill`, it has the same data."""
        port = port or self._port
        command = ["reknit", "serve", "--config", "reknit.yaml", "--data-dir", "data", *options]
        command += ["--port", str(port), "--grpc-port", "0"]
        child = Child(name, self.folder, command, self._variables)
        self._children[name] = child
        _await_answer(child, port)

    def start_gateway(self, variables: Mapping[str, str]) -> str:
        """Start a gateway that reports to this supervisor, and give its address once it answers."""
        port = free_port()
        _await_answer(self.start_agent("gateway", ["reknit", "gateway", "--port", str(port)], variables), port)
        return f"http://127.0.0.1:{port}"

    def start_agent(self, name: str, command: list[str], variables: Mapping[str, str] | None = None) -> Child:
        """Start a module as an agent that reports to this supervisor."""
        connection = {"REKNIT_URL": self.url, token_variable("agent"): self.tokens["agent"]}
        child = Child(name, self.folder, command, {**connection, **(variables or {})})
        self._children[name] = child
        return child

    def reviewer_client(self) -> httpx2.Client:
        """An HTTP client of the API with the operator's token, under a name that shows the person to be simulated."""
        headers = {"Authorization": f"Bearer {self.tokens['operator']}", USER_HEADER: "simulated-reviewer"}
        return httpx2.Client(base_url=f"{self.url}/api/v1", headers=headers, trust_env=False, verify=False, timeout=30)

    def kill(self, name: str) -> None:
        """End the process that was started under this name."""
        self._children.pop(name).kill()

    def check(self) -> None:
        """Raise DemoError if any process has ended."""
        for child in list(self._children.values()):
            child.check()


def wait_until(sandbox: Sandbox, condition: Callable[[], T | None]) -> T:
    """What a condition gives once it holds. Raises DemoError if a process ends first, or it takes too long."""
    deadline = time.monotonic() + _STEP_TIMEOUT_SECONDS
    while not (found := condition()):
        sandbox.check()
        if time.monotonic() > deadline:
            raise DemoError(f"The demo made no progress in {_STEP_TIMEOUT_SECONDS:.0f} s.")
        time.sleep(0.1)
    return found


def _await_answer(child: Child, port: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    with httpx2.Client(trust_env=False) as client:
        while time.monotonic() < deadline:
            child.check()
            with contextlib.suppress(httpx2.TransportError):
                if client.get(f"http://127.0.0.1:{port}/healthz").is_success:
                    return
            time.sleep(0.1)
    raise DemoError(f"The {child.name} did not answer within {_START_SECONDS} s:\n{child.output_tail()}")


def free_port() -> int:
    """A free port, under the range that outgoing connections take, so that it is still free after a restart."""
    for port in random.SystemRandom().sample(range(20_000, 32_000), 100):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise DemoError("Found no free port on 127.0.0.1.")
