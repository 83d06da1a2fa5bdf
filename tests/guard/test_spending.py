"""Calls with no cap, calls that bring no usage, prices, and calls that the guard cannot count."""

import asyncio
import json
import urllib.request
from contextlib import suppress
from functools import partial

import aiohttp
import anthropic
import groq
import grpc
import httpx
import httpx2
import openai
import pytest
import requests

import reknit
from reknit import Budget, BudgetExceeded
from reknit.formats import Usage
from reknit.formats.chat import CHAT
from reknit.formats.prices import listed_price
from reknit.protocol import names
from tests.guard.fakes import EVENTS, chunk, completion, event, reply

HI = [{"role": "user", "content": "Hi"}]


def writes(tokens):
    """A model that wants so many tokens, and honours a cap."""

    def respond(request):
        cap = request.get("max_tokens") or request.get("max_completion_tokens") or tokens
        body = completion(5, min(tokens, cap), request["model"])
        body["choices"][0]["finish_reason"] = finish = "length" if cap < tokens else "stop"
        if not request.get("stream"):
            return reply(body)
        ending = event({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}], "usage": None})
        counted = event({"choices": [], "usage": body["usage"]}) if "stream_options" in request else b""
        return 200, EVENTS, [chunk("Hello."), ending, counted, b"data: [DONE]\n\n"]

    return respond


def test_a_stream_is_counted_unseen_even_if_its_reader_stops_at_the_finish(guarded, provider, ask):
    provider.respond = writes(5000)
    unasked = [part.to_dict() for part in ask(stream=True)]
    with reknit.run("answer", budget_usd=5) as run:
        assert [part.choices for part in ask(stream=True)] == [part.choices for part in ask(stream=True)]
        assert len(list(ask(stream=True))) == len(unasked)
        next(part for part in ask(stream=True) if part.choices[0].finish_reason)
        assert run._state.tally.used("tokens") == 4 * 5005
    assert "stream_options" not in provider.requests[0]


@pytest.mark.parametrize("stream", [False, True])
def test_ten_uncapped_calls_run_together_in_ten_times_their_cost(guarded, stream):
    async def main():
        together = asyncio.Barrier(10)

        async def answer(request):
            await together.wait()
            status, kind, content = writes(1000)(json.loads(request.content))
            return httpx2.Response(
                status, headers={"content-type": kind}, content=b"".join(content) if stream else content
            )

        http = httpx2.AsyncClient(transport=httpx2.MockTransport(answer))
        client = openai.AsyncOpenAI(base_url="http://127.0.0.1", api_key="none", http_client=http)
        async with reknit.run("answer", budget_usd=1) as run:
            calls = [client.chat.completions.create(model="gpt-4o", messages=HI, stream=stream) for _ in range(10)]
            await asyncio.wait_for(asyncio.gather(*calls), 30)
        return run._state.tally.tokens

    assert asyncio.run(main()) == 10 * 1005


def fan_out(kind, respond, budget, calls, **options):
    """The most requests that were in flight together, and the dollars that the run spent."""
    flying = []
    peaks = [0]

    async def answer(request):
        flying.append(request)
        peaks.append(len(flying))
        for _ in range(50):
            await asyncio.sleep(0)
        flying.pop()
        return httpx2.Response(200, json=respond)

    async def main():
        client = kind(api_key="none", http_client=httpx2.AsyncClient(transport=httpx2.MockTransport(answer)))
        client._platform = "Linux"  # or each first call looks it up in a thread
        with suppress(BudgetExceeded), reknit.run("answer", budget_usd=budget) as run:
            asked = [client.chat.completions.create(messages=HI, **options) for _ in range(calls)]
            await asyncio.gather(*asked, return_exceptions=True)
        return max(peaks), run._state.tally.usd

    return asyncio.run(main())


@pytest.mark.parametrize("cap", [{}, {"max_tokens": 100}])
def test_a_server_that_was_seen_to_ignore_a_cap_gets_room_for_its_answers(guarded, cap):
    kind = partial(openai.AsyncOpenAI, base_url="http://127.0.0.1")
    ask = partial(fan_out, kind, completion(5, 10_000), model="gpt-4o", **cap)  # $0.10 each
    ask(0.05, 1)
    assert ask(0.45, 30)[1] == pytest.approx(0.4, rel=0.01)
    assert ask(2, 10)[0] == 10


def test_a_deployment_names_its_model_before_parallel_calls_go_to_it(guarded):
    kind = partial(openai.AsyncAzureOpenAI, azure_endpoint="http://127.0.0.1", api_version="2024-10-21")
    ask = partial(fan_out, kind, completion(5, 1000, "gpt-4o"), max_tokens=1000)  # $0.01 each
    assert ask(0.035, 10, model="gpt-4o-mini")[1] == pytest.approx(0.03, rel=0.01)
    assert ask(0.11, 10, model="gpt-4o-mini")[0] == 10
    assert ask(50, 10, model="gpt-4.1-mini")[0] == 10


@pytest.mark.parametrize(("failure", "cost"), [("ReadTimeout", None), ("ConnectError", 0)])
def test_with_no_budget_the_cost_of_a_timeout_is_unknown(guarded, failure, cost):
    def answer(request):
        raise getattr(httpx2, failure)("no answer")

    http = httpx2.Client(transport=httpx2.MockTransport(answer))
    client = openai.OpenAI(base_url="http://127.0.0.1", api_key="none", http_client=http, max_retries=0)
    with reknit.run("answer"), suppress(openai.APIError):
        client.chat.completions.create(model="gpt-4o", messages=HI)
    assert guarded.flushed("model")[0].attributes.get(names.COST) == cost
    assert guarded.spans("run")[0].attributes.get(names.RUN_COST) == cost


def test_an_answer_cut_at_its_share_is_asked_for_again_in_the_same_step(guarded, provider, ask):
    provider.respond = writes(6000)
    with reknit.run("answer", budget=Budget(usd=0.15, steps=1)):
        assert ask().choices[0].finish_reason == "stop"
    assert [request["max_tokens"] for request in provider.requests] == [4096, 10_901]
    assert [span.attributes.get(names.BLAMELESS) for span in guarded.flushed("model")] == ["guard", None]


@pytest.mark.parametrize("how", ["create", "stream", "raw", "read later"])
def test_an_answer_that_the_budget_cut_never_passes_as_whole(guarded, provider, client, ask, how):
    provider.respond = writes(100_000)
    seen = []
    with pytest.raises(BudgetExceeded), reknit.run("answer", budget_usd=0.05) as run:
        if how == "stream":
            seen.extend(part.choices[0].finish_reason for part in ask(stream=True))
        elif how == "read later":
            with client.chat.completions.with_streaming_response.create(model="gpt-4o", messages=HI) as raw:
                seen.append(raw.parse())
        else:
            seen.append(
                ask()
                if how == "create"
                else client.chat.completions.with_raw_response.create(model="gpt-4o", messages=HI)
            )
    assert not any(seen)
    assert 0.03 < run._state.tally.usd <= 0.05


@pytest.mark.parametrize("kind", [openai.OpenAI, anthropic.Anthropic, groq.Groq])
@pytest.mark.parametrize(("failure", "sent"), [("ReadTimeout", 2), (504, 2), ("ConnectError", 12), (503, 12)])
def test_each_try_that_may_be_billed_is_charged(guarded, kind, failure, sent):
    library = httpx if kind is groq.Groq else httpx2
    tries = []

    def answer(request):
        tries.append(request)
        if isinstance(failure, str):
            raise getattr(library, failure)("no answer")
        return library.Response(failure, json={})

    client = kind(
        api_key="none", base_url="http://127.0.0.1", http_client=library.Client(transport=library.MockTransport(answer))
    )
    client._calculate_retry_timeout = lambda *args, **kwargs: 0.0
    create = client.messages.create if kind is anthropic.Anthropic else client.chat.completions.create
    with suppress(BudgetExceeded), reknit.run("answer", budget=Budget(tokens=2500)):
        for _ in range(4):
            with suppress(openai.APIError, anthropic.APIError, groq.APIError):
                create(model="any", messages=HI, max_tokens=1000)
    assert len(tries) == sent


def test_the_model_that_answered_is_priced_at_its_tier_and_reserved_for(guarded, provider, ask):
    provider.respond = lambda request: reply({**completion(1000, 1000, "gpt-5.5"), "service_tier": "priority"})
    cost = listed_price("gpt-5.5", tier="priority").of(Usage(1000, 1000))
    assert cost > 1.5 * listed_price("gpt-5.5").of(Usage(1000, 1000))
    with pytest.raises(BudgetExceeded), reknit.run("answer", budget_usd=1.5 * cost) as run:
        for _ in range(2):
            ask(model="gpt-4o-mini", max_tokens=1000)
    assert run._state.tally.usd == pytest.approx(cost)


def test_a_compaction_and_an_advisor_are_charged_at_their_own_models(guarded, provider):
    counts = {"input_tokens": 3000, "output_tokens": 200}
    iterations = [
        {"type": "compaction", "input_tokens": 160_000, "output_tokens": 2500},
        {"type": "advisor_message", "model": "claude-haiku-4-5", "input_tokens": 1000, "output_tokens": 100},
        {"type": "message", **counts},
    ]
    provider.respond = lambda request: reply(
        {"model": "claude-opus-4-6", "usage": {**counts, "iterations": iterations}}
    )
    client = anthropic.Anthropic(base_url=provider.url, api_key="none")
    client.beta.messages.create(model="claude-opus-4-6", messages=HI, max_tokens=9)
    [span] = guarded.flushed("model")
    assert (span[names.INPUT_TOKENS], span[names.COST]) == (164_000, pytest.approx(0.8825 + 0.0015))


@pytest.mark.parametrize(
    ("prompt", "fields"),
    [
        (1000, {"cache_read_input_tokens": 900}),
        (1000, {"prompt_cache_hit_tokens": 900}),
        (1000, {"cached_tokens": 900}),
        (100, {"cache_read_input_tokens": 900, "total_tokens": 1007}),
    ],
)
def test_a_gateways_names_for_the_cache(prompt, fields):
    assert CHAT.read_usage(completion(prompt, 7, **fields)["usage"]) == Usage(1000, 7, 900)


def test_a_decision_is_counted_at_its_own_price(guarded, provider, client):
    provider.respond = lambda request: reply({"answers": [], "usage": {"input_tokens": 1000, "output_tokens": 50}})
    with reknit.run("answer", budget_usd=1):
        client.decisions.create(model="gpt-6-luna", input="Hi", questions=[])
    assert guarded.flushed("run")[0][names.RUN_COST] == pytest.approx(0.0001)
    assert provider.requests == [{"model": "gpt-6-luna", "input": "Hi", "questions": []}]


async def with_aiohttp(url, body):
    async with aiohttp.ClientSession() as session, session.post(url, json=body) as response:
        await response.read()


SENDERS = {
    "aiohttp": lambda url, body: asyncio.run(with_aiohttp(url, body)),
    "httpx": lambda url, body: httpx.post(url, json=body),
    "httpx2, async": lambda url, body: asyncio.run(httpx2.AsyncClient().post(url, json=body)),
    "requests": lambda url, body: requests.post(url, json=body),
    "urllib": lambda url, body: urllib.request.urlopen(url, json.dumps(body).encode()).close(),
}


@pytest.mark.parametrize("send", SENDERS.values(), ids=SENDERS)
def test_a_call_that_cannot_be_counted_has_no_cost_and_a_budget_refuses_it(supervisor, provider, send):
    reknit.init(service="support", prices={"free": reknit.Price(input=0, output=0)})
    provider.respond = lambda request: reply({})
    with reknit.run("watched"):
        send(f"{provider.url}/v2/chat", {"model": "any"})
    with pytest.raises(BudgetExceeded, match="cannot be counted"), reknit.run("refused", budget_usd=1):
        send(f"{provider.url}/v1/chat/completions", {"model": "any"})
    with reknit.run("no model, and a free one", budget_usd=1):
        send(f"{provider.url}/v1/messages", {"to": "a phone"})
        send(f"{provider.url}/api/chat", {"model": "free"})
    runs = [(run.attributes.get(names.RUN_COST), run[names.RUN_MODEL_CALLS]) for run in supervisor.flushed("run")]
    assert (runs, len(provider.requests)) == ([(None, 1), (0, 1), (0, 1)], 3)


def test_a_budget_refuses_a_model_call_over_grpc(guarded, provider):
    with grpc.insecure_channel(provider.url.removeprefix("http://")) as channel:
        generate = channel.unary_unary("/google.ai.generativelanguage.v1beta.GenerativeService/GenerateContent")
        with pytest.raises(BudgetExceeded, match="cannot be counted"), reknit.run("answer", budget_usd=1):
            generate(b"", timeout=5)


def test_a_fee_for_each_call_counts_in_a_budget(guarded, provider, client):
    assert listed_price("sonar", "perplexity").request > 0
    model = "gpt-4o-mini-search-preview"
    provider.respond = lambda request: reply(completion(5, 5, model))
    with pytest.raises(BudgetExceeded), reknit.run("answer", budget_usd=0.035):
        for _ in range(10):
            client.chat.completions.create(model=model, messages=HI, max_tokens=10)
    assert len(provider.requests) == 3


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("items", "fees"),
    [
        ([{"type": "web_search_call", "action": {"type": kind}} for kind in ("search", "open_page", "search")], 0.02),
        ([{"type": "file_search_call"}, {"type": "file_search_call", "status": "failed"}], 0.0025),
        ([{"type": "image_generation_call", "quality": "medium", "size": "1024x1024"}], 0.04224),
    ],
)
def test_the_fees_of_openais_hosted_tools_are_counted(guarded, provider, client, items, fees, stream):
    whole = {"model": "gpt-4o-mini", "output": items, "usage": {"input_tokens": 1000, "output_tokens": 0}}
    events = [{"type": "response.output_item.done", "item": item} for item in items]
    events.append({"type": "response.completed", "response": whole})
    provider.respond = lambda request: (200, EVENTS, map(event, events)) if stream else reply(whole)
    list(client.responses.create(model="gpt-4o-mini", input="Hi", stream=stream))
    [call] = guarded.flushed("model")
    assert (call[names.COST], call[names.OUTPUT_TOKENS]) == (pytest.approx(0.00015 + fees), 0)
