import json
import os
import re
import signal
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest
from typer.testing import CliRunner

from reknit.cli import app
from reknit.demo.research.faults import FAULTS
from reknit.demo.research.world import World
from testkit.helpers import eventually, free_port


class Demo:
    def __init__(self, process, folder):
        self.process = process
        self.folder = folder

    def said(self):
        return (self.folder / "err").read_text()

    def printed(self):
        return (self.folder / "out").read_text()

    def children(self):
        commands = subprocess.check_output(["ps", "-A", "-ww", "-o", "args="], text=True).splitlines()
        return [command for command in commands if str(self.folder / "scratch") in command]

    def left_nothing(self):
        return not self.children() and not list((self.folder / "scratch").iterdir())

    def type(self, line):
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()


@contextmanager
def started(folder, *arguments):
    (folder / "scratch").mkdir()
    with (
        (folder / "out").open("w") as out,
        (folder / "err").open("w") as err,
        subprocess.Popen(
            [sys.executable, "-m", "reknit", "demo", *arguments],
            stdin=subprocess.PIPE,
            stdout=out,
            stderr=err,
            env={**os.environ, "TMPDIR": str(folder / "scratch"), "COLUMNS": "200"},
        ) as process,
    ):
        try:
            yield Demo(process, folder)
        finally:
            process.kill()


CAUSES = {
    "tool_errors": r"search raises \w+ \(HTTP 503\) at crew.py:\d+\..* the service behind search",
    "context_overload": r"Prompts grew from .* search returns 1\d items a call",
    "cost_spike": r"the rise is calls of gpt-4-turbo.* It began .* started calling gpt-4-turbo, and",
    "model_errors": r"gpt-4.1-mini answers HTTP 503.* look to the provider",
    "runaway_loop": r"keep calling search.* It began .* the prompt searcher changed from v1 to v2, and",
    "slow_calls": r"gpt-4.1-nano (takes|have not ended).* look to the provider",
    "quality_drop": r"(It began .* the prompt summarizer changed from v1 to v2, and|prompt.summarizer = v2 are)",
    "run_failures": r"(It began .* the prompt orchestrator changed from v1 to v2, and|prompt.orchestrator = v2 are)",
    "plan_drift": r"call file_answer with arguments that their plan does not allow",
    "telemetry_silence": r"processes are up, but hang",
}


# Faults stay on, and an alarm on runs' outcomes waits until each earlier cure is cleared of it. So those come first.
DEMOS = [
    ["tool_errors", "context_overload", "cost_spike"],
    ["quality_drop", "model_errors", "slow_calls"],
    ["run_failures", "runaway_loop"],
    ["telemetry_silence", "plan_drift"],
]


def test_every_fault_is_in_a_demo():
    assert sorted(name for order in DEMOS for name in order) == sorted(FAULTS)


def first_verdict(incident):
    return next(stage["summary"].partition(":")[0] for stage in incident["stages"] if stage["name"] == "verify")


@pytest.mark.timeout(600)
@pytest.mark.xdist_group("demo")  # two demos at once would leave neither enough of the processor
@pytest.mark.parametrize("order", DEMOS, ids="+".join)
def test_every_fault_is_taken_to_its_verdict(tmp_path, order):
    with started(tmp_path, "--json", "--rate", "30", *(f"--fault={name}" for name in order)) as demo:
        assert demo.process.wait() == 0, demo.said()
    incidents = json.loads(demo.printed())["incidents"]
    # Each fault stays on, so a later one can put an earlier cure on trial again, which the demo does not wait for.
    assert [(found["failure"], found["cure"], first_verdict(found)) for found in incidents] == [
        (name, FAULTS[name].cure, "healed") for name in order
    ], demo.said()
    assert [cure["cure"] for found in incidents for cure in found["treatments"] if cure["ended_at"]] == [], demo.said()
    told = {one["failure"]: f"{one['diagnosis']['what']} {one['diagnosis']['why']}" for one in incidents}
    assert {name: text for name, text in told.items() if not re.search(CAUSES[name], text)} == {}
    assert "simulated" in demo.said()
    assert "\x1b" not in demo.said()
    assert demo.left_nothing()


def test_faults_are_switched_while_a_model_server_of_ones_own_is_watched(tmp_path):
    with (
        closing(World()) as server,
        started(
            tmp_path, "--watch", "--json", "--fault=none", "--rate=30", f"--model-url={server.url}/v1", "--model=own"
        ) as demo,
    ):
        eventually(lambda: "before the first fault" in demo.said())
        demo.type("gremlins on")
        demo.type("tool_errors on")
        eventually(lambda: "detect" in demo.said())
        demo.type("tool_errors off")
        eventually(lambda: "fault off" in demo.said())
        demo.type("q")
        assert demo.process.wait() == 0
    assert "no fault called 'gremlins'" in demo.said()
    assert json.loads(demo.printed())["incidents"][0]["failure"] == "tool_errors"
    assert demo.left_nothing()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_however_it_is_stopped(tmp_path, how):
    with started(tmp_path) as demo:
        eventually(lambda: len(demo.children()) == 2)
        demo.process.send_signal(how)
        assert demo.process.wait() != 0
    eventually(demo.left_nothing)
    assert "Traceback" not in demo.said()


def test_a_model_server_that_is_down_fails_the_demo_with_the_reason(tmp_path):
    url = f"http://127.0.0.1:{free_port()}/v1"
    with started(tmp_path, "--model-url", url, "--model", "any", "--rate", "10") as demo:
        assert demo.process.wait() == 1
    assert "Connection error" in demo.said()
    assert demo.left_nothing()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fault", "tool_eror"], "Did you mean tool_errors?"),
        (["--rate", "0"], "from 0.01 to 100"),
        (["--model", "small"], "--model-url"),
        (["--model-url", "http://127.0.0.1:1/v1", "--fault", "cost_spike"], "needs the simulated provider"),
    ],
)
def test_wrong_options_are_refused_before_anything_starts(arguments, message):
    result = CliRunner().invoke(app, ["demo", *arguments], catch_exceptions=False)
    assert result.exit_code == 2
    assert message in " ".join(result.stderr.replace("│", " ").split())
