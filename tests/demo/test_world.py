import threading
from contextlib import closing

import httpx2
import openai
import pytest

from reknit.config.model import Config
from reknit.demo.research import faults, keys
from reknit.demo.research.conditions import Conditions
from reknit.demo.research.control import ControlServer, FaultSwitches
from reknit.demo.research.crew import grounded
from reknit.demo.research.world import World
from reknit.measures.modes import FAILURES


@pytest.fixture
def world():
    with closing(World()) as world:
        yield world


@pytest.fixture
def switches():
    return FaultSwitches(faults.FAULTS, lambda conditions: None)


def ask(world, text="station 1234", model="gpt-4o-mini"):
    with openai.OpenAI(base_url=f"{world.url}/v1", api_key="none", max_retries=0) as client:
        return client.chat.completions.create(model=model, messages=[{"role": "user", "content": text}])


def test_the_provider_says_that_it_is_simulated_and_counts_the_prompt_that_it_got(world):
    short, long = ask(world, "word " * 100), ask(world, "word " * 1000)
    assert short.system_fingerprint == "simulated"
    assert long.usage.prompt_tokens == 10 * short.usage.prompt_tokens


def test_only_the_overloaded_model_fails(world):
    world.set(Conditions(overloaded_model="busy"))
    for _ in range(5):
        ask(world, model="other")
    with pytest.raises(openai.InternalServerError):
        for _ in range(50):
            ask(world, model="busy")


def test_a_stuck_gateway_holds_old_sessions_and_serves_new_ones(world):
    def check(session):
        httpx2.get(f"{world.url}/session", headers={"X-Gateway-Session": session}, timeout=60, trust_env=False)

    check("old")
    world.set(Conditions(gateway_stuck=True))
    held = threading.Thread(target=check, args=("old",))
    held.start()
    check("new")
    held.join(0.3)
    assert held.is_alive()
    world.set(Conditions())
    held.join(60)
    assert not held.is_alive()


def test_a_flooded_search_gives_15_documents_a_fifth_of_the_time_unless_fewer_are_asked_for(world):
    with httpx2.Client(base_url=world.url) as client:

        def counts(limit):
            queries = ({"text": f"station {number}", "limit": limit} for number in range(1000, 1200))
            return [len(client.post("/search", json=query).json()) for query in queries]

        world.set(Conditions(search_errors=0))
        assert set(counts(15)) == set(range(1, 9))
        world.set(Conditions(search_errors=0, flooded_queries=0.2))
        assert 25 <= counts(15).count(15) <= 55
        assert max(counts(5)) == 5


def test_an_answer_scores_only_with_the_figure_from_its_own_station():
    documents = [f"Survey station {number} recorded a depth of {depth} metres." for number, depth in ((7, 63), (8, 90))]
    assert grounded("It is 63 metres.", 7, documents) == 1
    assert grounded("It is 90 metres.", 7, documents) == 0
    assert grounded("It is 630 metres.", 7, documents) == 0
    assert grounded("It is 63 metres.", 9, documents) == 0


@pytest.mark.parametrize("real_model", [False, True])
def test_every_fault_is_a_failure_mode_with_a_permitted_cure(real_model):
    config = Config.model_validate(faults.configuration(restart_url="http://127.0.0.1/restart", real_model=real_model))
    for name, fault in faults.available(real_model=real_model).items():
        assert name in FAILURES
        assert [cure.name for cure in config.failures[name].cures] == [fault.cure]
        assert faults.conditions([fault]) != Conditions()


def test_typed_lines_switch_faults(switches):
    for line in ("tool_errors on", "ON Cost-Spike", "2", "slow calls", "slow_calls off"):
        keys.apply_command(line, switches)
    assert switches.on == {"tool_errors", "cost_spike", "context_overload"}
    with pytest.raises(ValueError, match="Did you mean tool_errors"):
        keys.apply_command("tool_eror", switches)


def post(control, path, body, token):
    return httpx2.post(control.url + path, json=body, headers={"Authorization": f"Bearer {token}"})


def test_the_switches_need_their_own_token_and_a_clear_request(switches):
    with closing(ControlServer(switches, lambda: None)) as control:
        assert httpx2.get(f"{control.url}/faults").status_code == 401
        assert post(control, "/faults/tool_errors", {"on": True}, control.cure_token).status_code == 401
        assert post(control, "/faults/tool_errors", {"on": "yes"}, control.token).status_code == 400
        assert post(control, "/faults/gremlins", {"on": True}, control.token).status_code == 404
        assert not switches.on
        listing = post(control, "/faults/tool_errors", {"on": True}, control.token).json()
    assert [fault["name"] for fault in listing if fault["on"]] == ["tool_errors"]


def test_the_webhook_restarts_the_crew_once_for_each_cure(switches):
    restarts = []
    with closing(ControlServer(switches, lambda: restarts.append(True))) as control:
        assert post(control, "/restart", {"id": "a", "action": "apply"}, control.token).status_code == 401
        for id, action in (("a", "apply"), ("a", "apply"), ("b", "undo"), ("c", "apply")):
            assert post(control, "/restart", {"id": id, "action": action}, control.cure_token).is_success
    assert len(restarts) == 2
