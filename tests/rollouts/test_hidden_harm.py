"""Harm that a careless comparison would miss, under the real supervisor on the simulated clock."""

from collections import deque
from itertools import count

import pytest

from reknit.protocol.leases import OpenCall, Pull
from reknit.store.rollouts import RolloutChange
from reknit.supervisor.rollouts.lifecycle import LEASE
from testkit.simulated.rollouts import RolloutWorld
from testkit.simulated.world import SERVICE, Call, Ending

CANARY = RolloutChange(kind="release", value="2.0")


def returning(world, after):
    """Give each session a second run, so many runs after its first. `world.is_late` says which a run is."""
    turns = count()
    waiting = deque()

    def session():
        turn = world.turn = next(turns)
        world.is_late = bool(turn % 2 and len(waiting) > after / 2)
        if not world.is_late:
            waiting.append(turn)
        world.first_turn = waiting.popleft() if world.is_late else turn
        return f"s{world.first_turn}"

    world.session = session


def test_a_second_score_that_comes_later_than_the_usual_one_is_waited_for():
    def ending(world, new):
        if world.chance(0.5):
            world.score_later("thumbs", float(world.chance(0.4 if new else 0.95)), 20)
        return Ending(score=1.0)

    world = RolloutWorld(ending).warm_up(250)
    with_one_score = RolloutWorld(lambda world, new: Ending(score=1.0)).warm_up(40).start(margin=0.2)
    assert world.start(margin=0.2).sessions_left > 1.5 * with_one_score.sessions_left
    rollout = world.until_verdict()
    assert rollout.verdict == "harmful" and "thumbs" in rollout.reason


def test_a_verdict_says_which_of_the_services_scores_it_saw():
    def ending(world, new):
        world.score_later("tone", 1.0, 2)
        if not world.rollout_id and world.chance(0.5):
            world.score_later("thumbs", 1.0, 2)
        return Ending(score=1.0)

    world = RolloutWorld(ending).warm_up()
    world.start(margin=0.3)
    rollout = world.until_verdict()
    assert rollout.verdict == "proved" and "the score tone" in rollout.checked
    assert "the score thumbs, which too few runs get" in rollout.unchecked


@pytest.mark.parametrize(("harm", "words"), [({"score": 0.0}, "quality"), ({"slowness": 1e6}, "serving users")])
def test_low_scores_and_hangs_late_in_a_session_are_found(harm, words):
    def ending(world, new):
        return Ending(**harm) if new and world.is_late and world.chance(0.3) else Ending(score=1.0)

    world = RolloutWorld(ending)
    world.is_late = False
    world.warm_up()
    returning(world, 60)
    world.start(margin=0.05)
    rollout = world.until_verdict()
    assert rollout.verdict == "harmful" and f"{words} later in a session" in rollout.reason


def test_sessions_that_are_known_to_go_on_are_not_proved_by_their_beginnings():
    def ending(world, new):
        return Ending(failed=new and world.is_late and world.first_turn > began and world.chance(0.6))

    world = RolloutWorld(ending, rate=0.5)
    returning(world, 500)
    world.warm_up(1100).start(margin=0.4)
    began = world.turn
    assert world.until_verdict().verdict == "harmful"


def test_a_canary_that_fails_only_late_in_a_session_is_found():
    def ending(world, new):
        is_canary = world.first_turn % 3 == 0
        return Ending(version="2.0" if is_canary else "1.9", failed=is_canary and world.is_late and world.chance(0.3))

    world = RolloutWorld(ending)
    world.is_late = False
    world.first_turn = 1
    world.warm_up()
    returning(world, 60)
    world.start(CANARY, margin=0.05)
    assert world.until_verdict().verdict == "harmful"


def test_a_canary_whose_runs_hang_before_any_span_is_not_proved():
    def ending(world, new):
        is_canary = world.chance(0.3)
        if is_canary and world.rollout_id and world.chance(0.4):
            run_id = world.new_run_id(None)
            call = OpenCall(span_id=run_id, run_id=run_id, run_name="answer", kind="model", target="large", seconds=12)
            agent = {"agent": "canary", "service": SERVICE, "environment": "default", "version": "2.0"}
            world.supervisor.report(Pull(**agent, open_calls=(call,)))
        return Ending(version="2.0" if is_canary else "1.9")

    world = RolloutWorld(ending).warm_up(200)
    world.start(CANARY, margin=0.2, seconds=200)
    rollout = world.until_verdict()
    assert rollout.verdict == "inconclusive" and "hung before they gave their release" in rollout.reason


def test_runs_whose_telemetry_was_lost_prove_nothing():
    world = RolloutWorld(lambda world, new: Ending(failed=new and world.chance(0.3))).warm_up()
    world.start(margin=0.2)
    world.exporting = False
    world.run(150)
    world.exporting = True
    assert world.until_verdict().verdict == "harmful"


def test_a_change_is_not_left_in_force_while_no_run_is_seen():
    world = RolloutWorld(lambda world, new: Ending(), rate=0.2).warm_up()
    world.start()
    world.exporting = False
    world.run(2 * LEASE)
    assert (world.rollout.verdict, world.leases) == ("inconclusive", {})
    assert "no telemetry" in world.rollout.ended_because


@pytest.mark.parametrize(
    ("outage", "harm"),
    [({"failed": True, "tools": [Call(failed=True)]}, {"failed": True}), ({"score": 0.0}, {"score": 0.0})],
)
def test_an_outage_proves_nothing_though_its_sessions_are_counted_after_it(outage, harm):
    def ending(world, new):
        return Ending(**{"score": 1.0, **(outage if world.fault else harm if new and world.chance(0.3) else {})})

    world = RolloutWorld(ending)
    returning(world, 500)
    world.warm_up(1100).start(margin=0.2)
    world.fault = True
    world.run(110)
    world.fault = False
    assert world.until_verdict().verdict == "harmful"


def test_harm_in_a_quick_score_does_not_wait_for_a_slow_one():
    def ending(world, new):
        if world.chance(0.1):
            world.score_later("thumbs", 1.0, 60)
        return Ending(score=0.6 if new else 1.0)

    world = RolloutWorld(ending).warm_up(450)
    world.start()
    rollout = world.until_verdict(400)
    assert rollout.verdict == "harmful" and "worse in the score quality:" in rollout.reason
    assert [one.finding for one in rollout.outcomes if one.name == "the score quality"] == ["worse"]
