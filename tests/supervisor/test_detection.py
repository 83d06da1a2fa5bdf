import math
from itertools import count

import pytest

from reknit.protocol import names
from testkit.simulated import behaviours as agent
from testkit.simulated.world import EPOCH, Call, Ending, World
from tests.supervisor.worlds import judged, opened, sick


def sometimes(healthy, bad):
    return lambda world, cures: bad() if world.fault and world.chance(0.6) else healthy()


@pytest.mark.parametrize(
    ("failure", "target", "healthy", "bad"),
    [
        ("tool_errors", "search", {"tools": [Call()]}, {"tools": [Call(True)]}),
        ("model_errors", "large", {"models": [Call()]}, {"models": [Call(True)]}),
        ("context_overload", "large", {}, {"tokens": 1600}),
        ("context_overload", "large", {}, {"attributes": {names.RUN_OVERFLOWED: True}}),
        ("cost_spike", "answer", {}, {"cost": 0.016}),
        ("runaway_loop", "answer", {}, {"attributes": {names.RUN_LOOPED: True}}),
        ("slow_calls", "search", {"tools": [Call()]}, {"tools": [Call(seconds=1)]}),
        ("slow_calls", "large", {"models": [Call(seconds=1)]}, {"models": [Call(seconds=1.6)]}),
        ("quality_drop", "quality", {"score": 0.9}, {"score": 0.2, "score_delay": 3}),
        ("run_failures", "answer", {}, {"failed": True}),
        ("plan_drift", "answer", {"attributes": {names.RUN_DRIFTED: False}}, {"attributes": {names.RUN_DRIFTED: True}}),
    ],
)
def test_each_mode_is_detected_with_an_empty_configuration(failure, target, healthy, bad):
    world = sick(sometimes(lambda: Ending(**healthy), lambda: Ending(**bad)), {})
    world.run(120)
    assert [(incident.failure, incident.target) for incident in world.incidents] == [(failure, target)]


def test_a_configured_size_overrides_the_learned_one():
    behaviour = sometimes(Ending, lambda: Ending(tokens=5000))
    world = sick(behaviour, {"failures": {"context_overload": {"over_tokens": 8000}}})
    world.run(120)
    assert world.incidents == []


def test_a_fault_is_not_learned_as_normal():
    world = sick(lambda world, cures: Ending(tokens=5000 if world.fault and world.chance(0.2) else 1000), {})
    world.run(2 * 3600, step=10)
    (incident,) = world.incidents
    assert (incident.threshold, incident.state) == (1500, "proposed")


def test_a_limit_over_a_half_works():
    config = {"failures": {"tool_errors": {"limit": 0.7}, "run_failures": {"enabled": False}}}
    world = sick(agent.sick_tool(0.3), config)
    assert not world.run(600, until=lambda: world.incidents)
    assert opened(sick(agent.sick_tool(0.95), config)).limit == 0.7


def test_sessions_whose_runs_fail_together_are_no_incident():
    runs = count()
    fates = {}

    def behave(world, cures):
        return Ending(tools=[Call(fates.setdefault(world.current, world.chance(0.08)))])

    def session():
        world.current = f"chat-{next(runs) // 12}"
        return world.current

    world = World(behave, {})
    world.session = session
    world.run(2000, step=2)
    assert world.incidents == []


def test_one_session_that_costs_too_much_is_a_target_of_its_own():
    def behave(world, cures):
        if world.current == "greedy":
            return Ending(cost=0.04 if cures else 0.5, attributes={names.RUN_STOPPED: "budget"} if cures else {})
        assert not cures
        return Ending()

    def session():
        world.current = "greedy" if world.chance(0.05) else f"chat-{world.now}"
        return world.current

    config = {"policy": {"mode": "live"}, "failures": {"cost_spike": {"over_usd": 0.05, "cures": ["limit_runs"]}}}
    world = World(behave, config)
    world.session = session
    incident = judged(world)
    assert (incident.target_kind, incident.target, incident.verdict) == ("session", "greedy", "contained")


def test_a_rate_that_wanders_about_its_limit_is_one_incident_and_one_page():
    def behave(world, cures):
        return Ending(tools=[Call(world.chance(0.3 + 0.1 * math.sin((world.now - EPOCH) / 600)))])

    world = World(behave, {"policy": {"mode": "live"}}, rate=2)
    world.run(4 * 3600, step=5)
    assert (len(world.incidents), len(world.told("page")), world.told("resolve")) == (1, 1, [])


def test_a_long_run_is_looked_at_before_it_ends():
    world = World(agent.sick_tool(1.0), {}, length=600, calls=60, rate=0.5)
    world.fault = True
    assert opened(world).opened_at < EPOCH + 90


def test_forks_count_in_no_measure():
    world = World(lambda world, cures: Ending(failed=True, attributes={names.FORK_OF: "abc"}), {})
    world.run(60)
    assert world.incidents == []


def one_cause(world, cures):
    failed = world.fault and not cures and world.chance(0.5)
    call = Call(failed, 2.0 if failed else 0.01)
    return Ending(tools=[call], cost=0.1 if failed else 0.01, failed=failed, score=0.1 if failed else 0.9)


@pytest.mark.parametrize("seed", range(8))
def test_one_cause_is_cured_once_with_its_symptoms_listed(seed):
    cures = {"tool_errors": ["break_circuit"], "cost_spike": ["limit_runs"], "slow_calls": ["break_circuit"]}
    config = {"policy": {"mode": "live"}, "failures": {name: {"cures": listed} for name, listed in cures.items()}}
    world = sick(one_cause, config, seed=seed)
    world.run(120)
    (incident,) = world.incidents
    assert (incident.failure, incident.verdict, len(incident.treatments)) == ("tool_errors", "healed", 1)
    assert {"cost_spike on answer", "slow_calls on search", "run_failures on answer"} <= set(incident.symptoms)


def test_a_symptom_with_a_cure_is_cured_when_its_cause_has_none():
    def behave(world, cures):
        return Ending(tokens=9000 if world.fault else 1000, cost=0.1 if world.fault and not cures else 0.01)

    world = sick(behave, agent.CHEAPER)
    world.run(120)
    assert {one.failure: one.verdict for one in world.incidents} == {"context_overload": None, "cost_spike": "healed"}


@pytest.mark.parametrize("seed", range(4))
def test_unrelated_faults_proceed_side_by_side(seed):
    def behave(world, cures):
        ending = agent.sick_tool()(world, cures)
        ending.tokens = 9000 if world.fault and "trim_context" not in cures and world.chance(0.3) else 1000
        return ending

    failures = {**agent.CIRCUIT["failures"], "context_overload": {"cures": ["trim_context"]}}
    world = sick(behave, {"policy": {"mode": "live"}, "failures": failures}, seed=seed)
    world.run(200)
    assert {one.failure: one.verdict for one in world.incidents} == {
        "tool_errors": "healed",
        "context_overload": "healed",
    }


def test_a_mode_of_ones_own_over_span_attributes():
    def behave(world, cures):
        return Ending(attributes={"docs.found": 0 if world.fault and not cures else 3, "index": "faq"})

    mode = {"bad": {"docs.found": {"under": 1}}, "target": "index", "cures": [{"set_knob": {"values": {"k": 9}}}]}
    incident = judged(sick(behave, {"policy": {"mode": "live"}, "failures": {"empty_search": mode}}))
    assert (incident.failure, incident.target, incident.verdict) == ("empty_search", "faq", "healed")


def test_a_mode_of_ones_own_over_log_messages():
    def behave(world, cures):
        return Ending(logs=["parse: INVALID JSON" if world.fault and not cures else "parse: fine", "other"])

    mode = {
        "signal": "logs",
        "events": {"@body": {"contains": "parse:"}},
        "bad": {"@body": {"contains": "invalid json"}},
        "cures": [agent.SWITCH],
    }
    incident = judged(sick(behave, {"policy": {"mode": "live"}, "failures": {"bad_json": mode}}))
    assert (incident.failure, incident.verdict) == ("bad_json", "healed")
    assert incident.treatments[0].judgement.holdout.share == 1


def quiet_after(**changes):
    world = World(agent.sick_tool(), {}).warm_up()
    for name, value in changes.items():
        setattr(world, name, value)
    return world


@pytest.mark.parametrize(
    "changes",
    [{"exporting": False}, {"rate": 0, "pulling": False}, {"rate": 0, "hung": 4}],
    ids=["no spans", "vanished", "hung"],
)
def test_silence_is_noticed_after_three_minutes_and_recovery_is_a_rise(changes):
    world = quiet_after(**changes)
    began = world.now
    incident = opened(world)
    assert (incident.failure, len(world.told("page"))) == ("telemetry_silence", 1)
    assert incident.opened_at - began == pytest.approx(185, abs=6)
    world.run(3000, step=10)
    assert world.incidents[0].state == "escalated"
    world.exporting, world.pulling, world.rate, world.hung = True, True, 5, 0
    world.run(700, step=5)
    assert (world.incidents[0].state, len(world.told("resolve"))) == ("closed", 1)


def test_an_idle_service_is_not_silent_even_as_it_wakes():
    world = quiet_after(rate=0)
    world.run(7200, step=10)
    world.rate = 5
    world.run(60)
    assert world.incidents == []


def test_a_service_that_said_goodbye_is_not_silent():
    world = quiet_after(rate=0)
    world.run(2, step=1)
    world.pull(leaving=True)
    world.pulling = False
    world.run(7200, step=10)
    assert world.incidents == []


def test_no_service_is_silent_while_the_source_is_down_and_one_page_says_why():
    world = quiet_after()
    world.source.down = True
    world.run(600, step=5)
    world.source.down = False
    world.run(60)
    assert world.incidents == []
    assert [message.body["title"] for message in world.told("page")] == ["Reknit cannot read its evidence"]
    assert len(world.told("resolve")) == 1
