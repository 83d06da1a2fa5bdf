"""A guard is offered only the cures that it lists, by a lone supervisor or by any replica."""

import time
from contextlib import ExitStack

import pytest
from typer.testing import CliRunner

from reknit.cli import app
from reknit.config.model import Config
from testkit.helpers import eventually
from testkit.serving import in_process
from testkit.telemetry import guarded_run

CONFIG = Config.model_validate({"failures": {"run_failures": {"cures": ["roll_back_prompt", "page"]}}})


@pytest.fixture(params=["alone", "replicas"])
def pair(request, tmp_path):
    """The leader, and the supervisor that the agents pull from."""
    with ExitStack() as stack:
        if request.param == "alone":
            yield [stack.enter_context(in_process(tmp_path, CONFIG))] * 2
        else:
            url = request.getfixturevalue("postgres_url")
            yield [stack.enter_context(in_process(tmp_path, CONFIG, url)) for _ in range(2)]


def pull(served, agent, **more):
    body = {"agent": agent, "service": "shop", "environment": "default", "wait": False, **more}
    reply = served.http.post("/api/v1/leases/pull", json=body, headers=served.bearer("agent"))
    return [lease["cure"] for lease in reply.raise_for_status().json()["leases"]]


def break_circuit(leader):
    """Gives the lease's id, once the leader has read the runs that name the tool."""
    leader.send([span for _ in range(5) for span in guarded_run(start=time.time() - 1)])
    body = {"cure": "break_circuit", "service": "shop", "failure": "tool_errors", "target": "search"}

    def applied():
        return leader.http.post("/api/v1/cures", json=body, headers=leader.bearer("operator")).json().get("treatments")

    return eventually(applied)[0]["id"]


def test_a_guard_is_not_offered_a_cure_that_it_lacks_and_status_names_it(pair, monkeypatch):
    leader, other = pair
    break_circuit(leader)
    assert pull(other, "released") == ["break_circuit"]
    assert pull(other, "new", cures=["break_circuit", "roll_back_prompt", "a_later_cure"]) == ["break_circuit"]
    assert pull(other, "old", cures=["set_knob"], version="1.4") == []
    assert pull(other, "elsewhere", cures=["roll_back_prompt"], service="blog") == []

    eventually(lambda: len(leader.get("status")["agents"]) == 4)
    for served in pair:
        (warning,) = (text for text in served.get("status")["warnings"] if "cannot apply" in text)
        assert warning.startswith("1 agent of shop at version 1.4 cannot apply break_circuit or roll_back_prompt,")
    monkeypatch.setenv("REKNIT_URL", leader.url)
    assert warning in " ".join(CliRunner().invoke(app, ["status"]).output.split())


def test_its_runs_do_not_count_under_such_a_lease_even_if_it_claims_to_hold_it(pair):
    leader, other = pair
    lease = break_circuit(leader)
    for agent, cures in (("old", ["set_knob"]), ("new", ["break_circuit"])):
        pull(other, agent, cures=cures, applied=[lease], starts=[{"run_id": agent, "holdouts": {lease: 0.0}}])

    assert [one.start.run_id for one in leader.services.state_store.starts_after(-1)] == ["new"]
    eventually(lambda: len(leader.get("status")["agents"]) == 2)
    assert {agent["id"]: agent["applied"] for agent in leader.get("status")["agents"]} == {"old": [], "new": [lease]}
