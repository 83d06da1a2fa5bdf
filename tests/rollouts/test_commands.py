"""`reknit rollouts` and the API, with a real guard and a real server."""

import getpass
import json
import re
from pathlib import Path

import yaml
from typer.testing import CliRunner

from reknit import Guard
from reknit.cli import app
from testkit.helpers import eventually
from testkit.telemetry import guarded_run

START = ("rollouts", "start", "--service", "support")


def reknit(*arguments, code=0):
    result = CliRunner().invoke(app, arguments, env={"COLUMNS": "300"})
    assert result.exit_code == code, result.output
    return result.output


def test_a_knob_is_proved_and_says_which_line_to_change(service):
    assert "Would try knob max_docs → 5" in reknit(*START, "--knob", "max_docs=5", "--dry-run")
    assert reknit("rollouts", "--json").strip() == "[]"
    started = reknit(*START, "--knob", " max_docs = 5.0", "--margin", "0.3")
    assert "10% of sessions" in started and "that takes about" in started and "not graded" in started
    (listed,) = json.loads(reknit("rollouts", "--json"))
    assert (listed["service"], listed["state"], listed["verdict"]) == ("support", "running", None)
    reknit("rollouts", "wait", listed["id"], "--timeout", "0.01s", code=6)

    service.until(listed["id"], lambda rollout: rollout["verdict"])
    shown = reknit("rollouts", "wait", listed["id"])
    assert re.search(r'At conftest.py:\d+, write reknit.knob\("max_docs", 5\)', shown)
    assert "proved, holding" in reknit("rollouts") and "95% interval" in reknit("rollouts", listed["id"])
    assert "30 d left" in reknit("rollouts", "extend", listed["id"])
    viewer = service.served.bearer("viewer")
    told = service.served.http.post("/api/v1/tools/rollouts", json={"id": listed["id"]}, headers=viewer).json()
    assert "serving users: 100% against 100%" in told["text"]

    assert reknit("rollouts", "stop", listed["id"]) == reknit("rollouts", "stop", listed["id"])
    actions = [(one["action"], one["by"]) for one in service.served.get("cures")["actions"]]
    assert actions == [(f"{verb}-rollout", getpass.getuser()) for verb in ("stop", "extend", "start")]


def test_a_harmful_change_fails_the_pipeline(service):
    started = json.loads(reknit(*START, "--knob", "max_docs=100", "--json"))
    service.until(started["id"], lambda rollout: rollout["verdict"])
    assert json.loads(reknit("rollouts", "wait", json.dumps(started["id"]), "--json", code=3))["verdict"] == "harmful"


def test_mistakes_are_refused_with_the_near_miss_and_start_nothing(service):
    unguarded = guarded_run(service="plain")
    for span in unguarded:
        span.attributes.pop("reknit.run.id")
    service.served.send(unguarded)
    eventually(lambda: len(service.served.services.supervisor._loop.monitors) == 2)
    for words, *arguments in [
        ("did you mean 'support'", "--service", "suport", "--knob", "max_docs=5"),
        ("plain has no guard", "--service", "plain", "--model", "gpt-4o=gpt-4o-mini"),
        ("no environment 'prod'", "--environment", "prod", "--knob", "max_docs=5"),
        ("never shown the model 'gpt-4o'", "--model", "gpt-4o=gpt-4o-mini"),
        ("did you mean 'answer'", "--prompt", "anwser=v2"),
        ("no version 'V2' of the prompt answer, so deploy that first", "--prompt", "answer=V2"),
        ("did you mean 'v2'", "--prompt", "answer=V2"),
        ("is v1 already", "--prompt", "answer=v1"),
        ("did you mean 'max_docs'", "--knob", "maxdocs=5"),
        *(("takes a whole number", "--knob", f"max_docs={value}") for value in ("five", "2.5", "true", "NaN", "")),
        ("did you mean 'cost'", "--prompt", "answer=v2", "--goal", "costs"),
        ("Write 5 points as 0.05", "--prompt", "answer=v2", "--margin", "5"),
        ("not a duration", "--prompt", "answer=v2", "--for", "7"),
    ]:
        assert words in reknit(*START, *arguments, code=1)
    assert "exactly one" in reknit(*START, "--knob", "a=1", "--knob", "b=2", code=2)
    assert "OLD=NEW" in reknit(*START, "--model", "gpt-4o-mini", code=2)
    for command in ((), ("stop",), ("wait",), ("extend",)):
        assert "no rollout 'nope'" in reknit("rollouts", *command, "nope", code=1)
    assert "it is empty" in reknit("rollouts", "wait", "", code=2)
    for value, words in [(2.10, "in quotes"), (" ", "give the new release"), ("2.0\n", "stray space")]:
        body = {"service": "support", "change": {"kind": "release", "value": value}}
        reply = service.served.http.post("/api/v1/rollouts", json=body, headers=service.served.bearer("operator"))
        assert reply.status_code == 422 and words in reply.text
    body = {"service": "support", "change": {"kind": "prompt", "name": "answer", "value": "v2"}}
    for role in ("viewer", "agent"):
        for path in ("/api/v1/rollouts", "/api/v1/rollouts/any/stop"):
            assert service.served.http.post(path, json=body, headers=service.served.bearer(role)).status_code == 403
    assert service.served.get("rollouts") == []


def test_a_guard_that_only_observes_is_refused(service, monkeypatch):
    monkeypatch.setenv("REKNIT_MODE", "observe")
    with Guard(service="shy") as guard, guard.run("answer"):
        guard.flush()
    monitors = service.served.services.supervisor._loop.monitors
    eventually(lambda: sum(bool(monitor.presence.heard_at) for monitor in list(monitors.values())) == 2)
    assert "only observes" in reknit("rollouts", "start", "--service", "shy", "--model", "a=b", code=1)


def test_the_argo_template_polls_one_comparison_to_its_verdict(service):
    template = yaml.safe_load((Path(__file__).parents[2] / "deploy/argo/analysis-template.yaml").read_text())["spec"]
    arguments = {one["name"]: one.get("value") for one in template["args"]}
    arguments |= {"service": "support", "release": "2.0", "url": service.served.url}
    arguments["token"] = service.served.tokens["operator"]

    def filled(text):
        return re.sub(r"\{\{args\.(\w+)\}\}", lambda found: arguments[found[1]], text)

    def measure():
        web = template["metrics"][0]["provider"]["web"]
        headers = {one["key"]: filled(one["value"]) for one in web["headers"]}
        reply = service.served.http.request(
            web["method"], filled(web["url"]), content=filled(web["body"]), headers=headers
        )
        return reply.raise_for_status().json()

    first = measure()
    assert (measure()["id"], first["verdict"], first["by"]) == (first["id"], None, "argo-rollouts")
    reknit("rollouts", "stop", first["id"])
    assert (measure()["id"], measure()["verdict"]) == (first["id"], "inconclusive")
