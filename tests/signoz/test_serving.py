"""A supervisor whose evidence is SigNoz."""

import json
import logging
from pathlib import Path

import pytest
from typer.testing import CliRunner

from reknit.cli import app
from reknit.config.model import Config
from reknit.demo.harness.processes import Sandbox
from reknit.measures import own_telemetry
from reknit.protocol import names
from reknit.server.runtime import signoz as signoz_reporter
from reknit.server.runtime.assembly import ServeError
from reknit.supervisor.outbox import outage
from testkit.helpers import eventually
from testkit.serving import in_process
from testkit.signoz import openapi
from testkit.signoz.stand_in import VIEWER_KEY, stand_in
from testkit.telemetry import guarded_run


def config(signoz, **more):
    return Config.model_validate({"signoz": {"otlp": signoz.url, "poll": "0.1s", **more}})


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_supervisor_sends_a_heartbeat_logs_and_metrics(monkeypatch, tmp_path, caplog, protocol):
    caplog.set_level(logging.INFO, "reknit")
    monkeypatch.setenv("SIGNOZ_API_KEY", VIEWER_KEY)
    with stand_in(with_grpc=True) as signoz:
        otlp = signoz.grpc if protocol == "grpc" else signoz.url
        with in_process(tmp_path, config(signoz, url=signoz.url, otlp=otlp, otlp_protocol=protocol)):
            assert own_telemetry.OPEN_INCIDENTS in {row["metric"] for row in eventually(lambda: signoz.rows("metrics"))}
        assert signoz.rows("traces")[0]["name"] == own_telemetry.HEARTBEAT
        assert "reading SigNoz" in signoz.rows("logs")[0]["body"]


def test_telemetry_is_not_copied(signoz, tmp_path):
    with in_process(tmp_path, config(signoz)) as served:
        served.send(guarded_run())
        assert served.services.embedded.runs(limit=1) == []
        assert "OTEL_EXPORTER_OTLP_ENDPOINT" in served.get("status")["problems"][0]


@pytest.mark.parametrize(
    ("settings", "advice"),
    [({"otlp": None}, "signoz.otlp"), ({"api_key_env": "ANOTHER_KEY"}, "Set ANOTHER_KEY")],
)
def test_it_does_not_start_without_a_key_or_a_collector(signoz, tmp_path, settings, advice):
    with pytest.raises(ServeError, match=advice), in_process(tmp_path, config(signoz, **settings)):
        pass


def test_it_does_not_start_with_a_mode_that_signoz_cannot_be_asked_about(signoz, tmp_path):
    settings = Config.model_validate({"signoz": {"otlp": signoz.url}, "failures": {"mine": {"bad": {"a b": 1}}}})
    with pytest.raises(ServeError, match="cannot filter on the attribute 'a b'"), in_process(tmp_path, settings):
        pass


def test_an_outage_gives_one_page_and_the_loop_resumes_by_itself(signoz, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(outage, "_PAGE_AFTER", 0.3)
    monkeypatch.setattr(outage, "_RESOLVE_AFTER", 0.3)
    monkeypatch.setattr(signoz_reporter, "BEAT", 0.2)
    signoz.down = True
    with in_process(tmp_path, config(signoz)) as served:
        eventually(lambda: "PAGE" in caplog.text)
        status = served.get("status")
        assert (status["ready"], len(status["problems"])) == (False, 1)
        assert served.http.get("/api/v1/runs", headers=served.bearer("viewer")).status_code == 503
        signoz.down = False
        eventually(lambda: "RESOLVE" in caplog.text)
        assert served.get("runs") == []
    assert caplog.text.count("PAGE") == 1


def test_a_refused_key_is_in_no_reply_and_no_log(signoz, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("SIGNOZ_API_KEY", "revoked-key-4411")  # the stand-in repeats it in its refusal
    with in_process(tmp_path, config(signoz)) as served:
        replies = [served.http.get(f"/api/v1/{path}", headers=served.bearer("viewer")) for path in ("status", "runs")]
    assert all("Check the API key" in reply.text for reply in replies)
    assert "revoked-key" not in caplog.text + "".join(reply.text for reply in replies) + str(signoz.rows("logs"))


def test_a_real_agents_fault_is_cured_and_proved_from_signoz(monkeypatch):
    with stand_in(delay=1.0, with_grpc=True) as signoz:
        settings = {
            "policy": {"mode": "live"},
            "failures": {"tool_errors": {"cures": ["break_circuit"]}},
            "signoz": {"url": signoz.url, "otlp": signoz.url, "public_url": "https://signoz.example"},
        }
        with Sandbox(settings, {"SIGNOZ_API_KEY": VIEWER_KEY}) as sandbox:
            sandbox.start_supervisor()
            (sandbox.folder / "broken").touch()
            variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": signoz.grpc, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
            variables["PYTHONPATH"] = str(Path(__file__).resolve().parents[2])
            sandbox.start_agent("agent", ["tests.end_to_end.agent"], variables)

            def judged():
                sandbox.check()
                return next((one for one in sandbox.api.get("/api/v1/incidents") if one["verdict"]), None)

            incident = eventually(judged, seconds=180)
            assert (incident["target"], incident["verdict"]) == ("search", "healed")
            assert incident["trace_url"] == f"https://signoz.example/trace/{incident['trace_id']}"
            (heal,) = eventually(lambda: [row for row in signoz.rows("traces") if row["name"] == names.HEAL_SPAN])
            assert (heal["trace_id"], len(heal["links"]) > 1) == (incident["trace_id"], True)
            assert sandbox.api.get(f"/api/v1/runs/{incident['run_ids'][0]}")["logs"]

            eventually(lambda: sandbox.api.get("/api/v1/status")["ready"])
            monkeypatch.setenv("REKNIT_VIEWER_TOKEN", sandbox.tokens["viewer"])
            shown = CliRunner().invoke(app, ["status", "--check", "--url", sandbox.url])
            assert (shown.exit_code, "SigNoz v0.138.0" in shown.output) == (0, True)
            assert VIEWER_KEY not in json.dumps(sandbox.api.get("/api/v1/status")) + shown.output
        openapi.check_all(signoz.requests)
