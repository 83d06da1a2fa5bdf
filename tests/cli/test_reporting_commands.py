import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from reknit.cli import app
from reknit.client.api import Api
from reknit.protocol import names
from reknit.protocol.records import Event, Log
from reknit.store.incidents import AppliedCure, Incident, Judgement, Side, Stage
from reknit.store.state import StateChanges
from testkit.serving import in_process
from testkit.telemetry import START, guarded_run, logs_request, span
from tests.console.test_pages import INCIDENT

HOSTILE = "[bold]x[/b] :smile: \x1b[2J\x9b\u202e\n"
AS_TEXT = r"[bold]x[/b] :smile: \x1b[2J\x9b\u202e\n"


@pytest.fixture
def server(tmp_path, monkeypatch):
    with in_process(tmp_path) as served:
        monkeypatch.setenv("REKNIT_URL", served.url)
        yield served


def reknit(*arguments, code=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    assert not {"\x1b", "\x9b", "\u202e"} & set(result.output)
    assert not code or "--check" in arguments or not result.stdout
    return result.stderr if code else result.stdout


def line_with(output, start):
    return " ".join(next(line for line in output.splitlines() if line.startswith(start)).split())


def test_with_nothing_yet_each_command_says_so(server):
    assert reknit("incidents") == "No incidents.\n"
    assert "reknit status" in reknit("runs")
    assert "Not ready" in reknit("status")
    assert [json.loads(reknit(command, "--json")) for command in ("incidents", "runs")] == [[], []]
    assert json.loads(reknit("status", "--json"))["ready"] is False
    reknit("status", "--check", code=1)


def test_errors_go_to_standard_error_with_what_to_do(server, monkeypatch):
    assert "There is no run 'nope'" in reknit("runs", "nope", "--json", code=1)
    assert "There is no incident '..'" in reknit("incidents", "..", code=1)
    monkeypatch.setenv("REKNIT_VIEWER_TOKEN", "stale")
    assert "Set REKNIT_VIEWER_TOKEN" in reknit("status", code=1)


def test_a_supervisor_that_has_stopped_is_explained(tmp_path):
    with in_process(tmp_path) as stopped:
        pass
    assert "reknit serve" in reknit("runs", "--url", stopped.url, code=1)


def test_a_run_shows_its_tree_cures_and_logs_as_text(server):
    tool, model, own = guarded_run(name=HOSTILE, service=HOSTILE, cost=None)
    tool = replace(tool, error=True, message=HOSTILE, events=(Event(names.CURED_EVENT, START, {names.CHANGE: "cut"}),))
    server.send([tool, model, own])
    server.export(
        "logs", logs_request([Log(service="s", time=START, severity=13, body=HOSTILE, trace_id=own.trace_id)])
    )
    assert line_with(reknit("runs"), own.span_id).endswith(f"{AS_TEXT} {AS_TEXT} ok 1.0 s 120 1 1 unknown")
    shown = reknit("runs", own.span_id)
    assert f"  250 ms    execute_tool search  cured: cut  failed: {AS_TEXT}" in shown
    assert f"warning {AS_TEXT}" in shown
    assert AS_TEXT in reknit("status")
    assert json.loads(reknit("runs", "--json"))[0]["name"] == HOSTILE


def test_a_run_whose_spans_form_a_ring_or_a_deep_chain_shows_each_once(server):
    spans = [span("link")]
    for _ in range(1200):
        spans.append(span("link", parent=spans[-1]))
    server.send([replace(spans[0], parent_id=spans[-1].span_id), *spans[1:]])
    assert reknit("runs", spans[0].trace_id).count("  link") == len(spans)


def test_an_incident_shows_each_stage_and_the_three_sides(server):
    judgement = Judgement(
        verdict="healed",
        reason="under the limit",
        design="holdout",
        treated=Side(
            units=50, by_session=False, share=0.02, low=0.004, high=0.1, failure_rate=0.0, cost_usd=0.002, score=0.9
        ),
        holdout=Side(units=12, by_session=False, share=0.5),
    )
    times = {"started_at": START, "deadline": START + 60, "expires_at": START + 600, "seconds": 600}
    incident = Incident(
        id="i1",
        service="shop",
        environment="default",
        failure="tool_errors",
        target_kind="tool",
        target=HOSTILE,
        state="treating",
        summary=HOSTILE,
        cure="break_circuit",
        verdict="healed",
        onset=START,
        opened_at=START,
        limit=0.3,
        trace_id="ab" * 16,
        before=Side(units=20, by_session=True, share=0.55),
        treatments=(
            AppliedCure(id="l1", incident_id="i1", cure="break_circuit", holdout=0.2, judgement=judgement, **times),
        ),
        stages=(
            Stage(name="detect", at=START, summary=HOSTILE),
            Stage(name="heal", at=START, summary="Done", by="ada"),
        ),
    )
    server.services.state_store.commit(StateChanges(incidents={"i1": incident}))
    assert line_with(reknit("incidents"), "i1").endswith(
        f"shop tool_errors {AS_TEXT} treating break_circuit healed Healed"
    )
    shown = reknit("incidents", "i1")
    assert f"detect  {AS_TEXT}" in shown
    assert "Done (by ada)" in shown
    assert [line_with(shown, side) for side in ("before", "holdout", "treated")] == [
        "before 20 sessions 55% - - - -",
        "holdout 12 runs 50% - - - -",
        "treated 50 runs 2% 0.4% to 10% 0% $0.0020 0.90",
    ]
    (listed,) = json.loads(reknit("incidents", "--json"))
    assert (listed["opened_at"], listed["cured_at"]) == ("2027-01-15T08:00:00.000Z", None)

    pull = {"agent": "a1", "service": "shop", "environment": "default", "applied": ["l1"]}
    server.http.post("/api/v1/leases/pull", json=pull, headers=server.bearer("agent"))
    assert line_with(reknit("status"), "a1").endswith("break_circuit (l1)")
    assert line_with(reknit("cures"), "Lease") == "Lease Incident Service Failure Target Cure Verdict Holdout Left By"


def test_json_is_the_document_that_the_api_gives(server):
    tool, model, own = guarded_run()
    server.send([replace(tool, events=(Event("retry", START + 0.1234, {"time": 5, "tags": ["a"]}),)), model, own])
    server.export("logs", logs_request([Log(service="s", time=START, body="hello", trace_id=own.trace_id)]))
    server.services.state_store.commit(StateChanges(incidents={INCIDENT.id: INCIDENT}))
    server.http.post("/api/v1/leases/pull", json={"agent": "a1", "service": "shop"}, headers=server.bearer("agent"))
    reknit("cures", "silence", "tool_errors")
    for command in (
        "status",
        "cures",
        "incidents",
        "incidents abc123",
        "runs",
        f"runs {own.span_id}",
        "explain abc123",
    ):
        assert json.loads(reknit(*command.split(), "--json")) == server.get(command.replace(" ", "/")), command


@pytest.mark.parametrize("reply", [[], {"ready": True}, {"signals": {"logs": "yesterday"}}, {"agents": [5]}, None])
def test_a_reply_of_another_shape_is_explained(monkeypatch, reply):
    monkeypatch.setattr(Api, "get", lambda *_: reply)
    assert "Is it a Reknit supervisor, of this version?" in reknit("status", code=1)
