import json
import logging
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy.exc import OperationalError

from reknit.cli.logs import LogFormatter
from reknit.store.database import Database
from reknit.store.state import StateStore
from testkit.helpers import eventually
from testkit.postgres import Postgres
from testkit.serving import in_process
from testkit.telemetry import guarded_run, traces_request
from tests.operations.processes import logged, reknit, said, supervisor


def metrics(served):
    text = served.http.get("/metrics", headers=served.bearer("viewer")).raise_for_status().text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def test_metrics_count_what_happened_and_no_caller_can_add_a_series(tmp_path):
    with in_process(tmp_path) as served:

        def use(number):
            served.send(guarded_run(service=f"service-{number}"))
            served.export("logs", b"\xff")
            for path in (f"/api/v1/runs/{number}", f"/no/{number}"):
                served.http.get(path, headers=served.bearer("viewer"))
            return metrics(served)

        assert served.http.get("/metrics").status_code == 401
        assert served.http.get("/metrics", headers=served.bearer("agent")).status_code == 403
        _, early, *_, late = map(use, range(6))
    assert early.keys() == late.keys()
    assert late["reknit_intake_records_total traces"] == 18
    assert late["reknit_intake_refusals_total"] == late["reknit_http_responses_total /api/v1/runs/{id} 404"] == 6
    assert [late[f"reknit_{name}"] for name in ("leader", "database_up", "incidents_open")] == [1, 1, 0]
    assert (
        0 < late["reknit_store_used_bytes"] <= late["reknit_store_bytes"] < late["reknit_store_limit_bytes"] <= 10**10
    )


def test_readiness_follows_the_database_and_health_does_not(tmp_path, postgres):
    with Postgres(durable=False) as database:
        url = database.url.replace("postgres@", "postgres:a-long-password@")
        with supervisor(tmp_path, "--database-url", url) as served:
            assert served.http.get("/readyz").status_code == 200
            assert "answered, and it leads" in reknit("status", "--url", served.url).stdout
            database.crash()
            assert served.http.get("/readyz").json() == {"detail": "The database does not answer."}
            assert served.http.get("/healthz").status_code == 200
            down = metrics(served)
            assert down["reknit_database_up"] == 0 and "reknit_incidents_open" not in down
            assert "Traceback" in said(tmp_path, "failed, and will try again")["exception"]
            database.start()
            eventually(lambda: served.http.get("/readyz").status_code == 200)
    assert "a-long-password" not in (tmp_path / "log").read_text()


def test_sigterm_ends_readiness_first_then_releases_held_requests_and_loses_nothing(tmp_path):
    stored = []
    with supervisor(tmp_path, "--drain", "3") as served, ThreadPoolExecutor() as pool:

        def post(path, body):
            return served.http.post(f"/api/v1/{path}", json=body, headers=served.bearer("agent"))

        def send():
            with suppress(httpx2.TransportError):
                while served.export("traces", traces_request(run := guarded_run())).is_success:
                    stored.append(run[0].run_id)
                    time.sleep(0.02)

        pull = {"agent": "a", "service": "shop", "environment": "default"}
        revision = post("leases/pull", {**pull, "wait": False}).json()["revision"]
        held = [
            pool.submit(post, "leases/pull", {**pull, "agent": "b", "revision": revision}),
            pool.submit(post, "approvals?wait=30", {"id": "a" * 16, "service": "shop", "tool": "t", "explanation": ""}),
        ]
        sender = pool.submit(send)
        eventually(lambda: len(served.get("status")["agents"]) == 2 and served.get("approvals") and stored)
        served.process.terminate()
        eventually(lambda: "shutting down" in served.http.get("/readyz").text)
        served.send(last := guarded_run())
        assert [one.result().status_code for one in held] == [200, 200]
        sender.result()
        assert served.process.wait(120) == 0
    assert [line for line in logged(tmp_path) if line["level"] != "info" and line["logger"] != "reknit.page"] == []
    assert logged(tmp_path)[-1]["message"] == "The supervisor has stopped"
    with in_process(tmp_path / "data") as again:
        assert {run["id"] for run in again.get("runs", limit=1000)} >= {*stored, last[0].run_id}


def test_a_reload_takes_a_good_file_keeps_the_old_for_a_bad_one_and_says_what_needs_a_restart(tmp_path):
    file = tmp_path / "reknit.yaml"
    file.write_text("")
    with supervisor(tmp_path) as served:

        def reload():
            return reknit("reload", "--url", served.url)

        def console_as(host):
            return served.http.get("/sign-in", headers={"Host": host}).status_code

        assert console_as("reknit.example") == 400
        file.write_text("policy: {mode: live}\nconsole: {hosts: [reknit.example]}")
        served.process.send_signal(signal.SIGHUP)
        said(tmp_path, "A reload by SIGHUP changed policy, console")
        assert (served.get("status")["mode"], console_as("reknit.example")) == ("live", 200)

        file.write_text("policy:\n  mdoe: dry-run")
        refused = reload()
        assert refused.exit_code == 1 and "reknit.yaml:2: policy.mdoe: unknown key" in refused.stderr
        assert "mdoe" in served.get("status")["warnings"][0]
        assert metrics(served)["reknit_config_reload_ok"] == 0
        file.unlink()
        assert "No such file" in reload().stderr
        assert served.get("status")["mode"] == "live"

        file.write_text("signoz:\nconsole: {enabled: false, hosts: [reknit.example]}")
        assert reload().stdout == "Now in force: policy.\nNot in force until a restart: signoz, console.enabled.\n"
        status = served.get("status")
        assert (status["mode"], status["signoz"], len(status["warnings"])) == ("dry-run", None, 2)
        assert served.http.post("/api/v1/reload", headers=served.bearer("viewer")).status_code == 403
    with closing(Database(f"sqlite:///{tmp_path}/data/reknit.db")) as database:
        assert [action.detail for action in StateStore(database).actions()] == [
            "changed policy",
            "changed policy, console",
        ]


def test_a_reload_asked_of_one_replica_reaches_the_leader(tmp_path, postgres_url, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with in_process(tmp_path, url=postgres_url) as leader, in_process(tmp_path, url=postgres_url) as follower:
        assert [one.get("status")["replica"]["leading"] for one in (leader, follower)] == [True, False]
        (tmp_path / "reknit.yaml").write_text("policy: {mode: live}")
        assert reknit("reload", "--url", follower.url).exit_code == 0
        eventually(lambda: leader.get("status")["mode"] == "live")


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_reload_while_the_store_refuses_writes_is_whole_or_nothing(kind, tmp_path, monkeypatch, request):
    def full(*_):
        raise OperationalError("", None, Exception("the disk is full"))  # simulated

    monkeypatch.chdir(tmp_path)
    with in_process(tmp_path, url=request.getfixturevalue("postgres_url") if kind == "postgres" else None) as served:
        (tmp_path / "reknit.yaml").write_text("policy: {mode: live}")
        with monkeypatch.context() as patch:
            patch.setattr(StateStore, "commit", full)
            answer = served.http.post("/api/v1/reload", headers=served.bearer("operator"))
        # Other replicas could not be told. One supervisor may need the new file to get out of its trouble.
        expected = (503, "dry-run") if kind == "postgres" else (200, "live")
        assert (answer.status_code, served.get("status")["mode"]) == expected
        eventually(lambda: served.services.supervisor.leading)


def test_no_secret_that_an_error_quotes_reaches_the_log_and_no_text_forges_a_line(monkeypatch):
    monkeypatch.setenv("SIGNOZ_API_KEY", "key-of-signoz")
    secrets = ["key-of-signoz", "a-chosen-token", "rk_agent_" + "x" * 43, "postgresql://ada:pw@db"]
    try:
        raise ValueError(*secrets)
    except ValueError:
        record = logging.LogRecord("reknit", logging.ERROR, "", 1, "one\ntwo\x1b %s", (secrets,), sys.exc_info())
    for style in ("text", "json"):
        log = LogFormatter(style)
        log.hide(lambda: ["a-chosen-token"])
        line = log.format(record)
        assert line.count("***") == 8 and "\x1b" not in line and "\ntwo" not in line
    assert "\n" not in line and json.loads(line)["exception"].startswith("Traceback")


LATER_HANDLER = """
import logging, sys
from reknit.cli.logs import LogFormatter
LogFormatter("text").install()
logging.getLogger("reknit").addHandler(logging.StreamHandler(sys.stdout))
logging.getLogger("reknit.page").warning("It raised %r", ValueError("key-of-the-shop"))
"""


def test_the_copy_of_the_log_that_goes_to_signoz_is_as_free_of_secrets(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "key-of-the-shop")
    ended = subprocess.run([sys.executable, "-c", LATER_HANDLER], capture_output=True, text=True, check=True)
    assert ended.stdout == "It raised ValueError('***')\n"
    assert ended.stderr.count("It raised") == 1
