import asyncio
import json
import os
import subprocess
import time
from contextvars import copy_context
from functools import partial
from pathlib import Path

import pytest
from opentelemetry import trace
from typer.testing import CliRunner

import reknit
from reknit import PlanViolation, Step
from reknit.cli import app
from reknit.config.load import parse_config
from reknit.demo.harness.processes import Sandbox
from reknit.guard import state
from reknit.measures.modes import BUILT_IN
from reknit.measures.predicates import checker
from reknit.protocol import names, plan_names
from testkit import serving
from testkit.helpers import eventually, free_port
from tests.guard.fakes import lease
from tests.plans.travel import GOAL, in_background, plan

QUESTION = {"service": "travel", "tool": "book_flight", "arguments": {"price": 1200}, "explanation": "Too dear."}


def command(*words):
    return CliRunner().invoke(app, words)


def booking(travel, plan, *prices):
    def book():
        with reknit.run("book", plan=plan) as run:
            for price in prices:
                travel.book(price)
        return run

    return in_background(book)


def post(server, path, body, role="agent"):
    return server.http.post(f"/api/v1/{path}", json=body, headers=server.bearer(role))


def test_an_approved_call_runs_and_is_no_drift(connected, travel, caplog):
    booked = booking(travel, plan(ask=True), 1200)
    asked = connected.asked()
    assert (asked["arguments"]["price"], asked["service"], travel.log) == (1200, "travel", [])
    eventually(lambda: state.guard.count_open_runs() == 0)
    eventually(lambda: f"reknit approvals show {asked['id']}" in caplog.text)
    assert "book_flight(error=null, price=1200)" in command("approvals").output
    assert GOAL in command("approvals", "show", asked["id"]).output
    assert command("approvals", "approve", asked["id"]).exit_code == 0
    assert booked.result(60)._state.span.attributes[names.RUN_DRIFTED] is False
    assert travel.log == ["book 1200"]
    assert "no longer open: it was approved" in command("approvals", "reject", asked["id"]).output
    assert json.loads(command("approvals", "--json").output) == []


@pytest.mark.parametrize("answer", ["approve", "reject"])
def test_the_wait_for_a_person_never_makes_the_tool_look_slow(connected, server, travel, answer):
    booked = booking(travel, plan(ask=True), 1200)
    asked = connected.asked()
    answered_at = time.time()
    assert command("approvals", answer, asked["id"]).exit_code == 0
    booked.exception(60)
    evidence = server.services.evidence
    spans = eventually(lambda: (run := evidence.run(asked["run_id"])) and run.run.status != "running" and run.spans)
    [call] = [span for span in spans if span.attributes.get(names.KIND) == names.TOOL_CALL]
    [slow] = [measure for measure in BUILT_IN if measure.id == "slow_calls/tool"]
    assert checker(slow.event)(call) == (answer == "approve") == (call.start > answered_at)


def test_an_approval_covers_one_call(connected, travel):
    booked = booking(travel, plan(ask=True), 1200, 1200)
    connected.answer("approve")
    connected.answer("reject")
    with pytest.raises(PlanViolation, match="A person rejected it"):
        booked.result(60)
    assert travel.log == ["book 1200"]


def test_a_timeout_rejects(connected, travel):
    with pytest.raises(PlanViolation, match="No person approved it in time"):
        booking(travel, plan(ask=True, ask_timeout=0.3), 1200).result(60)
    assert (travel.log, connected.pending()) == ([], [])


def test_nobody_is_asked_unless_the_plan_or_the_cure_says_so(connected, travel, monkeypatch):
    with pytest.raises(PlanViolation):
        booking(travel, plan(), 1200).result(60)
    cures = (lease("require_approval"),)
    monkeypatch.setattr(state.guard.leases, "current", lambda: cures)
    booked = booking(travel, plan(), 1200)
    connected.answer("approve")
    assert booked.result(60)._state.span.attributes[names.ACTED] == "L1"
    assert names.ACTED not in booking(travel, plan(), 320).result(60)._state.span.attributes


def test_with_no_supervisor_there_is_nobody_to_ask(travel, monkeypatch):
    monkeypatch.setenv("REKNIT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("REKNIT_AGENT_TOKEN", "unheard")
    reknit.init(service="travel")
    with pytest.raises(PlanViolation, match="nobody to ask"):
        booking(travel, plan(ask=True), 1200).result(60)
    reknit.shutdown()


def test_a_rejection_rolls_back_and_the_trace_passes_its_audit(connected, travel, monkeypatch, tmp_path):
    @reknit.run("book", plan=plan(Step("email"), ask=True))
    def book():
        reknit.checkpoint("searched", travel.search())
        travel.email("ann")
        travel.book(320 if reknit.violations() else 1200)
        return reknit.violations()

    booked = in_background(book)
    run_id = connected.answer("reject", note="Take the morning flight")["run_id"]
    assert connected.answer("approve")["kind"] == "no_compensation"
    assert booked.result(60)[0].endswith("A person rejected it: Take the morning flight")
    assert travel.log == ["email ann", "book 320"]
    reknit.shutdown()
    assert "recovered within its plan" in command("runs", run_id).output
    audit = command("runs", run_id, "--audit", "--json")
    assert json.loads(audit.output) | {"run_id": ""} == {
        "run_id": "",
        "checkpoints": 2,
        "rollbacks": 1,
        "not_compared": 0,
        "differences": [],
    }
    monkeypatch.setenv("REKNIT_HOME", str(tmp_path))
    audit = command("runs", run_id, "--audit")
    assert (audit.exit_code, audit.output.count("has a span, but is not on this machine")) == (1, 2)


def test_the_audit_finds_checkpoints_whose_spans_never_arrived(desk, spans):
    with reknit.run("book", plan=plan()) as run:
        reknit.checkpoint("searched")
    audit = command("runs", run.id, "--audit")
    assert (audit.exit_code, "'searched' is on this machine, but has no span" in audit.output) == (1, True)


def test_a_blocked_rollback_is_told_to_a_person_even_if_the_run_does_not_wait(connected, travel):
    @reknit.run("book", plan=plan(Step("email")))
    def book():
        travel.email("ann")
        travel.book(1200)

    with pytest.raises(PlanViolation, match="blocked") as caught:
        book()
    (told,) = connected.server.get("approvals", limit=1)
    assert (told["kind"], told["run_id"]) == ("no_compensation", caught.value.run_id)
    assert (told["tool"], told["arguments"]) == ("email", {})  # nobody asked for content to be sent


def test_an_approval_does_not_cover_a_step_that_was_used_up_meanwhile(connected, travel):
    with pytest.raises(PlanViolation, match="which is used"), reknit.run("book", plan=plan(ask=True)):
        dear = in_background(partial(copy_context().run, travel.book, 1200))
        asked = connected.asked()
        travel.book(320)
        connected.answer("approve", asked)
        assert "which is used" in connected.answer("reject")["explanation"]
        dear.result(60)
    assert travel.log == ["book 320"]


def test_an_async_run_waits_off_its_loop_and_withdraws_when_cancelled(connected):
    @reknit.tool
    async def book_flight(price):
        raise AssertionError

    async def scene():
        task = asyncio.create_task(reknit.run("book", plan=plan(ask=True, replans=0))(book_flight)(1200))
        await asyncio.to_thread(connected.asked)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(scene())
    eventually(lambda: not connected.pending())


def test_violations_in_another_service_of_the_trace_raise_the_score(connected, travel, monkeypatch):
    monkeypatch.setattr("reknit.guard.client.approvals._SHORT_TIMEOUT_SECONDS", 30)
    caller = trace.NonRecordingSpan(trace.SpanContext(0xABC123, 0xDEF, True, trace.TraceFlags(1)))

    def violation():
        with pytest.raises(PlanViolation) as caught, trace.use_span(caller), reknit.run("book", plan=plan()):
            travel.book(1200)
        reknit.shutdown()
        return caught.value

    assert violation().score == 0.5
    reknit.init(service="payments")
    second = violation()
    spans = connected.server.get(f"runs/{second.run_id}")["spans"]
    (evaluation,) = (span["attributes"] for span in spans if span["name"] == plan_names.EVALUATION)
    assert (second.score, evaluation[plan_names.EVIDENCE_READ]) == (0.65, True)


def test_the_api_binds_an_approval_to_its_call_and_lets_it_be_used_once(desk, server):
    assert post(server, "approvals", {"id": "q1", **QUESTION}).json()["state"] == "pending"
    assert post(server, "approvals", {"id": "q1", **QUESTION, "arguments": {"price": 9000}}).status_code == 409
    assert post(server, "approvals/q1/use", {"claim": "a"}).status_code == 409
    assert [post(server, "approvals/q1/approve", {}, role).status_code for role in ("agent", "viewer")] == [403, 403]
    desk.answer("approve")
    assert [post(server, "approvals/q1/use", {"claim": claim}).status_code for claim in "aab"] == [200, 200, 409]
    assert post(server, "approvals/none/approve", {}, "operator").status_code == 404
    assert post(server, "approvals", {"id": "a/b", **QUESTION}).status_code == 422
    assert post(server, "approvals", {"id": "big", **QUESTION, "arguments": {"a": "x" * 300_000}}).status_code == 413


def test_the_http_check_carries_a_runs_progress(server):
    steps = [{"tool": "book", "times": 2, "adds": {"fares": "args.price"}}]
    body = {
        "plan": {"goal": "Fly", "steps": steps, "totals": {"fares": 400}},
        "tool": "book",
        "arguments": {"price": 300},
    }
    first = post(server, "plans/check", body).json()
    after = {how: post(server, "plans/check", {**body, "progress": used}).json() for how, used in first["next"].items()}
    assert first["action"] == after["failed"]["action"] == "continue"
    assert after["succeeded"]["action"] == after["unknown"]["action"] == "stop"
    refused = post(server, "plans/check", {**body, "plan": {"goal": "Fly", "step": []}})
    assert (refused.status_code, "did you mean 'steps'" in refused.text) == (422, True)


@pytest.mark.parametrize(("answer", "booked"), [(None, "$320"), ("reject", "$320"), ("approve", "$1200")])
def test_the_node_example(desk, answer, booked):
    script = Path(__file__).parents[2] / "examples/node/book-flight.mjs"
    words = ["node", script, *(["--ask"] if answer else [])]
    with subprocess.Popen(words, env=os.environ, stdout=subprocess.PIPE, text=True) as node:
        if answer:
            desk.answer(answer)
        lines = node.communicate(timeout=120)[0].splitlines()
    assert node.returncode == 0
    assert [line.split()[-1] for line in lines if line.startswith("Booked")] == [booked]


@pytest.mark.parametrize("remark", ["It was the first in the list.", None])
def test_the_investigator_enriches_an_explanation_when_it_can(travel, tmp_path, monkeypatch, remark):
    async def enrich(self, sentence, run_id):  # simulated: the investigator has tests of its own
        return f"{sentence} {remark}" if remark else sentence

    monkeypatch.setattr("reknit.explain.advisor.Advisor.enrich", enrich)
    monkeypatch.setattr("reknit.server.api.plans._LOOKS", 30)
    config = parse_config(f"models: {{use: [{{name: small, url: 'http://127.0.0.1:{free_port()}/v1'}}]}}")
    with serving.in_process(tmp_path, config) as server:
        monkeypatch.setenv("REKNIT_URL", server.url)
        monkeypatch.setattr("reknit.guard.client.approvals._SHORT_TIMEOUT_SECONDS", 30)
        reknit.init(service="travel")
        with pytest.raises(PlanViolation) as caught:
            booking(travel, plan(), 1200).result(60)
        reknit.shutdown()
        spans = server.get(f"runs/{caught.value.run_id}")["spans"]
    (found,) = (span["attributes"] for span in spans if span["name"] == plan_names.EXPLANATION)
    assert (found[plan_names.LOOKUP_MADE], found[plan_names.LOOKUP_SUCCEEDED]) == (True, remark is not None)
    assert found.get(plan_names.INSIGHT) == remark


def test_a_write_that_may_have_happened_is_never_repeated_without_a_persons_word(connected, travel):
    tries = []

    @reknit.tool
    def pay():
        tries.append(1)
        raise TimeoutError

    def attempt():
        with reknit.run("pay", key="order-1"):
            return pay()

    with pytest.raises(TimeoutError):
        attempt()
    resumed = in_background(attempt)
    assert command("approvals", "reject", connected.asked()["id"], "--result", '{"receipt": 7}').exit_code == 0
    assert (resumed.result(60), attempt(), tries) == ({"receipt": 7}, {"receipt": 7}, [1])


def test_a_wait_survives_a_restart_of_the_supervisor(travel, monkeypatch):
    with Sandbox({}) as sandbox:
        sandbox.start_supervisor()
        monkeypatch.setenv("REKNIT_URL", sandbox.url)
        for role in ("agent", "operator"):
            monkeypatch.setenv(f"REKNIT_{role.upper()}_TOKEN", sandbox.tokens[role])
        reknit.init(service="travel")
        booked = booking(travel, plan(ask=True), 1200)
        (asked,) = eventually(lambda: sandbox.api.get("/api/v1/approvals"))
        eventually(lambda: state.guard.count_open_runs() == 0)
        sandbox.kill("supervisor")
        sandbox.start_supervisor()
        assert command("approvals", "approve", asked["id"]).exit_code == 0
        booked.result(60)
        reknit.shutdown()
    assert travel.log == ["book 1200"]


def test_the_start_of_an_id_will_do_unless_it_could_be_several(desk, server):
    for id in ("c0ffee-one", "c0ffee-two"):
        post(server, "approvals", {**QUESTION, "id": id}).raise_for_status()
    assert "Several approvals begin with" in command("approvals", "approve", "c0ffee").output
    assert "There is no approval" in command("approvals", "approve", "c0f").output
    assert command("approvals", "approve", "c0ffee-t").exit_code == 0
    assert post(server, "approvals/c0ffee-t/use", {"claim": "mine"}).status_code == 404  # an agent knows its whole id
    assert [server.get(f"approvals/{id}")["state"] for id in ("c0ffee-o", "c0ffee-two")] == ["pending", "approved"]
