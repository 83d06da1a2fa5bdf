"""A rollout for an agent with no Reknit in it, under a real supervisor."""

from contextlib import closing

from reknit.client.api import Api
from reknit.gateway.services import connect_to_supervisor
from reknit.store.rollouts import RolloutChange
from testkit.helpers import eventually
from testkit.serving import in_process
from tests.gateway.agents import CHAT, hello

CHEAPER = RolloutChange(kind="model", name="gpt-4o", value="gpt-4o-mini")


def test_a_cheaper_model_is_proved_and_no_conversation_changes_side(start, tmp_path, monkeypatch):
    def converse():
        first = gateway.http.post(CHAT, json=hello()).json()
        body = hello(first["choices"][0]["message"], {"role": "user", "content": "Thanks"})
        assert gateway.http.post(CHAT, json=body).json()["model"] == first["model"]

    def judged():
        for _ in range(10):
            converse()
        found = api.rollout(started.id)
        return found.verdict and found

    with in_process(tmp_path) as served, closing(Api(served.url, served.tokens["operator"])) as api:
        monkeypatch.setenv("REKNIT_URL", served.url)
        gateway = start({"connect": connect_to_supervisor})
        converse()
        monitors = served.services.supervisor._loop.monitors
        eventually(lambda: [len(monitor.aggregator.recent) for monitor in list(monitors.values())] == [2])
        started = api.start_rollout(CHEAPER, service="support", margin=0.4, goal="cost")
        eventually(lambda: gateway.guard.leases.current())
        rollout = eventually(judged, 180)
        gateway.loop.wait(gateway.proxy.services.close())
    assert rollout.verdict == "proved" and rollout.monthly_saving_usd > 0
