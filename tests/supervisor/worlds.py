from testkit.simulated import behaviours as agent
from testkit.simulated.world import World


def sick(behaviour=None, config=agent.CIRCUIT, **options):
    """A service that has been healthy for a while, and has just fallen sick."""
    world = World(behaviour or agent.sick_tool(), config, **options).warm_up()
    world.fault = True
    return world


def opened(world, seconds=300):
    assert world.run(seconds, until=lambda: world.incidents)
    return world.incidents[0]


def judged(world, seconds=900, count=1):
    assert world.run(seconds, until=lambda: len(world.verdicts) >= count), world.incidents
    return world.incidents[0]
