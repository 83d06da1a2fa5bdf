"""Agents with no Reknit in them are cured through the gateway, and a real supervisor judges the cure."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from reknit.config.model import Config
from reknit.gateway.services import connect_to_supervisor
from testkit.gateway.serving import TOKEN
from testkit.helpers import eventually, missing
from testkit.serving import in_process
from tests.gateway import agents

NODE = Path(__file__).parent / "node"
CURES = {
    "model_errors": {"cures": [{"switch_model": {"models": {"gpt-4o": "gpt-4.1"}}}]},
    "tool_errors": {"cures": ["break_circuit"]},
}


@pytest.fixture
def supervised(start, tmp_path, monkeypatch):
    with in_process(tmp_path, Config.model_validate({"policy": {"mode": "live"}, "failures": CURES})) as supervisor:
        monkeypatch.setenv("REKNIT_URL", supervisor.url)
        gateway = start({"connect": connect_to_supervisor})
        yield gateway, supervisor
        gateway.loop.wait(gateway.proxy.services.close())


def judged(supervisor, failure, make_runs):
    def verdict():
        make_runs()
        return next((one for one in supervisor.get("incidents") if one["failure"] == failure and one["verdict"]), None)

    return eventually(verdict, 180)


@contextmanager
def node_agent(sdk, gateway):
    if not (shutil.which("node") and (NODE / "node_modules").is_dir()):
        missing("needs Node, and `npm install` in tests/gateway/node")
    variables = {"PATH": os.environ["PATH"], "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    variables |= {"OPENAI_BASE_URL": f"{gateway.url}/support/main", "OPENAI_API_KEY": TOKEN}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["node", NODE / "agent.mjs", sdk], env=variables, **pipes) as agent:

        def serve(users):
            print(users, file=agent.stdin, flush=True)
            return int(agent.stdout.readline())

        try:
            yield serve
        finally:
            agent.kill()


@pytest.mark.parametrize("sdk", ["vercel", "agents"])
def test_a_javascript_agent_is_healed(supervised, sdk):
    gateway, supervisor = supervised
    with node_agent(sdk, gateway) as serve:
        assert serve(40) == 40
        runs = eventually(lambda: len(found := supervisor.get("runs", limit=100)) == 40 and found)
        eventually(lambda: {(run["model_calls"], run["tool_calls"]) for run in supervisor.get("runs")} == {(2, 1)})
        assert len({run["session"] for run in runs}) == 40
        gateway.provider.failing = {"gpt-4o"}
        incident = judged(supervisor, "model_errors", lambda: serve(10))
    assert incident["verdict"] == "healed"
    assert incident["treatments"][0]["judgement"]["design"] == "holdout"


def test_a_withdrawn_tool_is_judged_as_an_open_circuit_is(supervised):
    gateway, supervisor = supervised
    for _ in range(40):
        agents.gemini(gateway, False)
    incident = judged(supervisor, "tool_errors", lambda: agents.gemini(gateway, False, "Error: the index is down"))
    assert incident["verdict"] == "contained"


def test_a_new_system_prompt_is_named_in_the_diagnosis(supervised):
    gateway, supervisor = supervised
    for _ in range(20):
        agents.chat(gateway, False, system="Search in plain words.")

    def diagnosed():
        agents.chat(gateway, False, "Error: HTTP 400, no such syntax", system="Search in SQL.")
        return next((one["diagnosis"] for one in supervisor.get("incidents") if one["diagnosis"]["cause"]), None)

    diagnosis = eventually(diagnosed)
    assert diagnosis["what"].startswith("search returns an error as its result (HTTP 400)")
    assert diagnosis["why"].startswith('It began when the system prompt of "conversation" changed')
