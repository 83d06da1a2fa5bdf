"""The timeline of changes, and the notice of a change in behaviour."""

import json
import time
from random import Random

import pytest
from typer.testing import CliRunner

from reknit.cli import app
from reknit.config.cures import CureEntry
from reknit.presentation.change_wording import describe_change
from reknit.protocol import names, signs
from reknit.supervisor.changes import timeline
from reknit.supervisor.controls import Controls
from testkit.helpers import eventually
from testkit.serving import in_process
from tests.supervisor.changing import Service, model, spans_of, tool


@pytest.fixture
def service(state_store):
    return Service(state_store)


def told(service):
    return [describe_change(change) for change in service.changes]


@pytest.mark.parametrize(
    ("key", "before", "after", "sentence"),
    [
        (signs.SYSTEM_FINGERPRINT, "k1-a", "k1-b", "The system prompt changed."),
        (signs.TOOLS_FINGERPRINT, "k1-a", "k1-b", "The tools' definitions changed."),
        (signs.SETTINGS_FINGERPRINT, "k1-a", "k1-b", "The sampling settings changed."),
        (names.MODEL, "large", "small", "The model changed from large to small."),
        (names.RESPONSE_MODEL, "4o-08", "4o-11", "The provider started answering gpt-4o with 4o-11 instead of 4o-08."),
    ],
)
def test_each_kind_is_one_change_dated_by_its_first_run(service, key, before, after, sentence):
    service.play(30, model(**{key: before}))
    changed_at = service.now
    service.play(30, model(**{key: after}))
    assert told(service) == [sentence]
    assert service.changes[0].at == pytest.approx(changed_at + 0.4)


def test_a_rolling_release_is_one_change_and_its_rollback_another(service):
    service.play(30)
    for _ in range(15):
        service.play(1, model("k1-b"), release="1.8")
        service.play(1)
    service.play(50, model("k1-b"), release="1.8")
    service.play(10)
    assert told(service) == [
        "Release 1.8 went out.",
        "Release 1.8 changed the system prompt.",
        "The service went back to release 1.7.",
        "Release 1.7 changed the system prompt back.",
    ]


def test_the_last_processes_of_an_old_release_are_no_rollback(service):
    service.play(30)
    for _ in range(4):
        service.play(12, release="1.8", every=3)
        service.play(1)
    assert told(service) == ["Release 1.8 went out."]


def test_a_change_made_while_no_supervisor_ran_is_seen_and_earlier_ones_are_kept_once(service):
    service.play(30)
    service.play(30, release="1.8")
    service.restart()
    service.play(5, release="1.8")
    service.now += 600
    service.restart()
    service.play(10, model("k1-b"), release="1.9")
    assert told(service) == ["Release 1.8 went out.", "Release 1.9 went out.", "Release 1.9 changed the system prompt."]


@pytest.mark.parametrize("prompts", [5, 200])
def test_prompts_that_were_always_in_the_mix_are_no_change(service, prompts):
    random = Random(prompts)
    for _ in range(60):
        service.now += 5
        for _ in range(10):
            (rank,) = random.choices(range(prompts), [1 / (1 + rank) ** 2 for rank in range(prompts)])
            service.send(model(f"k1-{rank}"))
        service.supervisor.tick()
    assert service.changes == []


def test_nor_is_a_new_kind_of_run_a_new_key_an_unsettled_fingerprint_or_a_lease(service):
    service.play(30)
    service.play(12, model("k1-batch", "other"), name="nightly")
    service.play(12, model("k2-a", **{signs.SETTINGS_FINGERPRINT: "k2-s"}))
    service.play(7, model(None, **{signs.PROVISIONAL_FINGERPRINT: "k1-with-a-name"}))
    service.play(12, model("k1-earlier"), **{names.ACTED: "some-lease"})
    assert service.changes == []


def test_a_cure_that_holds_one_prompt_does_not_hide_a_change_of_another(service):
    def play(searcher, writer, **more):
        service.play(30, **{names.PROMPT_PREFIX + "searcher": searcher, names.PROMPT_PREFIX + "writer": writer}, **more)

    play("v2", "v1")
    cure = CureEntry.model_validate({"roll_back_prompt": {"prompts": {"searcher": "v1"}}})
    controls = Controls(service.supervisor, "on-call")
    controls.apply(cure, service="support", environment=None, failure="run_failures", target="answer")
    play("v1", "v2", **{names.ACTED: service.incident.in_force[0].id})
    assert told(service) == ["The prompt writer changed from v1 to v2."]


def test_the_timeline_is_bounded(service, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_CHANGES", 10)
    for release in range(40):
        service.play(1, release=str(release), every=100)
    assert [change.after for change in service.changes] == [str(release) for release in range(30, 40)]


@pytest.mark.parametrize(
    ("calls", "behaviour"),
    [
        ([model("k1-b")], "search is no longer called (0% of runs, from 100%)"),
        ([tool(), *[model("k1-b")] * 6], "runs take 7.0 steps, up from 2.0"),
        ([tool(), model("k1-b", answer=12)], "answers are 12 tokens long, down from 100"),
    ],
)
def test_behaviour_that_changes_with_a_release_is_one_notice_and_no_page(service, calls, behaviour):
    service.play(30, tool(), model())
    service.play(70, *calls, release="1.8")
    (notice,) = service.told("notice")
    assert notice.startswith(f"Since release 1.8 changed the system prompt, {behaviour}.")
    assert service.changes[-1].behaviour == behaviour
    assert (service.told("page"), service.state_store.incidents()) == ([], [])


def test_neither_a_change_alone_nor_new_behaviour_alone_is_a_notice(service):
    random = Random(1)
    for run in range(100):
        calls = [tool()] * random.randrange(4) + [model(answer=random.randrange(10, 400))]
        service.play(1, *calls, release="1.7" if run < 30 else "1.8")
    service.play(30, model(answer=5), release="1.8")
    assert service.told("notice") == []


def converse(service, sessions, turns, release):
    for _ in range(sessions):
        session = {names.SESSION: str(service.now)}
        for calls in turns:
            service.play(1, *calls, release=release, **session)


def test_a_conversations_first_run_is_not_compared_with_its_last(service):
    for release in ("1.7", "1.8"):
        converse(service, 22, [[model(answer=10)], [tool("book"), model()]], release)
    assert service.told("notice") == []


def test_a_change_in_a_later_run_of_conversations_is_noticed(service):
    converse(service, 22, [[model()], [tool("book"), model()]], "1.7")
    converse(service, 22, [[model()], [model()]], "1.8")
    assert service.changes[-1].behaviour == (
        "in the second run of a session, book is no longer called (0% of runs, from 100%)"
    )


@pytest.mark.parametrize(
    ("between", "calls", "since"),
    [
        (25, [tool(), model(answer=100)], "the system prompt changed"),
        (25, [model(answer=10)], "release 1.8 went out"),
        (6, [tool(), model(answer=100)], "release 1.8 went out and the system prompt changed"),
        (6, [model(answer=10)], "release 1.8 went out and the system prompt changed"),
    ],
)
def test_of_two_changes_only_the_one_that_the_runs_show_is_named(service, between, calls, since):
    service.play(40, tool(), model())
    service.play(between, *calls, release="1.8")
    service.play(65, model("k1-b", answer=10), release="1.8")
    (notice,) = service.told("notice")
    assert notice.startswith(f"Since {since}, ")


def test_a_comparison_outlasts_a_restart_and_is_told_once(service):
    service.play(30, tool(), model())
    for runs in (5, 25, 25):
        service.play(runs, release="1.8")
        service.now += 120
        service.restart()
    (notice,) = service.told("notice")
    assert notice.startswith("Since release 1.8 went out, search is no longer called")


def test_a_tool_that_a_long_run_calls_last_is_still_called(service):
    service.play(20, tool(), model())
    service.play(22, *(tool(f"new{n}", seconds=0.001) for n in range(17)), tool(), model(), release="1.8")
    assert service.changes[-1].behaviour == "runs take 19.0 steps, up from 2.0"


def test_the_api_and_the_command_list_them(tmp_path, monkeypatch):
    def runs(release):
        return [span for _ in range(8) for span in spans_of([model()], time.time(), release=release)]

    with in_process(tmp_path) as served:
        monkeypatch.setenv("REKNIT_URL", served.url)
        assert "No changes" in CliRunner().invoke(app, ["changes"]).output
        served.send(runs("1.7") + runs("[bold]1.8"))
        (change,) = eventually(lambda: served.get("changes"))
        assert (change["kind"], change["before"], change["after"]) == ("release", "1.7", "[bold]1.8")
        assert served.get("changes", service="Support") == []
        assert "Release [bold]1.8 went out." in CliRunner().invoke(app, ["changes", "--service", "support"]).output
        assert json.loads(CliRunner().invoke(app, ["changes", "--json"]).output) == [change]
