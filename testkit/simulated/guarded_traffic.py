"""Requests through the real guard and the real openai client to the real supervisor, on a simulated clock."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from random import Random
from typing import Any
from unittest.mock import patch

import httpx2
import openai

import reknit
from reknit import integrations
from reknit.config.model import Config
from reknit.guard import state
from reknit.store.incidents import Incident
from reknit.supervisor import Supervisor
from testkit.simulated.memory import MemorySource, MemoryStateStore
from testkit.worlds.clock import SimulatedLoop, simulated
from testkit.worlds.link import GuardLink

Request = Callable[[], Awaitable[object]]

_TURN = 0.25  # seconds
_ANSWER_SECONDS = 0.3
_choice: ContextVar[dict[str, Any]] = ContextVar("choice")


def play(
    requests: Iterable[Request],
    config: Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    rate: float = 5,
    tail: float = 5,
) -> tuple[list[Incident], list[float]]:
    """Serve requests that arrive at random, and then wait for `tail` seconds. Gives the incidents and the arrivals."""
    integrations.install()
    with simulated(seed) as runner:
        loop = runner.get_loop()

        def stand_in(settings: state.Settings) -> state.GuardState:
            return state.GuardState(settings, loop.time)

        with patch.object(state, "stand_in", stand_in), patch.object(state, "guard", state.guard):
            reknit.init(service="support")
            return runner.run(_serve(requests, Config.model_validate(config or {}), Random(seed), rate, tail))


async def ask(
    model: str = "gpt-4o", finish_reason: str = "stop", seconds: float = _ANSWER_SECONDS, **message: Any
) -> None:
    """Call a model whose simulated provider answers with this message, after this long."""
    _choice.set({"finish_reason": finish_reason, "message": {"role": "assistant", **message}, "seconds": seconds})
    await _client().chat.completions.create(model=model, messages=[{"role": "user", "content": "Help, please."}])


async def _serve(
    requests: Iterable[Request], config: Config, random: Random, rate: float, tail: float
) -> tuple[list[Incident], list[float]]:
    loop = asyncio.get_running_loop()
    assert isinstance(loop, SimulatedLoop)
    source = MemorySource(keep=False)
    state_store = MemoryStateStore()
    supervisor = Supervisor(config, source, state_store, clock=loop.wall_time)
    link = GuardLink(state.guard, 1, full=False)

    async def supervise() -> None:
        while True:
            for span in link.export(loop.wall_time()):
                source.add(span, loop.wall_time())
            link.pull(supervisor)
            supervisor.tick()
            await asyncio.sleep(_TURN)

    arrivals = []
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(supervise())]
        for request in requests:
            await asyncio.sleep(random.expovariate(rate))
            arrivals.append(loop.wall_time())
            tasks.append(group.create_task(_handle(request)))
        await asyncio.sleep(tail)
        incidents = state_store.incidents()[::-1]
        for task in tasks:
            task.cancel()
    return incidents, arrivals


async def _handle(request: Request) -> None:
    with suppress(Exception):  # the user gets an error page
        await request()


@cache
def _client() -> openai.AsyncOpenAI:
    http = httpx2.AsyncClient(transport=httpx2.MockTransport(_answer), trust_env=False)
    client = openai.AsyncOpenAI(api_key="dummy", base_url="http://provider.invalid/v1", http_client=http, max_retries=0)
    client._platform = "Linux"  # or it asks a thread, for which the simulated clock does not wait
    return client


async def _answer(request: httpx2.Request) -> httpx2.Response:
    choice = {"index": 0, **_choice.get()}
    await asyncio.sleep(choice.pop("seconds"))
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
    return httpx2.Response(200, json={"id": "c", "object": "chat.completion", "choices": [choice], "usage": usage})
