"""Failures that raise no error: `bad_answers` and `empty_results`, each against its target's own healthy share."""

import pytest

from reknit.protocol import signs
from testkit.simulated import behaviours as agent
from testkit.simulated import silent_failures
from testkit.simulated.world import Call, Ending, World
from tests.supervisor.worlds import judged, opened


@pytest.mark.parametrize(
    ("failure", "expected"),
    list(
        zip(
            silent_failures.FAILURES,
            [
                ("tool_errors", "search"),
                *[("bad_answers", "gpt-4o")] * 3,
                ("tool_errors", "mcp:shop-server"),
                ("empty_results", "search"),
                ("slow_calls", "gpt-4o"),
            ],
            strict=True,
        )
    ),
)
def test_through_the_real_guard_each_opens_one_incident_within_seconds(failure, expected):
    seconds, incidents = silent_failures.time_to_incident(failure, seed=1)
    assert [(incident.failure, incident.target) for incident in incidents] == [expected]
    assert 0 < seconds < 15


def searching(healthy, sick):
    def behave(world, cures):
        empty = world.chance(sick if world.fault and not cures else healthy)
        return Ending(tools=[Call(attributes={signs.RESULT: signs.EMPTY if empty else signs.OK})])

    return behave


@pytest.mark.parametrize("healthy", [0.4, 0.8, 1.0])
def test_a_tool_that_often_finds_nothing_is_healthy(healthy):
    world = World(searching(healthy, healthy), {})
    world.run(200, step=5)
    assert world.incidents == []


@pytest.mark.parametrize("healthy", [0.0, 0.5])
def test_empty_results_are_cured_back_to_the_tools_own_share_and_the_cure_ends_with_the_fault(healthy):
    world = World(searching(healthy, 1.0), agent.live("empty_results", "break_circuit")).warm_up(400)
    world.fault = True
    incident = judged(world)
    assert (incident.failure, incident.verdict) == ("empty_results", "healed")
    assert incident.limit == pytest.approx(healthy + 0.3 * (1 - healthy), abs=0.04)
    world.fault = False
    assert world.run(3000, step=10, until=lambda: world.incidents[0].state == "closed")
    assert len(world.incidents) == 1


def test_a_tool_that_is_always_empty_is_not_blamed_for_another_fault():
    def behave(world, cures):
        return Ending(tools=[Call(attributes={signs.RESULT: signs.EMPTY})], failed=world.fault)

    world = World(behave, {}).warm_up()
    world.fault = True
    incident = opened(world)
    assert incident.failure == "run_failures"
    assert "empty_results" not in " ".join(stage.summary for stage in incident.stages)


def test_empty_searches_that_lead_to_refusals_and_low_scores_are_one_incident():
    def behave(world, cures):
        result, answer = (signs.EMPTY, signs.REFUSED) if world.fault else (signs.OK, signs.OK)
        models = [Call(attributes={signs.ANSWER: answer})]
        return Ending(tools=[Call(attributes={signs.RESULT: result})], models=models, score=float(not world.fault))

    world = World(behave, {}).warm_up()
    world.fault = True
    world.run(60)
    (incident,) = world.incidents
    assert incident.failure == "empty_results"
    assert {"bad_answers on large", "quality_drop on quality"} <= set(incident.symptoms)


def test_a_new_model_is_held_to_the_record_of_the_one_that_it_replaces():
    def behave(world, cures):
        model, answer = ("new", signs.EMPTY) if world.fault else ("old", signs.OK)
        return Ending(models=[Call(target=model, attributes={signs.ANSWER: answer})])

    world = World(behave, {}).warm_up(150)
    world.fault = True
    incident = opened(world, 15)
    assert (incident.failure, incident.target) == ("bad_answers", "new")


def test_an_incident_closes_when_its_rate_is_back_at_a_healthy_one_near_the_limit():
    world = World(lambda world, cures: Ending(tools=[Call(world.chance(1 if world.fault else 0.22))]), {}).warm_up(500)
    world.fault = True
    opened(world)
    world.fault = False
    assert world.run(1500, step=10, until=lambda: world.incidents[0].state == "closed")
