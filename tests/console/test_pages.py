import html
import json
import re
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
from fastapi import HTTPException

from reknit.common.time import rfc3339
from reknit.evidence.embedded import retention, search
from reknit.evidence.protocol import EvidenceError, Point, RunDetail
from reknit.presentation import formats
from reknit.protocol import names, plan_names
from reknit.protocol.records import Event
from reknit.server.console import chart, forms, waterfall
from reknit.server.saved_series import IncidentSeries
from reknit.store.incidents import AppliedCure, Incident, Judgement
from reknit.store.state import StateChanges
from testkit.telemetry import START, guarded_run, span

CURED = time.time() - 1000
LEASE = AppliedCure(
    id="lease1",
    incident_id="abc123",
    cure="break_circuit",
    holdout=0.2,
    started_at=CURED,
    deadline=CURED + 600,
    expires_at=CURED + 6000,
    seconds=6000,
    verdict_at=CURED + 20,
    judgement=Judgement(design="holdout", verdict="healed"),
)
INCIDENT = Incident(
    id="abc123",
    service="shop",
    environment="default",
    failure="tool_errors",
    target_kind="tool",
    target="search",
    state="treating",
    summary="Half of the calls failed.",
    verdict="healed",
    onset=CURED - 10,
    opened_at=CURED,
    limit=0.3,
    trace_id="f" * 32,
    treatments=(LEASE,),
)


def store(served, incident):
    changes = StateChanges()
    changes.incidents[incident.id] = incident
    served.services.state_store.commit(changes)


def runs(count, **fields):
    return [one for _ in range(count) for one in guarded_run(**fields)]


def test_every_page_works_when_empty_and_the_overview_says_how_to_connect(sign_in):
    http = sign_in()
    for path in ("/incidents", "/runs", "/approvals", "/rewind", "/costs", "/ask"):
        assert http.get(path).status_code == 200
    overview = http.get("/").text
    assert "reknit.init(" in overview and "/faults" not in overview
    assert http.get("/faults").status_code == 404


def test_bad_addresses_get_a_page_that_says_why(sign_in):
    http = sign_in()
    for path, status, words in [
        ("/runs/nothing", 404, "There is no run"),
        ("/incidents/%00", 404, "There is no incident"),
        ("/approvals/nothing", 404, "nothing"),
        ("/runs?before=nan", 422, "finite"),
        ("/costs?by=colour", 422, "session"),
        ("/rewind/timeline?id=x", 404, "reknit.yaml"),
    ]:
        reply = http.get(path)
        assert (reply.status_code, words in reply.text, "<main" in reply.text) == (status, True, True), path


def test_the_chart_keeps_treated_and_holdout_apart(served, sign_in):
    served.send(runs(6, start=CURED - 0.2, tool_fails=True))
    served.send(runs(8, start=CURED + 0.2, stamp={names.TREATED: "other,lease1"}))
    served.send(runs(4, start=CURED + 0.2, tool_fails=True, stamp={names.HOLDOUT: "lease1", names.TREATED: "other"}))
    store(served, INCIDENT)
    page = sign_in().get("/incidents/abc123").text
    drawn = json.loads(html.unescape(re.search(r'data-chart="(.*?)"', page)[1]))
    found = [(line["side"], [(dot["bad"], dot["events"]) for dot in line["dots"]]) for line in drawn["lines"]]
    assert found == [("all", [(6, 6)]), ("holdout", [(4, 4)]), ("treated", [(0, 8)])]
    assert drawn["limit"] == 0.3
    assert [(mark["kind"], mark["time"]) for mark in drawn["marks"]] == [("cure", CURED), ("verdict", CURED + 20)]


def series(points, **fields):
    fields = {"start": 0, "end": 4, "step": 1, "noun": "", "lease": None, "treated": [], "holdout": [], **fields}
    return IncidentSeries(points=[Point(time=at, events=events, bad=bad) for at, events, bad in points], **fields)


def test_a_line_pools_only_as_many_steps_as_it_needs():
    measured = series([(0, 20, 20), (1, 20, 0), (2, 20, 0), (3, 40, 10)])
    assert [dot.value for dot in chart.pooled(measured.points, measured)] == [1, 0.5, 0, 0.25]


def test_a_silence_is_drawn_as_zero_and_not_as_a_gap():
    silent = replace(INCIDENT, failure="telemetry_silence")
    drawn = chart.draw(silent, None, series([(0, 2, 0), (3, 1, 0)]))
    assert (drawn.limit, [dot.value for dot in drawn.lines[0].dots]) == (None, [120, 0, 0, 60])


def test_traffic_that_the_cure_does_not_reach_stays_in_the_chart():
    treated = [Point(time=1, events=10, bad=0)]
    partial = replace(LEASE, started_at=1, judgement=Judgement(design="holdout", coverage=0.25))
    drawn = chart.draw(INCIDENT, partial, series([(1, 40, 30)], treated=treated))
    assert [(line.side, line.dots[0].value) for line in drawn.lines] == [("all", 0.75), ("treated", 0)]


def test_a_cure_can_be_seen_and_reverted_while_the_evidence_is_down(served, sign_in, monkeypatch):
    def down(*arguments, **options):
        raise EvidenceError("SigNoz does not answer")

    http = sign_in()
    store(served, replace(INCIDENT, trace_url="https://signoz.example/trace/f"))
    for method in ("series", "signals", "spend"):
        monkeypatch.setattr(served.services.evidence, method, down)
    overview, incident = http.get("/").text, http.get("/incidents/abc123").text
    assert "SigNoz does not answer" in overview and "break_circuit" in overview
    assert "SigNoz does not answer" in incident and "/cures/lease1/revert" in incident
    assert 'href="https://signoz.example/trace/f"' in incident


@pytest.mark.parametrize(
    ("state", "verdict", "headline"),
    [("treating", "healed", "in hand"), ("treating", "contained", "needs you"), ("escalated", "healed", "needs you")],
)
def test_the_overview_says_whether_a_person_is_needed(served, sign_in, state, verdict, headline):
    store(served, replace(INCIDENT, state=state, verdict=verdict))
    assert headline in re.search(r"<h1>(.*?)</h1>", sign_in().get("/").text, re.DOTALL)[1]


def test_an_unknown_cost_is_never_shown_as_zero(served, sign_in):
    served.send(runs(1, cost=None, start=time.time()))
    costs = sign_in().get("/costs").text
    assert "unknown" in costs and "1 unpriced" in costs and "$0" not in costs
    assert [formats.percent_or_dash(share) for share in (0, 0.001, 0.999, 1)] == ["0%", "0.1%", "99.9%", "100%"]


def test_the_waterfall_lists_orphans_and_rings_once():
    spans = (span(span_id="a", parent_id="b"), span(span_id="b", parent_id="a"), span(span_id="c", parent_id="gone"))
    layout = waterfall.lay_out(RunDetail(run=SimpleNamespace(started_at=START), spans=spans, logs=()))
    assert [(depth, one.span_id) for depth, one in layout.tree.outline] == [(0, "c"), (0, "a"), (1, "b")]


def test_the_waterfall_marks_guard_events_plan_scores_and_checkpoints(served, sign_in):
    tool, model, root = guarded_run()
    scored = {**tool.attributes, plan_names.SCORE: 0.45, plan_names.RULES: "require"}
    tool = replace(tool, attributes=scored, events=(Event("reknit.loop", START, {names.CHANGE: "nudged the model"}),))
    saved = {names.RUN_ID: root.span_id, plan_names.CHECKPOINT_LABEL: "paid"}
    served.send([tool, model, span(plan_names.CHECKPOINT_CREATED, saved, parent=root), root])
    page = sign_in().get(f"/runs/{root.span_id}", params={"span": tool.span_id}).text
    assert re.findall(r'class="tag \w+">(.*?)<', page) == ["checkpoint paid", "loop", "plan 0.45"]
    assert "nudged the model" in page


def test_search_finds_runs_by_name_status_session_and_id(served):
    wanted = guarded_run(name="Refund 100%", error=True, stamp={names.SESSION: "chat-7"})
    served.send([*wanted, *runs(3, name="refund 1000")])
    for query in (
        {"q": "UND 100%"},
        {"q": "chat-7"},
        {"q": wanted[-1].span_id[:8]},
        {"q": wanted[0].trace_id.upper()},
        {"status": "failed"},
    ):
        assert [run["id"] for run in served.get("search", **query)["runs"]] == [wanted[-1].span_id]
    assert served.get("search", q="refund", service="elsewhere")["runs"] == []


@pytest.mark.parametrize("embedded", [True, False])
def test_paging_through_a_search_misses_no_run(served, monkeypatch, embedded):
    monkeypatch.setattr(search, "REACH", 6)
    spans = [
        one for n in range(40) for one in guarded_run(name="rare" if n % 13 < 4 else "usual", start=START + n // 2)
    ]
    served.send(spans)
    if not embedded:
        monkeypatch.setattr(served.services, "embedded", None)
    found, more = [], {}
    while True:
        reply = served.get("search", q="rar", limit=3, **more)
        found += [run["id"] for run in reply["runs"]]
        if reply["before"] is None:
            break
        more = {"before": reply["before"]}
    monkeypatch.undo()
    assert sorted(found) == sorted(one.span_id for one in spans if one.name == "rare")


def test_what_a_person_types_into_a_form_is_read_as_they_meant_it():
    typed = ' docs = 5\r\n\r\nstrict=True\r\nquery = a=b \r\nzip="01234"\r\ntags=["x"]'
    found = {name: forms.value(text) for name, text in forms.settings("State", typed).items()}
    assert found == {"docs": 5, "strict": True, "query": "a=b", "zip": "01234", "tags": ["x"]}
    for mistake in ("docs 5", "=5", "a=1\na=2"):
        with pytest.raises(HTTPException, match="name=value"):
            forms.settings("State", mistake)
    with pytest.raises(HTTPException, match="begins as JSON"):
        forms.value("{'a': 1}")


def test_a_write_that_did_happen_is_rejected_with_its_result(served, sign_in):
    question = {"id": "w1", "kind": "unknown_write", "service": "shop", "tool": "pay", "explanation": "It timed out."}
    served.http.post("/api/v1/approvals", json=question, headers=served.bearer("agent")).raise_for_status()
    http = sign_in()
    assert "for a person's approval" in http.get("/").text
    form = {"csrf": http.csrf, "result": '{"receipt": 7}'}
    assert http.post("/approvals/w1", data={**form, "answer": "approve"}).status_code == 422
    assert http.post("/approvals/w1", data={**form, "answer": "reject"}).status_code == 303
    assert http.post("/approvals/w1", data={"csrf": http.csrf, "answer": "approve"}).status_code == 409
    decided = served.get("approvals/w1")
    assert (decided["state"], decided["decided_by"], json.loads(decided["result"])) == (
        "rejected",
        "ada",
        {"receipt": 7},
    )


def test_a_call_to_approve_hides_no_character():
    assert formats.visible("café \u202egnp.exe\u200b") == "café \\u202egnp.exe\\u200b"


BEFORE_AFTER = replace(LEASE, judgement=Judgement(design="before_after", verdict="failed"), ended_at=CURED + 30)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"failure": "telemetry_silence", "target": "", "treatments": (BEFORE_AFTER,)}, "Runs a minute"),
        ({"treatments": (replace(BEFORE_AFTER, ended_because="reverted"),)}, "compares before with after"),
        ({"treatments": (replace(BEFORE_AFTER, id="first"), LEASE)}, "?lease=first"),
        (
            {"treatments": (), "state": "escalated", "refusal": "the tool is protected"},
            "No cure: the tool is protected",
        ),
        ({"failure": "a_mode_since_removed"}, "no longer has the mode"),
    ],
)
def test_each_kind_of_incident_has_its_page(served, sign_in, changes, words):
    served.send(runs(5, start=CURED - 1))
    store(served, replace(INCIDENT, **changes))
    http = sign_in()
    assert words in http.get("/incidents/abc123").text
    assert "/incidents/abc123" in http.get("/incidents").text


def test_a_period_that_begins_where_minutes_are_not_kept_counts_nothing_from_before_it(served, monkeypatch):
    hour = (time.time() // 3600 - 48) * 3600
    served.send([one for minutes in (10, 70) for one in guarded_run(cost=1.0, start=hour + 60 * minutes)])
    retention.prune_summaries(served.services.database, hour + 7200, "session")
    monkeypatch.setattr(served.services.supervisor, "clock", lambda: hour + 48.5 * 3600)
    report = served.get("costs", hours=48)
    assert (report["since"], report["total"]["priced_usd"]) == (rfc3339(hour + 3600), 1)


def test_the_chart_of_a_fault_that_was_found_quickly_crosses_its_limit():
    points = [Point(time=CURED - 30 + step, events=2, bad=int(step >= 25)) for step in range(30)]
    series = SimpleNamespace(start=CURED - 30, end=CURED, step=1, points=points, treated=[], holdout=[])
    (line,) = chart.draw(replace(INCIDENT, onset=CURED - 5, stages=()), LEASE, series).lines
    assert (line.dots[0].value, line.dots[-1].text) == (0, "50% (5 of 10)")
