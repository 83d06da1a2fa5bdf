import asyncio
import gc
import gzip
import json
import threading
from types import ModuleType
from urllib.parse import urlsplit

import anthropic
import groq
import openai
import pydantic
import pytest

import reknit
import reknit.testing
from reknit.formats import Usage
from reknit.formats.chat import CHAT
from reknit.formats.messages import MESSAGES
from reknit.formats.prices import listed_price
from reknit.guard import state
from reknit.integrations import auto
from reknit.integrations.patching import Patch, PatchTarget
from reknit.protocol import names
from tests.guard.fakes import EVENTS, JSON, chunk, completion, event, reply

CLIENTS = {
    "openai": (openai.OpenAI, openai.AsyncOpenAI),
    "anthropic": (anthropic.Anthropic, anthropic.AsyncAnthropic),
    "groq": (groq.Groq, groq.AsyncGroq),
}
REFUSALS = (openai.APIError, anthropic.APIError, groq.APIError)


@pytest.fixture(scope="module")
def exchanges(shared):
    with gzip.open(shared / "data/provider_http/exchanges.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]


def recorded(exchange):
    response = exchange["record"]["response"]
    status = exchange["labels"]["status"]
    if "parsed_body" in response:
        return reply(response["parsed_body"], status)
    content = response["body"]["string"].encode()
    return status, JSON if content.startswith(b"{") else EVENTS, content


def reported(exchange):
    """The provider's own counts, read without the guard's code: the last value that it gave for each."""
    _, kind, content = recorded(exchange)
    texts = [content] if kind == JSON else [line[5:] for line in content.splitlines() if line.startswith(b"data: {")]
    usage = {}
    for part in map(json.loads, texts):
        for holder in (part, part.get("message"), part.get("response"), part.get("x_groq")):
            usage |= (isinstance(holder, dict) and holder.get("usage")) or {}
    given = ("prompt_tokens", "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    made = ("completion_tokens", "output_tokens")
    return tuple(sum(usage.get(key) or 0 for key in keys) for keys in (given, made)) if usage else None


def call_as_recorded(exchange, clients, style):
    request, api = exchange["record"]["request"], exchange["labels"]["api"]
    body = request.get("parsed_body") or json.loads(request["body"])
    client = clients[api.partition("_")[0]]
    if api == "anthropic_messages":
        resource = client.beta.messages if urlsplit(request["uri"]).query else client.messages
    else:
        resource = client.responses if api == "openai_responses" else client.chat.completions
    options = {key: body[key] for key in ("model", "messages", "input", "max_tokens", "stream") if key in body}
    create = resource.with_raw_response.create if style == "raw" else resource.create
    return body.get("stream"), lambda: create(**options, extra_body=body, timeout=60)


async def received(exchange, clients, style):
    streams, call = call_as_recorded(exchange, clients, style)
    items = []
    try:
        result = await call() if style == "async" else call()
        result = result.parse() if style == "raw" else result
        items.append(type(result))
        if not streams:
            items.append(result)
        elif style == "async":
            async for item in result:
                items.append(item)
        else:
            items.extend(result)
    except REFUSALS as error:
        items.append((type(error), str(error)))
    return items


@pytest.mark.parametrize("style", ["sync", "async", "raw"])
def test_recorded_exchanges_are_counted_exactly_and_passed_on_untouched(supervisor, provider, exchanges, style):
    async def replay():
        options = {"base_url": provider.url, "api_key": "none", "max_retries": 0}
        clients = {name: kinds[style == "async"](**options) for name, kinds in CLIENTS.items()}
        reknit.init(service="support")
        for exchange in exchanges:
            provider.respond = lambda request, exchange=exchange: recorded(exchange)
            with reknit.testing.off():
                expected = await received(exchange, clients, style)
            assert await received(exchange, clients, style) == expected
            assert provider.requests[-1] == provider.requests[-2]

    asyncio.run(replay())
    assert not [warning for warning in state.guard.warnings if warning.endswith("without that")]
    spans = supervisor.flushed("model")
    assert sum(reported(exchange) is not None for exchange in exchanges) >= 45
    for exchange, span in zip(exchanges, spans, strict=True):
        failed = exchange["labels"]["status"] != 200 or "error_in_stream" in exchange["labels"]["tags"]
        assert span.failed is failed
        if counts := reported(exchange):
            assert (span[names.INPUT_TOKENS], span[names.OUTPUT_TOKENS]) == counts
            assert names.ESTIMATED not in span
            assert names.BLAMELESS not in span
        elif not failed:
            assert span[names.ESTIMATED]


def test_cached_tokens_are_counted_once_in_either_convention():
    inside = {"prompt_tokens_details": {"cached_tokens": 128_955, "cache_write_tokens": 1253}}
    beside = {"input_tokens": 5, "cache_read_input_tokens": 128_955, "cache_creation_input_tokens": 1253}
    expected = Usage(130_213, 7, 128_955, 1253)
    assert CHAT.read_usage(completion(130_213, 7, **inside)["usage"]) == expected
    assert MESSAGES.read_usage({**beside, "output_tokens": 7}) == expected


def test_reasoning_tokens_are_counted_once_in_either_convention():
    reasoning = {"completion_tokens_details": {"reasoning_tokens": 80}}
    inside = completion(10, 100, **reasoning)["usage"]
    beside = completion(10, 20, total_tokens=110, **reasoning)["usage"]
    assert CHAT.read_usage(inside).output == CHAT.read_usage(beside).output == 100


@pytest.mark.parametrize("model", ["gpt-4o", "claude-sonnet-4-5", "gemini-2.5-pro"])
@pytest.mark.parametrize("size", [3000, 300_000])
def test_costs_equal_the_price_lists_own(model, size):
    import genai_prices

    usage = genai_prices.Usage(input_tokens=size, output_tokens=90, cache_read_tokens=1000, cache_write_tokens=500)
    expected = float(genai_prices.calc_price(usage, model).total_price)
    assert listed_price(model).of(Usage(size, 90, 1000, 500)) == pytest.approx(expected)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("how", ["closed", "dropped", "dropped unread", "left open at exit"])
def test_a_stream_cut_short_is_charged_an_estimate(guarded, provider, ask, how):
    release = threading.Event()

    def slowly():
        yield chunk("word " * 40)
        release.wait(60)

    provider.respond = lambda request: (200, EVENTS, slowly())
    with reknit.run("answer", budget_usd=1) as run:
        stream = ask("word " * 80, stream=True)
        if how != "dropped unread":
            next(stream)
    if how == "closed":
        stream.close()
    elif how != "left open at exit":
        del stream
        gc.collect()
    assert (run._state.tally.held_usd > 0) is (how == "left open at exit")
    call, whole = guarded.flushed()
    release.set()
    assert (call[names.ESTIMATED], call[names.BLAMELESS], call.failed) == (True, "cancelled", False)
    assert call[names.OUTPUT_TOKENS] == (0 if how == "dropped unread" else 50)
    assert 100 <= call[names.INPUT_TOKENS] < 110
    assert whole[names.RUN_COST] == call[names.COST] > 0


def test_a_failure_in_mid_stream_surfaces_with_no_second_call(supervisor, provider, ask):
    reknit.init(service="support", trim_on_overflow=True)
    provider.respond = lambda request: (200, EVENTS, chunk("Hel") + event({"error": {"message": "overloaded"}}))
    with pytest.raises(openai.APIError, match="overloaded"):
        list(ask(stream=True))
    [span] = supervisor.flushed()
    assert (len(provider.requests), span.failed, names.BLAMELESS in span) == (1, True, False)


def test_a_body_read_later_is_counted(guarded, provider):
    async def main():
        async with openai.AsyncOpenAI(base_url=provider.url, api_key="none") as client:
            request = client.chat.completions.with_streaming_response.create(model="gpt-4o", messages=[])
            async with request as raw:
                return await raw.parse()

    assert asyncio.run(main()).usage.prompt_tokens == guarded.flushed()[0][names.INPUT_TOKENS] == 1000


def test_a_refusal_is_neither_wrapped_nor_retried_by_any_client(guarded, provider):
    options, request = {"base_url": provider.url, "api_key": "none"}, {"messages": [], "max_tokens": 9}
    for call in (
        lambda: anthropic.Anthropic(**options).messages.create(model="claude-sonnet-4-5", **request),
        lambda: anthropic.Anthropic(**options).messages.stream(model="claude-sonnet-4-5", **request).__enter__(),
        lambda: groq.Groq(**options).chat.completions.create(model="llama-3.3-70b-versatile", **request),
        lambda: openai.OpenAI(**options).responses.create(model="gpt-4o", input="Hi"),
    ):
        with pytest.raises(reknit.BudgetExceeded, match="may cost"), reknit.run("answer", budget_usd=0):
            call()
    assert (provider.requests, len(guarded.flushed("model"))) == ([], 4)


@pytest.mark.parametrize(("status", "blameless"), [(400, "bad_request"), (404, None), (429, None), (500, None)])
def test_only_the_callers_own_mistake_spares_the_model(guarded, provider, ask, status, blameless):
    provider.respond = lambda request: reply({"error": {"message": "no"}}, status)
    with pytest.raises(openai.APIStatusError):
        ask()
    assert guarded.flushed()[0].attributes.get(names.BLAMELESS) == blameless


def window_of(tokens, message):
    def respond(request):
        size = len(json.dumps(request["messages"])) // 3  # a tokenizer unlike the guard's estimate
        error = {"error": {"message": message.format(size=size, limit=tokens)}}
        return reply(error, 400) if size > tokens else reply(completion(size))

    return respond


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is {limit} tokens. However, your messages resulted in {size} tokens.",
        "prompt is too long: {size} tokens > {limit} maximum",
        "request ({size} tokens) exceeds the available context size ({limit} tokens), try increasing it",
        "This model's maximum prompt length is {limit} but the request contains {size} tokens.",
        "The input token count ({size}) exceeds the maximum number of tokens allowed ({limit}).",
        "Your input exceeds the context window of this model.",
    ],
)
def test_a_prompt_refused_for_its_length_is_trimmed_and_sent_once_more(supervisor, provider, ask, message):
    reknit.init(service="support", trim_on_overflow=True)
    provider.respond = window_of(6000, message)
    with reknit.run("answer"):
        assert ask("word " * 6000).usage.prompt_tokens <= 6000
    refused, healed, run = supervisor.flushed()
    assert (refused[names.BLAMELESS], healed.events()[0][names.CURE]) == ("overflow", "trim_on_overflow")
    assert [link.span_id.hex() for link in healed.raw.links] == [refused.id]
    assert (run[names.RUN_OVERFLOWED], run[names.RUN_MODEL], run.failed) == (True, "gpt-4o", False)


def test_an_answers_cap_in_the_refusal_is_not_taken_for_the_limit():
    message = "input length and `max_tokens` exceed context limit: 190000 + 20000 > 200000"
    assert MESSAGES.share_that_fits(message) == pytest.approx(0.8 * 180 / 190)


@pytest.mark.parametrize(("allowed", "calls"), [(True, 2), (False, 1)])
def test_an_overflow_that_stays_surfaces(supervisor, provider, ask, allowed, calls):
    reknit.init(service="support", trim_on_overflow=allowed)
    provider.respond = window_of(0, "Please reduce the length of the messages.")
    with pytest.raises(openai.BadRequestError):
        ask("word " * 6000)
    assert len(provider.requests) == len(supervisor.flushed()) == calls


def test_what_is_not_guarded_is_reported(guarded, provider, client, monkeypatch):
    monkeypatch.setattr(auto, "_problems", [])
    provider.respond = lambda request: reply({"data": []})
    client.images.generate(model="gpt-image-1", prompt="A cat")
    client.responses.create(model="gpt-4o", input="Hi", tools=[{"type": "web_search"}])
    client.responses.connect()  # which opens nothing until it is entered
    patch = Patch("openai", (), when_off="")
    auto._apply(patch, PatchTarget("moved", "clients.requests", "openai", ("3",)), ModuleType("moved"))
    monkeypatch.setattr("reknit.integrations.clients.requests.patch", lambda module: None)
    auto._apply(patch, PatchTarget("newer", "clients.requests", "openai", ("0",)), ModuleType("newer"))
    reknit.shutdown()
    images, hosted, socket, moved, newer = next(pull for pull in guarded.pulls if pull.leaving).warnings
    assert "generations are not guarded" in images
    assert "web_search runs at the provider" in hosted
    assert "WebSocket" in socket
    assert "could not be hooked" in moved
    assert "only 0.x is tested" in newer


def test_the_clients_stream_helpers_are_counted(guarded, provider, client, exchanges):
    def serve(api):
        labelled = (one for one in exchanges if one["labels"]["api"] == api and "stream" in one["labels"]["tags"])
        exchange = next(one for one in labelled if reported(one))
        provider.respond = lambda request: recorded(exchange)
        return reported(exchange)

    async def with_anthropic():
        client = anthropic.AsyncAnthropic(base_url=provider.url, api_key="none")
        async with client, client.messages.stream(model="claude-sonnet-4-5", messages=[], max_tokens=9) as stream:
            await stream.get_final_message()

    expected = [serve("anthropic_messages")]
    asyncio.run(with_anthropic())
    expected.append(serve("openai_responses"))
    with client.responses.stream(model="gpt-4o", input="Hi") as stream:
        stream.get_final_response()
    expected.append(serve("openai_chat"))
    with client.chat.completions.stream(model="gpt-4o", messages=[]) as stream:
        stream.get_final_completion()
    assert [(span[names.INPUT_TOKENS], span[names.OUTPUT_TOKENS]) for span in guarded.flushed()] == expected


def test_an_answer_that_cannot_be_parsed_is_still_paid_for(guarded, provider, client):
    class Answer(pydantic.BaseModel):
        depth: int

    with pytest.raises(pydantic.ValidationError), reknit.run("answer"):
        client.chat.completions.parse(model="gpt-4o", messages=[], response_format=Answer)
    call, run = guarded.flushed()
    assert call[names.BLAMELESS] == "bad_request"
    assert run[names.RUN_COST] == pytest.approx(0.0035)
