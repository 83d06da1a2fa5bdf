import json
from contextlib import closing
from pathlib import Path

import pytest

from reknit.protocol import names
from reknit.store.database import Database
from reknit.store.state import StateStore
from reknit.supervisor.alerts import Alert, Alerts
from reknit.supervisor.detection.detector import Detector
from testkit.serving import in_process
from testkit.simulated import behaviours as agent
from testkit.simulated.world import SERVICE, World
from tests.supervisor.worlds import judged, sick

TOOL_ERRORS = {"alertname": "reknit-tool_errors", "failure_mode": "tool_errors", names.SERVICE: SERVICE}
DISK = {"alertname": "disk-full", "severity": "critical", "host": "db-1"}


def hear(world, labels, *, firing=True, episode="e1"):
    (outcome,) = Alerts(world.supervisor).receive([Alert(episode=episode, firing=firing, labels=labels)])
    return outcome


@pytest.fixture
def unnoticed(monkeypatch):
    """A fault that the loop's own test has not yet raised."""
    monkeypatch.setattr(Detector, "observe", lambda *_, **__: None)
    world = sick()
    world.run(90)
    return world


def test_an_alert_that_the_latest_runs_bear_out_starts_the_usual_course(unnoticed):
    assert hear(unnoticed, TOOL_ERRORS) == "confirmed"
    assert judged(unnoticed).verdict == "healed"


@pytest.mark.parametrize(
    "labels", [{"testalert": "true"}, {"alertname": "reknit-tool_errors_TEST_ALERT"}, {"alertname": "Test Alert (x)"}]
)
def test_a_test_alert_never_cures(unnoticed, labels):
    assert hear(unnoticed, TOOL_ERRORS | labels) == "test"
    assert (unnoticed.incidents, unnoticed.told("page")) == ([], [])


def test_an_alert_about_a_fault_that_has_passed_does_nothing(unnoticed):
    unnoticed.fault = False
    unnoticed.run(6)
    assert hear(unnoticed, TOOL_ERRORS) == "unconfirmed"
    assert (unnoticed.incidents, unnoticed.told("page")) == ([], [])


def test_an_alert_about_another_tool_cures_no_tool(unnoticed):
    assert hear(unnoticed, TOOL_ERRORS | {names.TOOL: "another"}) == "paged"
    assert unnoticed.incidents == []


def test_nothing_is_cured_on_an_alert_while_the_evidence_cannot_be_read(unnoticed):
    unnoticed.source.down = True
    unnoticed.run(1)
    assert (hear(unnoticed, TOOL_ERRORS), unnoticed.incidents) == ("unconfirmed", [])
    assert hear(unnoticed, {"alertname": "reknit-supervisor_quiet", "managed_by": "reknit"}) == "unconfirmed"
    assert hear(unnoticed, DISK) == "paged"


def test_an_alert_that_stays_firing_or_resolves_changes_no_incident():
    world = sick()
    incident = judged(world)
    assert [hear(world, TOOL_ERRORS), hear(world, TOOL_ERRORS, firing=False)] == ["known", "resolved"]
    assert world.incidents == [incident]


def test_an_alert_that_is_no_failure_mode_pages_once_even_across_a_restart():
    with closing(Database("sqlite://")) as database:
        world = World(agent.sick_tool(), state_store=StateStore(database))
        assert hear(world, DISK) == "paged"
        world.restart()
        outcomes = [hear(world, DISK, firing=firing) for firing in (True, False, False, True)]
        assert outcomes == ["repeat", "resolved", "resolved", "repeat"]
        (page,), (resolve,) = world.told("page"), world.told("resolve")
        assert ("host=db-1" in page.body["text"], page.body["about"]) == (True, resolve.body["about"])
        assert hear(world, DISK, episode="e2") == "paged"


def test_a_storm_of_alerts_is_not_a_storm_of_pages():
    world = World(agent.sick_tool())
    Alerts(world.supervisor).receive([Alert(episode=str(number), firing=True, labels=DISK) for number in range(300)])
    assert len(world.told("page")) == 21
    assert "More alerts came with it" in world.told("page")[-1].body["text"]


def test_the_webhook_takes_its_own_token_either_way_and_judges_each_alert(tmp_path):
    def alert(status, fingerprint):
        return {
            "status": status,
            "labels": DISK,
            "fingerprint": fingerprint,
            "startsAt": "2027-01-02T08:17:19.198631747Z",
        }

    body = {"status": "resolved", "alerts": [alert("firing", "a"), alert("resolved", "b"), alert("firing", "a")]}
    with in_process(tmp_path) as served:

        def post(content=json.dumps(body), **options):  # noqa: B008
            return served.http.post("/webhooks/signoz", content=content, **options)

        refused = [post(), post(auth=("signoz", "wrong")), post(headers={"Authorization": "Basic %"})]
        assert [reply.status_code for reply in (*refused, post(headers=served.bearer("agent")))] == [401, 401, 401, 403]
        assert post(headers=served.bearer("webhook")).json() == {"outcomes": ["paged", "resolved", "repeat"]}
        assert post(auth=("signoz", served.tokens["webhook"])).json() == {"outcomes": ["repeat", "resolved", "repeat"]}
        for malformed in (b"", b"[]", b"\xff", b'{"alerts": [{"status": "odd", "labels": {}}]}'):
            assert post(malformed, headers=served.bearer("webhook")).status_code == 400
        assert post(json.dumps({"alerts": body["alerts"] * 400}), headers=served.bearer("webhook")).status_code == 413

        real = json.loads((Path(__file__).parent / "recorded/webhooks.json").read_text())
        outcomes = [post(json.dumps(one), headers=served.bearer("webhook")).json()["outcomes"] for one in real.values()]
        assert dict(zip(real, outcomes, strict=True)) == {
            "test": ["test"],
            "firing": ["paged"],
            "resolved": ["resolved"],
        }
