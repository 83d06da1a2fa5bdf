import pytest

from reknit.config.cures import CureEntry
from reknit.presentation.incident_levels import incident_levels
from reknit.supervisor.controls import Controls
from reknit.supervisor.errors import Refused, UnknownTarget
from testkit.simulated import behaviours as agent
from testkit.simulated.world import World
from tests.supervisor.worlds import judged, opened, sick

PLACE = {"service": "support", "environment": None, "failure": "tool_errors", "target": None}


def controls(world):
    return Controls(world.supervisor, "on-call")


def test_an_approved_proposal_is_verified_and_recorded(state_store):
    world = sick(config={}, state_store=state_store)
    controls(world).approve(opened(world).id)
    incident = judged(world)
    assert (incident.verdict, incident.treatments[0].by) == ("healed", "on-call")
    assert [(one.by, one.action, one.incident_id) for one in state_store.actions()] == [
        ("on-call", "approve", incident.id)
    ]


def test_an_action_that_is_sent_twice_is_done_once(state_store):
    world = sick(config={}, state_store=state_store)
    id = opened(world).id
    first = controls(world).approve(id)
    assert controls(world).approve(id).treatments == first.treatments
    for some_id in (first.treatments[0].id, first.treatments[0].id, id):
        assert controls(world).revert(some_id).in_force == ()
    for paused in (True, True, False, False):
        controls(world).pause(paused)
    assert [one.action for one in state_store.actions()] == ["resume", "pause", "revert", "approve"]
    with pytest.raises(Refused, match="no proposal"):
        controls(world).approve(id)


@pytest.mark.parametrize(("fault", "verdict"), [(True, "healed"), (False, "self_resolved")])
def test_a_cure_by_hand_is_verified_like_any_other(fault, verdict):
    world = World(agent.sick_tool(), {}).warm_up()
    world.fault = fault
    controls(world).apply("break_circuit", **PLACE)
    assert judged(world).verdict == verdict


@pytest.mark.parametrize(
    ("cure", "changes", "error", "message"),
    [
        ("break_circuit", {"service": "suport"}, UnknownTarget, "there is support"),
        ("break_circuit", {"target": "serch"}, UnknownTarget, "there is search"),
        ("break_circuit", {"failure": "tools"}, UnknownTarget, "tool_errors"),
        ("brake_circuit", {}, UnknownTarget, "break_circuit"),
        ("break_circuit", {}, Refused, "protected"),
        ("break_circuit", {"failure": "run_failures"}, Refused, "needs a tool"),
        ("set_knob", {"failure": "run_failures"}, Refused, "needs its options: values"),
        (CureEntry.model_validate({"call_python": {"handler": "os:abort"}}), {}, Refused, "only as the configuration"),
    ],
)
def test_a_cure_by_hand_that_cannot_be_applied_changes_nothing(cure, changes, error, message):
    world = World(agent.sick_tool(), {"protect": ["search"]}).warm_up()
    with pytest.raises(error, match=message):
        controls(world).apply(cure, **PLACE | changes)
    world.run(1)
    assert (world.incidents, world.leases) == ([], {})


def test_extend_reaches_the_agent():
    world = sick()
    incident = judged(world)
    controls(world).extend(incident.treatments[0].id, 3600)
    world.run(1)
    assert [ends for _, ends in world.leases.values()] == [pytest.approx(incident.treatments[0].expires_at + 3600)]


def test_after_a_revert_nothing_is_applied_and_nobody_is_paged():
    world = sick(config=agent.live("tool_errors", "break_circuit", agent.SWITCH), rate=1)
    controls(world).revert(judged(world).id)
    world.run(5000, step=5)
    assert (len(world.incidents[0].treatments), world.leases, world.told("page")) == (1, {}, [])


def test_a_pause_survives_a_restart_and_pages_instead(state_store):
    world = sick(state_store=state_store)
    controls(world).pause(True)
    world.restart()
    world.run(60)
    assert "on-call paused all new action" in world.told("page")[0].body["text"]
    assert world.leases == {}
    controls(world).pause(False)
    assert judged(world).verdict == "healed"


def test_a_silence_closes_the_incident_and_runs_out(state_store):
    world = sick(config={"failures": {"run_failures": {"enabled": False}}}, state_store=state_store)
    opened(world)
    controls(world).silence("tool_errors", 120, service="support", environment=None)
    world.restart()
    world.run(115, step=5)
    assert [incident.state for incident in world.incidents] == ["closed"]
    world.run(60)
    assert [incident.state for incident in world.incidents] == ["closed", "proposed"]


def test_after_a_revert_the_level_is_that_of_the_fault_and_not_of_the_cure(state_store):
    world = sick(state_store=state_store)
    incident = judged(world)
    assert incident_levels(incident).label == "with the cure" and incident_levels(incident).after < 0.1
    assert " treated runs against " in incident.treatments[0].judgement.reason and " runs, " in incident.summary
    reverted = controls(world).revert(incident.id)
    assert incident_levels(reverted).latest == "not measured since the cure ended"
    world.run(60)
    levels = incident_levels(state_store.incident(incident.id))
    assert levels.label == "now" and levels.after > incident.limit


def test_a_relapse_has_an_onset_of_its_own(state_store):
    world = sick(state_store=state_store)
    id = judged(world).id
    world.fault = False
    world.run(400)
    assert incident_levels(state_store.incident(id)).after < 0.1
    came_back = world.now
    world.fault = True
    world.run(60)
    incident = state_store.incident(id)
    first, second = incident.treatments
    assert incident.onset_before(first.started_at) == incident.onset
    assert incident.onset_before(second.started_at) == pytest.approx(came_back, abs=5)
