import json

import hcl2
import pytest

from reknit.config.model import Config
from reknit.measures.modes import FAILURES
from reknit.provision.export import files
from testkit.signoz import openapi
from testkit.signoz.stand_in import KEY, VIEWER_KEY
from tests.signoz import awkward
from tests.signoz.awkward import SERVICE, TOOL, configure, evaluate, reknit

CHANNELS, RULES, DASHBOARDS = "/api/v1/channels", "/api/v2/rules", "/api/v2/dashboards"
HERE = ("--supervisor-url", "http://reknit.internal:7318")
TOKEN = "webhook-token-55"


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("REKNIT_WEBHOOK_TOKEN", TOKEN)


def exported(config, folder):
    made = files(Config.model_validate(config), "json")
    return {name.split("/")[1][:-5]: json.loads(text) for name, text in made.items() if name.startswith(folder)}


def actions(*options):
    result = reknit("apply", "--json", *options)
    assert result.exit_code == 0, result.output
    assert TOKEN not in result.output
    return {one["name"]: one["action"] for one in json.loads(result.stdout)["changes"] if one["action"] != "keep"}


def test_an_export_needs_no_server_and_has_a_rule_for_each_failure_mode_and_five_dashboards(tmp_path):
    assert reknit("export", "--format", "json", "--out", "out").exit_code == 0
    rules = [json.loads(path.read_text()) for path in tmp_path.glob("out/rules/*.json")]
    assert {rule["labels"].get("failure_mode") for rule in rules} == {*FAILURES, None}
    assert sorted(path.stem.removeprefix("reknit-") for path in tmp_path.glob("out/dashboards/*.json")) == [
        *("agent-fleet", "per-step-reliability", "recovery-loop", "signal-integrity", "token-economics")
    ]


def test_every_export_is_valid_by_the_openapi_file(shared):
    for folder, path in (("rules", RULES), ("dashboards", DASHBOARDS)):
        for body in exported(awkward.CONFIG, folder).values():
            assert openapi.mistakes(shared, "POST", path, body) == []


def test_the_openapi_check_finds_a_wrong_field_deep_in_a_query(shared):
    rule = exported({}, "rules")["reknit-tool_errors"]
    rule["condition"]["compositeQuery"]["queries"][0]["spec"]["group_by"] = []
    assert openapi.mistakes(shared, "POST", RULES, rule)
    dashboard = exported({}, "dashboards")["reknit-agent-fleet"]
    dashboard["spec"]["panels"]["panel-01"]["spec"]["queries"][0]["spec"]["plugin"]["spec"]["signal"] = "spans"
    assert openapi.mistakes(shared, "POST", DASHBOARDS, dashboard)


@pytest.mark.parametrize("form", ["json", "terraform"])
def test_no_secret_is_exported(signoz, tmp_path, form):
    configure(tmp_path, supervisor_url=HERE[1])
    assert reknit("export", "--format", form, "--out", "out").exit_code == 0
    text = "".join(path.read_text() for path in tmp_path.glob("out/**/*.*"))
    assert ("tool_errors" in text, KEY in text, TOKEN in text, signoz.requests) == (True, False, False, [])


def test_an_export_names_the_rules_that_an_earlier_one_left(tmp_path):
    reknit("export", "--out", "out")
    configure(tmp_path, {"failures": {"plan_drift": {"enabled": False}}})
    assert "reknit-plan_drift.json; delete it" in reknit("export", "--out", "out").stderr


def test_names_stay_literal_in_terraform():
    text = files(Config.model_validate(awkward.CONFIG), "terraform")["rules.tf"]
    rules = exported(awkward.CONFIG, "rules")
    assert len(hcl2.loads(text)["resource"]) == len(rules)
    assert "${" not in text
    assert "%{" not in text
    # Without templates, a string in Terraform reads as one in JSON does.
    written = {json.loads(line.split(" = ", 1)[1]) for line in text.splitlines() if line.split()[:1] == ["expression"]}
    specs = [one["spec"] for rule in rules.values() for one in rule["condition"]["compositeQuery"]["queries"]]
    assert {spec["filter"]["expression"] for spec in specs if "filter" in spec} <= written


def test_a_rule_measures_its_own_services_and_passes_over_a_thin_minute(source):
    now = source.now()
    source.send(awkward.traffic(now) + awkward.traffic(now, "shop", "default", failing=10))
    source.send(awkward.traffic(now, "quiet", "default", runs=2))
    found = {
        rule["condition"]["thresholds"]["spec"][0]["target"]: evaluate(
            source.client, rule["condition"]["compositeQuery"]["queries"], now, now + 60
        )
        for rule in exported(awkward.CONFIG, "rules").values()
        if rule["labels"].get("failure_mode") == "tool_errors"
    }
    assert found == {30: {("default", TOOL, "shop"): [50]}, 10: {('pro"d', TOOL, SERVICE): [20]}}


def test_every_panel_can_be_evaluated(source):
    now = source.now()
    source.send(awkward.traffic(now))
    shown = {
        title: evaluate(source.client, queries, now, now + 60, kind)
        for dashboard in exported(awkward.CONFIG, "dashboards").values()
        for title, queries, kind in awkward.panel_queries(dashboard)
    }
    assert shown["Runs"] == {('pro"d', SERVICE): [20]}
    assert shown["Spend by service, USD"] == {(SERVICE,): [0.2]}
    assert shown[f"tool_errors by tool: calls failed, in {SERVICE}"] == {(TOOL, SERVICE): [20]}


def test_a_dry_run_says_what_apply_then_does_and_a_second_apply_writes_nothing(signoz, tmp_path):
    configure(tmp_path)
    planned = actions(*HERE, "--dry-run")
    assert (set(planned.values()), signoz.writes()) == ({"create"}, [])
    assert actions(*HERE) == planned
    assert len(signoz.writes()) == len(planned) == sum(map(len, signoz.stored.values()))
    assert actions(*HERE) == actions() == {}
    assert len(signoz.writes()) == len(planned)


def test_apply_follows_the_configuration_and_touches_only_what_it_made(signoz, tmp_path, monkeypatch):
    actions(*HERE)
    ours = next(iter(signoz.stored[RULES].values()))
    theirs = {
        "a": {"id": "a", "alert": "disk-full", "labels": None},
        "b": ours | {"id": "b", "alert": f"{ours['alert']} - Copy"},
        "c": ours | {"id": "c", "alert": f"{ours['alert']}-strict"},
    }
    signoz.stored[RULES] |= theirs
    for number in range(120):
        signoz.stored[DASHBOARDS] = {f"d{number}": {"id": "d", "name": "d", "tags": []}} | signoz.stored[DASHBOARDS]
    configure(tmp_path, {"failures": {"tool_errors": {"limit": 0.2}, "plan_drift": {"enabled": False}}})
    monkeypatch.setenv("REKNIT_WEBHOOK_TOKEN", "a-new-one")
    assert actions(*HERE) == {
        "reknit": "update",
        "reknit-tool_errors": "update",
        "reknit-plan_drift": "delete",
        "reknit-agent-fleet": "update",
    }
    assert actions(*HERE) == {}
    assert theirs.items() <= signoz.stored[RULES].items()


def test_two_supervisors_keep_apart(signoz, tmp_path):
    actions(*HERE)
    configure(tmp_path, name="reknit-staging")
    assert set(actions(*HERE).values()) == {"create"}


def test_something_of_the_same_name_is_left_alone_and_reported(signoz):
    signoz.stored[RULES]["a"] = theirs = {"id": "a", "alert": "reknit-tool_errors", "labels": {}}
    result = reknit("apply", *HERE)
    assert (result.exit_code, signoz.stored[RULES]["a"]) == (1, theirs)
    assert "did not make them: rule reknit-tool_errors" in result.stderr


HOOK = {"url": "http://elsewhere:7318/webhooks/signoz", "http_config": {"authorization": {"type": "Bearer"}}}


@pytest.mark.parametrize(
    "body",
    [
        {"webhook_configs": [HOOK | {"http_config": {"basic_auth": {"username": "a", "password": "b"}}}]},
        {"webhook_configs": [HOOK], "slack_configs": [{"channel": "#on-call"}]},
    ],
)
def test_a_channel_that_someone_else_pointed_at_reknit_is_not_overwritten(signoz, body):
    signoz.stored[CHANNELS]["c"] = {"id": "c", "name": "reknit", "data": json.dumps(body)}
    result = reknit("apply", *HERE)
    assert (result.exit_code, "did not make" in result.stderr, signoz.writes()) == (1, True, [])


def test_a_quiet_supervisor_is_reported_to_people_directly(signoz, tmp_path):
    configure(tmp_path, people=["on-call"])
    assert "no channel 'on-call'" in reknit("apply", *HERE).stderr
    signoz.stored[CHANNELS]["c"] = {"id": "c", "name": "on-call", "data": '{"slack_configs": []}'}
    actions(*HERE)
    (quiet,) = (rule for rule in signoz.stored[RULES].values() if rule["alert"] == "reknit-supervisor_quiet")
    assert quiet["condition"]["thresholds"]["spec"][0]["channels"] == ["on-call"]


@pytest.mark.parametrize(
    ("variables", "options", "advice"),
    [
        ({}, (), "--supervisor-url"),
        ({"SIGNOZ_URL": ""}, HERE, "set SIGNOZ_URL"),
        ({"SIGNOZ_URL": "signoz:8080"}, HERE, "whole address"),
        ({"SIGNOZ_URL": "http://127.0.0.1\xa0:8080"}, HERE, "whole address"),
        ({"SIGNOZ_URL": "http://me:mistyped-key/@127.0.0.1"}, HERE, "whole address"),
        ({"SIGNOZ_API_KEY": ""}, HERE, "Set SIGNOZ_API_KEY"),
        ({"SIGNOZ_API_KEY": "mistyped-key"}, HERE, "Check the API key"),
        ({"SIGNOZ_API_KEY": VIEWER_KEY}, HERE, "signoz-admin"),
        ({"REKNIT_WEBHOOK_TOKEN": ""}, HERE, "Set REKNIT_WEBHOOK_TOKEN"),
    ],
)
def test_what_is_missing_is_named(signoz, monkeypatch, variables, options, advice):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    result = reknit("apply", *options)
    assert (result.exit_code, advice in result.stderr, "mistyped-key" in result.output) == (1, True, False)
    assert not any(signoz.stored.values())
