"""Alarms and verdicts that rest on a sample."""

from dataclasses import replace

import pytest

from reknit.evidence.sampler import MAX_TARGETS
from reknit.evidence.samples import Share, Target
from reknit.protocol import names
from reknit.protocol.leases import OpenCall, Pull
from testkit.signoz.volume import BusyWorld, through_signoz
from testkit.simulated import behaviours as agent
from testkit.simulated.memory import MemorySource
from testkit.simulated.sampled import SampledSource
from testkit.simulated.world import SERVICE, Call, Ending


def sampled_world(behaviour, level, config=agent.CIRCUIT, **more):
    world = BusyWorld(behaviour, config, SampledSource(), seed=1, **more)
    world.source.set_level(level, world.now)
    return world


def with_a_rare_tool(world, cures):
    name = "refund" if world.is_rare else "search"
    is_cured = "break_circuit" in cures and world.is_rare
    failed = world.fault and world.is_rare and not is_cured
    return Ending(tools=[Call(failed, target=name, short_circuit=names.FALLBACK if is_cured else None)], failed=failed)


def test_one_call_in_ten_thousand_is_cured_at_100_000_spans_a_second_and_blames_nothing_else():
    with through_signoz(budget=75) as source:
        world = BusyWorld(with_a_rare_tool, agent.CIRCUIT, source, seed=1)
        world.set_traffic(50_000, stored_level=12, rare_rate=5)
        world.run_unwatched(30)
        world.run(20, step=2)
        world.fault = True
        began, rows = world.now, source.signoz.rows_given
        assert world.run(60, until=lambda: world.cured_at, step=2)
        assert world.run(120, until=lambda: world.verdicts, step=2)
    (incident,) = world.incidents
    assert (incident.target, incident.verdict) == ("refund", "healed")
    assert (source.signoz.rows_given - rows) / (world.now - began) < 100
    assert world.starts_reported / (world.now - world.cured_at) < 20
    assert any("a sample of the runs of support (1 in " in warning for warning in world.supervisor.warnings())


def test_figures_are_of_the_whole_traffic():
    world = sampled_world(agent.sick_tool(), 3, rate=80).warm_up(1500)
    world.fault = True
    world.endings = []
    assert world.run(200, until=lambda: world.verdicts)
    (incident,) = world.incidents
    found = incident.treatments[0].judgement
    treated = sum(ending.tools[0].short_circuit is not None for _, ending in world.endings)
    assert "a sample of 1 in 8" in incident.summary
    assert found.verdict == "healed"
    assert 0.25 * treated < found.failures_avoided < 0.75 * treated
    assert world.starts_reported < len(world.endings) / 5


@pytest.mark.parametrize(("before", "after"), [(0, 3), (3, 0)])
def test_a_sample_that_changes_during_a_trial_makes_no_run_overdue(before, after):
    world = sampled_world(agent.sick_tool(), before, rate=16, length=8).warm_up(1000)
    world.fault = True
    assert world.run(200, until=lambda: world.cured_at)
    world.run(4)
    world.source.set_level(after, world.now)
    assert world.run(600, until=lambda: world.verdicts)
    found = world.incidents[0].treatments[0].judgement
    assert found.verdict == "healed"
    assert not any("overdue" in note for note in found.notes)


def test_slow_calls_of_runs_that_are_not_read_raise_no_alarm():
    config = {"failures": {"slow_calls": {"over_seconds": 5}}}

    def incidents_after(run_ids):
        world = sampled_world(agent.sick_tool(), 4, config, rate=40).warm_up(400)
        calls = [OpenCall(span_id=one, run_id=one, kind="tool", target="search", seconds=9) for one in run_ids]
        world.supervisor.report(
            Pull(agent="other", service=SERVICE, environment=names.DEFAULT_ENVIRONMENT, open_calls=calls)
        )
        world.run(15)
        return len(world.incidents)

    assert incidents_after([f"{number:015x}1" for number in range(60)]) == 0
    assert incidents_after([f"{number:015x}0" for number in range(60)]) == 1


def test_scores_of_runs_that_are_not_read_are_not_held_against_the_service_that_sends_them():
    world = sampled_world(lambda world, cures: Ending(score=float(not world.fault), score_delay=1), 2, {}, rate=20)
    add = world.source.add

    def with_every_score_from_elsewhere(record, now):
        if record.kind == names.SCORE:
            MemorySource.add(world.source, replace(record, service="feedback"), now)
        else:
            add(record, now)

    world.source.add = with_every_score_from_elsewhere
    world.warm_up(400)
    world.fault = True
    world.run(30)
    assert [(incident.service, incident.failure) for incident in world.incidents] == [(SERVICE, "quality_drop")]


def test_status_says_when_no_more_rare_targets_can_have_samples():
    world = sampled_world(agent.sick_tool(), 2).warm_up(40)
    assert not any("rare tools" in warning for warning in world.supervisor.warnings())
    targets = {Target(names.TOOL, f"tool {number}"): Share() for number in range(MAX_TARGETS)}
    world.source.sample = replace(world.source.sample, targets=targets)
    world.run(3)
    assert any("Only 50 rare tools" in warning for warning in world.supervisor.warnings())


def test_a_service_is_silent_only_once_its_whole_traffic_is():
    world = sampled_world(agent.sick_tool(), 0, {"failures": {"telemetry_silence": {"after": "10s"}}}).warm_up()
    world.source.set_level(16, world.now)
    world.run(60)
    assert world.incidents == []
    world.exporting = False
    world.source.set_level(0, world.now)
    world.run(15)
    assert [incident.failure for incident in world.incidents] == ["telemetry_silence"]
