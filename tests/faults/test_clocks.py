from pathlib import Path

from reknit.demo.harness.processes import Sandbox
from testkit.helpers import eventually
from testkit.simulated import behaviours as agent
from testkit.simulated.world import World


def test_agents_whose_clocks_are_minutes_ahead_and_behind_are_cured_and_measured():
    with Sandbox(agent.CIRCUIT) as sandbox:
        sandbox.start_supervisor()
        agents = []
        for name, seconds in [("ahead", 420), ("behind", -420)]:
            (sandbox.folder / name).write_text(str(seconds))
            variables = {"PYTHONPATH": str(Path(__file__).parents[2]), "CLOCK_FILE": name}
            agents.append(sandbox.start_agent(name, ["tests.faults.skewed", "tests.end_to_end.agent"], variables))
        eventually(lambda: all(one.output().count("tool") > 120 for one in agents))
        (sandbox.folder / "broken").touch()

        [incident] = eventually(lambda: [one for one in sandbox.api.get("/api/v1/incidents") if one["verdict"]], 150)
        assert (incident["verdict"], len(incident["treatments"])) == ("healed", 1)
        assert incident["treatments"][0]["judgement"]["holdout"]["share"] > 0
        assert all("fallback" in one.output() for one in agents)
        assert len(sandbox.api.get("/api/v1/incidents")) == 1
        warnings = " ".join(sandbox.api.get("/api/v1/status")["warnings"])
        assert "7 min ahead" in warnings and "7 min behind" in warnings


def on_its_thread(world):
    """As `start()` turns it."""
    world.tick = world.supervisor._turn
    return world


def test_a_supervisors_clock_that_jumps_ahead_is_not_taken_for_silence(state_store):
    world = on_its_thread(World(agent.sick_tool(), agent.CIRCUIT, state_store=state_store)).warm_up()
    world.run(10)
    world._in_flight.clear()
    world.now += 420
    world.tick()
    world.run(60)
    assert world.incidents == []
    world.fault = True
    assert world.run(120, until=lambda: world.verdicts) and world.verdicts == ["healed"]


def test_after_its_clock_jumps_back_a_supervisor_still_cures_and_judges(state_store):
    world = on_its_thread(World(agent.sick_tool(), agent.CIRCUIT, state_store=state_store)).warm_up()
    world._in_flight.clear()
    world.now -= 420
    world.run(60)
    assert world.incidents == []
    world.fault = True
    assert world.run(120, until=lambda: world.verdicts) and world.verdicts == ["healed"]
