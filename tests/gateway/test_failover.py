"""Failover and switches between the gateway's providers."""

import gzip

import pytest
from aiohttp import web

from reknit.protocol import names, signs
from testkit.gateway.provider import ANSWER
from testkit.gateway.serving import KEYS, TOKEN
from tests.gateway import agents
from tests.gateway.agents import CHAT, hello
from tests.guard.fakes import chunk, event, lease

BACKUPS = {"gpt-4o": ["spare", "gpt-4.1"], "gemini-2.5-flash": ["spare", "gemini-2.5-pro"]}


@pytest.mark.parametrize("agent", [agents.chat, agents.responses, agents.gemini])
@pytest.mark.parametrize("stream", [False, True])
def test_a_failing_provider_is_replaced_within_the_call(start, agent, stream):
    gateway = start(failover=BACKUPS, budget={"usd": 1})
    gateway.provider.failing = set(BACKUPS)
    assert agent(gateway, stream) == ANSWER
    (run,) = gateway.ended(names.RUN)
    assert run.attributes[signs.RUN_SERVED] is True
    assert gateway.ended(names.MODEL_CALL)[0].error
    assert all(
        one.target.startswith("/v1/") and KEYS["SPARE_KEY"] in str(one.headers) for one in gateway.spare.received
    )
    assert KEYS["MAIN_KEY"] not in str(gateway.spare.received)


def test_nothing_that_could_be_the_first_providers_key_goes_to_the_backup(start):
    gateway = start(failover=BACKUPS)
    gateway.loop.wait(gateway.provider.close())
    headers = {"Reknit-Token": TOKEN, "Authorization": "Bearer SECRET", "X-Own-Key": "SECRET", "Cookie": "a=SECRET"}
    reply = gateway.http.post("/support/own/chat/completions?key=SECRET&api-version=1", json=hello(), headers=headers)
    assert reply.json()["model"] == "gpt-4.1"
    (sent,) = gateway.spare.received
    assert sent.target == "/v1/chat/completions?api-version=1"
    assert "SECRET" not in str(sent) and TOKEN not in str(sent)


def test_an_error_at_the_start_of_a_compressed_stream_fails_over_unseen(start):
    gateway = start(failover=BACKUPS)
    headers = {"Content-Type": "text/event-stream", "Content-Encoding": "gzip"}

    async def fail_inside(request):
        return web.Response(
            body=gzip.compress(chunk("") + event({"error": {"message": "Overloaded"}})), headers=headers
        )

    gateway.provider.respond = fail_inside
    reply = gateway.http.post(CHAT, json=hello(stream=True))
    assert ANSWER in reply.text and "Overloaded" not in reply.text


def test_history_that_the_provider_holds_cannot_move_and_the_error_says_so(start):
    gateway = start(failover=BACKUPS)
    gateway.provider.failing = {"gpt-4o"}
    body = {"model": "gpt-4o", "input": "And then?", "previous_response_id": "resp_1"}
    reply = gateway.http.post("/support/main/responses", json=body)
    assert (reply.status_code, gateway.spare.received) == (500, [])
    assert "cannot move" in reply.headers["Reknit-Failover"]


def test_a_lease_switches_to_a_declared_provider(gateway):
    gateway.leases = [lease("switch_model", models={"gpt-4o": "gpt-4.1"}, provider="spare")]
    assert agents.chat(gateway, False) == ANSWER
    assert (len(gateway.provider.received), len(gateway.spare.received)) == (0, 2)
