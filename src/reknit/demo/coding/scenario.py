"""What the coding demo sets up: a private supervisor, a simulated provider, and two dozen real runs to rewind."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Final

from reknit.config.load import load_config
from reknit.demo.coding import tasks
from reknit.demo.harness.processes import DemoError, Sandbox
from reknit.demo.harness.serving import JsonServer
from reknit.protocol.roles import token_variable
from reknit.rewind import Change, OverHttp, Rewind
from reknit.rewind.worker.isolation import require_extra

FIXES: Final = {
    "a stronger model": Change(model=tasks.STRONG),
    "a guardrail in the prompt": Change(prompts={"coder": "guardrail"}),
}
_CREW: Final = "reknit.demo.coding.crew"
_SEED_SECONDS: Final = 600


@dataclass(frozen=True, slots=True)
class CodingDemo:
    """A supervisor that has seen the crew's runs, and a `Rewind` of them."""

    sandbox: Sandbox
    rewind: Rewind


@contextmanager
def seeded_demo() -> Iterator[CodingDemo]:
    """Start a supervisor, have the crew do its tasks, and keep both ready to rewind for the block."""
    require_extra("langgraph-checkpoint-sqlite")
    with closing(JsonServer(tasks.answer)) as provider:
        graph = {
            "graph": f"{_CREW}:builder",
            "checkpoints": "checkpoints.db",
            "context": {"url": provider.url},
            **{name: f"{_CREW}:{name}" for name in ("gate", "judge", "failed_if")},
        }
        with Sandbox({"graphs": {"coding": graph}}) as sandbox:
            sandbox.start_supervisor()
            crew = sandbox.start_agent("crew", [_CREW, provider.url, "checkpoints.db"])
            deadline = time.monotonic() + _SEED_SECONDS
            while "done" not in crew.output().splitlines():
                if time.monotonic() > deadline:
                    raise DemoError(f"The crew did not finish within {_SEED_SECONDS} s:\n{crew.output_tail()}")
                try:
                    sandbox.check()
                except DemoError:
                    if "done" not in crew.output().splitlines():
                        raise
                time.sleep(0.2)
            sandbox.kill("crew")
            variables = {
                "REKNIT_URL": sandbox.url,
                "REKNIT_HOME": str(sandbox.folder),
                token_variable("agent"): sandbox.tokens["agent"],
                "OTEL_SDK_DISABLED": "true",  # the user's own collector has no part in a demo
            }
            settings = load_config(sandbox.folder / "reknit.yaml").graphs["coding"]
            telemetry = OverHttp(sandbox.url, sandbox.tokens["viewer"])
            with Rewind.isolated(settings, telemetry=telemetry, variables=variables) as rewind:
                yield CodingDemo(sandbox, rewind)
