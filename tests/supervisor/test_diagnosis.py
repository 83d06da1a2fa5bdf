"""The sentences of a diagnosis, and where they are shown."""

from dataclasses import replace
from functools import partial

import pytest

import reknit
from reknit.cli.views.incidents import show_incident
from reknit.config.cures import CureEntry
from reknit.explain.contrast import ComparedRun, contrast
from reknit.protocol import names, signs
from reknit.server.api.series import window
from reknit.server.console.chart import draw
from reknit.server.saved_series import IncidentSeries
from reknit.supervisor import Supervisor
from reknit.supervisor.controls import Controls
from reknit.supervisor.diagnosis.causes import Deferrals
from reknit.supervisor.incidents.report import markdown
from testkit import planted_worlds
from testkit.simulated import guarded_traffic, silent_failures
from testkit.simulated.world import Call, Ending, World
from tests.supervisor.changing import Service, model, spans_of, tool

TIMEOUT = tool(seconds=5, error=True, **{names.ERROR_TYPE: "TimeoutError", names.ERROR_PLACE: "tools.py:40"})


def refused_with(status):
    return model(error=True, **{names.ERROR_TYPE: "APIStatusError", names.HTTP_STATUS: status})


@pytest.fixture
def service(state_store):
    service = Service(state_store, {"failures": {"slow_calls": {"enabled": False}}})
    service.play(40, tool(), model(**{signs.ANSWER: signs.OK}))
    return service


def test_it_says_what_fails_where_and_after_how_long(service):
    service.now += 5
    service.play(20, TIMEOUT, model())
    assert service.incident.diagnosis.text == (
        "search raises TimeoutError at tools.py:40 after 5.0 s. "
        "Nothing changed on your side, so look to the service behind search."
    )
    assert service.incident.diagnosis.confidence is None


def play_nested(service, runs, *calls):
    """Each call is made by the next."""
    for _ in range(runs):
        service.now += 0.5
        *spans, run = spans_of(calls, service.now)
        for span, caller in zip(spans, [*spans[1:], run], strict=True):
            service.source.add(replace(span, parent_id=caller.span_id), service.now)
        service.source.add(run, service.now)
        service.supervisor.tick()


DOWN = tool("index", error=True, **{names.ERROR_TYPE: "failed_result", names.HTTP_STATUS: 503})


@pytest.mark.parametrize(
    ("calls", "target"),
    [([DOWN], "index"), ([DOWN, tool("rank", error=True)], "index"), ([refused_with(503)], "gpt-4o")],
)
def test_a_tool_that_fails_because_of_what_it_calls_is_a_symptom(service, calls, target):
    play_nested(service, 30, *calls, tool(error=True))
    assert service.incident.target == target
    assert "tool_errors on search" in service.incident.symptoms


def test_it_has_its_own_incident_if_what_it_calls_is_well_elsewhere(service):
    for _ in range(12):
        service.play(8, tool("index"))
        play_nested(service, 1, DOWN, tool(error=True))
    assert service.incident.diagnosis.text == (
        "search fails when index, which it calls, returns an error as its result (HTTP 503). "
        "Nothing changed on your side, so look to the service behind search."
    )


def test_or_if_it_has_a_live_cure_since_only_it_may_have_a_fallback(state_store):
    service = Service(
        state_store, {"policy": {"mode": "live"}, "failures": {"tool_errors": {"cures": ["break_circuit"]}}}
    )
    service.play(20)
    play_nested(service, 20, DOWN, tool(error=True))
    assert {one.target: one.symptoms for one in state_store.incidents()} == {"index": (), "search": ()}


def test_or_once_the_inner_tools_cure_has_not_healed(monkeypatch):
    supervisors = []

    def kept(*arguments, **options):
        supervisors.append(Supervisor(*arguments, **options))
        return supervisors[0]

    async def search(result):
        async with reknit.run("answer"):
            reknit.tool(name="search", read_only=True)(reknit.tool(name="index", read_only=True)(lambda: result))()

    async def approve():
        cure = CureEntry.model_validate("break_circuit")
        target = {"service": "support", "environment": None, "failure": "tool_errors", "target": "index"}
        Controls(supervisors[0], "on-call").apply(cure, **target)

    monkeypatch.setattr(guarded_traffic, "Supervisor", kept)
    well, failing = (partial(search, result) for result in (["found"], {"error": "down"}))
    incidents, _ = guarded_traffic.play([*[well] * 30, *[failing] * 20, approve, *[failing] * 100])
    inner, outer = (one for one in incidents if one.failure == "tool_errors")
    assert (inner.target, outer.target) == ("index", "search")
    assert outer.opened_at > inner.treatments[0].started_at


def test_other_failures_earlier_in_a_run_do_not_hide_how_a_tool_fails(service):
    service.now += 5
    service.play(20, *[tool("probe", error=True)] * 7, TIMEOUT)
    (incident,) = (one for one in service.state_store.incidents() if one.target == "search")
    assert incident.diagnosis.what.startswith("search raises TimeoutError")


def test_several_ways_of_failing_have_their_shares(service):
    for _ in range(14):
        service.play(3, refused_with(503))
        service.play(1, refused_with(429))
    assert (
        service.incident.diagnosis.what
        == "gpt-4o answers HTTP 503 in 76% of cases, or answers HTTP 429 in 24% of cases."
    )


@pytest.mark.parametrize(
    ("status", "origin", "advice"),
    [
        (401, "yours", "key has expired"),
        (429, "unknown", "rate limit"),
        (404, "theirs", "retired"),
        (503, "theirs", "provider"),
    ],
)
def test_a_status_says_where_to_look(service, status, origin, advice):
    service.play(20, refused_with(status))
    assert service.incident.diagnosis.origin == origin
    assert advice in service.incident.diagnosis.why


@pytest.mark.parametrize(
    ("others", "why"),
    [
        (refused_with(503), "Nothing changed on your side, and 3 other services see the same from this provider."),
        (model(), "Nothing changed on your side, but gpt-4o is well for 3 other services, so check this one's network"),
    ],
)
def test_other_services_show_whether_it_is_the_provider(service, others, why):
    for _ in range(20):
        for name in "abc":
            service.send(others, service=name)
        service.play(1, refused_with(503))
    assert service.incident.diagnosis.why.startswith(why)


@pytest.mark.parametrize(
    ("own", "others", "why"),
    [(401, 401, "so check whether its key has expired"), (400, 503, "so look at what users send")],
)
def test_a_shared_key_or_another_kind_of_error_does_not_make_it_the_providers(service, own, others, why):
    for _ in range(20):
        service.send(refused_with(others), service="other")
        service.play(1, refused_with(own))
    assert why in service.incident.diagnosis.why
    assert service.incident.diagnosis.origin != "theirs"


def test_a_release_is_named_with_what_it_changed_wherever_the_incident_is_shown(service, capsys):
    for _ in range(12):
        service.play(5, model("k1-b", **{signs.ANSWER: signs.REFUSED}), release="1.8")
        service.play(1, tool(), model(**{signs.ANSWER: signs.OK}))
    incident = service.incident
    diagnosis = incident.diagnosis
    assert diagnosis.what == "gpt-4o refuses to answer, and search is no longer called (0% of runs, from 100%)."
    assert diagnosis.why.startswith(
        "It began when release 1.8 changed the system prompt, and only runs with that change"
    )
    assert (diagnosis.origin, diagnosis.change.kind) == ("yours", "system_prompt")
    (page,) = service.told("page")
    assert "release 1.8 changed the system prompt" in page
    assert service.told("notice") == []
    assert diagnosis.text in markdown(incident)
    show_incident(incident)
    assert diagnosis.text in " ".join(capsys.readouterr().out.split())
    start, end = window(incident, None, "trial", service.now)
    series = IncidentSeries(start=start, end=end, step=1, points=[], noun="", lease=None, treated=[], holdout=[])
    chart = draw(incident, None, series)
    assert [mark.text for mark in chart.marks] == ["Release 1.8, new system prompt", "Detected"]


def test_a_release_after_which_runs_were_well_is_mentioned_but_not_blamed(service):
    service.play(60, release="1.8")
    service.play(20, refused_with(503), release="1.8")
    diagnosis = service.incident.diagnosis
    assert (diagnosis.cause, diagnosis.confidence) == (None, None)
    assert "do not line up with the last change (release 1.8 went out, 30 s earlier)" in diagnosis.why


@pytest.mark.parametrize(
    ("others", "doubt"),
    [("", "such errors are usually the provider's own"), ("ab", "2 other services see the same from this provider")],
)
def test_a_release_that_only_coincides_with_an_outage_is_not_blamed(service, others, doubt):
    for _ in range(12):
        for name in others:
            service.send(refused_with(503), service=name)
        service.play(1, refused_with(503), release="1.8")
    diagnosis = service.incident.diagnosis
    assert diagnosis.why == f"It began when release 1.8 went out, but {doubt}, so check both."
    assert (diagnosis.origin, diagnosis.confidence) == ("unknown", None)


def test_but_it_is_while_the_earlier_release_stays_well(service):
    for _ in range(30):
        service.play(1, refused_with(503), release="1.8")
        service.play(1)
    assert service.incident.diagnosis.cause == "service.version = 1.8"


@pytest.mark.parametrize(
    ("before", "after", "began"),
    [({}, {"release": "1.8"}, "when release 1.8 went out"), ({"day": "mon"}, {"day": "tue"}, "in runs with day = tue")],
)
def test_a_change_is_not_told_from_the_night_in_which_it_came(state_store, before, after, began):
    service = Service(state_store)
    service.play(30, **before)
    service.now += 10 * 3600
    service.play(20, refused_with(400), **after)
    diagnosis = service.incident.diagnosis
    assert diagnosis.why.startswith(f"It began {began}, but no run had come for 10 h, so anything")
    assert (diagnosis.origin, diagnosis.confidence) == ("unknown", None)


def test_unless_the_earlier_release_is_well_in_the_morning(service):
    service.now += 10 * 3600
    for _ in range(20):
        service.play(1, refused_with(400), release="1.8")
        service.play(1)
    assert service.incident.diagnosis.cause == "service.version = 1.8"


def test_a_release_is_not_cleared_for_want_of_earlier_runs(service):
    service.play(1, every=120)
    service.now += 120
    service.restart()
    for _ in range(8):
        service.play(2, refused_with(400), release="1.8")
        service.play(1, release="1.8")
    assert service.incident.diagnosis.why.startswith("It began when release 1.8 went out, but too few runs")


def test_a_release_is_not_cleared_by_bad_runs_from_before_an_alarm_that_had_to_wait(service, monkeypatch):
    with monkeypatch.context() as waiting:
        waiting.setattr(Deferrals, "defer", lambda *_: True)
        for _ in range(150):
            service.play(2, refused_with(400), release="1.8")
            service.play(1, release="1.8")
    for _ in range(15):
        service.play(2, refused_with(400), release="1.8")
        service.play(1, release="1.8")
    assert service.incident.diagnosis.why.startswith("It began")


def test_a_change_after_the_onset_is_not_said_to_be_none(service):
    service.play(10, refused_with(400))
    service.play(20, refused_with(400), release="1.8")
    assert "do not line up with the last change (release 1.8 went out, 5 s later)" in service.incident.diagnosis.why


def test_nor_is_one_that_is_hours_but_few_runs_old(service):
    service.play(10, release="1.8")
    service.now += 3 * 3600
    service.play(20, refused_with(400), release="1.8")
    assert "(release 1.8 went out, 3 h earlier)" in service.incident.diagnosis.why


@pytest.mark.parametrize(
    "call",
    [
        lambda run: model(None, error=True, **{signs.PROVISIONAL_FINGERPRINT: f"k1-{run}"}),
        lambda run: model("k2-b", error=True),
    ],
)
def test_nor_is_a_prompt_that_is_still_being_learned_or_has_a_new_key(service, call):
    for run in range(12):
        service.play(1, call(run))
    assert service.incident.diagnosis.why.startswith("The bad runs differ from the earlier ones in the system prompt")


def test_a_release_is_not_said_to_have_changed_what_the_provider_did(state_store):
    service = Service(state_store)
    service.play(30, model(**{names.RESPONSE_MODEL: "4o-08"}))
    service.play(20, model(error=True, **{names.RESPONSE_MODEL: "4o-11"}), release="1.8")
    diagnosis = service.incident.diagnosis
    assert diagnosis.why.startswith("It began when release 1.8 went out and the provider started answering gpt-4o")
    assert diagnosis.origin == "unknown"


def test_the_first_release_to_have_a_version_is_a_change(state_store):
    service = Service(state_store)
    service.play(30, release=None)
    service.play(12, refused_with(400), release="1.8")
    assert service.incident.diagnosis.why.startswith("It began when release 1.8 went out, and only")


def test_a_change_in_the_middle_of_one_long_session_is_named(state_store):
    service = Service(state_store)
    service.play(40, **{names.SESSION: "one"})
    service.play(30, model("k1-b", error=True), **{names.SESSION: "one"})
    assert service.incident.diagnosis.why.startswith("It began when the system prompt changed, and only")


def test_a_rollback_to_a_release_that_was_once_well_is_named(service):
    service.play(12, release="1.8", every=3)
    service.play(12, refused_with(400))
    assert service.incident.diagnosis.why.startswith("It began when the service went back to release 1.7, and only")


def test_a_new_model_that_never_worked_is_named(service):
    service.play(20, model(name="gpt-5x", error=True, **{names.HTTP_STATUS: 404}))
    assert "It began when the model changed from gpt-4o to gpt-5x" in service.incident.diagnosis.why


def test_a_service_that_failed_from_its_first_run_is_not_said_to_be_unchanged(state_store):
    service = Service(state_store)
    service.play(30, refused_with(503))
    assert service.incident.diagnosis.why.startswith("Reknit has no comparable earlier runs")


def prompt(results):
    tokens = 1100 + results
    parts = {signs.SYSTEM_TOKENS: 600, signs.HISTORY_TOKENS: 500, signs.RESULTS_TOKENS: results}
    parts |= {signs.RESULTS_BY_TOOL: f"retrieve={results - 100},search=100", names.INPUT_TOKENS: tokens}
    return model(**parts), {names.RUN_LARGEST_PROMPT: tokens, names.RUN_MODEL: "gpt-4o"}


def spend(usd, calls=1, **attributes):
    return *[model(**{names.COST: usd / calls}, **attributes)] * calls, {names.RUN_COST: usd}


@pytest.mark.parametrize(
    ("before", "after", "what"),
    [
        (
            prompt(2000),
            prompt(8300),
            "Prompts grew from 3,100 to 9,400 tokens, and all of that is the results of retrieve.",
        ),
        (spend(0.01), spend(0.08, 8), "all of the rise is calls of gpt-4o: 8.0 a run, up from 1.0."),
        (
            spend(0.01, **{names.CACHE_READ_TOKENS: 900}),
            spend(0.08),
            "0% of its prompts' tokens are cached, down from 90%.",
        ),
        ((model(), {}), (model(seconds=4, answer=900), {}), "up from 100 ms: its answers grew from 100 to 900 tokens."),
    ],
)
def test_it_says_which_part_grew(state_store, before, after, what):
    service = Service(state_store)
    service.play(60, *before[:-1], **before[-1])
    service.now += 5
    service.play(20, *after[:-1], **after[-1])
    assert service.incident.diagnosis.what.endswith(what)


def test_a_dry_run_makes_an_offer():
    world = World(lambda world, cures: Ending(tools=[Call(world.fault)]), {}).warm_up()
    world.fault = True
    world.run(10)
    (stage,) = (one for one in world.incidents[0].stages if one.name == "decide")
    assert stage.summary.startswith("Reknit can apply break_circuit")
    assert "roll_back_prompt" not in stage.summary


@pytest.mark.parametrize(
    ("failure", "what"),
    [
        ("A search returns an error as its result", "search returns ConnectionError as its result."),
        ("Answers are empty and filtered", "gpt-4o has its answers withheld by the provider's content filter."),
        ("An MCP server is down before the run begins", "Connecting to the MCP server shop-server raises FileNotFound"),
    ],
)
def test_through_the_real_guard(failure, what):
    _, (incident,) = silent_failures.time_to_incident(failure, seed=2, healthy_runs=25)
    assert incident.diagnosis.what.startswith(what)


def test_planted_causes_are_named_and_none_is_invented():
    causes = [cause for cause in planted_worlds.TUNED.values() if cause.timing == "change"]
    named = [
        planted_worlds.names_cause(planted_worlds.diagnose(one, (one, n), 0.9), one) for one in causes for n in range(3)
    ]
    assert sum(named) >= len(named) - 2
    assert not any(
        planted_worlds.diagnose(one, n, 0.9).cause for one in planted_worlds.NO_CAUSE.values() for n in range(10)
    )


@pytest.mark.parametrize(("others_fail", "named"), [(False, ["service.version = 1.8"]), (True, [])])
def test_a_change_is_not_named_for_its_timing_while_runs_without_it_fail_too(others_fail, named):
    old, new = ({names.VERSION: release} for release in ("1.7", "1.8"))
    since = [ComparedRun(new, run < 8) for run in range(12)] + [ComparedRun(old, others_fail), ComparedRun(old, False)]
    found = contrast([ComparedRun(old, False)] * 120 + since, new={(names.VERSION, "1.8"): 2.0})
    assert [one.condition for one in found.separators] == named
