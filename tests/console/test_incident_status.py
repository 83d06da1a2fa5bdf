"""No page gives better news than the records do."""

import re
import time
from dataclasses import replace

from typer.testing import CliRunner

from reknit.cli import app
from reknit.config.model import Config
from reknit.evidence.protocol import EvidenceError, Point
from reknit.server.api import faults, reports, status
from reknit.server.console import chart, recent
from reknit.store.incidents import Judgement, Side, Stage
from testkit.serving import in_process
from tests.console.test_pages import CURED, INCIDENT, LEASE, runs, series, store

ENDED = replace(LEASE, ended_at=CURED + 60, ended_because="ran out")
IMPROVED = replace(LEASE, id="other", judgement=Judgement(design="holdout", verdict="improved"))
NO_HOLDOUT = replace(LEASE, holdout=0, judgement=Judgement(design="before_after", verdict="healed"))
STAGES = tuple(Stage(name=name, at=CURED, summary="") for name in ("heal", "verify"))


def part(pattern, page):
    return re.search(pattern, page, re.DOTALL)[1]


def down(*arguments, **options):
    raise EvidenceError("SigNoz does not answer")


def in_the_terminal(url, *arguments):
    command = ["incidents", *arguments, "--url", url]
    return (
        CliRunner()
        .invoke(app, command, env={"FORCE_COLOR": "1", "NO_COLOR": None, "TERM": "xterm", "COLUMNS": "200"})
        .stdout
    )


def test_the_console_and_the_command_show_a_success_only_while_it_holds(served, sign_in):
    http = sign_in()
    colours = {"good": "\x1b[32m", "warn": "\x1b[33m", "bad": "\x1b[31m"}
    for changes, tone, badge, headline in [
        ({}, "good", "Healed", "in hand"),
        ({"treatments": (NO_HOLDOUT,)}, "good", "Healed, no holdout", "in hand"),
        ({"state": "probation", "recovered_at": CURED + 50, "treatments": (ENDED,)}, "good", "Healed", "in hand"),
        ({"state": "probation", "treatments": (ENDED,)}, "warn", "Recovery not measured", "1 open incident"),
        (
            {"state": "probation", "verdict": "inconclusive", "treatments": (ENDED,)},
            "warn",
            "Recovery not measured",
            "needs you",
        ),
        ({"state": "escalated", "treatments": (ENDED,)}, "bad", "Escalated", "needs you"),
        ({"treatments": (IMPROVED, ENDED)}, "warn", "Cure not proved", "needs you"),
        ({"verdict": "improved", "treatments": (IMPROVED,)}, "warn", "Improved", "needs you"),
        (
            {"state": "closed", "closed_at": CURED + 700, "treatments": (ENDED,)},
            "warn",
            "Recovery not measured",
            "first agent",
        ),
    ]:
        store(served, replace(INCIDENT, stages=STAGES, **changes))
        page = http.get("/incidents/abc123").text
        for text in (page, http.get("/incidents").text):
            assert re.search(r'class="badge (\w+)">.*?</svg>(.*?)<', text).groups() == (tone, badge), changes
        for text in (in_the_terminal(served.url), in_the_terminal(served.url, "abc123")):
            assert f"{colours[tone]}{badge}\x1b[0m" in text, changes
            assert (colours["good"] in text) == (tone == "good"), changes
        assert ("<strong>Healed." in page) == (tone == "good"), changes
        assert ("#i-good" in part(r'id="stages"(.*?)</ol>', page)) == (tone == "good"), changes
        assert ("no holdout" in part(r'id="story"(.*?)</dl>', page)) == ("no holdout" in badge), changes
        assert part(r"<h1>(.*?)</h1>", http.get("/").text).strip().endswith(headline), changes


def test_an_outage_is_neither_an_empty_start_nor_a_quiet_night(served, sign_in, monkeypatch):
    http = sign_in()
    monkeypatch.setattr(served.services.evidence, "signals", down)
    assert "cannot see its evidence" in part(r"<h1>(.*?)</h1>", http.get("/").text)
    monkeypatch.undo()
    served.send(runs(1, start=time.time()))
    monkeypatch.setattr(type(served.services.supervisor), "evidence_error", "SigNoz does not answer")
    assert "No incident" not in http.get("/").text
    store(served, INCIDENT)
    for path in ("/incidents", "/incidents/abc123"):
        assert "cannot see its evidence" in http.get(path).text


def test_an_outside_source_is_not_asked_at_every_update(served, sign_in, monkeypatch):
    served.send([*runs(1, start=time.time()), *runs(1, service="other", start=time.time())])
    store(served, INCIDENT)
    http, evidence, asked = sign_in(), served.services.evidence, []

    def counting(name, real):
        return lambda *arguments, **options: asked.append(name) or real(*arguments, **options)

    def queries():
        asked.clear()
        for path in ("/", "/incidents/abc123", "/runs", "/costs"):
            http.get(path).raise_for_status()
        return set(asked)

    with monkeypatch.context() as patch:
        for name in ("series", "spend"):
            patch.setattr(evidence, name, counting(name, getattr(evidence, name)))
        patch.setattr(reports, "search_runs", counting("runs", reports.search_runs))
        patch.setattr(served.services, "embedded", None)
        patch.setattr(recent, "KEPT_SECONDS", 3600)
        assert queries() == {"series", "spend", "runs"}
        assert queries() == set()
        patch.setattr(recent, "KEPT_SECONDS", 0)
        assert queries() == {"series", "spend", "runs"}


def test_the_report_opens(served, sign_in):
    store(served, INCIDENT)
    assert sign_in().get("/incidents/abc123/report").text == served.get("incidents/abc123/report")["markdown"]


def test_a_silence_has_no_share_of_bad_events(served, sign_in, monkeypatch):
    silent = {"failure": "telemetry_silence", "limit": 0.5, "before": Side(share=1.0), "treatments": ()}
    store(served, replace(INCIDENT, state="escalated", verdict=None, **silent))
    monkeypatch.setattr(served.services.evidence, "series", down)
    http = sign_in()
    assert "100%" not in http.get("/incidents").text
    assert "50%" not in http.get("/incidents/abc123").text


def test_traffic_stays_in_the_chart_when_no_agent_holds_the_lease_any_more():
    dropped = replace(LEASE, started_at=1, judgement=Judgement(design="holdout", coverage=0.0))
    drawn = chart.draw(INCIDENT, dropped, series([(1, 40, 30)], treated=[Point(time=1, events=10, bad=0)]))
    assert drawn.sides == ["all", "treated"]


def test_a_fault_switched_on_again_does_not_show_its_last_verdict(served, sign_in, monkeypatch):
    monkeypatch.setattr(faults, "list_faults", lambda: [faults.FaultSwitch("tool_errors", "", "break_circuit", True)])
    store(
        served, replace(INCIDENT, state="closed", closed_at=CURED + 700, recovered_at=CURED + 50, treatments=(ENDED,))
    )
    assert "Not yet detected" in sign_in().get("/faults").text
    store(served, replace(INCIDENT, state="probation", recovered_at=CURED + 50, treatments=(ENDED,)))
    assert "Not yet detected" in sign_in().get("/faults").text


def test_a_series_from_an_outside_source_states_a_step_that_it_can_count_in(served, monkeypatch):
    store(served, INCIDENT)
    assert served.get("incidents/abc123/series")["step"] == 1
    with monkeypatch.context() as patch:
        patch.setattr(served.services, "embedded", None)
        assert served.get("incidents/abc123/series")["step"] == 5


def test_a_mode_of_ones_own_is_drawn(tmp_path):
    mode = {"events": {"gen_ai.tool.name": "search"}, "bad": {"@error": True}}
    config = Config.model_validate({"failures": {"broken_search": mode}})
    (measure,) = [one for one in config.rules(INCIDENT.scope).measures if one.failure == "broken_search"]
    with in_process(tmp_path, config) as served:
        served.send(runs(5, start=CURED - 1, tool_fails=True))
        store(served, replace(INCIDENT, failure="broken_search", target_kind=measure.target_kind, target=""))
        served.http.post("/sign-in", data={"token": served.tokens["viewer"]})
        assert "data-chart" in served.http.get("/incidents/abc123").text


def test_an_empty_overview_on_signoz_does_not_send_exporters_here(served, sign_in, monkeypatch):
    state = replace(status.get_status(served.services), signoz=object(), problems=["SigNoz has had no traces"])
    monkeypatch.setattr(status, "get_status", lambda _: state)
    page = sign_in().get("/").text
    assert "SigNoz has had no traces" in page and "OTEL_EXPORTER_OTLP_ENDPOINT=" not in page
