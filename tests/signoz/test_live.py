"""Against a real SigNoz, given by SIGNOZ_URL, SIGNOZ_API_KEY (an admin's) and SIGNOZ_OTLP_HTTP.

The evidence contract runs against it too. With SIGNOZ_RECORD=1, the replies replace those in recorded/.
"""

import json
import os
import secrets
import subprocess
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from reknit.config.model import Config
from reknit.config.signoz import SigNoz
from reknit.evidence.signoz.client import Client
from reknit.evidence.signoz.health import check_access
from reknit.provision.dashboards import dashboards
from reknit.provision.rules import rules
from testkit.helpers import eventually
from testkit.signoz.sources import IS_LIVE, LIVE, live, simulated
from tests.signoz import awkward, scenario
from tests.signoz.awkward import configure, reknit

pytestmark = [pytest.mark.live, pytest.mark.skipif(not IS_LIVE, reason="set SIGNOZ_URL, _API_KEY and _OTLP_HTTP")]

TERRAFORM = os.environ.get("SIGNOZ_TERRAFORM")  # the command, with the provider installed


def keep(name, document):
    if os.environ.get("SIGNOZ_RECORD"):
        (scenario.RECORDED / name).write_text(json.dumps(document, separators=(",", ":")) + "\n")


@pytest.fixture
def client():
    with closing(Client(LIVE["url"], LIVE["api_key"], 120)) as client:
        yield client


@pytest.fixture
def name(client, monkeypatch):
    """For what a test makes there, all of which is deleted afterwards."""
    name = f"test-{secrets.token_hex(3)}"
    monkeypatch.setenv("SIGNOZ_URL", LIVE["url"])
    monkeypatch.setenv("SIGNOZ_API_KEY", LIVE["api_key"])
    monkeypatch.setenv("REKNIT_WEBHOOK_TOKEN", "live-token")
    yield name
    for path in ("/api/v2/rules", "/api/v2/dashboards", "/api/v1/channels"):
        listed = client.call("GET", path, limit=200)
        for one in listed["dashboards"] if "dashboards" in path else listed:
            if one.get("alert", one.get("name")).startswith(name):
                client.call("DELETE", f"{path}/{one['id']}")


@pytest.fixture
def hook():
    """A receiver on loopback, so these need a SigNoz on this machine."""
    heard = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(
                (self.headers["Authorization"], json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", heard
        server.shutdown()


def applied(*options):
    result = reknit("apply", "--json", *options)
    assert result.exit_code == 0, result.output
    return [one["action"] for one in json.loads(result.stdout)["changes"]]


def test_the_key_and_the_version_are_read(client):
    access = check_access(client, LIVE["url"])
    assert (access.problems, access.roles) == ([], ("signoz-admin",))


def test_the_stand_in_answers_as_the_real_server_does():
    with live() as real, simulated(now=real.now()) as ours:
        run = scenario.send(real)
        real.transport.exchanges.clear()
        answers = scenario.ask(real, run)
        keep("queries.json", {"now": real.now(), "exchanges": real.transport.exchanges})
        assert scenario.ask(ours, scenario.send(ours)) == answers


def test_every_rule_and_panel_gives_what_the_stand_in_gives():
    config = Config.model_validate(awkward.CONFIG)
    asked = [panel for one in dashboards(config, SigNoz(), "x") for panel in awkward.panel_queries(one)]
    for rule in rules(config, SigNoz(), "x"):
        asked.append((rule["alert"], rule["condition"]["compositeQuery"]["queries"], "time_series"))
    with live() as real, simulated(now=real.now()) as ours:
        scenario.send(real)
        scenario.send(ours)
        for title, queries, kind in asked:
            found = [awkward.evaluate(one.client, queries, one.now(), one.now() + 60, kind) for one in (real, ours)]
            assert found[0] == found[1], title


def test_apply_is_accepted_and_idempotent(name, hook, tmp_path):
    configure(tmp_path, name=name, supervisor_url=hook[0])
    assert set(applied()) == {"create"}
    assert set(applied()) == {"keep"}
    configure(tmp_path, {"failures": {"model_errors": {"limit": 0.125}}}, name=name, supervisor_url=f"{hook[0]}/moved")
    assert set(applied()) == {"keep", "update", "delete"}
    assert set(applied()) == {"keep"}


@pytest.mark.skipif(not TERRAFORM, reason="set SIGNOZ_TERRAFORM")
def test_the_terraform_makes_the_same_rules_and_then_plans_nothing(name, hook, client, tmp_path):
    def terraform(*arguments):
        variables = os.environ | {"SIGNOZ_ENDPOINT": LIVE["url"], "SIGNOZ_ACCESS_TOKEN": LIVE["api_key"]}
        done = subprocess.run([TERRAFORM, *arguments, "-no-color"], env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:3000]

    def filters(rule):
        return [one["spec"].get("filter") for one in rule["condition"]["compositeQuery"]["queries"]]

    configure(tmp_path, name=name, supervisor_url=hook[0])
    applied("--only", "channel")
    reknit("export", "--format", "terraform", "--out", tmp_path)
    terraform("fmt", "-check")
    terraform("apply", "-auto-approve", "-parallelism=1")
    terraform("plan", "-detailed-exitcode")
    made = {one["alert"]: filters(one) for one in client.call("GET", "/api/v2/rules") if one["alert"].startswith(name)}
    assert made == {one["alert"]: filters(one) for one in rules(scenario.CONFIG, SigNoz(name=name), name)}
    terraform("destroy", "-auto-approve", "-parallelism=1")


@pytest.mark.timeout(1500)
@pytest.mark.skipif(not os.environ.get("SIGNOZ_WAIT_FOR_ALERTS"), reason="it takes minutes: set SIGNOZ_WAIT_FOR_ALERTS")
def test_the_rules_fire_and_resolve(name, hook, client, tmp_path):
    def delivery(alert, status="firing"):
        named = (body for _, body in heard if alert in body["alerts"][0]["labels"]["alertname"])
        return next((body for body in named if body["status"] == status), None)

    url, heard = hook
    configure(tmp_path, name=name, supervisor_url=url)
    applied()
    with live() as source:
        source.send(awkward.traffic(time.time() - 150))
    firing = eventually(lambda: delivery(f"{name}-tool_errors-for"), 400)
    labels = firing["alerts"][0]["labels"]
    assert (labels["service.name"], labels["gen_ai.tool.name"]) == (awkward.SERVICE, awkward.TOOL)
    eventually(lambda: delivery(f"{name}-supervisor_quiet"), 400)
    rule = next(one for one in rules(scenario.CONFIG, SigNoz(name=name), name) if "tool_errors-for" in one["alert"])
    client.call("POST", "/api/v2/rules/test", rule)
    test = eventually(lambda: delivery("_TEST_ALERT"), 120)
    resolved = eventually(lambda: delivery(f"{name}-tool_errors-for", "resolved"), 900)
    assert {token for token, _ in heard} == {"Bearer live-token"}
    keep("webhooks.json", {"test": test, "firing": firing, "resolved": resolved})
