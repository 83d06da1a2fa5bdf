"""A provider's outage, with real guards and a real supervisor on a simulated clock."""

import asyncio
import json

import pytest

from reknit.config.model import Config
from reknit.formats import WireRequest
from reknit.formats.chat import CHAT
from reknit.guard.blocks import Block
from reknit.guard.model_calls.endpoint import Endpoint
from reknit.guard.model_calls.exchange import ModelExchange
from reknit.guard.model_calls.providers import Backup, DeclaredProvider
from reknit.guard.state import GuardState, Settings
from reknit.supervisor import Supervisor
from testkit.simulated.memory import MemorySource
from testkit.worlds.clock import simulated
from testkit.worlds.link import GuardLink
from testkit.worlds.store import QuickStateStore
from tests.guard.fakes import completion

FIRST = Endpoint(CHAT, "openai", "http://127.0.0.1/first")
SPARE = {"spare": DeclaredProvider("spare", Endpoint(CHAT, "openai", "http://127.0.0.1/spare"))}
REQUEST = WireRequest("/chat/completions", {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]})
FAILS_OVER = Settings(providers=SPARE, failover={"gpt-4o": Backup("spare", "gpt-4.1")})
SWITCH = {
    "policy": {"mode": "live"},
    "failures": {"model_errors": {"cures": [{"switch_model": {"models": {"gpt-4o": "gpt-4o"}, "provider": "spare"}}]}},
}


class Service:
    """A process for each of `settings`, and their supervisor."""

    def __init__(self, runner, config, *settings, in_runs=True):
        self.runner, self.loop, self.in_runs = runner, runner.get_loop(), in_runs
        self.source, self.store = MemorySource(), QuickStateStore()
        self.supervisor = Supervisor(Config.model_validate(config), self.source, self.store, clock=self.loop.wall_time)
        self.links = [GuardLink(GuardState(one, self.loop.time), n, full=False) for n, one in enumerate(settings)]
        self.down = set()

    def play(self, turns, gap=0.25, until=bool):
        self.runner.run(self._play(turns, gap, until))
        return self.store.incidents()

    def cure(self):
        return next((applied for incident in self.store.incidents() for applied in incident.treatments), None)

    def is_judged(self):
        return any(incident.verdict for incident in self.store.incidents())

    async def _play(self, turns, gap, until):
        for _ in range(turns):
            for link in self.links:
                link.pull(self.supervisor)
                if self.in_runs:
                    with Block("answer", guard=link.guard):
                        await self._ask(link.guard)
                else:
                    await self._ask(link.guard)
            await asyncio.sleep(gap)
            now = self.loop.wall_time()
            for link in self.links:
                for span in link.export(now):
                    self.source.add(span, now)
                link.pull(self.supervisor)
            while self.supervisor.tick():
                pass
            if until():
                return

    async def _ask(self, guard):
        exchange = ModelExchange(guard, FIRST, REQUEST, reach=lambda provider, model: provider.handle)
        while True:
            request = exchange.begin().request
            await asyncio.sleep(0.01)
            if (request.provider.name if request.provider else "first") not in self.down:
                exchange.received(json.dumps(completion(model=request.model)).encode(), "application/json")
                return
            if not exchange.rejected(503, b"{}"):
                return


@pytest.fixture
def runner():
    with simulated(1) as runner:
        yield runner


@pytest.mark.parametrize(("gap", "in_runs"), [(0.15, True), (40, True), (0.15, False), (40, False)])
def test_the_incident_says_that_failover_is_carrying_the_service_and_at_what_cost(runner, gap, in_runs):
    service = Service(runner, {}, FAILS_OVER, in_runs=in_runs)
    assert service.play(30, gap) == []
    service.down = {"first"}
    (incident,) = service.play(60, gap)
    assert (incident.failure, incident.target) == ("model_errors", "gpt-4o")
    assert "Failover is carrying the service: gpt-4.1 at spare answered" in incident.summary
    assert incident.summary.endswith("$2.80 a thousand, 20% less than usual.")
    assert not any("gpt-4.1" in stage.summary for stage in incident.stages if "Failover" not in stage.summary)


def test_the_incident_lasts_while_the_breaker_is_open_and_ends_with_the_outage(runner):
    service = Service(runner, {}, FAILS_OVER)
    service.play(30)
    service.down = {"first"}
    (incident,) = service.play(400)
    assert incident.state == "escalated"
    assert incident.before.failure_rate == 0
    service.down = set()
    (incident,) = service.play(300)
    assert incident.state == "probation"


def test_the_incident_says_when_the_backup_is_down_too(runner):
    service = Service(runner, {}, FAILS_OVER)
    service.play(30)
    service.down = {"first", "spare"}
    (incident,) = service.play(60)
    assert "Failover is not carrying the service: gpt-4.1 at spare answered 0 of" in incident.summary


@pytest.mark.parametrize(
    ("settings", "down", "verdict"),
    [
        (Settings(providers=SPARE), {"first"}, "healed"),
        (Settings(providers=SPARE), {"first", "spare"}, "failed"),
        (FAILS_OVER, {"first"}, "healed"),
    ],
)
def test_a_switch_of_provider_is_judged_like_any_cure(runner, settings, down, verdict):
    service = Service(runner, SWITCH, settings)
    service.play(60)
    service.down = down
    service.play(600, until=service.is_judged)
    assert service.cure().judgement.verdict == verdict


def test_an_agent_that_lacks_the_provider_is_left_out_of_the_trial(runner):
    service = Service(runner, SWITCH, Settings(providers=SPARE), Settings())
    service.play(60)
    service.down = {"first"}
    service.play(100, until=service.cure)
    service.play(3)
    declares, lacks = (link.guard for link in service.links)
    assert (len(declares.leases.current()), lacks.leases.current()) == (1, ())
    assert any(
        "1 agent of support at version 1 cannot be switched to spare" in w for w in service.supervisor.warnings()
    )
    service.play(600, until=service.is_judged)
    judgement = service.cure().judgement
    assert (judgement.verdict, judgement.treated.bad) == ("improved", 0)  # and not healed, as half the runs still fail


def test_a_provider_that_no_agent_declares_is_not_leased(runner):
    service = Service(runner, SWITCH, Settings())
    service.play(30)
    service.down = {"first"}
    (incident,) = service.play(60)
    assert incident.refusal == "switch_model names the provider spare, which no guard of support declares"
