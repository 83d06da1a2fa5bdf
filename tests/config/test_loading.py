import re
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.config.load import MAX_BYTES, ConfigError, load_config, parse_config
from reknit.config.model import Config
from reknit.protocol.records import Scope

GOOD = """\
policy: {mode: dry-run, max_cures_per_hour: 3, min_confidence: 0.6, holdout: 0.2}
failures:
  tool_errors:
    limit: 0.3
    cures: [{break_circuit: {for: 10m}}, roll_back_prompt]
  cost_spike:
    over_usd: 0.05
    cures: [{switch_model: {models: {gpt-4o: gpt-4o-mini}}}]
services:
  café: {environment: production, protect: [fraud_check], policy: {mode: live}}
"""


def complaint(text):
    with pytest.raises(ConfigError) as raised:
        parse_config(text)
    return str(raised.value)


def test_a_service_overrides_the_top_level_key_by_key():
    rules = parse_config(GOOD).rules(Scope("café", "production"))
    assert (rules.policy.mode, rules.policy.holdout, rules.protect) == ("live", 0.2, {"fraud_check"})
    assert rules.failures["tool_errors"].cures[0].options.seconds == 600


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    assert parse_config(GOOD.replace("\n", "\r\n").encode(encoding)) == parse_config(GOOD)


def test_another_encoding_is_named_as_the_cause():
    assert "save it as UTF-8" in complaint(GOOD.encode("cp1252"))


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "---\n", "policy:\n  # mode: live\n"])
def test_an_empty_file_only_observes(text):
    assert parse_config(text) == Config()


def test_the_working_folders_file_is_the_default_but_a_named_one_must_exist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config() == Config()
    Path("reknit.yaml").write_text("policy: {mode: live}")
    assert load_config().policy.mode == "live"
    with pytest.raises(ConfigError, match=r"other\.yaml: No such file"):
        load_config(Path("other.yaml"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\npolcy: {}", "2: polcy: .*did you mean 'policy'"),
        ("policy:\n  mode: dry_run", "2: policy.mode: .*did you mean 'dry-run'"),
        ("policy:\n  holdout: 20%", "2: policy.holdout: expected a plain number, such as 0.3, not '20%'"),
        ("policy:\n  holdout: 0,2", "2: policy.holdout: expected a plain number"),
        ("policy:\n  holdout: 20", "2: policy.holdout: must be less than or equal to 0.5, not 20"),
        ("policy: {}\nprotect: []\npolicy: {}", "3: policy: given twice; the first is on line 1"),
        ("protect: fraud_check", "1: protect: expected a list"),
        ("- policy", "1: expected keys with values"),
        ("failures:\n  tool_error: {limit: 0.1}", "2: failures.tool_error: .*did you mean 'tool_errors'.* 'bad'"),
        ("failures:\n  tool_errors:\n    over_usd: 1", "3: failures.tool_errors.over_usd: .*belongs to cost_spike"),
        ("failures:\n  tool_errors:\n    bad: {a: 1}", "3: failures.tool_errors.bad: .*a mode of your own"),
        ("failures:\n  telemetry_silence:\n    limit: 0.1", "3: .*takes enabled, cures, after"),
        (
            "failures:\n  own:\n    bad:\n      '@duraton': 3",
            "4: failures.own.bad.@duraton: .*did you mean '@duration'",
        ),
        ("failures:\n  own:\n    bad: {'@body': x}", "3: .*set 'signal: logs'"),
        ("failures:\n  own:\n    bad: {a: 1}\n    target: '@nam'", "4: failures.own.target: .*did you mean '@name'"),
        ("failures:\n  own:\n    bad:\n      @name: x", "4: .*needs quotes"),
        ("failures:\n  own:\n    bad:\n      a: {ovr: 3}", "4: failures.own.bad.a.ovr: .*did you mean 'over'"),
        ("failures:\n  own:\n    bad:\n      a: {over: }", "4: failures.own.bad.a: give a value"),
        (
            "failures:\n  cost_spike:\n    cures:\n      - page\n      - break_circuit",
            r"5: .*cures\[1\]: .*needs a tool",
        ),
        ("failures:\n  own: {bad: {a: 1}, cures: [break_circuit]}", "2: .*set 'target: gen_ai.tool.name'"),
        ("failures:\n  telemetry_silence: {cures: [limit_runs]}", "2: .*which is silent"),
        ("failures:\n  cost_spike: {cures: [trim_context]}", "2: .*needs max_tokens"),
        ("failures:\n  tool_errors:\n    cures:\n      - break_circut", "4: .*did you mean 'break_circuit'"),
        ("failures:\n  tool_errors:\n    cures:\n      - break_circuit:\n        for: 1m", "5: .*indent 'for' further"),
        ("failures:\n  tool_errors:\n    cures:\n      - break_circuit: {for: 10}", "4: .*for: 10 is not a duration"),
        (
            "failures:\n  cost_spike:\n    cures:\n      - switch_model",
            r"4: .*switch_model.models: this key is required",
        ),
        ("services:\n  a:\n    failures:\n      cost_spik: {}", "4: services.a.failures.cost_spik: .*'cost_spike'"),
        ("page:\n  - notices: true", r"2: page\[0\]: give either url or url_env"),
        ("policy:\n\tmode: live", "2: YAML allows no tabs"),
        ("policy: {mode: live\nprotect: []", "2: .*on line 1"),
        ("policy: {}\n---\nprotect: []", "2: .*single document"),
        ("policy: !!python/object/apply:os.getcwd []", "1: policy: the tag"),
        ("protect: " + "[" * 5000, "1: nested more than 24 deep"),
        ("protect: &a [*a]", "1: .*contain themselves"),
        ("policy: &a {<<: *a}", " a merge .* contains itself"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
            ".*repeat too much",
        ),
        ("#" * (MAX_BYTES + 1), " .*at most 1 MiB"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_is_reported_with_its_file_line_and_key(text, expected):
    assert re.match(rf"reknit\.yaml:{expected}", complaint(text)), complaint(text)


def test_mistakes_in_several_sections_are_all_reported_once_in_order():
    text = "failures:\n  cost_spike: {cures: [{set_knob: {values: {k: [1]}}}]}\npolicy:\n  holdout: 3"
    assert [line.split(":")[1] for line in complaint(text).splitlines()] == ["2", "4"]


def test_a_service_may_adjust_a_mode_that_the_top_level_defines():
    text = "failures:\n  own: {bad: {a: 1}}\nservices:\n  shop: {failures: {own: {limit: 0.1}}}"
    assert parse_config(text).rules(Scope("shop")).measures[0].limit == 0.1


def test_what_looks_like_a_number_or_a_date_stays_as_written_where_text_is_wanted():
    cures = "[{roll_back_prompt: {prompts: {a: 1.10, b: 2026-01-31, c: 010}}}, {set_knob: {values: {t: 0.50, n: 5}}}]"
    config = parse_config(f"failures: {{run_failures: {{limit: 1e-1, cures: {cures}}}}}\nservices: {{no: {{}}}}")
    prompts, knobs = (cure.options.params() for cure in config.failures["run_failures"].cures)
    assert prompts == {"prompts": {"a": "1.10", "b": "2026-01-31", "c": "010"}}
    assert [(type(value), value) for value in knobs["values"].values()] == [(float, 0.5), (int, 5)]
    assert (config.failures["run_failures"].limit, list(config.services)) == (0.1, ["no"])


def test_anchors_and_merges_work():
    config = parse_config("services:\n  a: &a {environment: prod, protect: [x]}\n  b: {<<: *a, environment: test}")
    assert (config.services["b"].environment, config.services["b"].protect) == ("test", ("x",))


@given(st.integers(0, len(GOOD)), st.text("{}[]:,-&*!?<@#'\" \n\t01.a", max_size=4))
def test_a_slip_of_the_hand_never_gives_a_traceback(place, typed):
    with suppress(ConfigError):
        assert isinstance(parse_config(GOOD[:place] + typed + GOOD[place + 1 :]), Config)


def test_a_bare_signoz_key_chooses_signoz():
    assert parse_config("signoz:\n  # url: http://signoz:8080\n").signoz is not None
    assert parse_config("# signoz:\n").signoz is None


def test_a_size_is_read_with_its_unit_and_refused_without():
    sizes = [parse_config(f"max_store_size: {text}").max_store_size for text in ("500MB", "1.5 gb", "8Gi", "2G")]
    assert sizes == [500 * 10**6, 15 * 10**8, 8 * 2**30, 2 * 10**9]
    for text, words in (("10", "write a number and a unit"), ("1,5GB", "not a size"), ("1MB", "at least 10MB")):
        with pytest.raises(ConfigError, match=words):
            parse_config(f"max_store_size: {text}")


@pytest.mark.parametrize("page", ["{0}", "[{0}]", "[{{url: [{0}]}}]", "[{{url_env: {0}}}]", "[{{{0}: true}}]"])
def test_a_mistake_never_repeats_an_address_since_viewers_and_the_log_are_told_of_it(page):
    with pytest.raises(ConfigError, match=r"reknit\.yaml:1: page") as refusal:
        parse_config("page: " + page.format("slack://T1/B2/s3cret"))
    assert "s3cret" not in str(refusal.value)
