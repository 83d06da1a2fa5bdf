"""Reloads, relapses and pauses: what must not be lost or repeated in the life of an incident."""

import pytest

from reknit.config.model import Config
from reknit.supervisor.controls import Controls
from reknit.supervisor.errors import Refused
from reknit.supervisor.incidents.report import markdown
from testkit.simulated import behaviours as agent
from testkit.simulated.world import Call, Ending, World
from tests.supervisor.worlds import judged, opened, sick

PLACE = {"service": "support", "environment": None, "failure": "tool_errors", "target": None}


def controls(world):
    return Controls(world.supervisor, "on-call")


def reload(world, config):
    world.supervisor.reconfigure(Config.model_validate(config))


def lifted(world):
    world.fault = False
    assert world.run(900, step=1, until=lambda: not world.leases)


def test_a_reload_changes_no_count_and_no_deadline_of_long_runs(state_store):
    def behave(world, cures):
        failed = world.fault and not cures
        return Ending(tools=[Call(failed)], slowness=40 if cures and world.chance(0.5) else 1)

    def play(state_store, reloads):
        world = World(behave, agent.CIRCUIT, rate=0.05, length=2, state_store=state_store)
        world.step = 10
        world.warm_up().fault = True
        opened(world, 3600)
        world.run(400)
        for _ in range(reloads):
            reload(world, agent.CIRCUIT)
        [applied] = judged(world, 3600).treatments
        return applied

    plain = play(None, 0)
    reloaded = play(state_store, 2)
    assert (reloaded.deadline, reloaded.verdict_at) == (plain.deadline, plain.verdict_at)
    assert reloaded.judgement.treated == plain.judgement.treated
    assert reloaded.judgement.notes == plain.judgement.notes


def test_a_reload_counts_no_run_twice_under_an_outside_action(state_store, monkeypatch):
    monkeypatch.setenv("REKNIT_CURE_TOKEN", "token")
    monkeypatch.setattr(type(state_store), "undelivered", lambda *_: False)
    config = agent.live("tool_errors", {"call_webhook": {"url": "http://127.0.0.1:9/"}})
    world = sick(config=config, rate=1, state_store=state_store)
    opened(world)
    world.fault, world.endings = False, []
    for _ in range(3):
        world.run(15, step=3)
        reload(world, config)
    world.run(15, step=3)
    assert len(world.endings) / 2 < world.incidents[0].treatments[0].judgement.treated.units <= len(world.endings)


def test_reloads_do_not_lengthen_probation(state_store):
    world = sick(agent.ends_by_itself, rate=1, state_store=state_store)
    incident = judged(world)
    for _ in range(3):
        world.run(190, step=19)
        reload(world, agent.CIRCUIT)
    world.run(60, step=10)
    assert world.incidents[0].closed_at == pytest.approx(incident.verdict_at + 600, abs=11)


def test_in_a_dry_run_a_relapse_is_proposed_again():
    world = sick(config={})
    controls(world).approve(opened(world).id)
    judged(world)
    lifted(world)
    world.fault = True
    world.run(60)
    [incident] = world.incidents
    assert (incident.state, incident.proposal.cure, world.told("page")) == ("proposed", "break_circuit", [])
    assert sum("To approve" in notice.body["text"] for notice in world.told("notice")) == 2
    controls(world).approve(incident.id)
    assert judged(world, count=2).verdict == "healed"


def test_in_a_dry_run_a_failed_cure_pages_and_the_next_can_be_approved():
    cures = ["break_circuit", {"set_knob": {"values": {"k": 1}}}]
    world = sick(agent.sick_tool(cured=None), {"failures": {"tool_errors": {"cures": cures}}})
    controls(world).approve(opened(world).id)
    judged(world)
    world.run(30)
    assert (world.incidents[0].proposal.cure, len(world.told("page"))) == ("set_knob", 1)


@pytest.mark.parametrize("how", ["relapse", "revert", "stops working"])
def test_a_cures_before_and_its_evidence_are_its_own(how):
    world = sick()
    first = judged(world)
    found = first.treatments[0].judgement
    if how == "relapse":
        lifted(world)
    elif how == "revert":
        controls(world).revert(first.id)
    world.behaviour, world.fault = agent.sick_tool(1.0, cured=None), True
    world.run(15)
    [incident] = world.incidents
    trials = [one for applied in incident.treatments for one in (*applied.earlier_trials, applied.judgement)]
    assert (incident.before, incident.run_ids) == (first.before, first.run_ids)
    assert (trials[0].verdict, trials[0].before, trials[0].run_ids) == ("healed", found.before, first.run_ids)
    assert [one.before.share > 0.9 for one in trials[1:]] == ([] if how == "revert" else [True])
    assert found.reason in markdown(incident).replace("\\", "").partition("## Timeline")[0]


@pytest.mark.parametrize("held_by", ["pause", "configuration"])
def test_a_symptom_waits_with_its_cause(held_by, state_store):
    def config(**policy):
        failures = {"model_errors": {"cures": [agent.SWITCH]}, "run_failures": {"cures": [{"set_knob": knob}]}}
        return {"policy": {"mode": "live", **policy}, "failures": failures}

    knob = {"values": {"k": 1}}
    at_first = config() if held_by == "pause" else config(max_cures_per_hour=0)
    world = sick(agent.provider_down, at_first, rate=2, state_store=state_store)
    controls(world).pause(held_by == "pause")
    world.run(30)
    controls(world).pause(False)
    reload(world, config())
    judged(world)
    incident, *others = world.incidents
    assert (incident.failure, incident.verdict) == ("model_errors", "healed")
    assert [(one.state, one.cure) for one in others] == ([] if held_by == "pause" else [("closed", None)])
    assert "run_failures on answer" in incident.symptoms


def test_an_operator_is_told_of_a_pause_and_nothing_is_applied():
    world = sick(config={})
    incident = opened(world)
    controls(world).pause(True)
    with pytest.raises(Refused, match="on-call paused all new action"):
        controls(world).approve(incident.id)
    with pytest.raises(Refused, match="reknit cures resume"):
        controls(world).apply("break_circuit", **PLACE)
    controls(world).pause(False)
    assert controls(world).approve(incident.id).cure == "break_circuit"
