"""`reknit cures`, against a real server."""

import getpass
import json
import time

import pytest
from typer.testing import CliRunner

from reknit.cli import app
from reknit.protocol import names
from reknit.protocol.records import Span
from testkit.helpers import eventually
from testkit.serving import in_process


def failing_call(number):
    own = f"{number:016x}"
    stamps = {names.KIND: names.TOOL_CALL, names.TOOL: "search", names.RUN_ID: own}
    times = {"start": time.time(), "duration": 0.01}
    return Span(service="support", trace_id=own * 2, span_id=own, name="call", error=True, attributes=stamps, **times)


@pytest.fixture
def served(tmp_path, monkeypatch):
    with in_process(tmp_path) as served:
        monkeypatch.setenv("REKNIT_URL", served.url)
        served.send([failing_call(number) for number in range(1, 30)])
        eventually(lambda: served.get("incidents"))
        yield served


def reknit(*arguments, code=0):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == code, result.output
    return result.output


def leases(served):
    pull = {"agent": "a", "service": "support", "environment": "default", "wait": False}
    reply = served.http.post("/api/v1/leases/pull", json=pull, headers=served.bearer("agent"))
    return reply.json()["leases"]


def test_an_operator_steers_a_cure_from_proposal_to_revert(served):
    incident = served.get("incidents")[0]["id"]
    assert incident in reknit("cures")
    assert "Applied break_circuit" in reknit("cures", "approve", incident)
    (before,) = leases(served)
    reknit("cures", "extend", incident, "--by", "2h")
    assert leases(served)[0]["seconds_left"] > before["seconds_left"] + 7000
    assert before["id"] in reknit("cures")
    reknit("cures", "revert", before["id"])
    assert leases(served) == []

    reknit("cures", "apply", "set_knob: {values: {k: 5}}", "--service", "support", "--failure", "tool_errors")
    assert leases(served)[0]["params"] == {"values": {"k": 5}}
    reknit("cures", "pause")
    reknit("cures", "silence", "cost_spike", "--for", "5m")
    listed = json.loads(reknit("cures", "--json"))
    assert (listed["paused_by"], listed["silences"][0]["failure"]) == (getpass.getuser(), "cost_spike")
    assert [one["action"] for one in listed["actions"]] == ["silence", "pause", "apply", "revert", "extend", "approve"]
    assert f"Applied by {getpass.getuser()}" in reknit("incidents", incident, "--markdown")
    spans = f"incidents/{incident}/spans"
    eventually(lambda: sum(span["name"] == names.HEAL_SPAN for span in served.get(spans)) == 2)


def test_mistakes_are_named_and_change_nothing(served):
    place = ("--service", "support", "--failure", "tool_errors")
    assert "there is support" in reknit("cures", "apply", "break_circuit", "--service", "x", *place[2:], code=1)
    assert "values" in reknit("cures", "apply", "set_knob: {}", *place, code=1)
    assert "not a duration" in reknit("cures", "silence", "cost_spike", "--for", "5", code=1)
    assert "no open incident" in reknit("cures", "revert", "nope", code=1)
    assert "No channel is configured" in reknit("cures", "test-page", code=1)
    body = rb'{"failure": "cost_spike", "service": "caf\udce9", "lasting": "1h"}'
    headers = {**served.bearer("operator"), "Content-Type": "application/json"}
    assert served.http.post("/api/v1/silences", content=body, headers=headers).status_code == 422
    assert served.http.post("/api/v1/pause", headers=served.bearer("viewer")).status_code == 403
    assert [one["action"] for one in served.get("cures")["actions"]] == ["test-page"]
