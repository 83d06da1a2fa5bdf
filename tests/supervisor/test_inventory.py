import logging

import pytest

from reknit.config.load import parse_config
from reknit.config.model import Config
from reknit.cures.base import NamedThing
from reknit.protocol import names
from reknit.protocol.records import Scope
from reknit.supervisor import Supervisor
from reknit.supervisor.inventory.record import MAX_NAMES, Inventory
from reknit.supervisor.inventory.recorder import stored_inventories
from reknit.supervisor.inventory.unknown_names import unknown_names
from testkit.helpers import eventually
from testkit.serving import in_process
from testkit.simulated.memory import MemorySource
from testkit.telemetry import START, guarded_run, span

SETTINGS = {f"{names.PROMPT_PREFIX}answer": "v2", f"{names.KNOB_PREFIX}max_docs": 15}


def inventory(service="shop"):
    shown = Inventory(Scope(service), START)
    for one in guarded_run(stamp=SETTINGS):
        shown.add(one, START)
    return shown


def cure(written):
    return f"failures: {{run_failures: {{cures: [{written}]}}}}"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("protect: [serch]", "protect: shop has never shown the tool 'serch'; did you mean 'search'?"),
        ("protect: [refund]", "the tool 'refund'; seen were 'search'."),
        (cure("switch_model: {models: {gpt4o: gpt-4.1}}"), "the model 'gpt4o'; did you mean 'gpt-4o'?"),
        (cure("switch_model: {models: {gpt-4o-2024-08-06: gpt-4.1}}"), "did you mean 'gpt-4o'?"),
        (cure("switch_model: {models: {gpt-4o: gpt4.1-mini}}"), "price list; did you mean 'gpt-4.1-mini'?"),
        (cure("set_knob: {values: {max_doc: 5}}"), "the knob 'max_doc'; did you mean 'max_docs'?"),
        (cure("roll_back_prompt: {prompts: {anser: v1}}"), "the prompt 'anser'; did you mean 'answer'?"),
        (cure("roll_back_prompt: {prompts: {answer: '1'}}"), "the version '1' of the prompt 'answer'; seen were 'v2'."),
        ("gateway: {failover: {GPT-4o: gpt-4.1}}", "gateway.failover: shop has never shown the model 'GPT-4o'"),
        ("gateway: {failover: {gpt-4o: gpt4.1-mini}}", "price list; did you mean 'gpt-4.1-mini'?"),
        ("failures: {own: {bad: {gen_ai.tool.name: Search}}}", "failures.own.bad: shop has never shown the tool"),
        ("services: {shop: {protect: [serch]}}", "services.shop.protect: shop has never shown"),
        ("services: {shops: {}}", "services.shops: no service of this name has reported; did you mean 'shop'?"),
        ("services: {shop: {environment: prod}}", "never reported from 'prod', only from 'default'."),
    ],
)
def test_a_name_that_was_never_shown_is_warned_of_with_the_near_miss(written, expected):
    (warning,) = unknown_names(parse_config(written), [inventory()])
    assert expected in warning
    assert unknown_names(parse_config(written), []) == []


@pytest.mark.parametrize(
    "written",
    [
        "protect: [search]",
        cure("switch_model: {models: {gpt-4o: gpt-4.1}}"),
        cure("switch_model: {models: {gpt-4o: our-deployment}, provider: spare}"),
        cure("set_knob: {values: {max_docs: 5}}"),
        cure("roll_back_prompt: {prompts: {answer: v2}}"),
    ],
)
def test_a_name_that_any_service_has_shown_is_not(written):
    assert unknown_names(parse_config(written), [Inventory(Scope("other"), START), inventory()]) == []


def test_made_up_names_are_bounded_push_out_no_lasting_one_and_end_certainty():
    shown = inventory()
    later = START + 7200
    shown.add(guarded_run()[0], later)
    for number in range(3 * MAX_NAMES):
        shown.add(span(attributes={names.KIND: names.TOOL_CALL, names.TOOL: f"tool-{number}"}), later + number)
    assert len(shown.names("tool")) <= MAX_NAMES
    assert "search" in shown.names("tool")
    assert shown.complaint(NamedThing("tool", "tool-0")) is None
    assert shown.complaint(NamedThing("model", "gpt4o")).endswith("did you mean 'gpt-4o'?")


def test_the_record_outlives_a_restart_and_leaves_forks_out(state_store):
    for stamp in (SETTINGS, {f"{names.PROMPT_PREFIX}answer": "v3"}, {f"{names.KNOB_PREFIX}k": 1, names.FORK_OF: "a"}):
        source = MemorySource()
        for one in guarded_run(stamp=stamp):
            source.add(one, START)
        Supervisor(Config(), source, state_store, clock=lambda: START).tick()
    shown = stored_inventories(state_store)[Scope("shop")]
    assert (shown.names("model"), shown.names("tool"), shown.names("knob")) == (["gpt-4o"], ["search"], ["max_docs"])
    assert (list(shown.versions("answer")), shown.knob_value("max_docs")) == (["v2", "v3"], 15)


def test_status_reload_and_the_next_start_all_warn(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reknit.yaml").write_text("protect: [serch]")
    config = parse_config("protect: [serch]")
    expected = ["protect: shop has never shown the tool 'serch'; did you mean 'search'?"]
    with in_process(tmp_path, config) as served:
        served.send(guarded_run())
        eventually(lambda: served.get("status")["warnings"] == expected)
        assert served.http.post("/api/v1/reload", headers=served.bearer("operator")).json()["warnings"] == expected
    caplog.clear()
    with caplog.at_level(logging.WARNING), in_process(tmp_path, config):
        eventually(lambda: expected[0] in caplog.messages)
