"""The contract that every built-in failure mode keeps, and the events that each counts as bad."""

from pathlib import Path

import pytest

from reknit.config.failures import Failure
from reknit.config.load import parse_config
from reknit.config.model import Config
from reknit.config.signoz import SigNoz
from reknit.cures import CURES
from reknit.measures import modes
from reknit.measures.modes import MODES
from reknit.measures.predicates import checker
from reknit.protocol import names, signs
from reknit.protocol.records import Span
from reknit.provision.dashboards import dashboards
from reknit.provision.rules import rules

every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def span(kind, attributes=None, *, error=False, duration=0.1):
    stamps = {names.KIND: kind, **(attributes or {})}
    return Span(
        service="s", trace_id="t", span_id="s", name="n", start=0.0, duration=duration, error=error, attributes=stamps
    )


def run(key, value):
    return span(names.RUN, {key: value})


# For each measure that is a share: its mode's settings, a good event and a bad one.
EVENTS = {
    "tool_errors/tool": ({}, span(names.TOOL_CALL), span(names.TOOL_CALL, error=True)),
    "model_errors/model": ({}, span(names.MODEL_CALL), span(names.MODEL_CALL, error=True)),
    "empty_results/tool": (
        {},
        span(names.TOOL_CALL, {signs.RESULT: signs.OK}),
        span(names.TOOL_CALL, {signs.RESULT: signs.EMPTY}),
    ),
    "bad_answers/model": (
        {},
        span(names.MODEL_CALL, {signs.ANSWER: signs.OK}),
        span(names.MODEL_CALL, {signs.ANSWER: signs.REFUSED}),
    ),
    "runaway_loop/run": ({}, span(names.RUN), run(names.RUN_LOOPED, True)),
    "context_overload/model": (
        {"over_tokens": 100},
        run(names.RUN_LARGEST_PROMPT, 100),
        run(names.RUN_LARGEST_PROMPT, 101),
    ),
    "plan_drift/run": ({}, run(names.RUN_DRIFTED, False), run(names.RUN_DRIFTED, True)),
    "cost_spike/run": ({"over_usd": 1}, run(names.RUN_COST, 0.9), run(names.RUN_COST, 1.1)),
    "cost_spike/session": (
        {"session_over_usd": 5},
        span(names.RUN, {names.RUN_COST: 4, names.SESSION_COST: 4}),
        span(names.RUN, {names.RUN_COST: 0.1, names.SESSION_COST: 6}),
    ),
    "slow_calls/model": ({"over_seconds": 2}, span(names.MODEL_CALL), span(names.MODEL_CALL, duration=3)),
    "slow_calls/tool": ({"over_seconds": 2}, span(names.TOOL_CALL), span(names.TOOL_CALL, duration=3)),
    "run_failures/run": ({}, span(names.RUN), span(names.RUN, error=True)),
    "quality_drop/score": (
        {"under_score": 0.8},
        span(names.SCORE, {names.SCORE_VALUE: 0.8}),
        span(names.SCORE, {names.SCORE_VALUE: 0.7}),
    ),
}


def test_each_file_holds_the_mode_of_its_name_in_a_place_of_its_own():
    assert {file.stem for file in Path(modes.__file__).parent.glob("[a-z]*.py")} == set(MODES)
    assert len({mode.position for mode in MODES.values()}) == len(MODES)


@every_mode
def test_its_measures_share_its_name_and_traits(mode):
    traits = {(one.failure, one.is_root_cause, one.is_outcome, one.is_waste, one.is_absence) for one in mode.measures}
    assert len(traits) == 1
    assert len({one.id for one in mode.measures}) == len(mode.measures)
    assert all(0 < one.limit < 1 and one.noun for one in mode.measures)


@every_mode
def test_its_options_and_usual_cures_can_be_configured(mode):
    options = {option.name for option in mode.options}
    assert options <= set(Failure.model_fields)
    assert mode.name in parse_config(f"failures: {{{mode.name}: {{}}}}").rules().failures
    for measure in mode.measures:
        assert measure.size is None or measure.size.setting in options
        assert all(measure.target_kind == "tool" or not CURES[name].needs_tool for name in measure.usual_cures)


@every_mode
def test_signoz_gets_a_rule_for_it_and_a_panel_for_its_share(mode):
    assert mode.name in {rule["labels"].get("failure_mode") for rule in rules(Config(), SigNoz(), "reknit")}
    panels = [panel for one in dashboards(Config(), SigNoz(), "reknit") for panel in one["spec"]["panels"].values()]
    shown = any(panel["spec"]["display"]["name"].startswith(f"{mode.name} by ") for panel in panels)
    assert shown != modes.is_absence(mode.name)


@pytest.mark.parametrize("built_in", modes.BUILT_IN, ids=lambda measure: measure.id)
def test_it_tells_a_bad_event_from_a_good_one_and_counts_no_fork(built_in):
    settings, good, bad = EVENTS[built_in.id]
    config = Config.model_validate({"failures": {built_in.failure: {"limit": 0.42, **settings}}})
    (measure,) = (one for one in config.rules().measures if one.id == built_in.id)
    is_event, is_bad = checker(measure.event), checker(measure.bad)
    assert measure.limit == 0.42
    assert (is_event(good), is_bad(good), is_event(bad), is_bad(bad)) == (True, False, True, True)
    assert not is_event(span(bad.attributes[names.KIND], {**bad.attributes, names.FORK_OF: "run"}))
