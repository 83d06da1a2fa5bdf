"""What every cure must do. A new cure with required options adds a value for each to EXAMPLES."""

import inspect
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from reknit.cures import CURES, Cure, CureRefused, cure_named, cures_applied_by, register
from reknit.cures.base import REQUIRED
from reknit.protocol.leases import Lease

EXAMPLES = {
    "values": {"depth": 3},
    "models": {"big": "small"},
    "url": "http://127.0.0.1/SECRET",
    "handler": "SECRET:restart",
}
PROMPTS = SimpleNamespace(
    versions_in_use=lambda: {"system": "v2", "tone": "v7"},
    is_healthy_version=lambda name, version: name == "tone",
    last_healthy_version=lambda name, version: "v1",
)


def incident(**facts):
    usual = {"service": "shop", "failure": "context_overload", "target_kind": "tool", "target": "search"}
    return SimpleNamespace(**{**usual, "threshold": 1000.0, **facts})


def configured(cure):
    return {one.name: EXAMPLES[one.name] if one.default is REQUIRED else one.default for one in cure.options}


def acts_in_the_guard(cure, params):
    lease = Lease(id="L1", cure=cure.name, params=params, target_kind="tool", target="search", seconds_left=60)
    request = Mock(spec=["model", "trim", "switch"], model="big")
    cure.change_prompt(request, lease)
    cure.route_request(request, lease)
    effects = (
        request.method_calls,
        cure.blocks_tool("search", lease),
        cure.run_limits(lease),
        cure.knob_value("depth", lease),
        cure.prompt_version("system", lease),
        cure.stops_loops,
        cure.asks_person,
    )
    return any(effects)


@pytest.fixture(params=list(CURES))
def cure(request):
    return CURES[request.param]


@pytest.fixture(params=cures_applied_by("guard", "supervisor"))
def applicable(request):
    return CURES[request.param]


def test_it_has_a_file_of_its_own_name(cure):
    assert type(cure).__module__ == f"reknit.cures.{cure.name}"
    assert type(cure).__doc__


def test_it_sets_only_what_the_record_has(cure):
    """A misspelled trait or hook would silently do nothing."""
    own = {name: value for name, value in vars(type(cure)).items() if not name.startswith("_")}
    assert own.keys() <= {"name", *dir(Cure)}
    for name, value in own.items():
        if inspect.isfunction(value):
            assert list(inspect.signature(value).parameters) == list(inspect.signature(getattr(Cure, name)).parameters)


def test_its_options_leave_the_shared_keys_alone(cure):
    names = [option.name for option in cure.options]
    assert len(names) == len(set(names) - {"for", "seconds", "mode", "tool"})


def test_only_what_a_guard_applies_is_held_out(cure):
    assert cure.applied_by == "guard" or not cure.may_hold_out


def test_filling_in_gives_a_whole_lease_and_changes_nothing_else(applicable):
    params = configured(applicable)
    filled = applicable.fill_in(params, incident(), PROMPTS)
    assert params == configured(applicable)
    assert filled.keys() == params.keys()
    assert all(filled[option.name] for option in applicable.options if option.filled_in)
    assert applicable.fill_in(filled, incident(), PROMPTS) == filled
    applicable.check_lease_options([*filled, "tool"] if applicable.needs_tool else filled)
    with pytest.raises(TypeError, match=f"{applicable.name} takes"):
        applicable.check_lease_options([*filled, "unheard_of"])


def test_it_acts_where_it_says_and_nowhere_else(applicable):
    params = applicable.fill_in(configured(applicable), incident(), PROMPTS)
    delivery = Mock(spec=["id", "action", "incident", "variable", "handler", "post", "call_handler"])
    applicable.check_ready(params, delivery)
    applicable.deliver(params, delivery)
    assert acts_in_the_guard(applicable, params) is (applicable.applied_by == "guard")
    assert bool(delivery.method_calls) is (applicable.applied_by == "supervisor")


def test_it_conflicts_with_itself_and_with_no_other_kind(applicable):
    def touched(cure):
        return cure.touches(cure.fill_in(configured(cure), incident(), PROMPTS), incident())

    others = [CURES[name] for name in cures_applied_by("guard", "supervisor") if name != applicable.name]
    assert touched(applicable)
    assert not any(touched(applicable) & touched(other) for other in others)


def test_its_wording_names_it_and_no_secret(cure):
    words = cure.describe(configured(cure))
    assert words.startswith(cure.name)
    assert "SECRET" not in words


@pytest.mark.parametrize(
    ("name", "facts", "expected"),
    [
        ("trim_context", {}, {"max_tokens": 800}),
        ("limit_runs", {"failure": "cost_spike", "threshold": 0.5}, {"max_steps": None, "max_usd": 0.5}),
        ("roll_back_prompt", {}, {"prompts": {"system": "v1"}}),
    ],
)
def test_open_options_are_worked_out(name, facts, expected):
    assert CURES[name].fill_in(configured(CURES[name]), incident(**facts), PROMPTS) == expected


@pytest.mark.parametrize(
    ("name", "facts", "reason"),
    [
        ("break_circuit", {"target_kind": "model"}, "needs a tool"),
        ("switch_model", {"target_kind": "model", "target": "other"}, "no replacement for other"),
        ("trim_context", {"threshold": None}, "needs max_tokens"),
        ("limit_runs", {"failure": "cost_spike", "threshold": None}, "needs max_usd"),
        ("page", {}, "no cure to apply"),
    ],
)
def test_a_cure_that_does_not_suit_says_why(name, facts, reason):
    with pytest.raises(CureRefused, match=reason):
        CURES[name].fill_in(configured(CURES[name]), incident(**facts), PROMPTS)


def test_a_cure_of_another_release_does_nothing():
    unknown = cure_named("reroute")
    assert unknown.describe({"to": "spare"}) == "reroute (to spare)"
    assert not acts_in_the_guard(unknown, {})
    assert "reroute" not in CURES


def test_a_name_is_taken_once():
    with pytest.raises(ValueError, match="already a cure named page"):
        register(type(CURES["page"]))
