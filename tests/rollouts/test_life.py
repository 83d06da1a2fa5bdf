"""A rollout among sessions, restarts, incidents and cures, on the simulated clock."""

from collections import defaultdict

import pytest

from reknit.protocol import names
from reknit.protocol.leases import Pull, held_out
from reknit.store.rollouts import RolloutChange
from reknit.supervisor.controls import Controls
from reknit.supervisor.errors import Refused
from reknit.supervisor.rollouts.lifecycle import HOLD, LEASE
from testkit.simulated.rollouts import RolloutWorld
from testkit.simulated.world import SERVICE, Call, Ending

SWITCH = {"switch_model": {"models": {"large": "spare"}}}
LIVE = {"policy": {"mode": "live"}, "failures": {"model_errors": {"cures": [SWITCH]}}}


def well(world, new):
    return Ending()


def holding(config=None):
    world = RolloutWorld(well, config).warm_up()
    world.start(margin=0.2)
    assert world.until_verdict().verdict == "proved"
    world.run(5)
    return world


def failing_call(new):
    return Ending(
        failed=True, models=[Call(failed=True, attributes={names.REQUEST_MODEL: "small" if new else "large"})]
    )


def notices(world):
    return [message.body["text"] for message in world.told("notice")]


def test_no_session_changes_side_through_widening_restarts_and_new_agents():
    sides = defaultdict(set)

    def session():
        world.newest += world.chance(0.5)
        world.current = world.newest if world.chance(0.6) else world.random.randint(0, world.newest)
        return f"s{world.current}"

    def ending(world, new):
        if world.leases:
            sides[world.current].add(new)
        return Ending()

    world = RolloutWorld(ending)
    world.newest = 0
    world.session = session
    world.warm_up().start(margin=0.2)
    for _ in range(24):
        world.run(15)
        world.restart()
        world._held.replace(())  # a new process, which has seen no session
        world.pull()
    assert world.rollout.share == 0.95
    assert len(sides) > 500 and all(len(taken) == 1 for taken in sides.values())


def test_the_held_sessions_are_sent_once_and_an_older_guard_is_offered_nothing():
    world = RolloutWorld(well)
    world.session = lambda: f"s{world.random.random()}"
    world.warm_up().start(margin=0.2)
    world.run(200, until=lambda: world.rollout.share > 0.1)
    agent = {"agent": "a", "service": SERVICE, "environment": "default"}
    first = world.supervisor.reply_to(Pull(**agent, keeps_sides=True))
    again = world.supervisor.reply_to(
        Pull(**agent, keeps_sides=True, revision=first.revision, applied=(world.rollout_id,))
    )
    assert first.leases[0].held_sessions and not again.leases[0].held_sessions
    assert world.supervisor.reply_to(Pull(**agent)).leases == ()


def test_restarts_lose_no_run_and_count_none_twice(state_store):
    def counted(restarts):
        world = RolloutWorld(well, state_store=state_store if restarts else None).warm_up()
        world.start(margin=0.01)
        for _ in range(6):
            world.run(3)
            if restarts:
                world.restart()
        world.rate = 0
        world.run(15)
        return world.rollout.new_runs, world.rollout.control_runs

    assert counted(restarts=True) == counted(restarts=False) > (0, 0)


def test_it_ends_by_itself_when_its_supervisor_has_gone():
    world = holding()
    ((_, ends),) = world.leases.values()
    assert ends <= world.now + LEASE
    world.now += LEASE + 1
    world.restart()
    world.pull()
    assert (world.rollout.state, world.rollout.verdict, world.leases) == ("ended", "proved", {})
    assert "its lease ran out" in notices(world)[-1]


def test_it_is_not_renewed_while_its_evidence_cannot_be_read():
    world = RolloutWorld(well, rate=0.2).warm_up()
    world.start()
    world.source.down = True
    world.run(LEASE + 30)
    assert (world.rollout.verdict, world.leases) == ("inconclusive", {})


def test_a_proved_change_gives_notice_before_it_lapses_and_can_be_extended():
    world = holding()
    world.rate = 0
    world.controls._supervisor._loop.monitors[world.rollout.scope].rollouts.active[world.rollout_id].change(
        deadline=world.now + 3000
    )
    world.run(1500, step=100)
    assert sum("lapses in" in text for text in notices(world)) == 1 and world.leases
    assert world.controls.extend(world.rollout_id).deadline == world.now + HOLD
    world.run(3000, step=100)
    assert world.rollout.state == "holding"


def test_a_proved_change_that_nobody_adopts_lapses():
    world = holding()
    world.rate = 0
    (active,) = world.supervisor._loop.monitors[world.rollout.scope].rollouts.active.values()
    active.change(deadline=world.now + 200)
    world.run(300, step=50)
    assert (world.rollout.state, world.leases) == ("ended", {}) and "it has lapsed" in notices(world)[-1]


def test_it_ends_once_the_code_has_adopted_it():
    world = holding()
    world.ending = lambda world, new: Ending(models=[Call(target="small" if world.chance(0.5) else "large")])
    world.run(70)
    assert world.rollout.state == "holding"  # half of the agents still ask for the old model
    world.ending = lambda world, new: Ending(models=[Call(target="small")])
    world.run(70)
    assert (world.rollout.verdict, world.rollout.ended_because) == ("proved", "the code has adopted it")
    assert not world.leases


def test_a_proved_change_that_declines_is_taken_back_without_an_alarm():
    world = holding({"failures": {"run_failures": {"limit": 0.95}}})
    world.ending = lambda world, new: Ending(failed=new and world.chance(0.8))
    world.run(400, until=lambda: world.rollout.state == "ended")
    assert world.rollout.verdict == "harmful" and not world.incidents


def test_a_rollout_that_causes_an_incident_is_stopped_and_not_cured_over():
    world = holding(LIVE)
    world.ending = lambda world, new: failing_call(new) if new else Ending()
    world.run(120)
    assert (world.rollout.state, world.rollout.verdict) == ("ended", "harmful")
    (incident,) = world.incidents
    assert incident.treatments == () and incident.recovered_at and not world.told("page")
    assert any(world.rollout_id in stage.summary for stage in incident.stages)


def test_a_cure_for_another_fault_takes_the_model_from_a_rollout():
    world = RolloutWorld(well, LIVE).warm_up()
    world.start()
    world.run(10)
    world.ending = lambda world, new: failing_call(new)
    seen = []
    world.run(60, until=lambda: seen.append(len(world.leases)) or world.rollout.state == "ended")
    assert world.rollout.verdict == "inconclusive" and "needs the model large" in world.rollout.ended_because
    assert max(seen) == 1 and world.incidents[0].in_force
    with pytest.raises(Refused, match=r"switch_model .* holds the model large"):
        world.start()


def test_an_outage_that_fails_both_sides_proves_nothing():
    world = RolloutWorld(lambda world, new: Ending(tools=[Call()])).warm_up()
    world.start(margin=0.1)
    world.ending = lambda world, new: Ending(failed=True, tools=[Call(failed=True)])
    world.run(100)
    assert world.rollout.verdict is None and "an incident has hurt the control too" in world.rollout.reason
    world.ending = lambda world, new: Ending(tools=[Call()])
    assert world.until_verdict().verdict == "proved"


def test_a_pause_and_another_rollout_are_in_the_way_and_a_repeat_is_not():
    world = RolloutWorld(well).warm_up()
    first = world.start()
    assert world.start().id == first.id
    with pytest.raises(Refused, match=f"rollout {first.id} already holds the model large"):
        world.start(RolloutChange(kind="model", name="large", value="tiny"))
    assert world.controls.stop(first.id) == world.controls.stop(first.id)
    assert world.start(reuse=True).id == first.id
    Controls(world.supervisor, "ada").pause(True)
    with pytest.raises(Refused, match="ada paused"):
        world.start()


def test_a_burst_of_other_runs_that_always_used_the_new_model_is_no_adoption():
    world = holding()
    world.run_name = lambda: "nightly summary"
    world.ending = lambda world, new: Ending(models=[Call(target="small")])
    world.run(70)
    assert world.rollout.state == "holding"


def test_a_proved_prompt_gives_way_to_a_newer_version_in_the_code():
    def ending(world, new):
        return Ending(attributes={names.PROMPT_PREFIX + "answer": "v2" if new else current})

    current = "v1"
    world = RolloutWorld(ending).warm_up()
    world.start(RolloutChange(kind="prompt", name="answer", value="v2"), margin=0.2)
    world.until_verdict()
    world.run(40)
    assert world.rollout.state == "holding"
    current = "v3"
    world.run(80, until=lambda: not world.leases)
    assert world.rollout.state == "ended" and "the code has changed the prompt answer to v3" in notices(world)[-1]


def test_a_knob_whose_default_varies_has_not_been_changed_by_the_code():
    def ending(world, new):
        return Ending(attributes={names.KNOB_PREFIX + "docs": 5 if new else world.random.choice(defaults)})

    defaults = [10, 20]
    world = RolloutWorld(ending).warm_up(40)
    world.start(RolloutChange(kind="knob", name="docs", value=5))
    defaults = [30]
    world.run(10)
    assert world.rollout.state == "running"


def test_a_fault_in_runs_that_never_use_the_change_is_not_blamed_on_it():
    world = holding()
    world.rate = 0.1
    world.ending = lambda world, new: Ending(models=[Call(target="other", failed=new)])
    world.run(600, step=5, until=lambda: world.incidents and world.now > world.incidents[0].opened_at + 60)
    assert world.incidents and (world.rollout.state, world.rollout.verdict) == ("holding", "proved")


def test_a_proved_change_that_is_stopped_for_a_fault_on_its_side_is_no_longer_proved():
    world = holding()
    world.rate = 0.1
    world.session = lambda: treated
    treated = next(f"s{number}" for number in range(50) if not held_out(world.rollout_id, f"s{number}", 0.05))
    world.ending = lambda world, new: failing_call(new)
    world.run(900, step=5, until=lambda: world.rollout.state == "ended")
    assert (world.rollout.verdict, world.rollout.to_adopt) == ("inconclusive", None)
    assert "on its side alone" in world.rollout.reason


def test_a_start_that_a_guard_sends_again_is_no_later_run():
    world = RolloutWorld(well)
    world.session = lambda: f"s{world.random.random()}"
    world.warm_up().start()
    world.run(5)
    starts = [reported.start for reported in world.state_store.starts_after(-1)]
    world.state_store.add_starts(starts, world.now + 1)
    world.run(20)
    assert starts and not any("later" in outcome.name for outcome in world.rollout.outcomes)
