import json
from dataclasses import replace
from fractions import Fraction
from math import comb
from random import Random

import pytest
from typer.testing import CliRunner

from reknit.cli import app
from reknit.evidence.attributes import ARGUMENTS, RESULT, UNSEEN_CALLS
from reknit.explain.gate.decision import decide, gated_runs
from reknit.explain.gate.limits import GateLimit, parse_limits
from reknit.explain.gate.permutation import chance_of_sum
from reknit.explain.scan import scan
from reknit.protocol import names
from testkit.files import agent_run
from testkit.recorded_traffic import traffic, write_spans
from testkit.telemetry import genai_call, span


def runs_of(spans):
    return gated_runs(scan([replace(one, attributes=dict(one.attributes)) for one in spans]))


def without_content(spans):
    return [
        replace(one, attributes={key: one.attributes[key] for key in one.attributes.keys() - {ARGUMENTS, RESULT}})
        for one in spans
    ]


def answers(*reasons):
    return [genai_call(more={"gen_ai.response.finish_reasons": reason and [reason]}) for reason in reasons]


UNPRICED = genai_call(more={names.REQUEST_MODEL: "our-own"})
ONLY_TOOLS = [one for one in traffic(10) if one.name != "chat"]
HEALTH_CHECKS = [span("GET /health") for _ in range(100)]


def refused(message):
    return [genai_call(sent=None, received=None, error=True, message=message)]


def without_calls(runs, **fields):
    return [span("answer", {names.OPERATION: "invoke_agent"}, **fields) for _ in range(runs)]


@pytest.mark.parametrize(
    ("written", "spans", "expected"),
    [
        ("errors", traffic(10), "passed"),
        ("errors", traffic(10, failing=[3]), "failed"),
        ("tool_errors=1", traffic(10, failing=[3]), "passed"),
        ("tool-errors > 10%", traffic(10, failing=[3]), "passed"),
        ("errors=0.09", traffic(10, failing=[3]), "failed"),
        ("model_errors", traffic(10, failing=[3]), "passed"),
        ("model_errors", refused("BadRequestError: invalid schema for function 'search'"), "failed"),
        ("model_errors", refused("This model's maximum context length is 8192 tokens"), "failed"),
        ("model_errors", refused("CancelledError"), "passed"),
        ("model_errors", ONLY_TOOLS, "unknown"),
        ("cost=1", ONLY_TOOLS, "unknown"),
        ("tool_errors,loops,run_failures", ONLY_TOOLS, "passed"),
        ("tool_errors", [*traffic(3), genai_call(more={UNSEEN_CALLS: True})], "unknown"),
        ("run_failures", without_calls(3, error=True), "failed"),
        ("run_failures=20%", [*traffic(3), *without_calls(3, error=True), *HEALTH_CHECKS], "failed"),
        ("run_failures=20%", [*traffic(3), *without_calls(3, error=True), *without_calls(9)], "passed"),
        ("loops=5%", [*agent_run(8, looping=True), *HEALTH_CHECKS], "failed"),
        ("run_failures", traffic(10)[:-1], "unknown"),
        ("run_failures=1", traffic(10)[:-1], "passed"),
        ("errors,loops,cost=1", [span("GET /health")], "unknown"),
        ("loops", agent_run(8, looping=True), "failed"),
        ("loops", agent_run(8), "passed"),
        ("loops", without_content(agent_run(8)), "unknown"),
        ("loops", without_content(agent_run(3)), "passed"),
        ("bad_answers", answers("stop", "content_filter"), "failed"),
        ("bad_answers", answers("tool_calls", None), "unknown"),
        ("bad_answers=50%", answers("tool_calls", None), "passed"),
        ("cost=0.007", [genai_call(), genai_call()], "passed"),
        ("cost=0.0069", [genai_call(), genai_call()], "failed"),
        ("run_cost=0.004", [genai_call(), genai_call()], "passed"),
        ("cost=100", [genai_call(), UNPRICED], "unknown"),
        ("cost=0.001", [genai_call(), UNPRICED], "failed"),
    ],
)
def test_a_limit_passes_only_if_it_holds_whatever_is_unknown(written, spans, expected):
    assert decide(runs_of(spans), parse_limits([written]), None).result == expected


def test_limits_may_be_typed_in_several_ways():
    expected = [GateLimit("loops", Fraction(1, 20), is_share=True), GateLimit("cost", Fraction(5, 2))]
    assert parse_limits(["Loops:5 %, cost=$2.50"]) == parse_limits(["loops=.05", "cost>2.5"]) == expected


@pytest.mark.parametrize("written", ["", "loop", "loops=", "loops=1.0", "loops=0,5", "loops=-1", "cost", "cost=nan"])
def test_a_limit_that_could_mean_several_things_is_refused(written):
    with pytest.raises(ValueError, match=r"such as|as in|did you mean"):
        parse_limits([written])


def test_what_a_shell_leaves_of_a_sum_with_a_dollar_sign_is_refused():
    with pytest.raises(ValueError, match="for the shell to read"):
        parse_limits(["cost=.50"])


def results(now, before):
    return {check.name: check.result for check in decide(runs_of(now), [], runs_of(before)).checks}


def test_only_a_rise_beyond_chance_fails():
    before = traffic(40, failing=[1, 2])
    assert results(traffic(40, failing=range(20)), before)["tool_errors"] == "failed"
    assert results(traffic(40, failing=range(5)), before)["tool_errors"] == "passed"
    assert results(before, traffic(40, failing=range(20)))["tool_errors"] == "passed"
    found = results(traffic(40, swollen=range(12)), before)
    assert (found["cost"], found["tokens"], found["bad_answers"]) == ("failed", "failed", "skipped")


def test_runs_that_fail_before_their_first_call_are_a_regression():
    assert results([*traffic(20), *without_calls(20, error=True)], traffic(40))["run_failures"] == "failed"


def test_a_rise_among_too_few_runs_or_a_figure_that_became_unknown_does_not_pass():
    assert results(traffic(3, failing=range(3)), traffic(3))["tool_errors"] == "unknown"
    assert results([*traffic(20), UNPRICED], traffic(20))["cost"] == "unknown"
    assert decide(runs_of(traffic(5)), [], runs_of([span("GET /health")])).result == "unknown"


def test_one_sessions_runs_are_one_piece_of_evidence():
    def chats(failing):
        spans = traffic(200, failing=failing)
        return [
            replace(one, attributes={**one.attributes, names.SESSION: f"s{n // 60}"}) for n, one in enumerate(spans)
        ]

    assert results(chats(range(20)), chats(()))["tool_errors"] == "passed"
    assert results(chats(range(0, 200, 10)), chats(()))["tool_errors"] == "failed"


@pytest.mark.parametrize(("size", "bad"), [(10, 4), (300, 4)])
def test_the_chance_is_near_the_exact_one(size, bad):
    exact = comb(size, bad) / comb(2 * size, bad)
    assert chance_of_sum([1] * bad + [0] * (size - bad), [0] * size, 0.01) == pytest.approx(exact, rel=0.5)


def test_random_halves_seldom_fail():
    runs = runs_of(traffic(60, failing=range(9), swollen=range(5, 11)))
    random = Random(0)
    failures = 0
    for _ in range(40):
        random.shuffle(runs)
        failures += decide(runs[:30], [], runs[30:]).result != "passed"
    assert failures <= 1


def test_the_command_has_statuses_of_its_own_and_takes_its_json_as_a_baseline(tmp_path):
    def scanned(*arguments):
        return CliRunner().invoke(app, ["scan", *arguments], catch_exceptions=False)

    good = write_spans(tmp_path / "good.jsonl", traffic(20))
    bad = write_spans(tmp_path / "bad.jsonl", traffic(20, failing=range(20)))
    saved = tmp_path / "saved.json"
    saved.write_text(scanned(good, "--json").stdout, encoding="utf-16")
    assert scanned(bad).exit_code == 0
    assert [scanned(good, "--fail-on", one).exit_code for one in ("errors", "eror", "bad_answers")] == [0, 2, 4]
    assert "20 of 20 tool calls failed (100%); the limit is 5%." in scanned(bad, "--fail-on", "errors=5%").stdout
    for baseline in (good, str(saved)):
        result = scanned(bad, "--against", baseline, "--json")
        assert (result.exit_code, json.loads(result.stdout)["gate"]["result"]) == (3, "failed")
        assert scanned(good, "--against", baseline).exit_code == 0
    assert scanned(good, "--against", str(tmp_path / "missing")).exit_code == 1
    saved.write_text(scanned(good, "--json").stdout[:-50])
    assert "this saved scan is damaged" in scanned(good, "--against", str(saved)).stderr
