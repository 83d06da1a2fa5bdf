"""Shapes that real services have, each of which could hide an outage or fake a verdict."""

from dataclasses import replace
from itertools import count

from reknit.protocol import names
from reknit.protocol.leases import Pull
from reknit.supervisor.controls import Controls
from testkit.simulated import behaviours as agent
from testkit.simulated.world import SERVICE, Call, Ending, World
from tests.supervisor.worlds import judged, opened, sick


def failures(world):
    return [incident.failure for incident in world.incidents]


def test_a_cure_in_force_does_not_hide_an_outage_on_both_sides():
    world = sick(rate=2)
    judged(world)
    world.behaviour = lambda world, cures: replace(agent.sick_tool()(world, cures), failed=True)
    world.run(400, step=2)
    assert (failures(world), len(world.told("page"))) == (["tool_errors", "run_failures"], 1)


def test_scores_that_come_after_hundreds_of_later_runs_are_waited_for():
    world = World(agent.costly(0.45, score_delay=120), agent.CHEAPER).warm_up(1200)
    world.fault = True
    assert judged(world).verdict == "harmful"


def test_a_fault_that_spares_each_sessions_first_turn():
    runs = count()

    def session():
        world.turn = next(runs)
        return f"chat-{world.turn // 5}"

    world = World(lambda world, cures: Ending(tools=[Call(world.fault and world.turn % 5 > 0)]), agent.CIRCUIT, rate=2)
    world.session = session
    world.warm_up().fault = True
    assert judged(world).verdict == "failed"


def test_recurring_sessions_are_still_watched_after_the_verdict():
    world = World(agent.sick_tool(), agent.CIRCUIT, rate=2)
    world.session = lambda: f"user-{world.random.randrange(300)}"
    world.warm_up(400).fault, world.step = True, 2
    assert judged(world).verdict == "healed"
    world.run(600)
    world.behaviour = agent.sick_tool(1.0, cured=None)
    assert judged(world, count=2).verdict == "failed"


def test_healed_is_withdrawn_when_the_fallback_disappears():
    world = sick(rate=2)
    judged(world)
    world.behaviour = agent.no_fallback(crashes=False)
    assert judged(world, count=2).verdict == "harmful"


def test_long_runs_of_another_name_do_not_count_against_a_tools_cure():
    def name():
        world.name = "report" if world.chance(0.5) else "answer"
        return world.name

    def behave(world, cures):
        return Ending(slowness=5000) if world.name == "report" else agent.sick_tool()(world, cures)

    world = World(behave, agent.CIRCUIT)
    world.run_name = name
    world.warm_up().fault = True
    assert judged(world).verdict == "healed"


def test_a_service_whose_traces_have_their_roots_elsewhere(monkeypatch):
    monkeypatch.setenv("REKNIT_CURE_TOKEN", "token")
    world = World(agent.sick_tool(), agent.live("tool_errors", {"call_webhook": {"url": "http://127.0.0.1:9/"}}))
    add = world.source.add
    world.source.add = lambda span, now: span.kind == names.RUN or add(span, now)
    world.guarded, world.pulling, world.fault = 0, False, True
    opened(world)
    world.fault = False
    found = judged(world).treatments[0].judgement
    assert found.verdict == "healed"
    assert any("Run success not measured" in note for note in found.notes)


def test_a_page_is_never_resolved_without_a_measured_recovery():
    world = sick()
    opened(world)
    world.rate = 0
    world.run(8 * 3600, step=20)
    assert (world.verdicts, world.incidents[0].state) == (["inconclusive"], "closed")
    assert (len(world.told("page")), world.told("resolve")) == (1, [])


def test_going_live_applies_what_the_dry_run_proposed(state_store):
    world = sick(config={"failures": agent.CIRCUIT["failures"]}, state_store=state_store)
    opened(world)
    world.restart(agent.CIRCUIT)
    assert judged(world).verdict == "healed"


def test_a_live_cure_that_is_refused_pages_though_another_could_be_proposed():
    proposal = {"set_knob": {"values": {"k": 1}, "mode": "dry-run"}}
    world = sick(config=agent.live("tool_errors", "break_circuit", proposal, max_cures_per_hour=0))
    assert world.run(60, until=lambda: world.told("page"))


def test_many_failing_tools_do_not_crowd_out_another_mode():
    def behave(world, cures):
        return Ending(tools=[Call(True, target=f"tool-{n}") for n in range(14)], models=[Call(world.fault)])

    world = World(behave, {}, rate=1)
    world.run(60)
    world.fault = True
    world.run(60)
    assert failures(world) == ["tool_errors"] * 10 + ["model_errors"]
    assert len(world.incidents[9].symptoms) == 4


def test_a_cure_by_hand_takes_no_credit_for_a_fault_that_had_passed():
    world = sick(config={"policy": {"holdout": 0}}, rate=2)
    opened(world)
    world.fault = False
    world.run(100)
    place = {"service": SERVICE, "environment": None, "failure": "tool_errors", "target": "search"}
    Controls(world.supervisor, "on-call").apply("break_circuit", **place)
    assert judged(world).verdict == "inconclusive"


def test_a_silence_lets_a_new_normal_be_learned():
    world = sick(agent.costly(None), {})
    opened(world)
    Controls(world.supervisor, "on-call").silence("cost_spike", 120, service=None, environment=None)
    world.run(400, step=5)
    assert [incident.state for incident in world.incidents] == ["closed"]


def test_a_name_of_any_length_or_encoding_can_be_stored(state_store):
    world = World(
        lambda world, cures: Ending(tools=[Call(True, target="\ud800" + "x" * 100_000)]), {}, state_store=state_store
    )
    assert len(opened(world).target) == 200


def dead(**options):
    world = World(agent.sick_tool(), {}, rate=1, **options).warm_up(200)
    world.rate, world.pulling, world.step = 0, False, 10
    return world


def test_a_death_is_noticed_across_a_restart(state_store):
    world = dead(state_store=state_store)
    world.run(70)
    world.restart()
    assert opened(world).failure == "telemetry_silence"


def test_a_death_is_noticed_through_occasional_read_errors():
    world = dead()
    for _ in range(3):
        world.run(100)
        world.source.down = True
        world.run(1)
        world.source.down = False
    assert failures(world) == ["telemetry_silence"]


def test_one_process_saying_goodbye_does_not_speak_for_the_rest():
    world = dead()
    world.supervisor.report(Pull(agent="cron", service=SERVICE, environment="default", leaving=True))
    assert opened(world).failure == "telemetry_silence"


def test_a_service_scaled_down_while_idle_is_not_silent():
    world = dead()
    world.pulling = True
    world.run(300)
    world.pulling = False
    assert not world.run(3600, until=lambda: world.incidents)


def test_a_source_that_mostly_fails_pages_once():
    world = World(agent.sick_tool(), {}, rate=1)
    for _ in range(10):
        world.source.down = True
        world.run(25, step=5)
        world.source.down = False
        world.run(1)
    assert (len(world.told("page")), world.told("resolve")) == (1, [])


def test_the_diagnosis_names_what_separates_the_bad_runs():
    def behave(world, cures):
        region = world.random.choice(["north", "south"])
        stamps = {"region": region, "tier": world.random.choice(["free", "paid"])}
        return Ending(failed=world.fault and region == "south", attributes=stamps)

    assert "Only runs with region = south are affected" in opened(sick(behave, {})).diagnosis.why


def test_runs_stopped_by_their_plan_are_no_symptom_of_an_unrelated_incident():
    def behave(world, cures):
        drifts = world.drifting and world.chance(0.5)
        stamps = {names.RUN_DRIFTED: drifts} | ({names.RUN_STOPPED: "plan"} if drifts else {})
        return Ending(tokens=9000 if world.fault and not cures else 1000, attributes=stamps)

    world = World(behave, agent.live("context_overload", "trim_context"))
    world.drifting = False
    world.warm_up().fault = True
    judged(world)
    world.drifting = True
    world.run(30)
    assert failures(world) == ["context_overload", "plan_drift"]


def test_a_blip_that_came_with_a_burst_of_traffic_wakes_nobody():
    world = World(agent.provider_down, agent.live("model_errors", agent.SWITCH), rate=0.5).warm_up()
    world.fault, world.rate = True, 3
    opened(world)
    world.fault, world.rate = False, 0.5
    assert (judged(world).verdict, world.told("page")) == ("self_resolved", [])


def test_slow_runs_that_end_after_a_burst_are_no_incident():
    def behave(world, cures):
        return Ending(tools=[Call(seconds=60 if world.chance(0.1) else 0.05)])

    world = World(behave, agent.FIXED_SIZES)
    for world.rate in (3, 0.1, 3, 0.1):
        world.run(120, step=2)
    assert world.incidents == []


def test_an_earlier_cure_is_not_named_as_the_next_faults_cause():
    def behave(world, cures):
        knob = {names.KNOB_PREFIX + "docs": 5 if cures else 15}
        return Ending(tokens=9000 if world.fault and not cures else 1000, tools=[Call(world.failing)], attributes=knob)

    world = World(behave, agent.live("context_overload", {"set_knob": {"values": {"docs": 5}}}, holdout=0))
    world.failing = False
    world.warm_up(300).fault = True
    opened(world)
    world.run(12)
    world.failing = True
    assert world.run(60, until=lambda: len(world.incidents) == 2)
    assert world.incidents[1].diagnosis.cause is None
