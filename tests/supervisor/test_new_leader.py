from dataclasses import replace

import pytest

from reknit.protocol.leases import Start
from reknit.protocol.records import Scope
from reknit.store.state import StateChanges
from reknit.supervisor import loop
from reknit.supervisor.detection import look_back
from reknit.supervisor.monitor import LEARNED, Learned
from testkit.simulated import behaviours as agent
from testkit.simulated.world import World
from testkit.telemetry import guarded_run
from tests.supervisor.worlds import judged, sick


def test_under_heavy_traffic_it_reads_less_far_back_and_still_judges_the_cure(state_store, monkeypatch):
    monkeypatch.setattr(look_back, "_MOST_SPANS", 200)
    world, asked = sick(state_store=state_store), []
    world.run(300, until=lambda: world.leases)
    follow = world.source.follow
    world.source.follow = lambda since, measures: asked.append(world.now - since) or follow(since, measures)
    world.restart()
    assert 20 <= asked[0] < 40
    assert (judged(world).verdict, len(world.incidents)) == ("healed", 1)


@pytest.mark.parametrize(("began_ago", "counted"), [(100, False), (30, True)])
def test_a_run_whose_first_calls_it_has_not_read_is_not_counted_as_a_good_one(state_store, began_ago, counted):
    world = sick(state_store=state_store)
    world.run(300, until=lambda: world.leases)
    [lease], world.rate = world.leases, 0
    world.run(120)
    world.restart()
    [trial] = world.supervisor._loop.monitors[Scope("support")].trials()
    before = trial.counts.done_seq
    # Its start is reported late, and only its last, good call is within what the new leader reads.
    good, _, run = guarded_run(service="support", start=world.now - began_ago, duration=began_ago)
    for span in (replace(good, start=world.now - 1), run):
        world.source.add(span, world.now)
    world._starts.append(Start(run_id=run.run_id, name="answer", holdouts={lease: 0.0}))
    world.run(15)
    assert (trial.counts.done_seq > before) == counted


def test_a_closed_incident_counts_against_the_budget_however_many_came_after_it(state_store):
    world = sick(config={**agent.CIRCUIT, "policy": {"mode": "live", "max_cures_per_hour": 1}}, state_store=state_store)
    first = judged(world)
    ended = tuple(replace(one, ended_at=world.now) for one in first.treatments)
    first = replace(first, target="fetch", state="closed", closed_at=world.now, treatments=ended)
    others = (replace(first, id=f"{n}", service="other", opened_at=world.now) for n in range(1001))
    state_store.commit(StateChanges(incidents={one.id: one for one in (first, *others)}))
    world.leases = {}
    world.restart()
    assert world.run(300, until=state_store.open_incidents)
    [second] = state_store.open_incidents()
    assert second.treatments == () and "hour" in second.refusal


def test_services_that_have_gone_make_room_for_new_ones(state_store, monkeypatch):
    monkeypatch.setattr(loop, "MAX_SERVICES", 4)
    monkeypatch.setattr(loop, "_ROOM", 1)
    world = World(agent.sick_tool(), agent.CIRCUIT, rate=0.01, state_store=state_store).warm_up()

    def arrive(*services):
        for span in (span for service in services for span in guarded_run(service=service, start=world.now)):
            world.source.add(span, world.now)
        world.run(180, step=60)
        return {one.scope.service for one in state_store.recall(LEARNED, Learned).values()}

    assert arrive("a", "b", "c", "too many") == {"support", "a", "b", "c"}
    world.run(86_400, step=600)
    assert arrive("new") == {"support", "c", "new"}  # and a place is free again
