"""A call that lacks room only because of other calls' budgets."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import reknit
from reknit import Budget, BudgetExceeded
from reknit.guard import state
from reknit.guard.limits import budgets
from reknit.guard.model_calls.admission import WAITED
from reknit.protocol import names
from testkit.helpers import eventually
from tests.guard import fakes
from tests.guard.fakes import EVENTS, chunk, completion, reply

HI = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}
CAP = {"max_tokens": 2000}
ROOM_FOR_ONE = 0.03  # a call with that cap reserves $0.02


@pytest.fixture
def release(provider):
    """Answers, of about $0.001 each, come once it is set. Streams begin at once."""

    def stream():
        yield chunk("Hel")
        event.wait(60)
        yield chunk("lo.") + counted + b"data: [DONE]\n\n"

    def respond(request):
        if request.get("stream"):
            return 200, EVENTS, stream()
        return event.wait(60) and reply(completion(5, 100, request["model"]))

    counted = fakes.event({"choices": [], "usage": completion(5, 100)["usage"]})
    event, provider.respond = threading.Event(), respond
    yield event
    event.set()


def in_async(provider, work, **limits):
    async def main():
        client = openai.AsyncOpenAI(base_url=provider.url, api_key="none", max_retries=0)
        async with client, reknit.run("answer", **limits) as run:
            await work(lambda **options: client.chat.completions.create(**HI, **options), run)
        return run

    return asyncio.run(main())


@pytest.mark.parametrize("stream", [False, True])
def test_thirty_threads_take_turns_in_a_budget_that_they_hardly_touch(guarded, provider, release, ask, stream):
    with reknit.run("answer", budget_usd=0.50) as run, ThreadPoolExecutor(30) as pool:
        calls = [pool.submit(lambda: list(ask(stream=stream, max_tokens=3800))) for _ in range(30)]
        eventually(lambda: run._state.open_calls == 30 and len(provider.requests) >= 13)
        assert len(provider.requests) == 13
        release.set()
    assert ([call.exception() for call in calls], run._state.tally.steps, run._state.tally.held_usd) == (
        [None] * 30,
        30,
        0,
    )
    assert 0 < sum(WAITED in span for span in guarded.flushed("model")) <= 17


def test_tasks_take_turns_and_a_cancelled_one_leaves_nothing_behind(guarded, provider, release):
    async def work(ask, run):
        calls = [asyncio.create_task(ask()) for _ in range(30)]
        await asyncio.to_thread(eventually, lambda: run._state.open_calls == 30)
        calls.pop().cancel()
        release.set()
        await asyncio.gather(*calls)

    run = in_async(provider, work, budget_usd=0.50)
    assert (len(provider.requests), run._state.open_calls, run._state.tally.reservations) == (29, 0, None)


def test_calls_that_waited_cannot_overshoot(guarded, provider, release, ask):
    release.set()
    with (
        pytest.raises(BudgetExceeded),
        reknit.run("a", budget=Budget(tokens=1000)) as run,
        ThreadPoolExecutor(30) as pool,
    ):
        for _ in range(30):
            pool.submit(ask, max_tokens=200)
    assert run._state.tally.tokens == 8 * 105  # a ninth might have passed the limit


def test_only_real_spending_moves_a_waiting_call_to_the_cheaper_model(guarded, provider, release, ask):
    budget = Budget(usd=0.0025, cheaper={"gpt-4o": "gpt-4o-mini"}, cheaper_at=1)
    with reknit.run("answer", budget=budget) as run, ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(ask, max_tokens=130) for _ in range(3)]
        eventually(lambda: run._state.open_calls == 3)
        release.set()
    assert sorted(call.result().model for call in calls) == ["gpt-4o", "gpt-4o", "gpt-4o-mini"]


def test_a_budget_of_seconds_ends_the_wait(guarded, provider, release, ask):
    now = [0.0]
    state.guard.clock = lambda: now[0]
    budget = Budget(usd=ROOM_FOR_ONE, seconds=5)
    with (
        pytest.raises(BudgetExceeded, match="seconds"),
        reknit.run("a", budget=budget) as run,
        ThreadPoolExecutor() as pool,
    ):
        calls = [pool.submit(ask, **CAP) for _ in range(2)]
        eventually(lambda: run._state.open_calls == 2 and provider.requests)
        now[0] = 5
        eventually(lambda: any(call.done() for call in calls))
        release.set()
    assert len(provider.requests) == 1


def test_a_caller_does_not_wait_for_ever_for_its_own_stream(guarded, release, ask, monkeypatch):
    monkeypatch.setattr(budgets, "UNREAD", 0.05)
    with reknit.run("answer", budget_usd=ROOM_FOR_ONE):
        stream = ask(stream=True, **CAP)
        with pytest.raises(BudgetExceeded, match="close open streams"):
            ask(**CAP)
        next(stream)  # before the rest is sent, or one read could bring it all and end the call
        with pytest.raises(BudgetExceeded, match="close open streams"):
            ask(**CAP)
        release.set()
        stream.close()
        ask()
    assert names.RUN_STOPPED not in guarded.flushed("run")[0]


def test_nor_for_streams_that_are_read_only_once_all_are_open(guarded, provider, release, monkeypatch):
    monkeypatch.setattr(budgets, "UNREAD", 0.05)

    async def work(ask, run):
        stream, refusal = await asyncio.gather(ask(stream=True, **CAP), ask(stream=True, **CAP), return_exceptions=True)
        assert isinstance(refusal, BudgetExceeded)
        await stream.close()

    assert in_async(provider, work, budget_usd=ROOM_FOR_ONE)._state.stop is None


def test_a_blocking_call_does_not_wait_for_the_loop_that_it_blocks(guarded, provider, release, ask):
    async def work(ask_async, run):
        first = asyncio.create_task(ask_async(**CAP))
        await asyncio.to_thread(eventually, lambda: provider.requests)
        with pytest.raises(BudgetExceeded, match="event loop"):
            ask(**CAP)
        release.set()
        await first

    assert in_async(provider, work, budget_usd=ROOM_FOR_ONE)._state.stop is None
