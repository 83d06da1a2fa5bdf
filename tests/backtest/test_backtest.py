import json
from contextlib import closing
from dataclasses import replace
from random import Random

import pytest
from typer.testing import CliRunner

from reknit.backtest import traces
from reknit.backtest.recording import Recording
from reknit.backtest.replay import Replay
from reknit.cli import app
from reknit.config.load import parse_config
from reknit.evidence.attributes import UNENDED
from reknit.evidence.embedded.source import EmbeddedEvidence
from reknit.evidence.protocol import Batch, EvidenceError
from reknit.protocol import names
from reknit.protocol.records import Log
from reknit.store.database import Database
from reknit.store.state import StateStore
from reknit.supervisor import Supervisor
from testkit.files import agent_run, messages, tool_call
from testkit.recorded_traffic import azure_traffic, traffic, write_spans
from testkit.serving import in_process
from testkit.telemetry import START, genai_call, span

LIVE = "policy: {mode: live}\nfailures: {tool_errors: {cures: [break_circuit]}}"


def backtest(records, written=""):
    config = parse_config(written)
    with closing(Recording(records, config.all_measures())) as recording:
        return Replay(recording, config).run()


def found(report):
    return [(one.failure, one.target) for one in report.incidents]


def steps(report):
    return [(one.action, one.cure) for one in report.cures]


def test_healthy_traffic_gives_nothing_and_its_end_is_no_silence():
    report = backtest(traffic(), "failures: {telemetry_silence: {after: 20s}}")
    assert (report.runs, report.spans, report.incidents, report.pages, report.cures) == (300, 900, [], [], [])


def test_an_incident_opens_when_a_real_supervisors_does():
    spans = traffic(120, failing=range(60, 120), guarded=True)
    now = [START]
    with closing(Database("sqlite://")) as database:
        evidence = EmbeddedEvidence(database, lambda: now[0])
        store = StateStore(database)
        supervisor = Supervisor(parse_config(""), evidence, store, clock=lambda: now[0])
        for first in range(0, len(spans), 3):
            now[0] = spans[first].start + 1
            evidence.add(spans[first : first + 3])
            supervisor.tick()
        (real,) = store.incidents()
    report = backtest(spans)
    (incident,) = report.incidents
    assert (incident.summary, steps(report)) == (real.summary, [("proposed", real.proposal.cure)])
    assert incident.opened_at == pytest.approx(real.opened_at, abs=1)


def test_neither_order_nor_repeats_change_the_report():
    spans = traffic(failing=range(100, 200))
    shuffled = [*spans, *spans[::3]]
    Random(1).shuffle(shuffled)
    report = backtest(spans)
    assert found(report) == [("tool_errors", "search")]
    assert backtest(shuffled) == report


def test_a_span_that_was_written_at_its_start_too_counts_with_its_end():
    spans = traffic(60, failing=range(30, 60))
    begun = [replace(one, duration=0.0, error=False, attributes={**one.attributes, UNENDED: True}) for one in spans]
    assert found(backtest([*spans, *begun])) == [("tool_errors", "search")]


def test_a_tool_whose_failure_only_its_child_reports_has_failed():
    spans = []
    for number in range(60):
        root = span("turn", {"span.type": "interaction"}, start=START + 2 * number)
        tool = span("tool", {"span.type": "tool", "tool_name": "Read"}, parent=root)
        spans += [span("run", {"span.type": "tool.execution", "success": number < 30}, parent=tool), tool, root]
    assert found(backtest(spans)) == [("tool_errors", "Read")]


def test_a_symptom_gets_an_incident_of_its_own_only_once_it_has_clearly_left_its_cause():
    def runs(dear_answers):
        sizes = [(100, 9000) if number in dear_answers else (20_000, 100) for number in range(90)]
        return [genai_call(sent=sent, received=got, start=START + 2 * n) for n, (sent, got) in enumerate(sizes)]

    written = "failures: {context_overload: {over_tokens: 9000}, cost_spike: {over_usd: 0.02}}"
    assert [one.failure for one in backtest(runs(range(50, 54)), written).incidents] == ["context_overload"]
    assert backtest(runs(range(50, 90)), written).incidents[1].failure == "cost_spike"


def test_a_live_cure_is_applied_pages_nobody_and_gets_no_verdict():
    report = backtest(traffic(900, failing=range(100, 700), guarded=True), LIVE)
    (incident,) = report.incidents
    assert (steps(report), report.pages) == ([("applied", "break_circuit")], [])
    assert incident.recovered_at == pytest.approx(START + 1400, abs=5)
    assert not any(word in repr(report) for word in ("verdict", "healed", "inconclusive"))


def test_a_service_with_no_guard_is_paged_and_told_what_a_guard_would_do():
    report = backtest(traffic(failing=range(100, 300)), LIVE)
    assert steps(report) == [("needs_guard", "break_circuit")]
    assert "needs a guard" in report.pages[0].text


@pytest.mark.parametrize(
    ("written", "refusal"),
    [(f"{LIVE}\nprotect: [search]", "is protected"), (LIVE.replace("live", "live, max_cures_per_hour: 0"), "used up")],
)
def test_the_policy_refuses_as_it_would(written, refusal):
    report = backtest(traffic(failing=range(100, 300), guarded=True), written)
    assert (report.cures, len(report.pages)) == ([], 1)
    assert refusal in report.incidents[0].refusal


def test_a_model_that_is_misspelt_is_warned_of():
    written = "failures: {model_errors: {cures: [switch_model: {models: {gpt4o: gpt-4.1}}]}}"
    assert "did you mean 'gpt-4o'?" in backtest(traffic(5), written).warnings[0]


def test_a_pause_is_a_silence_only_by_the_configuration():
    spans = [*traffic(20), *traffic(20, start=START + 3600)]
    assert found(backtest(spans)) == []
    assert found(backtest(spans, "failures: {telemetry_silence: {after: 55m}}")) == [("telemetry_silence", "")]


def test_modes_of_ones_own_read_long_attributes_and_logs():
    written = (
        "failures: {sorry: {bad: {answer: {contains: sorry}}}, disk: {signal: logs, bad: {'@body': {contains: full}}}}"
    )
    spans = [span("say", {"answer": "x" * 999 + "sorry"}, start=START + number) for number in range(40)]
    logs = [Log(service="store", time=START + number, body="disk full") for number in range(40)]
    assert {one.failure for one in backtest([*spans, *logs], written).incidents} == {"sorry", "disk"}


def test_loops_are_found_by_the_guards_rule():
    def run(number):
        return [replace(one, start=one.start + 60 * number) for one in agent_run(8, looping=number >= 30)]

    report = backtest([one for number in range(60) for one in run(number)], "failures: {tool_errors: {enabled: false}}")
    assert ("runaway_loop", "answer") in found(report)
    assert "Counted 30 runs as looping" in report.notes[0]


def test_a_trace_of_many_instalments_is_added_up_as_one(monkeypatch):
    monkeypatch.setattr(traces, "_INSTALMENT", 7)
    monkeypatch.setattr(traces, "MAX_OVERLAP", 2)
    root = span("answer", {names.OPERATION: "invoke_agent"}, duration=5)
    spans = [root]
    for number in range(30):
        outer = genai_call(root, start=START + 2 * number)
        spans += [outer, genai_call(outer, instrumentor="client"), tool_call(root, start=START + 2 * number + 1)]
    with closing(Recording(spans, ())) as recording:
        *calls, (_, closing_span) = recording.timeline()
        (run,) = recording.runs()
    assert (run.steps, run.tokens, sum(bool(call.kind) for _, call in calls)) == (60, 33_000, 60)
    assert closing_span.attributes[names.RUN_MODEL_CALLS] == 30


def test_in_azures_traffic_only_a_planted_fault_is_found(shared):
    assert found(backtest(azure_traffic(shared, "code"))) == []
    assert found(backtest(azure_traffic(shared, "code", failing=(0.5, 0.6)))) == [("model_errors", "gpt-4o")]


def reknit(*arguments, code=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    assert not {"\x1b", "\x9b", "\u202e"} & set(result.output)
    return result


def test_files_and_the_supervisor_give_the_same_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spans = traffic(90, failing=range(50, 90), service="shop\x1b[2J\u202e\u2028")
    file = write_spans(tmp_path / "traces.jsonl", spans)
    assert r"1. shop\x1b[2J\u202e\u2028: tool_errors on search" in reknit("backtest", file).stdout
    with in_process(tmp_path) as served:
        assert "has no telemetry of the last 1d" in reknit("backtest", "--url", served.url, code=1).stderr
        assert served.http.post("/api/v1/history", json={"seconds": 1}).status_code == 401
        served.send(spans)
        (tmp_path / "reknit.yaml").write_text("failures: {mine: {bad: {size: {over: 3}}}}")
        from_supervisor = json.loads(reknit("backtest", "--url", served.url, "--json").stdout)
    assert from_supervisor == json.loads(reknit("backtest", file, "--json").stdout)


def test_history_that_fails_midway_gives_no_partial_report(tmp_path, monkeypatch):
    def history(self, since, measures):
        yield Batch(spans=traffic(3, guarded=True))
        raise EvidenceError("The disk has gone.")

    monkeypatch.setattr(EmbeddedEvidence, "history", history)
    with in_process(tmp_path) as served:
        result = reknit("backtest", "--url", served.url, code=1)
    assert (result.stdout, result.stderr) == ("", "The disk has gone.\n")


def test_transcripts_cannot_be_replayed_and_it_says_so(tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps({"messages": messages(agent_run())}))
    assert "have no times" in reknit("backtest", str(tmp_path), code=1).stderr
    write_spans(tmp_path / "traces.jsonl", traffic(3))
    assert "Left out 1 run whose transcripts have no times" in reknit("backtest", str(tmp_path)).stdout
