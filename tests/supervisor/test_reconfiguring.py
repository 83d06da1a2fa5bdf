from reknit.config.model import Config
from testkit.simulated import behaviours as agent
from tests.supervisor.worlds import judged, opened, sick


def test_a_cure_on_trial_is_kept_and_judged(state_store):
    world = sick(state_store=state_store)
    world.run(300, until=lambda: world.leases)
    [lease] = world.leases
    world.supervisor.reconfigure(Config.model_validate({**agent.CIRCUIT, "retention": "2d"}))
    incident = judged(world)
    assert ([one.id for one in incident.treatments], incident.verdict, len(world.incidents)) == ([lease], "healed", 1)


def test_a_policy_that_is_set_live_applies_what_it_had_proposed(state_store):
    world = sick(config={**agent.CIRCUIT, "policy": {"mode": "dry-run"}}, state_store=state_store)
    assert opened(world).state == "proposed"
    world.supervisor.reconfigure(Config.model_validate(agent.CIRCUIT))
    assert (judged(world).verdict, len(world.incidents)) == ("healed", 1)
