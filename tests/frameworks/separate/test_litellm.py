"""LiteLLM's library, to providers that it reaches through the openai client and to those that it calls itself."""

import asyncio
import threading
from contextlib import closing
from dataclasses import dataclass

import litellm
import openai
import pytest
from litellm import completion  # before init, as applications import it

import reknit
from reknit.guard import state
from reknit.protocol import names
from testkit.helpers import eventually
from tests.frameworks import stacks
from tests.guard.fakes import lease
from tests.providers.contract import *  # noqa: F403
from tests.providers.fakes import FALSE_STARTS, INPUT, OUTPUT, Cloud, chat_history, text_of

HELLO = [{"role": "user", "content": "Hi"}]
BEDROCK = "us.anthropic.claude-{}-v1:0"
# By prefix: the provider, a model, a cheaper one, and the first one's prices.
PROVIDERS = {
    "openai/": ("openai", "gpt-4o", "gpt-4o-mini", 2.5, 10),
    "anthropic/": ("anthropic", "claude-sonnet-4-5", "claude-haiku-4-5", 3, 15),
    "gemini/": ("gcp.gemini", "gemini-2.5-pro", "gemini-2.5-flash", 1.25, 10),
    "bedrock/": ("aws.bedrock", BEDROCK.format("sonnet-4-5-20250929"), BEDROCK.format("haiku-4-5-20251001"), 3.3, 16.5),
}


@dataclass
class LiteLlm:
    url: str
    prefix: str = "openai/"
    awaited: bool = False
    streams: bool = False

    def __post_init__(self):
        self.provider, self.model, self.cheaper, input, output = PROVIDERS[self.prefix]
        self.usd = (INPUT * input + OUTPUT * output) / 1e6
        self.where = {"api_base": self.url, "max_retries": 0}
        self.where |= {"aws_region_name": "us-east-1"} if self.prefix == "bedrock/" else {"api_key": "none"}

    def ask(self, results=(), cap=None):
        messages = chat_history(results)
        tools = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]
        options = {"tools": tools, "max_tokens": cap, "stream": self.streams, **self.where}
        if self.prefix == "openai/" and self.streams:
            options["stream_options"] = {"include_usage": True}
        if self.awaited:
            return asyncio.run(self._ask_async(messages, options))
        response = completion(self.prefix + self.model, messages, **options)
        return text_of(response) if self.streams else response.choices[0].message.content

    async def _ask_async(self, messages, options):
        response = await litellm.acompletion(model=self.prefix + self.model, messages=messages, **options)
        return text_of([chunk async for chunk in response]) if self.streams else response.choices[0].message.content


WAYS = [(prefix, awaited, streams) for prefix in PROVIDERS for awaited in (False, True) for streams in (False, True)]


@pytest.fixture(params=WAYS, ids=str)
def driver(request, cloud):
    return LiteLlm(cloud.url, *request.param)


def test_its_row_of_the_table_of_stacks_is_true(guarded, cloud):
    stacks.assert_row_is_true("litellm", LiteLlm(cloud.url).ask, guarded, cloud)


def test_a_budget_gets_a_streams_usage_unseen_by_the_caller(guarded, cloud):
    def read():
        stream = completion("openai/gpt-4o", HELLO, stream=True, **LiteLlm(cloud.url).where)
        assert isinstance(stream, litellm.CustomStreamWrapper)
        return [(chunk.choices, getattr(chunk, "usage", None)) for chunk in stream]

    plain = read()
    with reknit.run("ticket", budget=reknit.Budget(usd=1)):
        assert read() == plain
    guessed, counted = guarded.flushed("model")
    assert guessed[names.ESTIMATED] and names.ESTIMATED not in counted
    assert (counted[names.INPUT_TOKENS], counted[names.OUTPUT_TOKENS]) == (INPUT, OUTPUT)


def test_an_answer_that_the_budget_cut_short_never_passes_as_whole(guarded, cloud):
    cloud.output = 50_000
    with pytest.raises(reknit.BudgetExceeded, match="cut short"), reknit.run("ticket", budget=reknit.Budget(usd=0.1)):
        LiteLlm(cloud.url, "gemini/", streams=True).ask()


@pytest.mark.parametrize("model", ["gpt-4o", "openai/gpt-4o"])
def test_a_switch_never_takes_a_key_to_another_provider(guarded, cloud, model):
    guarded.grant(lease("switch_model", models={"gpt-4o": "claude-haiku-4-5"}))
    completion(model, HELLO, **LiteLlm(cloud.url).where)
    assert (cloud.paths, cloud.models) == (["/chat/completions"], ["claude-haiku-4-5"])


def test_each_try_of_a_router_counts_once_and_a_refusal_is_not_retried(guarded, cloud):
    models = {"first": LiteLlm(cloud.url), "second": LiteLlm(cloud.url, "anthropic/")}
    listed = [{"model_name": n, "litellm_params": {"model": m.prefix + m.model, **m.where}} for n, m in models.items()]
    router = litellm.Router(model_list=listed, fallbacks=[{"first": ["second"]}], num_retries=0)
    cloud.failures = [503]
    with pytest.raises(reknit.BudgetExceeded), reknit.run("ticket", budget=reknit.Budget(steps=2)):
        router.completion(model="first", messages=HELLO)
        router.completion(model="second", messages=HELLO, num_retries=3)
    calls = [(call[names.PROVIDER], call.failed) for call in guarded.flushed("model")]
    assert calls == [("openai", True), ("anthropic", False), ("anthropic", True)]
    assert len(cloud.requests) == 2


def test_each_of_a_calls_own_fallbacks_counts_at_its_own_price(guarded, cloud):
    cloud.failures = [503]
    where = LiteLlm(cloud.url).where
    with reknit.run("ticket", budget=reknit.Budget(usd=1)):
        completion("openai/gpt-4o", HELLO, fallbacks=[{"model": "anthropic/claude-sonnet-4-5", **where}], **where)
    assert [call[names.COST] for call in guarded.flushed("model")] == [0, pytest.approx(0.0045)]


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_from_its_cache_is_free(guarded, cloud, monkeypatch, stream):
    monkeypatch.setattr(litellm, "cache", litellm.Cache())
    completion("openai/gpt-4o", HELLO, **LiteLlm(cloud.url).where)
    eventually(lambda: litellm.cache.cache.cache_dict)
    list(completion("openai/gpt-4o", HELLO, stream=stream, **LiteLlm(cloud.url).where))
    assert sum(bool(call[names.COST]) for call in guarded.flushed("model")) == len(cloud.requests)


@pytest.mark.parametrize("prefix", ["openai/", "anthropic/"])
@pytest.mark.parametrize("stream", [False, True])
def test_its_responses_count_once(guarded, cloud, prefix, stream):
    driver = LiteLlm(cloud.url, prefix)
    with reknit.run("ticket", budget=reknit.Budget(usd=1)):
        list(litellm.responses("Hi", prefix + driver.model, stream=stream, **driver.where))
    [call] = guarded.flushed("model")
    assert (call[names.COST], names.ESTIMATED in call) == (pytest.approx(driver.usd), False)


def test_embeddings_count_once(guarded, cloud):
    where = LiteLlm(cloud.url).where
    litellm.embedding("text-embedding-3-small", ["Hi"], **where)
    asyncio.run(litellm.aembedding(model="text-embedding-3-small", input=["Hi"], **where))
    assert [call[names.COST] for call in guarded.flushed("model")] == [pytest.approx(INPUT * 0.02 / 1e6)] * 2


def test_what_it_sends_from_rust_is_refused_by_a_budget_and_else_has_an_unknown_cost(guarded, cloud):
    def ask():
        options = {"model": "anthropic/claude-sonnet-4-5", "messages": HELLO, "max_tokens": 200}
        options |= {"api_base": cloud.url, "api_key": "none"}
        return asyncio.run(litellm.anthropic.messages.acreate(**options))

    with pytest.raises(reknit.BudgetExceeded, match="messages"), reknit.run("ticket", budget=reknit.Budget(usd=1)):
        ask()
    with reknit.run("ticket"):
        ask()
    assert len(cloud.requests) == 1
    assert names.COST not in guarded.flushed("model")[-1]


class Spare(Cloud):
    def answer(self, path, headers, body):
        self.heard = f"{headers}{body}"
        return super().answer(path, headers, body)


@pytest.fixture
def spare(supervisor):
    with closing(Spare()) as server:
        server.client = litellm.LiteLLM(api_key="spare-key", base_url=server.url)
        yield server


def fail_over(spare, model="gpt-4o", backup="anthropic/claude-haiku-4-5"):
    reknit.init(providers={"spare": spare.client}, failover={model: ("spare", backup)})


def complete(awaited, *args, **options):
    return asyncio.run(litellm.acompletion(*args, **options)) if awaited else completion(*args, **options)


def test_a_call_fails_over_to_another_provider_at_its_price(cloud, spare, supervisor, driver):
    cloud.failures = [503]
    fail_over(spare, driver.prefix + driver.model)
    assert driver.ask(["found"]) == "Done."
    first, second = supervisor.flushed("model")
    assert first.failed and (second[names.PROVIDER], second[names.REQUEST_MODEL]) == ("anthropic", "claude-haiku-4-5")
    assert second[names.COST] == pytest.approx((INPUT + 5 * OUTPUT) / 1e6)
    assert (spare.paths, spare.models) == (["/v1/messages"], ["claude-haiku-4-5"])


@pytest.mark.parametrize("how", FALSE_STARTS)
@pytest.mark.parametrize("driver", [way for way in WAYS if way[2]], indirect=True, ids=str)
def test_a_stream_that_fails_before_its_answer_fails_over(cloud, spare, supervisor, driver, how):
    cloud.false_start = how
    fail_over(spare, driver.model)
    assert driver.ask() == "Done."
    assert [call.failed for call in supervisor.flushed("model")] == [True, False]


@pytest.mark.parametrize("how", FALSE_STARTS)
def test_so_does_a_stream_of_responses(cloud, spare, supervisor, how):
    cloud.false_start = how
    fail_over(spare, backup="openai/gpt-4.1")
    events = list(litellm.responses("Hi", "openai/gpt-4o", stream=True, **LiteLlm(cloud.url).where))
    assert events[-1].type == "response.completed"
    assert [call.failed for call in supervisor.flushed("model")] == [True, False]


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("retries", [{}, {"num_retries": 2}], ids=str)
def test_a_backup_comes_before_any_retry_and_gets_nothing_of_the_first_provider(cloud, spare, awaited, retries):
    cloud.failures = [503] * 9
    fail_over(spare, backup="openai/gpt-4o")
    secrets = {"api_key": "first-key", "extra_headers": {"X-Key": "first-key"}, "extra_body": {"key": "first-key"}}
    complete(awaited, "gpt-4o", HELLO, api_base=cloud.url, temperature=0.5, **secrets, **retries)
    assert len(cloud.requests) == 1 and spare.requests[0]["temperature"] == 0.5
    assert "spare-key" in spare.heard and "first-key" not in spare.heard


def test_if_the_backup_fails_too_the_first_provider_gets_its_retries(cloud, spare):
    cloud.failures = [503] * 2
    spare.failures = [503]
    fail_over(spare)
    completion("gpt-4o", HELLO, api_base=cloud.url, api_key="none")
    assert (len(cloud.requests), len(spare.requests)) == (3, 1)


def test_a_backup_that_cannot_work_is_reported_at_the_first_call(cloud, spare, monkeypatch):
    def warning_with(client, backup):
        reknit.init(providers={"spare": client}, failover={"gpt-4o": backup})
        completion("openai/gpt-4o", HELLO, api_key="none")
        [warning] = state.guard.warnings
        reknit.shutdown()
        return warning

    monkeypatch.setenv("OPENAI_BASE_URL", cloud.url)
    assert "give it a litellm.LiteLLM" in warning_with(openai.OpenAI(api_key="none"), ("spare", "gpt-4.1"))
    assert "as in 'openai/our-llama'" in warning_with(spare.client, ("spare", "our-llama"))
    assert "is at another provider; write ('spare'" in warning_with(spare.client, "anthropic/claude-haiku-4-5")
    monkeypatch.setattr(litellm, "api_key", "first-key")
    assert "give its client api_key" in warning_with(litellm.LiteLLM(base_url=spare.url), ("spare", "gpt-4.1"))


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize(("prefix", "retries"), [("openai/", {}), ("anthropic/", {"num_retries": 2})], ids=str)
def test_each_of_its_own_tries_that_may_be_billed_is_charged(guarded, cloud, awaited, prefix, retries):
    cloud.failures = [504] * 2
    options = {"api_base": cloud.url, "api_key": "none", "max_tokens": 500, **retries}
    with reknit.run("ticket", budget=reknit.Budget(usd=1)):
        complete(awaited, prefix + PROVIDERS[prefix][1], HELLO, **options)
    assert ["reknit.budget.assumed_usd" in call for call in guarded.flushed("model")] == [True, True, False]


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("prefix", ["openai/", "anthropic/"])
def test_a_budget_stops_its_own_tries_of_a_call_that_times_out(guarded, cloud, awaited, prefix):
    over = threading.Event()
    cloud.answer = lambda *request: cloud.requests.append(request) or over.wait(30)
    options = {"api_base": cloud.url, "api_key": "none", "max_tokens": 1000, "timeout": 0.05, "num_retries": 3}
    try:
        with pytest.raises(reknit.BudgetExceeded), reknit.run("ticket", budget=reknit.Budget(tokens=2500)):
            complete(awaited, prefix + PROVIDERS[prefix][1], HELLO, **options)
    finally:
        over.set()
    assert len(cloud.requests) <= 2
