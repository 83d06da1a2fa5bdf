"""Idle names give way to active ones, memory is shared, and `reknit status` says when a bound is biting."""

from itertools import count

from reknit.supervisor import loop
from reknit.supervisor.detection import baseline, capacity
from testkit.simulated.world import Call, Ending, World
from testkit.telemetry import guarded_run
from tests.supervisor.worlds import opened


def arrive(world, services, runs=1, **options):
    for service in services:
        for _ in range(runs):
            for span in guarded_run(service=service, start=world.now, **options):
                world.source.add(span, world.now)
    world.run(2, step=1)


def warned(world, words):
    return any(words in warning for warning in world.supervisor.warnings())


def test_one_off_services_give_way_to_a_new_one_even_after_a_restart(state_store, monkeypatch):
    monkeypatch.setattr(loop, "MAX_SERVICES", 10)
    monkeypatch.setattr(loop, "_ROOM", 2)
    world = World(lambda world, cures: Ending(), {}, state_store=state_store).warm_up(150)
    world.rate = 0
    arrive(world, (f"job-{number}" for number in range(50)))
    assert warned(world, "New ones are stored, but not watched")
    world.run(70, step=10)
    world.restart()
    arrive(world, ["checkout"], runs=40, tool_fails=True)
    assert [incident.service for incident in world.incidents] == ["checkout"]
    assert warned(world, "Idle ones give way")
    assert "support" in {scope.service for scope in world.supervisor._loop.monitors}
    world.run(700, step=50)
    assert not warned(world, "services")


def test_tool_names_with_ids_give_way_to_a_real_tool_while_they_keep_coming(monkeypatch):
    monkeypatch.setattr(baseline, "MAX_SERIES", 100)
    numbers = count()
    released = False

    def behave(world, cures):
        tools = [Call(target=f"get_order_{next(numbers) // 2}") for _ in range(4)]
        return Ending(tools=[*tools, Call(seconds=10 if world.fault else 0.1)] if released else tools)

    world = World(behave, {}).warm_up()
    released = True
    world.warm_up().fault = True
    incident = opened(world, 30)
    assert (incident.failure, incident.target) == ("slow_calls", "search")
    assert warned(world, "idle ones give way")


def test_names_that_are_all_in_use_are_kept_and_status_says_that_new_ones_are_not_learned(monkeypatch):
    tools = 10
    world = World(lambda world, cures: Ending(tools=[Call(target=f"tool-{n}") for n in range(tools)]), {})
    world.run(5, step=1)
    learned = next(iter(world.supervisor._loop.monitors.values())).learned.baseline
    in_use = set(learned.series)
    monkeypatch.setattr(baseline, "MAX_SERIES", len(in_use))
    tools += 1
    world.run(5, step=1)
    assert warned(world, "new ones are not learned")
    assert set(learned.series) == in_use


def test_services_share_a_bounded_number_of_runs_and_a_fault_is_still_found(monkeypatch):
    monkeypatch.setattr(capacity, "TOTAL_RUNS", 400)
    world = World(lambda world, cures: Ending(), {}, rate=0)
    services = [f"service-{number}" for number in range(10)]
    arrive(world, ["quiet"], runs=5)
    for _ in range(3):
        arrive(world, services, runs=50)
    aggregators = {scope.service: one.aggregator for scope, one in world.supervisor._loop.monitors.items()}
    assert aggregators["quiet"].kept_runs == 5
    assert 350 < sum(len(one._runs) for one in aggregators.values()) <= 400
    assert warned(world, "only the latest 39 runs")
    arrive(world, services[:1], runs=20, tool_fails=True)
    assert [incident.service for incident in world.incidents] == services[:1]
