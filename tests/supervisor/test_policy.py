import pytest

from reknit.protocol import names
from reknit.protocol.leases import Pull
from testkit.simulated import behaviours as agent
from testkit.simulated.world import Call, Ending, World
from tests.supervisor.worlds import judged, opened, sick


def test_an_empty_configuration_only_says_what_it_would_do():
    world = sick(config={})
    world.run(300)
    (incident,) = world.incidents
    assert (incident.state, incident.proposal.cure, incident.cure) == ("proposed", "break_circuit", None)
    assert world.cured_at is None
    assert (len(world.told("notice")), world.told("page")) == (1, [])


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"policy": {"mode": "live"}}, "no cure is listed for tool_errors"),
        (agent.live("tool_errors", "page", "break_circuit"), "the policy says to page"),
        (agent.live("tool_errors", "break_circuit", max_cures_per_hour=0), "budget of 0 cures"),
        (agent.live("tool_errors", "roll_back_prompt"), "no other prompt version"),
        ({**agent.CIRCUIT, "services": {"support": {"protect": ["search"]}}}, "the tool search is protected"),
        (agent.live("tool_errors", {"call_webhook": {"url": "http://127.0.0.1:9/"}}), "REKNIT_CURE_TOKEN is not set"),
    ],
)
def test_a_refusal_pages_once_with_the_reason(config, reason):
    world = sick(config=config)
    world.run(300)
    (page,) = world.told("page")
    assert reason in page.body["text"]
    assert world.cured_at is None
    assert len(world.incidents) == 1


def test_no_circuit_is_opened_on_a_connection_to_an_mcp_server():
    incident = opened(sick(lambda world, cures: Ending(tools=[Call(world.fault, target="mcp:files")])))
    assert incident.cure is None
    assert "is a connection to a server" in incident.refusal


def test_too_little_confidence_is_refused():
    world = sick(agent.sick_tool(0.4), agent.live("tool_errors", "break_circuit", min_confidence=0.99999))
    assert "confidence is under" in opened(world).refusal


def test_one_cure_can_be_live_under_a_dry_run():
    world = sick(config={"failures": {"tool_errors": {"cures": [{"break_circuit": {"mode": "live"}}]}}})
    assert judged(world).verdict == "healed"


@pytest.mark.parametrize(("environment", "cure"), [("default", "break_circuit"), ("production", None)])
def test_a_service_is_live_only_in_the_environment_named(environment, cure):
    service = {"environment": environment, "policy": {"mode": "live"}}
    world = sick(config={"failures": agent.CIRCUIT["failures"], "services": {"support": service}})
    assert opened(world).cure == cure


def test_a_lease_goes_only_to_its_own_service_and_environment():
    world = sick()
    opened(world)
    for service, environment, leases in (("support", "default", 1), ("support", "staging", 0), ("other", "default", 0)):
        assert (
            len(world.supervisor.reply_to(Pull(agent="a", service=service, environment=environment)).leases) == leases
        )


def two_tools(world, cures):
    calls = []
    for tool in ("search", "lookup"):
        leases = [lease for lease in cures.values() if lease.target == tool]
        calls.append(Call(world.fault and not leases and world.chance(0.5), target=tool))
    return Ending(tools=calls)


def test_the_hourly_budget_holds_and_then_frees():
    world = sick(two_tools, agent.live("tool_errors", "break_circuit", max_cures_per_hour=1), rate=1)
    world.run(3000, step=5)
    assert sorted(incident.cure or "" for incident in world.incidents) == ["", "break_circuit"]
    world.run(1000, step=5)
    assert [incident.cure for incident in world.incidents] == ["break_circuit"] * 2


def test_a_prompt_goes_back_to_the_last_version_that_measured_healthy():
    def behave(world, cures):
        version = cures["roll_back_prompt"].params["prompts"]["answer"] if cures else world.version
        stamps = {names.PROMPT_PREFIX + "answer": version, names.PROMPT_PREFIX + "greeting": "only"}
        return Ending(failed=version == "v3" and world.chance(0.7), attributes=stamps)

    world = World(behave, agent.live("run_failures", "roll_back_prompt"))
    for world.version in ("v1", "v2"):
        world.warm_up(300)
    world.version = "v3"
    incident = judged(world)
    assert (incident.verdict, incident.treatments[0].params) == ("healed", {"prompts": {"answer": "v2"}})


def test_two_cures_never_hold_one_model():
    def behave(world, cures):
        return Ending(models=[Call(world.fault and not cures and world.chance(0.5))], cost=world.cost)

    failures = {"model_errors": {"cures": [agent.SWITCH]}, "cost_spike": {"cures": [agent.SWITCH], "over_usd": 1}}
    world = World(behave, {"policy": {"mode": "live"}, "failures": failures})
    world.cost, world.fault = 0.1, True
    judged(world)
    world.cost = 2
    world.run(60)
    assert "already holds the model large" in world.incidents[1].refusal
    assert len(world.leases) == 1
