"""Rollouts whose evidence is in SigNoz, or is only a sample of the runs."""

import pytest

from reknit.protocol import names
from reknit.protocol.records import Span
from reknit.store.rollouts import RolloutChange
from reknit.supervisor.errors import Refused
from testkit.signoz.volume import BusyWorld, through_signoz
from testkit.simulated.rollouts import RolloutWorld
from testkit.simulated.sampled import SampledSource
from testkit.simulated.world import SERVICE, Ending


class BusyRolloutWorld(RolloutWorld, BusyWorld):
    pass


def sampled(ending, level, rate):
    world = BusyRolloutWorld(ending, source=SampledSource(), rate=rate)
    world.source.set_level(level, world.now)
    return world


@pytest.mark.parametrize(("score", "verdict"), [(0.9, "proved"), (0.1, "harmful")])
def test_a_model_is_judged_by_the_scores_and_costs_in_signoz(score, verdict):
    def ending(world, new):
        return Ending(score=score if new else 0.9, cost=0.002 if new else 0.01)

    with through_signoz() as source:
        world = BusyRolloutWorld(ending, source=source, rate=3)
        world.step = 6
        world.warm_up(60).start(margin=0.3, goal="cost")
        rollout = world.until_verdict()
    assert rollout.verdict == verdict
    assert ("saves about" if verdict == "proved" else "score quality") in rollout.reason


def test_calls_outside_any_run_are_proved_through_signoz_with_their_cost():
    def emit(run_id, ending, common):
        treated = common.get(names.TREATED, "")
        attributes = {**common, **ending.models[0].attributes, names.KIND: names.MODEL_CALL, names.MODEL: "large"}
        attributes |= {names.ACTED: treated, names.COST: ending.cost}
        ids = {"trace_id": run_id * 2, "span_id": run_id}
        source.add(Span(service=SERVICE, name="chat", start=world.now, duration=0.1, attributes=attributes, **ids), 0)

    with through_signoz() as source:
        world = BusyRolloutWorld(lambda world, new: Ending(cost=0.002 if new else 0.01), source=source, rate=3)
        world.emit = emit
        world.step = 6
        world.warm_up(30).start(margin=0.3, goal="cost")
        assert "That saves about" in world.until_verdict(1000).reason


def test_a_float_knob_that_signoz_gives_back_as_a_whole_number_takes_a_fraction():
    attributes = {names.KNOB_PREFIX + "temperature": 1, names.WHOLE_FLOAT_PREFIX + "temperature": True}
    world = RolloutWorld(lambda world, new: Ending(attributes=attributes)).warm_up(20)
    assert world.start(RolloutChange(kind="knob", name="temperature", value="0.5")).change.value == 0.5


def test_a_knob_that_is_a_list_is_refused():
    world = RolloutWorld(lambda world, new: Ending(attributes={names.KNOB_PREFIX + "tags": ["a"]})).warm_up(20)
    with pytest.raises(Refused, match="only a number, a flag or text"):
        world.start(RolloutChange(kind="knob", name="tags", value="b"))


def test_a_sample_gives_the_saving_of_the_whole_traffic_and_only_it_is_reported_once_proved():
    world = sampled(lambda world, new: Ending(cost=0.002 if new else 0.01), 2, rate=20).warm_up(400)
    started = world.start(margin=0.2, goal="cost")
    rollout = world.until_verdict()
    assert rollout.verdict == "proved"
    assert rollout.monthly_saving_usd == pytest.approx(0.008 * 20 * 30 * 86400, rel=0.15)
    assert 0.3 < (rollout.verdict_at - rollout.started_at) / started.seconds_left < 3
    world.run(12)
    assert [lease.sample_level for lease, _ in world.leases.values()] == [2]


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 0)])
def test_a_sample_that_changes_makes_no_run_overdue_though_the_new_side_is_slower(before, after):
    world = sampled(lambda world, new: Ending(slowness=15 if new else 10), before, rate=10).warm_up(300)
    world.start(margin=0.2)
    world.run(8)
    world.source.set_level(after, world.now)
    rollout = world.until_verdict()
    assert rollout.verdict == "proved"
    assert (rollout.outcomes[0].new, rollout.outcomes[0].control) == (1, 1)
