"""Failover between two clients of Gemini, of Bedrock, and of Anthropic's clouds."""

import asyncio
import threading
from contextlib import closing

import anthropic
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

import reknit
from reknit.protocol import names
from tests.providers.drivers import CLAUDE, HAIKU, Converse, Gemini, Invoke, Vertex, bedrock_client, gemini_client
from tests.providers.fakes import FALSE_STARTS, Cloud


class Spare(Cloud):
    def answer(self, path, headers, body):
        self.headers = headers
        return super().answer(path, headers, body)


@pytest.fixture
def spare(cloud, supervisor):
    cloud.failures = [503] * 10
    with closing(Spare()) as server:
        yield server


@pytest.mark.parametrize(("awaited", "streams"), [(False, False), (False, True), (True, True)])
def test_the_gemini_api_fails_over_to_vertex_without_its_key(cloud, spare, supervisor, awaited, streams):
    backup = gemini_client(spare.url, vertex=True)
    reknit.init(providers={"spare": backup}, failover={Gemini.model: ("spare", Gemini.model)})
    driver = Gemini(cloud.url, awaited, streams)

    async def ask():
        async with backup.aio:
            return await driver.send_async(driver.request(["found"], None))

    assert (asyncio.run(ask()) if awaited else driver.ask(["found"])) == "Done."
    assert f"/projects/p/locations/global/publishers/google/models/{Gemini.model}:" in spare.paths[0]
    assert spare.requests == cloud.requests
    assert "x-goog-api-key" not in spare.headers
    assert supervisor.flushed(names.MODEL_CALL)[-1][names.PROVIDER] == "gcp.vertex_ai"


def test_vertex_fails_over_to_the_gemini_api_without_its_token(cloud, spare):
    reknit.init(providers={"spare": gemini_client(spare.url)}, failover={Gemini.model: ("spare", Gemini.cheaper)})
    assert Vertex(cloud.url).ask(["found"]) == "Done."
    assert spare.paths[0].split("/")[2:] == ["models", f"{Gemini.cheaper}:generateContent"]
    assert "Authorization" not in spare.headers


@pytest.mark.parametrize("streams", [False, True])
def test_bedrock_fails_over_to_another_client(cloud, spare, streams):
    reknit.init(providers={"spare": bedrock_client(spare.url)}, failover={CLAUDE: ("spare", HAIKU)})
    assert Converse(cloud.url, streams=streams).ask(["found"]) == "Done."
    assert (cloud.models, spare.models) == ([CLAUDE], [HAIKU])


@pytest.mark.parametrize("how", FALSE_STARTS)
@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("kind", [Gemini, Converse, Invoke])
def test_a_stream_that_fails_before_its_answer_fails_over(cloud, supervisor, kind, awaited, how):
    def answer(path, headers, body):
        cloud.false_start = None if cloud.requests else how
        return Cloud.answer(cloud, path, headers, body)

    cloud.answer = answer
    reknit.init(failover={kind.model: kind.cheaper})
    assert kind(cloud.url, awaited, streams=True).ask() == "Done."
    first, second = supervisor.flushed(names.MODEL_CALL)
    assert first.failed and names.BLAMELESS not in first
    assert (second[names.REQUEST_MODEL], second.failed, names.ESTIMATED in second) == (kind.cheaper, False, False)


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("kind", [Gemini, Converse])
def test_a_false_start_at_the_backup_too_is_the_callers_error(cloud, supervisor, kind, awaited):
    cloud.false_start = "error"
    reknit.init(failover={kind.model: kind.cheaper})
    with pytest.raises(Exception, match="overloaded"):
        kind(cloud.url, awaited, streams=True).ask()
    assert [call.failed for call in supervisor.flushed(names.MODEL_CALL)] == [True, True]


def test_an_awaited_gemini_call_that_times_out_fails_over(cloud, spare):
    answered = threading.Event()
    cloud.answer = lambda *request: answered.wait(30)
    backup = gemini_client(spare.url)
    backup._api_client._http_options.timeout = 30_000
    reknit.init(providers={"spare": backup}, failover={Gemini.model: ("spare", Gemini.model)})
    driver = Gemini(cloud.url, awaited=True)
    request = driver.request([], None)
    request["config"]["http_options"] = {"timeout": 50}

    async def ask():
        async with backup.aio:
            return await driver.send_async(request)

    try:
        assert asyncio.run(ask()) == "Done."
    finally:
        answered.set()


def test_bedrocks_own_retries_wait_for_the_backup(cloud, spare):
    reknit.init(providers={"spare": bedrock_client(spare.url)}, failover={CLAUDE: ("spare", HAIKU)})
    spare.failures = [503]
    client = bedrock_client(cloud.url, Config(retries={"total_max_attempts": 2}))
    with pytest.raises(ClientError, match="at spare, failed as well"):
        client.converse(**Converse(cloud.url).request([], None))
    assert (cloud.models, spare.models) == ([CLAUDE, CLAUDE], [HAIKU])


@pytest.mark.parametrize("streams", [False, True])
def test_anthropic_fails_over_to_its_bedrock_client(cloud, spare, supervisor, streams):
    keys = {"aws_access_key": "none", "aws_secret_key": "none", "aws_region": "us-east-1"}
    backup = anthropic.AnthropicBedrock(base_url=spare.url, **keys)
    reknit.init(providers={"spare": backup}, failover={"claude-sonnet-4-5": ("spare", CLAUDE)})
    messages = anthropic.Anthropic(base_url=cloud.url, api_key="first-key").messages
    request = {"model": "claude-sonnet-4-5", "max_tokens": 500, "messages": [{"role": "user", "content": "Hi"}]}
    if streams:
        with messages.stream(**request) as stream:
            assert stream.get_final_text() == "Done."
    else:
        assert messages.create(**request).content[0].text == "Done."
    assert "first-key" not in str(spare.headers)
    assert supervisor.flushed(names.MODEL_CALL)[-1][names.COST] == pytest.approx(Converse.usd)
