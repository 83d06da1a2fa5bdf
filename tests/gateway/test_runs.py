"""Sessions and runs, from headers or from the conversation."""

import asyncio
import gc
import json
import weakref
from contextlib import suppress
from itertools import islice
from time import time_ns

import openai
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

import reknit
from reknit.gateway.calls import GuardedRequest
from reknit.gateway.conversations import WaitingList
from reknit.gateway.runs import QUIET_SECONDS
from reknit.protocol import names, signs
from reknit.protocol.records import Scope
from testkit.gateway.replay import recorded_conversations, replay
from testkit.helpers import eventually
from tests.gateway import agents
from tests.gateway.agents import CHAT, hello, openai_client
from tests.guard.fakes import Supervisor, lease
from tests.providers.drivers import gemini_client

TOOLS = [{"type": "function", "function": {"name": "search"}}]


def say(gateway, body, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return gateway.http.post(CHAT, json=body, headers=headers).raise_for_status().json()["choices"][0]["message"]


def result_of(message):
    return {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Found it."}


def of_calls(gateway, attribute):
    return [call.attributes.get(attribute) for call in gateway.ended(names.MODEL_CALL)]


def test_users_who_say_and_hear_the_same_words_are_kept_apart(gateway):
    answers = [say(gateway, hello()) for _ in range(10)]
    for answer in answers:
        say(gateway, hello(answer, {"role": "user", "content": "Thanks"}))
    sessions = of_calls(gateway, names.SESSION)
    assert len(set(sessions[:10])) == 10 and sorted(sessions[:10]) == sorted(sessions[10:])
    assert len(gateway.ended(names.RUN)) == 20


def test_a_conversation_is_followed_though_its_client_rewrites_the_earlier_messages(gateway):
    call = say(gateway, hello(tools=TOOLS))
    summary = {"role": "user", "content": "A summary of all before."}
    say(gateway, {"model": "gpt-4o", "messages": [summary, call, result_of(call)]})
    assert gateway.ended(names.RUN)[0].attributes[names.RUN_MODEL_CALLS] == 2


@pytest.mark.parametrize("header", ["Reknit-Session", "x-claude-code-session-id", "session-id", "x-session-id"])
def test_a_header_names_the_session_and_no_other_session_continues_it(gateway, header):
    call = say(gateway, hello(tools=TOOLS), **{header: "ann"})
    say(gateway, hello(call, result_of(call)), **{header: "bob"})
    say(gateway, hello(call, result_of(call)), **{header: "ann"})
    assert of_calls(gateway, names.SESSION) == ["ann", "bob", "ann"]
    assert [run.attributes[names.RUN_MODEL_CALLS] for run in gateway.ended(names.RUN)] == [1, 2]


@pytest.mark.parametrize(
    "headers",
    [
        {"Reknit-Run": "r1"},
        {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"},
        {"x-codex-turn-metadata": json.dumps({"turn_id": "t1"})},
    ],
)
def test_a_named_run_lasts_until_it_is_quiet_and_its_budget_outlasts_that(start, headers):
    gateway = start(budget={"steps": 3})
    for _ in range(2):
        say(gateway, hello(), **headers)
    assert not gateway.ended(names.RUN)
    last_call = gateway.ended(names.MODEL_CALL)[-1]
    before_closing = time_ns()
    gateway.settle(QUIET_SECONDS)
    (run,) = gateway.ended(names.RUN)
    assert run.attributes[names.RUN_MODEL_CALLS] == 2
    assert last_call.ended <= run.ended <= before_closing
    assert ("traceparent" in headers) == (run.trace_id == int("ab" * 16, 16))
    assert [gateway.http.post(CHAT, json=hello(), headers=headers).status_code for _ in range(2)] == [200, 402]


def test_a_trace_for_each_request_does_not_break_a_run_up(gateway):
    call = say(gateway, hello(tools=TOOLS), traceparent=f"00-{'1' * 32}-{'1' * 16}-01")
    say(gateway, hello(call, result_of(call)), traceparent=f"00-{'2' * 32}-{'1' * 16}-01")
    assert len(set(of_calls(gateway, names.RUN_ID))) == 1


def test_a_clients_own_retries_stay_in_their_run(gateway):
    async def fail_every_other(request):
        failing = len(gateway.provider.received) % 2
        return web.json_response({}, status=500, headers={"Retry-After-Ms": "1"}) if failing else None

    gateway.provider.respond = fail_every_other
    agents.chat(gateway, False)
    (run,) = gateway.ended(names.RUN)
    assert (run.attributes[names.RUN_MODEL_CALLS], run.attributes[names.RUN_TOOL_CALLS]) == (4, 1)
    assert run.attributes[signs.RUN_SERVED] is True


def test_a_failed_run_is_not_kept_waiting_once_its_clients_are_known_to_give_up(gateway):
    gateway.provider.failing = {"gpt-4o"}

    def runs_ended_by(retries):
        gateway.spans.clear()
        gateway.http.post(CHAT, json=hello(), headers={"x-stainless-retry-count": str(retries)})
        ended = len(gateway.ended(names.RUN))
        gateway.settle(10)
        return ended

    assert [runs_ended_by(retries) for retries in (0, 0, 1, 0, 1)] == [0, 1, 0, 0, 1]


def test_one_users_success_does_not_make_up_for_anothers_failure(gateway):
    gateway.provider.failing = {"gpt-4o"}
    with openai_client(gateway, max_retries=0) as client:
        with pytest.raises(openai.InternalServerError):
            client.chat.completions.create(**hello())
        gateway.http.post(CHAT, json=hello())
        gateway.provider.failing = set()
        client.chat.completions.create(**hello())
    say(gateway, hello())
    gateway.settle(60)
    assert sorted(run.attributes[signs.RUN_SERVED] for run in gateway.ended(names.RUN)) == [False, False, True, True]


def test_sending_a_stopped_request_again_does_not_reset_its_budget(start):
    gateway = start(budget={"steps": 2})
    call = say(gateway, hello(tools=TOOLS))
    for _ in range(3):
        assert gateway.http.post(CHAT, json=hello(call, result_of(call))).status_code == 402
    say(gateway, hello(call, result_of(call), {"role": "user", "content": "Never mind. Something else?"}))
    assert len(set(of_calls(gateway, names.SESSION))) == 1


def test_a_run_whose_tool_never_returns_is_not_counted_as_served(gateway):
    agents.chat(gateway, False)
    say(gateway, hello(tools=TOOLS))
    gateway.settle(599)
    assert len(gateway.ended(names.RUN)) == 1
    gateway.settle(1)
    assert gateway.ended(names.RUN)[1].attributes[signs.RUN_UNSERVED] == signs.CANCELLED


def test_a_tool_that_only_carries_the_answer_ends_its_run(gateway):
    for options, wait in [({"tool_choice": TOOLS[0]}, QUIET_SECONDS), ({}, 600), ({}, QUIET_SECONDS)]:
        gateway.spans.clear()
        say(gateway, hello(tools=TOOLS, **options))
        gateway.settle(wait)
        assert gateway.ended(names.RUN)[0].attributes[signs.RUN_SERVED] is True


def test_a_tools_name_that_the_model_made_up_is_not_exported(start):
    first = start()
    made_up = {"id": "call_1", "type": "function", "function": {"name": "ann@example.com", "arguments": "{}"}}

    async def call_it(request):
        return web.json_response({"choices": [{"message": {"role": "assistant", "tool_calls": [made_up]}}]})

    first.provider.respond = call_it
    call = say(first, hello(tools=TOOLS))
    for gateway in (first, start()):
        say(gateway, hello(call, result_of(call), tools=TOOLS))
        assert gateway.ended(names.TOOL_CALL)[0].attributes[names.TOOL] == "unknown"


def test_a_request_is_freed_without_the_garbage_collector(gateway, monkeypatch):
    alive = weakref.WeakSet()
    respond = GuardedRequest.respond
    monkeypatch.setattr(GuardedRequest, "respond", lambda self: alive.add(self) or respond(self))
    gc.disable()
    try:
        say(gateway, hello())
        eventually(lambda: not alive)
    finally:
        gc.enable()


def test_a_second_gateway_takes_up_a_conversation_and_sees_its_tool(start):
    first = start()
    second = start()
    call = say(first, hello(tools=TOOLS))
    say(second, hello(call, result_of(call)))
    assert second.ended(names.TOOL_CALL)[0].attributes[names.TOOL] == "search"


@pytest.mark.parametrize("agent", [agents.chat, agents.messages])
def test_with_the_guard_in_the_agent_too_a_call_is_counted_and_cured_once(start, monkeypatch, agent):
    gateway = start(budget={"steps": 3})
    switch = {"gpt-4o": "gpt-4.1", "gpt-4.1": "twice", "claude-haiku-4-5": "claude-sonnet-4-5"}
    supervisor = Supervisor()
    gateway.leases = supervisor.leases = (lease("switch_model", models=switch),)
    monkeypatch.setenv("REKNIT_URL", supervisor.url)
    monkeypatch.setenv("REKNIT_AGENT_TOKEN", agents.TOKEN)
    try:
        with reknit.Guard("support") as guard, guard.run("answer"):
            eventually(guard._own.leases.current)
            agent(gateway, False)
            with pytest.raises(Exception, match="402"):  # the gateway's own limits still hold
                agent(gateway, False)
    finally:
        supervisor.close()
    assert {one.body["model"] for one in gateway.provider.received} <= {"gpt-4.1", "claude-sonnet-4-5"}
    assert len(supervisor.spans(names.MODEL_CALL)) == 4
    assert not gateway.spans and not gateway.guard.starts and not gateway.guard.runs_started
    assert "reknit" not in str(gateway.provider.received[0].headers).lower()


@pytest.fixture
def beside_a_guard(start, monkeypatch, tmp_path):
    """Starts a gateway that reports, on this machine, to the same supervisor as a guard will."""
    supervisor = Supervisor()
    monkeypatch.setenv("REKNIT_HOME", str(tmp_path))
    monkeypatch.setenv("REKNIT_URL", supervisor.url)
    monkeypatch.setenv("REKNIT_AGENT_TOKEN", agents.TOKEN)

    def connect(guard, service, environment):
        guard.scope = Scope(service)

    yield lambda **settings: start({"connect": connect}, **settings)
    supervisor.close()


def calls_until_stopped(gateway):
    client = openai_client(gateway)
    for made in range(20):
        try:
            client.chat.completions.create(**hello())
        except (reknit.BudgetExceeded, openai.APIStatusError):
            return made
    return None


@pytest.mark.parametrize(("own", "gateways"), [(6, 6), (6, 9), (9, 6)])
def test_a_day_with_a_budget_in_both_is_charged_once_and_the_lower_holds(beside_a_guard, own, gateways):
    gateway = beside_a_guard(daily_budget={"steps": gateways, "usd": 100})
    with reknit.Guard("support", daily_budget=reknit.Budget(steps=own)) as guard:
        with suppress(reknit.BudgetExceeded), guard.run("answer"):
            made = calls_until_stopped(gateway)
        assert made == 6
        spent = guard._own.daily_tally()
        assert spent.report()[0].totals["usd"] == pytest.approx(spent.usd) != 0


@pytest.mark.parametrize(("service", "daily"), [("support", None), ("billing", reknit.Budget(steps=9))])
def test_the_gateway_charges_a_day_that_the_guard_does_not(beside_a_guard, service, daily):
    gateway = beside_a_guard(daily_budget={"steps": 3})
    with reknit.Guard(service, daily_budget=daily) as guard, guard.run("answer"):
        assert calls_until_stopped(gateway) == 3
    assert gateway.guard.daily_tally().report()[0].totals["steps"] == 3


def test_a_session_with_a_budget_in_both_is_reported_once_and_the_gateways_holds(beside_a_guard):
    gateway = beside_a_guard(session_budget={"steps": 3})
    with reknit.Guard("support", session_budget=reknit.Budget(steps=9)) as guard:
        for expected in (3, 0):
            with guard.run("answer", session="ada"):
                assert calls_until_stopped(gateway) == expected
    assert not gateway.guard.sessions.shared


@pytest.mark.parametrize("private", [None, "rk_exec_0123456789abcdefghij"])
@pytest.mark.parametrize("awaited", [False, True])
def test_a_guarded_call_of_geminis_client_is_not_reported_again(start, beside_a_guard, awaited, private):
    gateway = start({"private_token": private})
    client = gemini_client("/".join(filter(None, (gateway.url, private, "support/own"))))
    if not private:
        client._api_client._http_options.headers["Reknit-Token"] = agents.TOKEN
    request = {"model": "gemini-2.5-flash", "contents": "Hi"}

    async def ask():
        async with client.aio as awaiting:
            return await awaiting.models.generate_content(**request)

    with reknit.Guard("support") as guard, guard.run("answer"):
        assert (asyncio.run(ask()) if awaited else client.models.generate_content(**request)).candidates
    assert not gateway.ended(names.MODEL_CALL)


@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 4), max_size=3))))
def test_each_thing_that_waits_is_taken_once_and_the_latest_first(steps):
    waiting = WaitingList(3)
    expected = {}
    for number, (adds, keys) in enumerate(steps):
        if adds:
            waiting.add(str(number), keys)
            expected = dict([*expected.items(), (str(number), keys)][-3:])
        else:
            found = next((thing for key in keys for thing in reversed(expected) if key in expected[thing]), None)
            assert waiting.take(keys) == found
            expected.pop(found, None)


def test_public_conversations_are_put_in_their_runs(shared):
    placed = replay(islice(recorded_conversations(shared), 150))
    assert placed.calls > 1000 and placed.right_run >= 0.99
