import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from reknit.cli import app
from reknit.evidence.dialects import translate
from reknit.evidence.protocol import RunDetail
from reknit.evidence.totals import assemble
from reknit.explain.facts import tokens
from reknit.explain.run import explain_run
from reknit.explain.tree import Tree
from reknit.protocol.records import Log
from testkit.files import agent_run, otlp_json, tool_call
from testkit.planted_causes import large_trace
from testkit.telemetry import START, as_json, genai_call, logs_request, span


def explained(spans, logs=()):
    ((run, own),) = assemble(map(translate, spans))
    return explain_run(RunDetail(run=run, spans=tuple(own), logs=tuple(logs)))


def child(parent, name, since, until, failure=None, **fields):
    ending = {"error": failure is not None, "message": failure or ""}
    return span(name, parent=parent, start=START + since, duration=until - since, **ending, **fields)


def test_overlapping_children_are_waited_for_once():
    root = span("root", duration=10.0)
    tree = Tree([root, child(root, "a", 1, 6), child(root, "b", 4, 9), child(root, "beside", 5, 7)])
    assert tree.own_time(root) == 2
    assert [(one.name, seconds) for one, seconds in tree.critical_path()] == [("root", 2), ("a", 3), ("b", 5)]


@given(st.integers())
def test_the_critical_path_adds_up_to_the_run_whatever_the_tree(seed):
    rng, spans = random.Random(seed), [span("root", duration=10.0)]
    for _ in range(30):
        since = rng.uniform(-1, 11)
        spans.append(child(rng.choice(spans), "x", since, since + rng.uniform(0, 5)))
    tree = Tree(spans)
    assert sum(seconds for _, seconds in tree.critical_path()) == pytest.approx(10, abs=1e-4)
    assert all(seconds <= tree.own_time(one) + 1e-4 for one, seconds in tree.critical_path())


def failing_run():
    root = span("answer", duration=10.0, error=True, message="could not answer")
    step = child(root, "research", 2, 9.9, "step failed")
    cancelled = child(step, "sibling", 3, 9.8, "CancelledError")
    tool = tool_call(step, "fetch", start=START + 3, duration=6.5, error=True, message="connection refused")
    return [root, child(root, "cache", 0, 1, "miss"), step, cancelled, tool]


def test_the_error_is_traced_to_where_it_began_with_that_span_s_logs():
    *_, tool = spans = failing_run()
    logs = [Log(service="shop", time=START, body="db-7 is down", trace_id=tool.trace_id, span_id=tool.span_id)]
    text = explained(spans, [*logs, Log(service="shop", time=START, body="chatter")]).text
    assert f"The error began in tool fetch (span {tool.span_id}).\nIts error: connection refused" in text
    assert "It surfaced in answer, through 1 more span as: could not answer" in text
    assert "cache also failed 1 time" in text and "It logged: db-7 is down" in text and "chatter" not in text


def test_an_error_that_was_recovered_from_is_not_blamed():
    root = span("answer", duration=10.0, error=True, message="the answer was empty")
    assert "began in answer" in explained([root, child(root, "try", 0, 1, "timeout"), child(root, "try", 2, 3)]).text


def test_cost_is_told_by_step():
    root = span("answer", duration=10.0)
    plan, write = child(root, "plan", 0, 2), child(root, "write", 2, 9)
    text = explained(
        [root, plan, write, genai_call(plan), *(genai_call(write, start=START + n) for n in (2, 4, 6))]
    ).text
    assert "model gpt-4o in write: 3 calls, 3,300 tokens, cost $0.0105 (75%)." in text


def test_a_loop_and_its_repeats_are_told():
    text = explained(agent_run(10, looping=True)).text
    assert "nudge at call 5, block at call 9" in text and "10 times, 10 of them with the same arguments" in text


@given(st.integers(1, 500))
def test_any_budget_is_met_with_whole_facts(budget):
    whole = explained(failing_run())
    fitted = whole.within(budget)
    assert tokens(fitted.text) <= budget and set(fitted.facts) <= set(whole.facts)
    assert fitted.dropped == len(whole.facts) - len(fitted.facts)
    assert budget < 110 or "The error began in tool fetch" in fitted.text


def test_deep_chains_cycles_and_orphans_are_survived():
    chain = [span("root", error=True)]
    for _ in range(3000):
        chain.append(span("deep", parent=chain[-1], error=True))
    assert chain[-1].span_id in explained(chain).text
    ring = [span(trace_id="a" * 32, span_id=one * 16, parent_id=other * 16) for one, other in ("bc", "cb", "de", "ff")]
    assert len(Tree(ring).parent) == 4 and "has no ending yet" in explained(ring).text


def test_a_large_trace_gives_a_short_account():
    assert len(explain_run(large_trace(2000)).facts) < 60


def test_the_command_reads_files_with_no_server(tmp_path):
    *_, tool = spans = failing_run()
    log = Log(service="shop", time=START, body="red \x1b[31m", trace_id=tool.trace_id, span_id=tool.span_id)
    (tmp_path / "all.jsonl").write_bytes(otlp_json(agent_run()) + otlp_json(spans) + as_json(logs_request([log])))

    def run(*arguments):
        return CliRunner().invoke(app, ["explain", *arguments, "--file", str(tmp_path / "all.jsonl")])

    shown = run(tool.trace_id[:16].upper()).stdout
    assert "The error began in tool fetch" in shown and "It logged: red \\x1b[31m" in shown
    assert json.loads(run(tool.trace_id, "--json", "--tokens", "100").stdout)["dropped"] > 0
    assert "0 runs" in run("ffff").stderr and "2 runs" in run("0").stderr


def test_time_goes_to_the_model_call_and_not_to_its_plumbing_or_an_idle_listener():
    root = span("POST /chat", duration=10.0)
    call = genai_call(root, start=START + 1, duration=8.0)
    listener = child(root, "POST /chat http receive", 0, 10, attributes={"asgi.event.type": "http.disconnect"})
    text = explained([root, listener, call, child(call, "POST", 1, 9)]).text
    assert "model gpt-4o held the run up for 8.0 s (80%)." in text


def test_a_child_that_starts_after_its_parent_has_ended_is_not_waited_for():
    root = span("root", duration=10.0)
    assert Tree([root, child(root, "background", 12, 20)]).own_time(root) == 10
