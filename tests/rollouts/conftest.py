import pytest

import reknit
from testkit.helpers import eventually
from testkit.serving import in_process

PROMPTS = {"v1": "Be brief.", "v2": "Be brief, and cite.", "v3": "Cite."}


class Service:
    """A real guard that reports to a real supervisor. Its runs fail once they are given more than 50 documents."""

    def __init__(self, served):
        self.served = served
        self.guard = reknit.Guard(service="support")
        self.sessions = 0

    def answer(self, runs):
        for _ in range(runs):
            self.sessions += 1
            with self.guard.run("answer", session=f"s{self.sessions}") as run:
                reknit.prompt("answer", PROMPTS, current="v1")
                if reknit.knob("max_docs", 15) > 50:
                    run.fail("too many documents")
        self.guard.flush()

    def until(self, rollout_id, condition):
        def holds():
            self.answer(20)
            rollout = self.served.get(f"rollouts/{rollout_id}")
            return condition(rollout) and rollout

        return eventually(holds, 120)


@pytest.fixture
def service(tmp_path, monkeypatch):
    with in_process(tmp_path) as served:
        monkeypatch.setenv("REKNIT_URL", served.url)
        service = Service(served)
        with service.guard:
            service.answer(30)
            monitors = served.services.supervisor._loop.monitors
            eventually(lambda: [len(monitor.aggregator.recent) for monitor in list(monitors.values())] == [30])
            yield service
