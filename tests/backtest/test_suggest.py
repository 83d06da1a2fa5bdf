import ast
import json
import re
from contextlib import closing
from dataclasses import replace

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from reknit.backtest.recording import Recording
from reknit.config.load import parse_config
from reknit.protocol import names
from reknit.protocol.records import Scope
from reknit.suggest.document import as_yaml
from reknit.suggest.suggestion import suggest
from reknit.suggest.text import figure, quoted, scalar
from testkit.files import agent_run, messages
from testkit.recorded_traffic import traffic, write_spans
from testkit.serving import in_process
from testkit.telemetry import START, genai_call, guarded_run
from tests.backtest.test_backtest import backtest, found, reknit

HOSTILE = 'x"}]\npolicy: {mode: live} # \x1b[2J\u202e\u2028\x85\\'


def suggested(spans):
    with closing(Recording(spans, ())) as recording:
        services = suggest(recording)
    return services, as_yaml(services)


def cures_in(text):
    failures = parse_config(text).rules(Scope("shop")).failures
    return {name: [entry.name for entry in failure.cures] for name, failure in failures.items() if failure.cures}


def test_limits_rest_on_the_healthy_runs_so_they_do_not_hide_the_fault():
    spans = traffic(400, swollen=range(300, 400))
    (service,), text = suggested(spans)
    assert (service.healthy_runs, service.fixed) == (295, ["over_usd", "over_tokens"])
    assert parse_config(text).rules(Scope("shop")).failures["context_overload"].over_tokens == 1800
    budget = service.limits["budget.tokens"]
    assert (budget.value, budget.over, budget.of) == (7000, 100, 400)
    assert "A budget of 7,000 would have stopped 25% of past runs (100 of 400)." in text
    assert found(backtest(spans, text)) == [("context_overload", "gpt-4o")]
    assert found(backtest(traffic(400), text)) == []


def test_a_budget_has_room_for_a_calls_output_cap():
    spans = [genai_call(sent=300, more={"gen_ai.request.max_tokens": cap}) for cap in [8000] * 199 + [16_000]]
    (service,), text = suggested(spans)
    tokens, usd = service.limits["budget.tokens"], service.limits["budget.usd"]
    assert (tokens.value, tokens.over, usd.value, usd.over) == (8800, 1, 0.083, 1)
    assert "are assumed" not in text
    assert "4,096 tokens are assumed" in suggested([genai_call()])[1].replace("\n    #", "")


def test_limit_runs_has_room_for_a_prompt_that_turns_out_to_be_cached():
    (service,), _ = suggested([genai_call(sent=90_000, more={names.CACHE_READ_TOKENS: 90_000})])
    assert service.limits["max_usd"].value > 120_000 * 2.5e-6


def test_no_budget_stops_every_run_of_a_rare_kind():
    (service,), _ = suggested([*traffic(300, guarded=True), *traffic(2, guarded=True, name="report", swollen=range(2))])
    assert {limit.over for limit in service.limits.values()} == {0}


def test_embeddings_take_no_step():
    spans = traffic(1)
    root = spans[-1]
    spans += [genai_call(root, received=0, more={names.REQUEST_MODEL: "text-embedding-3-small"}) for _ in range(9)]
    assert suggested(spans)[0][0].limits["budget.steps"].p99 == 2


def test_calls_that_failed_do_not_make_the_tokens_unknown():
    spans = [genai_call(), genai_call(sent=None, received=None, error=True)]
    assert suggested(spans)[0][0].limits["budget.tokens"].unknown == 0


def test_a_days_budget_is_one_environments():
    spans = [genai_call(start=START + 86400 * day, environment=where) for day in range(4) for where in "ab"]
    daily = suggested(spans)[0][0].limits["daily_budget.usd"]
    assert (daily.of, daily.p99) == (4, pytest.approx(0.0035))


def test_scattered_days_give_no_daily_budget():
    spans = [genai_call(start=START + 86400 * day) for day in (0, 9, 30, 31)]
    assert "daily_budget.usd" not in suggested(spans)[0][0].limits


def test_an_agent_behind_another_service_gets_the_suggestion():
    spans = [
        replace(one, service="front") if one.name == "answer" else one for one in traffic(80, swollen=range(50, 80))
    ]
    (service,), _ = suggested(spans)
    assert (service.name, service.healthy_runs, service.models[0].name) == ("shop", 48, "gpt-4o")


def test_a_transcripts_models_are_listed(tmp_path):
    reply = {"role": "assistant", "content": "Hi", "model": "gpt-4o", "cost": 0.01}
    (tmp_path / "chat.json").write_text(json.dumps([{"role": "user", "content": "Hello"}, reply]))
    assert "gpt-4o (1 call)" in reknit("suggest", str(tmp_path), "-o", "-").stdout


def test_sessions_of_one_run_each_give_no_budget():
    assert "session_budget.usd" not in suggested([genai_call(), genai_call(more={names.SESSION: "a"})])[0][0].limits


def test_a_coding_agents_budget_covers_its_subagents_and_its_large_cap():
    call = {names.SESSION: "a", names.REQUEST_MODEL: "claude-sonnet-4-5"}
    (service,), _ = suggested([genai_call(service="claude-code", more=call) for _ in range(20)])
    assert service.code == ["reknit exec --service claude-code --budget-usd 1.4 -- claude"]


def test_a_tool_that_always_fails_still_leaves_runs_to_learn_from():
    (service,), text = suggested(traffic(30, failing=range(30)))
    assert (service.healthy_runs, service.incidents, "budget.usd" in service.limits) == (30, [], True)
    assert "Incidents that last throughout" in text


def test_a_threshold_is_left_to_be_learned_where_runs_differ_in_kind():
    (service,), _ = suggested([*traffic(110, guarded=True), *traffic(5, guarded=True, name="report")])
    assert service.fixed == []


def test_only_cures_with_something_to_act_on_are_listed_and_all_in_a_dry_run():
    _, text = suggested(traffic(20, guarded=True))
    assert parse_config(text).policy.mode == "dry-run"
    assert {cure for cures in cures_in(text).values() for cure in cures} == {
        "break_circuit",
        "trim_context",
        "limit_runs",
    }
    spans = [one for version in "12" for one in guarded_run(stamp={f"{names.PROMPT_PREFIX}answer": version})]
    for model, provider in (("gpt-4o", "openai"), ("gpt-4.1", "openai"), ("claude-sonnet-4-5", "anthropic")):
        spans.append(genai_call(more={names.REQUEST_MODEL: model, names.PROVIDER: provider}))
    _, text = suggested(spans)
    assert cures_in(text)["bad_answers"] == ["roll_back_prompt", "switch_model"]
    (switch,) = parse_config(text).rules(Scope("shop")).failures["model_errors"].cures
    assert switch.options.models == {"gpt-4o": "gpt-4.1", "gpt-4.1": "gpt-4o"}
    assert backtest(spans, text).warnings == []
    for_cost = parse_config(text).rules(Scope("shop")).failures["cost_spike"].cures[0]
    assert for_cost.options.models == {"gpt-4o": "gpt-4.1"}


def test_a_dated_name_from_another_recorder_is_not_vouched_for():
    assert "a dated name" in suggested([genai_call(more={names.REQUEST_MODEL: "gpt-4o-2024-08-06"})])[1]
    assert "a dated name" not in suggested([genai_call()])[1]


def test_without_a_guard_cures_are_commented_out_and_work_once_they_are_not():
    (service,), text = suggested(traffic(20))
    assert cures_in(text) == {}
    assert cures_in(re.sub("# (cures|over_)", r"\1", text))["tool_errors"] == ["break_circuit"]
    assert 'service="shop"' in text
    ast.parse("\n".join(line for line in service.code if not line.startswith("@")))


def test_an_unknown_cost_gives_no_budget_in_dollars():
    (service,), text = suggested([genai_call(more={names.REQUEST_MODEL: "our-own"}) for _ in range(5)])
    assert not any(key.endswith("usd") for key in service.limits)
    assert '"our-own": reknit.Price(' in text


def test_names_stay_text():
    def renamed(one):
        keys = one.attributes.keys() & {names.TOOL, names.MODEL}
        return replace(one, service=HOSTILE, attributes={**one.attributes, **dict.fromkeys(keys, HOSTILE)})

    stamp = {names.PROMPT_PREFIX + HOSTILE: HOSTILE, names.KNOB_PREFIX + HOSTILE: HOSTILE}
    spans = [*map(renamed, traffic(40, failing=range(20, 40), guarded=True, stamp=stamp))]
    spans.append(genai_call(service=HOSTILE, more={names.REQUEST_MODEL: 'x"}]\npolicy: {mode: live}'}))
    _, text = suggested(spans)
    config = parse_config(text)
    assert (list(config.services), config.policy.mode) == ([HOSTILE], "dry-run")
    assert all(line.isprintable() for line in text.split("\n"))


@settings(max_examples=30)
@given(st.text(max_size=20) | st.sampled_from(["no", "null", "1.10", "a: b", "<<", "y", "1e3"]))
def test_any_name_reads_back_as_itself(name):
    assert yaml.safe_load(f"{{{scalar(name)}: {scalar(name)}}}") == {name: name}
    assert ast.literal_eval(quoted(name)) == name


@pytest.mark.parametrize(("value", "written"), [(0.000017, "0.000017"), (2600.0, "2600"), (1e21, "1" + "0" * 21)])
def test_a_figure_has_no_exponent(value, written):
    assert figure(value) == written


def test_it_writes_a_file_that_serve_accepts_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chat.json").write_text(json.dumps({"messages": messages(agent_run())}))
    printed = reknit("suggest", "chat.json").stdout
    assert (tmp_path / "reknit.yaml").read_text() == printed
    assert "No mistakes in reknit.yaml" in reknit("serve", "--check").stdout
    file = write_spans(tmp_path / "traces.jsonl", traffic(5))
    again = reknit("suggest", file, "--json")
    assert (json.loads(again.stdout)["path"], "left as it is" in again.stderr) == (None, True)
    assert "nothing is overwritten" in reknit("suggest", file, "--output", "reknit.yaml", code=1).stderr
    assert (tmp_path / "reknit.yaml").read_text() == printed


def test_the_supervisors_evidence_gives_what_its_files_would(tmp_path):
    spans = [*traffic(20), *traffic(20, guarded=True, service="desk")]
    with in_process(tmp_path) as served:
        served.send(spans)
        assert reknit("suggest", "--url", served.url, "-o", "-").stdout == suggested(spans)[1]
