"""Failover through the real clients, against two simulated providers."""

import asyncio
import gzip
import json
import threading
from math import inf

import anthropic
import groq
import httpx2
import openai
import pydantic
import pytest

import reknit
from reknit.formats.families import why_not_served
from reknit.guard import state
from reknit.guard.model_calls.breaker import FAILURES_TO_OPEN, LONGEST_PAUSE_SECONDS
from reknit.protocol import names, signs
from tests.guard.fakes import EVENTS, Provider, chunk, completion, event, lease, reply

HI = [{"role": "user", "content": "Hi"}]
DONE = b"data: [DONE]\n\n"
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


class Host(Provider):
    """A provider that also keeps each request's path and headers."""

    def __init__(self):
        self.heard = []
        super().__init__()
        self.respond = healthy

    def answer(self, path, headers, body):
        self.heard.append(f"{path}\n{headers}\n{body.decode()}")
        return super().answer(path, headers, body)

    def fail(self, status=503, message="The server is overloaded"):
        self.respond = lambda request: reply({"error": {"message": message}}, status)


def healthy(request):
    if request.get("stream"):
        return 200, EVENTS, [chunk("Hel"), chunk("lo."), DONE]
    return reply(completion(model=request["model"]))


@pytest.fixture(scope="module")
def hosts():
    pair = Host(), Host()
    yield pair
    for host in pair:
        host.close()


class Agent:
    """A default guard on a clock of our own, whose first provider is down."""

    def __init__(self, hosts):
        self.first, self.spare = hosts
        for host in hosts:
            host.requests.clear()
            host.heard.clear()
            host.respond = healthy
        self.first.fail()
        self.now = 0.0
        self.spans = []
        self.http = httpx2.Client(verify=False)  # loading certificates would take most of a test's time
        self.client = self.openai(self.first, "first-key")
        self.backup = self.openai(self.spare, "spare-key")

    def openai(self, host, key):
        return openai.OpenAI(base_url=host.url, api_key=key, max_retries=0, http_client=self.http)

    def guard(self, settings):
        guard = state.GuardState(settings, lambda: self.now)
        guard.emit = self.spans.append
        return guard

    def init(self, backup=None, **options):
        options.setdefault("failover", {"gpt-4o": ("spare", "gpt-4.1")})
        reknit.init(providers={"spare": backup or self.backup}, **options)
        return self

    def ask(self, **options):
        return self.client.chat.completions.create(**{"model": "gpt-4o", "messages": HI, **options})

    def calls(self):
        return [span.attributes for span in self.spans if span.attributes[names.KIND] == names.MODEL_CALL]

    def counts(self):
        return len(self.first.requests), len(self.spare.requests)

    def open_breaker(self):
        for _ in range(FAILURES_TO_OPEN):
            self.ask()


@pytest.fixture
def agent(hosts, monkeypatch):
    made = Agent(hosts)
    monkeypatch.setattr(state, "guard", state.IDLE)
    reknit.startup.start_unconnected()
    monkeypatch.setattr(state, "stand_in", made.guard)
    with made.http:
        yield made


def text_of(stream):
    return "".join(part.choices[0].delta.content for part in stream)


@pytest.mark.parametrize(
    ("status", "message"),
    [(500, "oops"), (529, "Overloaded"), (429, "slow down"), (401, "expired"), (400, "Your credit balance is too low")],
)
def test_a_fault_of_the_provider_goes_to_the_backup_at_its_prices(agent, status, message):
    agent.init().first.fail(status, message)
    with reknit.run("answer", budget=reknit.Budget(steps=1, usd=1)):
        assert agent.ask().model == "gpt-4.1"
    failed, carried = agent.calls()
    assert names.ERROR_TYPE in failed
    assert (carried[names.MODEL], carried[names.FAILOVER]) == ("gpt-4o", names.AFTER_FAILURE)
    assert (carried[names.COST], carried[names.USUAL_COST]) == pytest.approx((0.0028, 0.0035))
    run = agent.spans[-1].attributes
    assert run[signs.RUN_SERVED]
    assert run[names.RUN_COST] == pytest.approx(0.0028)


def test_a_call_outside_any_run_is_served_too(agent):
    agent.init().ask()
    assert [call[signs.RUN_SERVED] for call in agent.calls()] == [True, True]
    agent.spare.fail()
    with pytest.raises(openai.InternalServerError, match=r"from the backup, gpt-4\.1 at spare"):
        agent.ask()
    assert [call[signs.RUN_SERVED] for call in agent.calls()[2:]] == [False, False]


def test_a_bad_request_stays_the_callers(agent):
    agent.init().first.fail(400, "messages must not be empty")
    for _ in range(FAILURES_TO_OPEN + 1):
        with pytest.raises(openai.BadRequestError):
            agent.ask()
    assert agent.counts() == (FAILURES_TO_OPEN + 1, 0)


def test_the_backups_calls_spend_the_same_budget(agent):
    agent.init(prices={"spare/gpt-4.1": {"input": 100, "output": 1000}})
    with pytest.raises(reknit.BudgetExceeded), reknit.run("answer", budget_usd=0.45):
        for _ in range(5):
            agent.ask(max_tokens=100)
    assert agent.counts()[1] == 2
    assert agent.spans[-1].attributes[names.RUN_COST] == pytest.approx(0.4)


def test_nothing_of_the_first_providers_reaches_the_backup(agent):
    agent.client = agent.client.with_options(organization="first-org", default_headers={"X-Own": "first-default"})
    agent.init().ask(
        extra_headers={"Authorization": "Bearer first-call", "Helicone-Auth": "first-proxy"},
        extra_query={"key": "first-query"},
        extra_body={"api_key": "first-body", "top_k": 3},
    )
    (heard,) = agent.spare.heard
    assert "first-" not in heard
    assert "Bearer spare-key" in heard
    assert agent.spare.requests[0]["top_k"] == 3
    assert "spare-key" not in agent.first.heard[0]


def test_the_breaker_skips_a_sick_provider_and_probes_it_until_it_is_back(agent):
    agent.init()
    for _ in range(30):
        agent.ask()
    assert agent.counts() == (FAILURES_TO_OPEN, 30)
    assert agent.calls()[-1][names.FAILOVER] == names.SKIPPED
    probes = []
    for second in range(1, 65):
        agent.now = second
        before = agent.counts()[0]
        assert agent.ask().model == "gpt-4.1"
        probes += [second] * (agent.counts()[0] - before)
    assert probes == [1, 3, 7, 15, 31, 61]
    agent.first.respond = healthy
    agent.now += LONGEST_PAUSE_SECONDS
    assert [agent.ask().model for _ in range(3)] == ["gpt-4o"] * 3


def test_the_clients_own_retries_wait_until_the_backup_has_failed_too(agent):
    agent.client = agent.client.with_options(max_retries=2)
    agent.init().ask()
    assert agent.counts() == (1, 1)
    agent.spare.fail(404, "no such deployment")
    with pytest.raises(openai.InternalServerError, match=r"gpt-4.1 at spare, failed as well \(HTTP 404\)"):
        agent.ask()
    assert agent.counts() == (4, 2)


def test_a_skipped_provider_is_tried_when_the_backup_fails(agent):
    agent.init().open_breaker()
    agent.first.respond = healthy
    agent.spare.fail()
    assert agent.ask().model == "gpt-4o"


def test_a_refused_connection_and_a_timeout_fail_over(agent):
    gone = Host()
    gone.close()
    assert agent.init().openai(gone, "key").chat.completions.create(model="gpt-4o", messages=HI).model == "gpt-4.1"
    over = threading.Event()
    agent.first.respond = lambda request: over.wait(30)
    agent.client = agent.client.with_options(timeout=0.05)
    assert agent.ask().model == "gpt-4.1"
    over.set()


def test_raw_responses_and_parsed_answers_keep_their_types(agent):
    class Greeting(pydantic.BaseModel):
        word: str

    completions = agent.init().client.chat.completions
    assert completions.with_raw_response.create(model="gpt-4o", messages=HI).parse().model == "gpt-4.1"
    with completions.with_streaming_response.create(model="gpt-4o", messages=HI) as response:
        assert response.parse().model == "gpt-4.1"
    with completions.with_streaming_response.create(model="gpt-4o", messages=HI, stream=True) as response:
        assert text_of(response.parse()) == "Hello."
    answer = completion()
    answer["choices"][0]["message"]["content"] = '{"word": "Hello"}'
    agent.spare.respond = lambda request: reply(answer)
    parsed = completions.parse(model="gpt-4o", messages=HI, response_format=Greeting)
    assert parsed.choices[0].message.parsed == Greeting(word="Hello")


@pytest.mark.parametrize(
    "response",
    [reply({}, 503), (200, EVENTS, [chunk(""), event(OVERLOADED)]), (200, EVENTS, [b": ping\n\n"]), reply(OVERLOADED)],
    ids=["status", "error event", "hung up", "error in a 200"],
)
def test_a_stream_fails_over_before_its_answer_begins(agent, response):
    agent.init().first.respond = lambda request: response
    assert text_of(agent.ask(stream=True)) == "Hello."
    assert names.ERROR_TYPE in agent.calls()[0]


def test_a_stream_that_has_begun_is_not_sent_again(agent):
    agent.init().first.respond = lambda request: (200, EVENTS, [chunk("Hel"), event(OVERLOADED)])
    with pytest.raises(openai.APIError, match="Overloaded"):
        text_of(agent.ask(stream=True))
    assert agent.counts() == (1, 0)


def test_reading_ahead_leaves_a_compressed_stream_as_it_came(agent):
    content = gzip.compress(chunk("Hel") + chunk("lo.") + DONE)
    headers = {"content-type": EVENTS, "content-encoding": "gzip"}
    transport = httpx2.MockTransport(
        lambda request: httpx2.Response(200, headers=headers, content=iter([content[:60], content[60:]]))
    )
    agent.init().client = agent.client.with_options(http_client=httpx2.Client(transport=transport))
    assert text_of(agent.ask(stream=True)) == "Hello."
    assert b"".join(agent.ask(stream=True).response.iter_raw()) == content


def test_async_calls_use_a_sync_backups_address_and_key(agent):
    azure = openai.AzureOpenAI(azure_endpoint=agent.spare.url, api_key="spare-key", api_version="2025-01-01")
    agent.init(azure).first.respond = lambda request: (200, EVENTS, [event(OVERLOADED)])

    async def ask():
        async with openai.AsyncOpenAI(base_url=agent.first.url, api_key="first-key") as client:
            stream = await client.chat.completions.create(model="gpt-4o", messages=HI, stream=True)
            parts = [part async for part in stream]
            await state.guard.settings.providers["spare"].handle.client(is_async=True).close()
            return parts

    assert text_of(asyncio.run(ask())) == "Hello."
    (heard,) = agent.spare.heard
    assert heard.startswith("/openai/deployments/gpt-4.1/chat/completions?api-version=2025-01-01")
    assert "spare-key" in heard
    assert agent.calls()[-1][names.PROVIDER] == "azure.ai.openai"


def test_anthropics_calls_keep_their_settings_for_the_same_model(agent):
    first, spare = (
        anthropic.Anthropic(base_url=host.url, api_key=key, max_retries=0, http_client=agent.http)
        for host, key in ((agent.first, "first-key"), (agent.spare, "spare-key"))
    )
    message = {"id": "m1", "type": "message", "content": [{"type": "text", "text": "Hello."}]}
    agent.spare.respond = lambda request: reply(message)
    agent.init(spare, failover={"claude-sonnet-4-5": ("spare", "claude-sonnet-4-5@20250929")})
    thinking = {"type": "enabled", "budget_tokens": 1024}
    asked = {"model": "claude-sonnet-4-5", "max_tokens": 2000, "messages": HI, "thinking": thinking}
    assert first.beta.messages.create(**asked, betas=["some-beta"]).content[0].text == "Hello."
    assert agent.spare.requests == [{**asked, "model": "claude-sonnet-4-5@20250929"}]
    assert "some-beta" in agent.spare.heard[0]
    assert "first-key" not in agent.spare.heard[0]


def test_history_stays_with_the_provider_that_holds_it(agent):
    agent.init().spare.respond = lambda request: reply({"id": "resp_spare", "output": []})
    responses = agent.client.responses
    with pytest.raises(openai.InternalServerError, match="holds this conversation's history, which cannot move"):
        responses.create(model="gpt-4o", input="And then?", previous_response_id="resp_first")
    assert agent.counts() == (1, 0)
    begun = responses.create(model="gpt-4o", input="Hi")
    responses.create(model="gpt-4o", input="And then?", previous_response_id=begun.id)
    assert agent.counts() == (2, 2)
    assert agent.calls()[-1][names.FAILOVER] == names.CONTINUED


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (404, "Item with id 'rs_spare' not found."),
        (400, "The encrypted content for item rs_spare could not be verified."),
    ],
)
def test_the_backups_reasoning_does_not_break_the_return_to_the_first_provider(agent, status, message):
    def respond(request):
        if "rs_spare" in json.dumps(request):
            return reply({"error": {"message": message}}, status)
        return reply({"id": "resp_first", "output": []})

    agent.init().first.respond = respond
    history = [*HI, {"type": "reasoning", "id": "rs_spare", "summary": []}, *HI]
    later = [{"type": "reasoning", "id": "rs_first", "summary": []}, *HI]
    agent.client.responses.create(model="gpt-4o", input=history)
    agent.client.responses.create(model="gpt-4o", input=history + later)
    assert agent.counts() == (3, 0)
    assert agent.first.requests[-1]["input"] == [*HI, *HI, *later]


def test_a_bare_name_is_another_model_of_the_same_provider(agent):
    agent.init(failover={"gpt-4o": "gpt-4o-mini"})
    agent.first.respond = lambda request: reply({}, 500) if request["model"] == "gpt-4o" else healthy(request)
    assert agent.ask().model == "gpt-4o-mini"
    assert agent.counts() == (2, 0)


def test_a_backup_that_cannot_work_is_reported_before_any_outage(agent):
    agent.first.respond = healthy
    agent.init(agent.client, failover={"gpt-4o": ("spare", "gpt-4o")}).ask()
    assert "calls to gpt-4o already go to its backup, so they cannot fail over; name another" in state.guard.warnings
    other = anthropic.Anthropic(base_url=agent.spare.url, api_key="key", http_client=agent.http)
    agent.init(other, failover={"our-llama": ("spare", "claude-sonnet-4-5")}).ask(model="our-llama")
    assert any("calls to our-llama cannot fail over" in warning for warning in state.guard.warnings)


def test_a_guard_that_only_observes_does_not_fail_over(agent, monkeypatch):
    monkeypatch.setenv("REKNIT_MODE", "observe")
    with pytest.raises(openai.InternalServerError):
        agent.init().ask()
    assert agent.counts() == (1, 0)


def test_a_guard_of_ones_own_fails_over(agent):
    guard = reknit.Guard("billing", providers={"spare": agent.backup}, failover={"gpt-4o": ("spare", "gpt-4o")})
    with guard.run("refund"):
        agent.ask()
    assert agent.counts() == (1, 1)


@pytest.mark.parametrize(
    ("failover", "advice"),
    [
        ({"gpt-4o": ("spar", "gpt-4.1")}, "did you mean 'spare'"),
        ({"gpt-4o": ("azure", "gpt-4.1")}, r"add it to providers, or use one of \['spare'\]"),
        ({"gpt-4o": ("gpt-4.1", "spare")}, "the provider comes first"),
        ({"gpt-4o": "spare"}, r"write \('spare', 'gpt-4o'\)"),
        ({"gpt-4o": "gpt-4o"}, "maps the model to itself"),
        ({"claude-sonnet-4-5": ("spare", "gpt-4.1")}, "does not speak Anthropic's wire format"),
        ({"gpt-4o": ("spare",)}, "takes a provider's name and a model"),
        ({"gpt-4o": ("spare", "")}, "takes two names"),
        (["gpt-4o"], "maps each model to its backup"),
    ],
)
def test_a_bad_failover_is_refused_with_its_fix(agent, failover, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        agent.init(failover=failover)


@pytest.mark.parametrize("given", ["sk-secret", {"api_key": "sk-secret"}, openai.OpenAI, None])
def test_a_provider_that_is_no_client_is_refused_unquoted(agent, given):
    with pytest.raises(TypeError, match="give it a client of openai") as raised:
        reknit.init(providers={"spare": given})
    assert "sk-secret" not in str(raised.value)


def test_a_lease_sends_calls_to_a_declared_provider(agent):
    agent.init(failover={})
    state.guard.leases.replace([lease("switch_model", seconds_left=inf, models={"gpt-4o": "gpt-4o"}, provider="spare")])
    agent.ask()
    (call,) = agent.calls()
    assert (call[names.ACTED], call[signs.SWITCH]) == ("L1", signs.FOLLOWED)
    assert agent.counts() == (0, 1)
    assert json.dumps(HI, separators=(",", ":")) in agent.spare.heard[0]


@pytest.mark.parametrize(
    ("library", "url", "failover", "advice"),
    [
        (openai.OpenAI, "https://api.openai.com/v1", {"ours": "claude-haiku-4-5"}, "has no model claude-haiku-4-5"),
        (anthropic.Anthropic, "https://api.anthropic.com", {"ours": "gpt-4.1"}, "is Anthropic's API"),
        (anthropic.Anthropic, "http://127.0.0.1:9", {"ft:gpt-4o:acme::1": "ours"}, "give it a client of openai"),
        (anthropic.Anthropic, "http://127.0.0.1:9", {"models/gemini-3-pro": "ours"}, "a client of google-genai"),
        (groq.Groq, "http://127.0.0.1:9", {"gpt-4o": "llama-3.3-70b"}, "give it a client of openai"),
        (groq.Groq, "http://127.0.0.1:9", {"us.amazon.nova-pro-v1:0": "ours"}, "give it a client of Bedrock"),
    ],
)
def test_a_backup_that_is_sure_not_to_work_is_refused_at_init(agent, library, url, failover, advice):
    backup = library(base_url=url, api_key="key")  # nothing is sent to it
    with pytest.raises(ValueError, match=advice):
        agent.init(backup, failover={model: ("spare", other) for model, other in failover.items()})


def test_what_only_a_call_can_show_is_logged_with_its_fix_while_the_provider_is_healthy(agent, caplog):
    agent.first.respond = healthy
    other = anthropic.Anthropic(base_url=agent.spare.url, api_key="key", http_client=agent.http)
    agent.init(other, failover={"ours": ("spare", "theirs")}).ask(model="ours")
    assert "cannot fail over: the provider spare is a client of anthropic; give it one of openai" in caplog.text


def test_an_api_that_lacks_the_calls_format_is_no_backup():
    assert "does not speak the wire format 'messages'" in why_not_served("ours", "https://api.openai.com", "messages")
    assert why_not_served("claude-haiku-4-5", "https://api.anthropic.com/v1", "chat") is None
    assert why_not_served("claude-haiku-4-5", "https://proxy.example", "gemini") is None
