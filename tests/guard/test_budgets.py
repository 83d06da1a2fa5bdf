import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import openai
import pytest

import reknit
from reknit import Budget, BudgetExceeded
from reknit.guard import state
from reknit.guard.limits import idle_sessions, sessions
from reknit.protocol import names
from testkit.helpers import eventually
from tests.guard.fakes import completion, lease, reply


@reknit.tool
def work(item):
    return item


def small_answers(provider):
    provider.respond = lambda request: reply(completion(5, 100, request["model"]))  # about $0.001 on gpt-4o


def test_of_eight_threads_with_budget_for_one_only_one_goes_out(guarded, provider, ask):
    release = threading.Event()
    provider.respond = lambda request: release.wait(60) and reply(completion(5, 100))
    with pytest.raises(BudgetExceeded), reknit.run("answer", budget_usd=0.0015) as run, ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(ask, max_tokens=100) for _ in range(8)]
        eventually(lambda: run._state.open_calls == 8)
        release.set()
    assert len(provider.requests) == sum(call.exception() is None for call in calls) == 1
    [run] = guarded.flushed("run")
    assert (run[names.RUN_COST], run[names.RUN_MODEL_CALLS]) == (pytest.approx(0.0010125), 8)


def test_a_calls_own_cap_is_recorded_so_that_a_budget_can_be_fitted_to_it(guarded, ask):
    ask(max_tokens=16_000)
    ask()
    assert [call.attributes.get(names.MAX_TOKENS) for call in guarded.flushed(names.MODEL_CALL)] == [16_000, None]


def test_with_six_steps_left_six_of_eight_parallel_calls_run(guarded):
    with pytest.raises(BudgetExceeded), reknit.run("answer", budget=Budget(steps=6)), ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(work, number) for number in range(8)]
    assert sum(call.exception() is None for call in calls) == 6
    assert len(guarded.flushed("tool")) == 8


def test_a_cures_dollars_stop_no_cheap_run_for_its_parallel_calls(guarded, provider, ask):
    guarded.grant(lease("limit_runs", max_steps=None, max_usd=0.05))
    release = threading.Event()
    provider.respond = lambda request: release.wait(60) and reply(completion(5, 100))
    with reknit.run("answer") as run, ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(ask, max_tokens=16_000) for _ in range(3)]
        eventually(lambda: len(provider.requests) + sum(call.done() for call in calls) == 3)
        release.set()
    assert (len(provider.requests), run._state.tally.held_least_usd) == (3, 0)


def test_cancelled_calls_leave_no_reservation(guarded, provider):
    release = threading.Event()
    provider.respond = lambda request: release.wait(60) and reply(completion())

    async def main():
        client = openai.AsyncOpenAI(base_url=provider.url, api_key="none")
        async with client, reknit.run("answer", session="s", budget_usd=100) as run:
            calls = [
                asyncio.create_task(client.chat.completions.create(model="gpt-4o", messages=[])) for _ in range(100)
            ]
            while run._state.open_calls < 100:
                await asyncio.sleep(0.01)
            assert run._state.tally.held_usd > 4
            for call in calls:
                call.cancel()
            await asyncio.gather(*calls, return_exceptions=True)
        return run

    run = asyncio.run(main())
    release.set()
    assert [(tally.held_usd, tally.held_tokens) for tally in (run._state.tally, run._state.session_tally)] == [
        (0, 0)
    ] * 2
    assert {(span[names.BLAMELESS], span.failed) for span in guarded.flushed("model")} == {("cancelled", False)}


def test_a_call_with_no_cap_is_held_to_what_is_left(guarded, provider, ask):
    small_answers(provider)
    with pytest.raises(BudgetExceeded), reknit.run("answer", budget_usd=0.0025):
        for _ in range(9):
            ask()
    assert len(provider.requests) == 3
    assert [request["max_tokens"] for request in provider.requests] == [165, 147, 46]


def test_an_unknown_price_is_never_zero_and_a_free_model_is_never_blocked(supervisor, provider, ask):
    reknit.init(service="support", prices={"free": reknit.Price(input=0, output=0), "own": {"input": 1, "output": 2}})
    with reknit.run("unknown"):
        ask(model="mystery")
        ask()
    with pytest.raises(BudgetExceeded, match="price of 'mystery' is unknown"), reknit.run("refused", budget_usd=5):
        ask(model="mystery")
    with reknit.run("free", budget_usd=0):
        ask(model="free")
    with reknit.run("own"):
        ask(model="own")
    costs = [run.attributes.get(names.RUN_COST) for run in supervisor.flushed("run")]
    assert costs == [None, 0, 0, pytest.approx(0.0012)]
    assert names.COST not in supervisor.spans("model")[0]


@pytest.mark.parametrize("kind", ["zeros", "background"])
def test_a_budget_holds_where_the_provider_gives_no_count(guarded, provider, client, ask, caplog, kind):
    queued = {"id": "r1", "object": "response", "status": "queued", "output": [], "usage": None}
    provider.respond = lambda request: reply(completion(0, 0) if kind == "zeros" else queued)
    with pytest.raises(BudgetExceeded), reknit.run("answer", budget_usd=0.025):
        for _ in range(9):
            if kind == "zeros":
                ask(max_tokens=1000)
            else:
                client.responses.create(model="gpt-4o", input="Hi", max_output_tokens=1000, background=True)
    assert (len(provider.requests), "gave no count" in caplog.text) == (2, True)
    assert guarded.flushed("model")[0][names.ESTIMATED] is True


def test_an_answers_schema_is_reserved_for(guarded, provider, ask):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"description": "word " * 4000}}}
    with pytest.raises(BudgetExceeded), reknit.run("answer", budget=Budget(tokens=1000)):
        ask(max_tokens=10, response_format=schema)
    assert provider.requests == []


def test_a_swallowed_stop_refuses_every_later_call_and_reaches_the_caller(guarded, provider, ask):
    with pytest.raises(BudgetExceeded, match="tokens") as raised, reknit.run("answer", budget=Budget(tokens=50)) as run:
        with suppress(Exception):
            ask(max_tokens=100)
        for later in (lambda: ask(max_tokens=1), lambda: work(1)):
            with pytest.raises(BudgetExceeded):
                later()
        raise RuntimeError("a framework's own error")
    assert (provider.requests, raised.value.run_id) == ([], run.id)
    assert work(1) == 1


def test_a_task_that_outlives_its_stopped_run_is_still_refused(guarded):
    async def late(ended):
        await ended.wait()
        return work(2)

    async def main():
        ended = asyncio.Event()
        with suppress(BudgetExceeded), reknit.run("answer", budget=Budget(steps=0)):
            task = asyncio.create_task(late(ended))
            work(1)
        ended.set()
        await task

    with pytest.raises(BudgetExceeded):
        asyncio.run(main())


def test_a_steps_budget_stops_only_that_step(guarded):
    with reknit.run("answer", budget=Budget(steps=5)) as run:
        with pytest.raises(BudgetExceeded, match="'critic'"), reknit.run("critic", budget=Budget(steps=1)):
            work(1)
            work(2)
        work(3)
    assert (run._state.stop, run._state.tally.steps) == (None, 2)


def test_time_is_limited_for_a_run_and_summed_for_a_session(guarded):
    now = [0.0]
    state.guard.clock, state.guard.fetch_spend = lambda: now[0], None
    with pytest.raises(BudgetExceeded, match="the run has used its 10"), reknit.run("a", budget=Budget(seconds=10)):
        work(1)
        now[0] += 10
        work(2)
    done = 0
    with pytest.raises(BudgetExceeded, match="the session has used its 10"):
        while done < 9:
            now[0] += 1000
            with reknit.run("a", session="s", session_budget=Budget(seconds=10)):
                now[0] += 4
                done += work(1)
    assert done == 2


def test_a_session_moves_to_a_cheaper_model_before_it_stops(supervisor, provider, ask):
    small_answers(provider)
    budget = Budget(usd=0.004, cheaper={"gpt-4o": "gpt-4o-mini"}, cheaper_at=0.5)
    reknit.init(service="support", session_budget=budget)
    with pytest.raises(BudgetExceeded, match="the session"):
        for _ in range(99):
            with reknit.run("turn", session="s"):
                ask(max_tokens=100)
    models = [request["model"] for request in provider.requests]
    assert models == ["gpt-4o"] * 2 + ["gpt-4o-mini"] * 32
    with reknit.run("turn", session="another"):
        assert ask(max_tokens=100).model == "gpt-4o"
    assert 0.0039 < supervisor.flushed("run")[-2][names.SESSION_COST] <= 0.004


def test_a_session_shares_its_spending_between_processes(supervisor, python):
    python("""
        import reknit
        reknit.init(service="support")
        with reknit.run("turn", session="s", session_budget=reknit.Budget(steps=5)):
            for number in range(3):
                reknit.tool(abs)(number)
    """)
    reknit.init(service="support")
    with pytest.raises(BudgetExceeded), reknit.run("turn", session="s", session_budget=Budget(steps=5)) as run:
        eventually(lambda: run._state.session_tally.elsewhere)
        for number in range(3):
            work(number)
    assert run._state.tally.steps == 2


def test_a_sessions_budget_holds_after_more_sessions_than_memory_takes(supervisor, monkeypatch):
    monkeypatch.setattr(sessions, "MOST_SESSIONS", 2)
    reknit.init(service="support", session_budget=Budget(steps=2))
    with pytest.raises(BudgetExceeded):
        for number in range(3):
            with reknit.run("turn", session="regular"):
                work(number)
            for other in "abc":
                with reknit.run("turn", session=other):
                    gc.collect(1)
    assert number == 2


def test_only_the_oldest_idle_session_is_forgotten_and_not_one_under_way(monkeypatch):
    monkeypatch.setattr(sessions, "MOST_SESSIONS", 2)
    monkeypatch.setattr(idle_sessions, "MOST_IDLE_SESSIONS", 2)
    warnings = []
    tallies = sessions.SessionTallies(lambda: warnings.append("forgot"))
    under_way = tallies.tally("long")
    under_way.runs = 1
    for name in ("oldest", "old", "later"):
        vars(tallies.tally(name)).update(usd=1.0, assumed_usd=0.5, budgeted=True)
    for name in "abc":
        tallies.tally(name)
    assert tallies.tally("long") is under_way
    assert [tallies.tally(name).used("usd") for name in ("oldest", "old")] == [0, 1.5]
    assert warnings == ["forgot"]


@pytest.mark.parametrize("around", [nullcontext, lambda: reknit.run("inner")])
def test_a_run_keeps_its_budget_when_init_is_called_again_with_other_options(guarded, around):
    with pytest.raises(BudgetExceeded), reknit.run("turn", budget=Budget(steps=2)):
        reknit.init(service="another")
        for number in range(5):
            with around():
                work(number)
    assert number == 2


def test_calling_init_again_keeps_what_sessions_have_spent(supervisor):
    with pytest.raises(BudgetExceeded):
        for number in range(3):
            reknit.init(service="support", session_budget=Budget(steps=2))
            with reknit.run("turn", session="s"):
                work(number)
    assert len({pull.agent for pull in supervisor.pulls}) == 1


def test_a_decorators_dollars_join_the_budget_that_init_sets_later(supervisor):
    turn = reknit.run("turn", budget_usd=1)(lambda: [work(1), work(2)])
    reknit.init(service="support", budget=Budget(steps=1))
    with pytest.raises(BudgetExceeded, match="steps"):
        turn()


def test_calls_outside_any_run_that_together_pass_the_runs_budget_are_reported(supervisor):
    reknit.init(service="support", budget=Budget(steps=3))
    for number in range(5):
        assert not state.guard.warnings
        work(number)
    assert "reknit.run" in next(iter(state.guard.warnings))
