"""What a rollout concludes, under the real supervisor on the simulated clock."""

from itertools import count

import pytest

from reknit.protocol import names, signs
from reknit.store.rollouts import RolloutChange
from reknit.supervisor.rollouts.wording import NOT_GRADED, NOT_RANDOMISED
from testkit.simulated.rollouts import RolloutWorld
from testkit.simulated.world import Call, Ending


def finished(ending, *, seed=0, runs=3000, change=None, **terms):
    world = RolloutWorld(ending, seed=seed).warm_up()
    world.start(*filter(None, [change]), **{"margin": 0.1, **terms})
    world.until_verdict(runs)
    return world


def outcome(world, name):
    return next(one for one in world.rollout.outcomes if one.name == name)


def test_a_cheaper_model_that_is_as_good_is_widened_and_proved_with_its_saving():
    world = RolloutWorld(lambda world, new: Ending(failed=world.chance(0.05), cost=0.002 if new else 0.01)).warm_up()
    started = world.start(margin=0.1, goal="cost")
    assert (started.share, started.verdict) == (0.1, None)
    rollout = world.until_verdict()
    assert (rollout.state, rollout.verdict) == ("holding", "proved")
    assert 0.4 < (rollout.verdict_at - rollout.started_at) / started.seconds_left < 2.5
    assert [event.summary[:14] for event in rollout.events[1:3]] == ["Widened to 25%", "Widened to 50%"]
    assert rollout.monthly_saving_usd == pytest.approx(0.008 * 5 * 30 * 86400, rel=0.15)
    served = outcome(world, "serving users")
    assert -0.1 <= served.low < 0 < served.high
    assert NOT_GRADED in rollout.reason and "whether answers are right" in rollout.unchecked
    assert rollout.to_adopt == 'Where the code asks for "large", write model="small".'
    assert "proved:" in world.told("notice")[0].body["text"]
    world.run(10)
    assert world.rollout.share == 0.95


def test_a_few_good_sessions_do_not_give_a_narrow_interval():
    world = RolloutWorld(lambda world, new: Ending()).warm_up(40)
    world.start()
    world.run(200, until=lambda: world.rollout.new_runs >= 10)
    served = outcome(world, "serving users")
    assert (1 + served.low) ** served.new_count < 0.025  # the chance of no failure, were the truth at its end


def test_a_change_that_fails_runs_is_ended_at_its_first_share():
    world = finished(lambda world, new: Ending(failed=world.chance(0.35 if new else 0.05)))
    rollout = world.rollout
    assert (rollout.state, rollout.verdict, rollout.share) == ("ended", "harmful", 0.1)
    assert "worse in serving users" in rollout.reason and "the run failed" in rollout.reason
    assert outcome(world, "serving users").high <= 0
    assert not world.leases and rollout.new_runs < 60


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        ({"attributes": {signs.RUN_UNSERVED: signs.BAD_ANSWER}}, "gave a bad answer"),
        ({"attributes": {signs.RUN_UNSERVED: signs.CANCELLED}}, "was cancelled"),
        ({"tools": [Call(attributes={signs.RESULT: signs.EMPTY})]}, "tools finding something"),
        ({"slowness": 1e6}, "overdue"),
    ],
)
def test_harm_shows_wherever_it_has_moved(harm, words):
    def ending(world, new):
        return Ending(**harm) if new and world.chance(0.6) else Ending(tools=[Call()])

    rollout = finished(ending).rollout
    assert rollout.verdict == "harmful" and words in rollout.reason


@pytest.mark.parametrize(("usual", "verdict"), [(signs.STOP, "harmful"), (signs.TOOL_CALLS, "proved")])
def test_ending_on_a_call_for_a_tool_is_harm_unless_the_agent_answers_that_way(usual, verdict):
    def ending(world, new):
        finish = signs.TOOL_CALLS if new and world.chance(0.5) else usual
        model = "small" if new else "large"
        return Ending(models=[Call(attributes={names.REQUEST_MODEL: model, signs.FINISH: finish})])

    rollout = finished(ending).rollout
    assert rollout.verdict == verdict
    assert ("ended before its final answer" in rollout.reason) == (verdict == "harmful")
    assert any("ended on a call for a tool" in check for check in rollout.unchecked) == (verdict == "proved")


@pytest.mark.parametrize("seed", range(4))
def test_runs_with_the_change_do_not_make_stopping_at_the_step_limit_usual(seed):
    def ending(world, new):
        finish = signs.TOOL_CALLS if world.chance(with_change if new else 0.1) else signs.STOP
        model = "small" if new else "large"
        return Ending(models=[Call(attributes={names.REQUEST_MODEL: model, signs.FINISH: finish})])

    with_change = 0.1
    world = finished(ending, seed=seed)
    assert world.rollout.verdict == "proved"
    with_change = 0.6
    world.run(600, until=lambda: world.rollout.state == "ended")
    assert world.rollout.verdict == "harmful"


def test_a_call_outside_any_run_that_asks_for_a_tool_has_not_stopped_early():
    def ending(world, new):
        finish = signs.TOOL_CALLS if world.chance(0.5 if new else 0.05) else signs.STOP
        call = {names.MODEL: "large", names.REQUEST_MODEL: "small" if new else "large", signs.FINISH: finish}
        return Ending(attributes={names.KIND: names.MODEL_CALL, **call})

    assert finished(ending).rollout.verdict == "proved"


def test_a_model_that_the_provider_refuses_is_harmful_though_the_guard_falls_back():
    def ending(world, new):
        return Ending(attributes={names.REFUSED_LEASES: world.rollout_id} if new else {})

    assert "provider refused" in finished(ending).rollout.reason


def test_nothing_is_proved_before_late_scores_are_in():
    def ending(world, new):
        return Ending(score=float(world.chance(0.5 if new else 0.95)), score_delay=100)

    world = RolloutWorld(ending).warm_up(700)
    world.start(margin=0.1)
    world.run(95)
    assert (world.rollout.verdict, world.rollout.share) == (None, 0.1)
    assert world.until_verdict().verdict == "harmful"
    assert "score quality" in world.rollout.reason


def test_a_score_that_the_new_side_never_gets_is_not_vouched_for():
    rollout = finished(lambda world, new: Ending(score=None if new else 1.0), margin=0.3, seconds=70).rollout
    assert rollout.verdict == "inconclusive" and rollout.share == 0.1
    assert "the score quality was seen in 0 sessions of the new side" in rollout.reason


def test_a_new_side_whose_bad_answers_go_unscored_is_not_vouched_for():
    rollout = finished(lambda world, new: Ending(score=None if new and world.chance(0.3) else 1.0), seconds=120).rollout
    assert rollout.verdict == "inconclusive" and "score" in rollout.reason


def test_a_service_with_a_few_endless_sessions_is_told_so_before_it_starts():
    world = RolloutWorld(lambda world, new: Ending())
    world.session = lambda: f"worker {world.random.randrange(4)}"
    rollout = world.warm_up(60).start(dry_run=True)
    assert rollout.seconds_left is None and "Few of its runs begin a new session" in rollout.notes[-1]


def test_a_rollout_that_asked_for_the_judge_is_not_proved_without_it():
    rollout = finished(lambda world, new: Ending(), judge_share=0.2, seconds=40).rollout
    assert (rollout.verdict, rollout.reason) == ("inconclusive", "Time ran out: the judge has scored no run.")
    assert "must call reknit.judge" in rollout.notes[0]


def test_the_judge_is_waited_for_though_another_score_comes_at_once():
    world = RolloutWorld(lambda world, new: Ending(score=1.0)).warm_up(40)
    world.judge = lambda new: 0.25 if new else 1.0
    world.start(margin=0.3, judge_share=0.3)
    rollout = world.until_verdict()
    assert rollout.verdict == "harmful" and "groundedness" in rollout.reason


def test_a_judges_sample_takes_longer_and_nothing_expects_its_score_afterwards():
    world = RolloutWorld(lambda world, new: Ending()).warm_up(40)
    world.judge = lambda new: 1.0
    unjudged = world.start(margin=0.3, dry_run=True).sessions_left
    assert world.start(margin=0.3, judge_share=0.5).sessions_left > 1.9 * unjudged
    rollout = world.until_verdict()
    assert rollout.verdict == "proved" and "whether answers are right, by the score groundedness" in rollout.checked
    world.controls.stop(rollout.id)
    world.start(margin=0.3)
    assert NOT_GRADED in world.until_verdict().reason


def test_runs_that_never_use_the_model_do_not_dilute_its_harm():
    def ending(world, new):
        if world.chance(0.8):
            return Ending(models=[Call(target="other")])
        return Ending(failed=world.chance(0.3 if new else 0.02))

    assert finished(ending).rollout.verdict == "harmful"


def test_a_switch_that_is_ignored_downstream_is_not_proved():
    def ending(world, new):
        sent = "small" if new else "large"
        return Ending(models=[Call(attributes={names.REQUEST_MODEL: sent, names.RESPONSE_MODEL: "large"})])

    rollout = finished(ending).rollout
    assert rollout.verdict == "inconclusive" and "not happening" in rollout.reason


@pytest.mark.parametrize(
    ("goal", "new_side", "verdict"),
    [
        ("cost", {"cost": 0.012}, "no_gain"),
        ("cost", {"cost": None}, "inconclusive"),
        ("time", {"slowness": 0.5}, "proved"),
        ("quality", {"score": 0.9}, "proved"),
        ("quality", {}, "no_gain"),
    ],
)
def test_a_goal_must_be_seen_to_be_met(goal, new_side, verdict):
    def ending(world, new):
        return Ending(**{"score": 0.7, **(new_side if new else {})})

    world = finished(ending, goal=goal, margin=0.2, seconds=100)
    assert world.rollout.verdict == verdict
    assert bool(world.leases) == (verdict == "proved")
    assert NOT_GRADED not in world.rollout.reason


def test_a_change_that_fails_only_late_in_a_session_is_found():
    turns = count()

    def session():
        world.turn = next(turns)
        world.is_late = world.rollout_id and world.turn % 2 and world.turn > began + 101
        return f"s{world.turn - 101 if world.is_late else world.turn}"

    world = RolloutWorld(lambda world, new: Ending(failed=bool(new and world.is_late and world.chance(0.8))))
    world.session = session
    began = 0
    world.warm_up()
    began = world.turn
    world.start(margin=0.1)
    assert "later in a session" in world.until_verdict().reason
    assert world.rollout.verdict == "harmful"


@pytest.mark.parametrize(("failures", "verdict"), [(0.03, "proved"), (0.4, "harmful")])
def test_a_canary_is_compared_with_no_lease_and_no_guard(failures, verdict):
    def ending(world, new):
        is_canary = world.chance(0.3)
        return Ending(version="2.0" if is_canary else "1.9", failed=world.chance(failures if is_canary else 0.03))

    world = RolloutWorld(ending).warm_up()
    world.pulling = False
    world.start(RolloutChange(kind="release", value="2.0"), margin=0.1)
    rollout = world.until_verdict()
    assert (rollout.state, rollout.verdict, rollout.randomised) == ("ended", verdict, False)
    assert NOT_RANDOMISED in rollout.reason
    assert rollout.share == pytest.approx(0.3, abs=0.12)


def test_a_canary_that_is_deployed_after_the_start_is_proved():
    world = RolloutWorld(lambda world, new: Ending(version="1.9")).warm_up(40)
    world.start(RolloutChange(kind="release", value="2.0"), margin=0.2)
    world.run(55)
    world.ending = lambda world, new: Ending(version="2.0" if world.chance(0.85) else "1.9")
    assert world.until_verdict(1200).verdict == "proved"


def test_a_release_that_never_ran_is_named_with_those_that_did():
    change = RolloutChange(kind="release", value="2.O")
    world = finished(lambda world, new: Ending(version="2.0"), change=change, seconds=60)
    assert world.rollout.verdict == "inconclusive"
    assert "No run of release 2.O has been seen; those seen lately are 2.0." in world.rollout.reason


def test_the_saving_is_for_all_of_the_traffic_and_a_restart_adds_none():
    world = RolloutWorld(lambda world, new: Ending(cost=0.002 if new else 0.01))
    world.guarded = 0.5
    world.warm_up().start(margin=0.01)
    for _ in range(8):
        world.run(15)
        world.restart()
    assert world.rollout.monthly_saving_usd == pytest.approx(0.008 * 5 * 30 * 86400, rel=0.12)
