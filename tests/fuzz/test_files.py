"""Spoilt files: each is read, or refused with a message that names it."""

import gzip
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import note
from typer.testing import CliRunner

import reknit
from reknit.cli import app
from reknit.config.load import ConfigError, load_config
from reknit.guard.plans import rules
from testkit.files import WRITERS, agent_run, messages
from testkit.program_files import PROGRAMS
from tests.fuzz.mutations import damaged, fuzz, spoilt

RUN = agent_run(2)
USAGE = {"input_tokens": 9, "output_tokens": 2, "cache_read_input_tokens": 1, "cache_creation": {"a": 1}}
CHAT_USAGE = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11, "prompt_tokens_details": {"a": 1}}
USE = {"type": "tool_use", "id": "t1", "name": "search", "input": {"q": 1}}
OBSERVATION = {"id": "o1", "traceId": "t1", "startTime": "2027-01-01T00:00:00Z", "endTime": "2027-01-01T00:00:01Z"}
GENERATION = {"type": "GENERATION", "model": "gpt-4o", "usageDetails": {"input": 9, "total": 11}, "totalCost": 0.1}
DOCUMENTS = {
    **{
        name: json.JSONDecoder().raw_decode(WRITERS[name](RUN).decode())[0]
        for name in ("otlp-json", "tempo", "jaeger", "console")
    },
    **{f"{name} records": list(write(RUN)) for name, write in PROGRAMS.items()},
    "chat": {
        "id": "c1",
        "model": "gpt-4o",
        "messages": messages(agent_run(4, looping=True)),
        "response": {"usage": CHAT_USAGE, "cost": 0.1, "choices": [{"message": {"content": "At nine."}}]},
    },
    "messages": [
        {"role": "assistant", "model": "claude-sonnet-4-5", "usage": USAGE, "content": [USE]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text"}]}]},
    ],
    "langfuse": {
        "observations": [
            OBSERVATION | GENERATION,
            OBSERVATION | {"id": "o2", "parentObservationId": "o1", "type": "TOOL", "name": "a", "level": "ERROR"},
            OBSERVATION | {"id": "o3", "type": "TOOL", "input": {"q": 1}, "output": "none"},
        ]
    },
}
CONFIG = """
policy: {mode: live, max_cures_per_hour: 3, holdout: 0.2, max_cure_time: 2h}
protect: [pay]
retention: 7d
failures:
  tool_errors: {limit: 0.3, cures: [{break_circuit: {for: 10m}}, roll_back_prompt]}
  cost_spike: {over_usd: 0.05, cures: [{switch_model: {models: {gpt-4o: gpt-4o-mini}}}, {limit_runs: {max_steps: 9}}]}
  context_overload: {over_tokens: 9000, cures: [{set_knob: {values: {top_k: 3}}}]}
  telemetry_silence: {after: 5m, cures: [{call_webhook: {url: "http://127.0.0.1:9/restart"}}]}
  mine: {events: {kind: search}, bad: {hits: {under: 1}}, target: gen_ai.tool.name}
services:
  shop: {environment: production, policy: {mode: dry-run}, failures: {mine: {limit: 0.5}}}
page: [{url: "http://127.0.0.1:9/page", notices: false}]
signoz: {url: "http://127.0.0.1:9", otlp: "http://127.0.0.1:9", poll: 2s}
"""
PLAN = (Path(__file__).parents[2] / "examples/flight-plan.yaml").read_text()
YAML = ["&a ", "*a ", "&a [*a] ", "<<: ", "? ", "!!set ", "!!binary ", "!!int ", "!!float ", "!!bool ", "!!timestamp "]
YAML += ["!x ", "2027-13-45 #", "0x_ #", ".nan #", "1:2:3 #", "=", "---\n", "\t", '"\\ud800" #', '"\\U99999999" #']


def spoilt_yaml(rng, text):
    if rng.random() < 0.6:
        return spoilt(rng, yaml.safe_load(text))  # JSON is YAML
    at = rng.choice([at + 1 for at, character in enumerate(text) if character in " \n"])
    note(f"{(typed := rng.choice(YAML))} at {at}")
    return (text[:at] + typed + text[at:]).encode() if rng.random() < 0.75 else damaged(rng, text.encode())


def scan(path, content, *options):
    path.write_bytes(content)
    result = CliRunner().invoke(app, ["scan", str(path), *options], catch_exceptions=False)
    assert result.exit_code == 0 or path.name in result.stderr
    if options and result.exit_code == 0:
        json.loads(result.stdout, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))
    return result.exit_code


@pytest.mark.parametrize("format", DOCUMENTS)
def test_scan_reports_on_a_spoilt_document_or_names_the_file(tmp_path, format):
    @fuzz(15)
    def check(rng):
        scan(tmp_path / "runs.json", spoilt(rng, DOCUMENTS[format]), *rng.choice([(), ("--json",)]))

    assert scan(tmp_path / "runs.json", json.dumps(DOCUMENTS[format]).encode()) == 0
    check()


@fuzz(40)
def test_scan_reports_on_damaged_bytes_or_names_the_file(tmp_path, rng):
    content = rng.choice(list(WRITERS.values()))(RUN) * 2
    scan(tmp_path / "runs", damaged(rng, gzip.compress(content, mtime=0) if rng.random() < 0.2 else content))


def test_a_configuration_is_usable_or_refused(tmp_path):
    path = tmp_path / "reknit.yaml"

    @fuzz(60)
    def check(rng):
        path.write_bytes(spoilt_yaml(rng, CONFIG))
        try:
            load_config(path).all_measures()
        except ConfigError as error:
            assert path.name in str(error)

    path.write_text(CONFIG)
    assert load_config(path).all_measures()
    check()


@fuzz(80)
def test_a_plan_is_usable_or_refused(tmp_path, rng):
    path = tmp_path / "plan.yaml"
    path.write_bytes(spoilt_yaml(rng, PLAN))
    try:
        plan = reknit.Plan.load(path)
    except ValueError as error:
        assert path.name in str(error)
        return
    _, _, broken = rules.assess(plan, rules.Progress(), "book_flight", {"to": "LIS", "price": 500}, False)
    assert not broken or rules.explain(plan, "book_flight", broken)


def test_a_time_that_cannot_be_printed_is_refused(tmp_path):
    document = DOCUMENTS["console"] | {"start_time": "0001-01-01T00:00:00+23:59"}
    assert scan(tmp_path / "runs.json", json.dumps(document).encode(), "--json") != 0


def test_an_escape_that_is_no_character_is_refused(tmp_path):
    (path := tmp_path / "reknit.yaml").write_text('protect: ["\\U99999999"]')
    with pytest.raises(ConfigError, match=r"reknit\.yaml:1"):
        load_config(path)
