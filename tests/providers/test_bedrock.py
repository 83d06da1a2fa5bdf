"""What is particular to Bedrock: cache points, profiles, families of models, and the client's own retries."""

import io
import json

import anthropic
import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError, ParamValidationError

import reknit
from reknit.formats.bedrock import family_of
from reknit.guard.telemetry.spans import CLIENT_RETRIES
from reknit.protocol import names, signs
from tests.guard.fakes import lease
from tests.providers.drivers import CLAUDE, HAIKU, Converse, Invoke, bedrock_client
from tests.providers.fakes import INPUT, OUTPUT

LLAMA = "us.meta.llama3-3-70b-instruct-v1:0"
MISTRAL = "mistral.mistral-7b-instruct-v0:2"
PROFILE = f"arn:aws:bedrock:us-east-1:123456789012:inference-profile/{CLAUDE}"
HELLO = [{"role": "user", "content": [{"text": "Hi"}]}]
CACHED = [{"text": "Be brief."}, {"cachePoint": {"type": "default"}}]


@pytest.fixture
def client(cloud):
    return bedrock_client(cloud.url)


@pytest.mark.parametrize("model", [CLAUDE, PROFILE])
def test_cached_tokens_have_their_own_prices(guarded, client, model):
    client.converse(modelId=model, messages=HELLO, system=CACHED)
    [call] = guarded.flushed("model")
    assert (call[names.INPUT_TOKENS], call[names.CACHE_READ_TOKENS], call[names.CACHE_WRITE_TOKENS]) == (1000, 600, 300)
    assert call[names.COST] == pytest.approx((100 * 3.3 + 600 * 0.33 + 300 * 4.125 + OUTPUT * 16.5) / 1e6)


@pytest.mark.parametrize(("model", "keeps"), [(HAIKU, True), (LLAMA, False)])
def test_cache_points_stay_only_within_a_family(guarded, cloud, client, model, keeps):
    guarded.grant(lease("switch_model", models={PROFILE: model}))
    client.converse(modelId=PROFILE, messages=HELLO, system=CACHED)
    assert (cloud.models, "cachePoint" in str(cloud.requests)) == ([model], keeps)


def test_an_invoked_body_is_not_sent_to_another_family(guarded, cloud):
    guarded.grant(lease("switch_model", models={CLAUDE: LLAMA}))
    Invoke(cloud.url).ask()
    assert cloud.models == [CLAUDE]
    assert guarded.flushed("model")[0].events("reknit.not_cured")


def test_an_arn_that_names_no_model_has_no_family():
    assert family_of(PROFILE) == family_of("anthropic.claude-v2") == "anthropic.claude"
    assert family_of("arn:aws:bedrock:us-east-1:1:application-inference-profile/abc123") is None


def test_a_family_with_no_counts_of_its_own_gets_bedrocks(guarded, client):
    body = json.dumps({"prompt": "Hi"})
    response = client.invoke_model(modelId=MISTRAL, body=io.BytesIO(body.encode()))
    assert json.loads(b"".join(response["body"].iter_chunks(7)))["outputs"][0]["text"] == "Done."
    list(client.invoke_model_with_response_stream(modelId=MISTRAL, body=body)["body"])
    calls = guarded.flushed("model")
    read = [(call[names.INPUT_TOKENS], call[names.OUTPUT_TOKENS], call[signs.ANSWER]) for call in calls]
    assert read == [(INPUT, OUTPUT, signs.OK)] * 2


def test_embeddings_are_counted_though_their_body_is_never_read(guarded, client):
    client.invoke_model(modelId="amazon.titan-embed-text-v2:0", body=json.dumps({"inputText": "Hi"}))
    [call] = guarded.flushed("model")
    assert (call[names.OPERATION], call[names.COST]) == ("embeddings", pytest.approx(INPUT * 0.02 / 1e6))


def test_a_stream_that_is_closed_is_settled(guarded, client):
    with reknit.run("ticket", budget=reknit.Budget(usd=1)):
        client.converse_stream(modelId=CLAUDE, messages=HELLO, inferenceConfig={"maxTokens": 500})["stream"].close()
    [call] = guarded.flushed("model")
    assert (call[names.BLAMELESS], call[names.ESTIMATED]) == ("cancelled", True)


def test_a_cap_over_the_models_own_is_taken_back(guarded, cloud):
    with reknit.run("ticket", budget=reknit.Budget(tokens=100_000)):
        assert Converse(cloud.url, streams=True).ask() == "Done."
    assert ["maxTokens" in request["inferenceConfig"] for request in cloud.requests] == [True, False]


def test_a_request_that_botocore_refuses_is_the_callers_fault(guarded, client):
    with pytest.raises(ParamValidationError):
        client.converse(modelId=CLAUDE, messages=HELLO, unheard_of=1)
    assert guarded.flushed("model")[0][names.BLAMELESS] == "bad_request"


def test_the_clients_retry_is_a_new_call_only_if_the_try_may_have_been_billed(guarded, cloud, monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *args: 0)
    client = bedrock_client(cloud.url, Config(retries={"mode": "standard", "total_max_attempts": 3}))
    cloud.failures = [503, 504, 504, 504]
    with pytest.raises(ClientError), reknit.run("ticket", budget=reknit.Budget(usd=1)):
        client.converse(modelId=CLAUDE, messages=HELLO, inferenceConfig={"maxTokens": 500})
    assert len(cloud.requests) == 3
    first, second = guarded.flushed("model")
    assert (first[CLIENT_RETRIES], first[names.ESTIMATED], second[names.ESTIMATED]) == (1, True, True)


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_own_client_for_bedrock_is_counted_at_bedrocks_prices(guarded, cloud, stream):
    keys = {"aws_access_key": "none", "aws_secret_key": "none", "aws_region": "us-east-1"}
    client = anthropic.AnthropicBedrock(base_url=cloud.url, **keys)
    with reknit.run("ticket", budget=reknit.Budget(usd=1)):
        list(client.messages.create(model=CLAUDE, max_tokens=200, messages=HELLO, stream=stream))
    [call] = guarded.flushed("model")
    assert (call[names.PROVIDER], call[names.COST]) == ("aws.bedrock", pytest.approx(Converse.usd))
    assert names.ESTIMATED not in call


def test_an_agents_call_is_refused_by_a_budget_and_else_has_an_unknown_cost(guarded, cloud, monkeypatch):
    sent = []
    monkeypatch.setattr(cloud, "answer", lambda path, *_: sent.append(path) or (200, "application/json", b"{}"))
    agents = boto3.client("bedrock-agent-runtime", endpoint_url=cloud.url, region_name="us-east-1")
    with pytest.raises(reknit.BudgetExceeded, match="InvokeAgent"), reknit.run("ticket", budget=reknit.Budget(usd=1)):
        agents.invoke_agent(agentId="A", agentAliasId="B", sessionId="s1", inputText="Hi")
    with reknit.run("ticket"):
        agents.retrieve_and_generate(input={"text": "Hi"})
    assert sent == ["/retrieveAndGenerate"]
    assert names.COST not in guarded.flushed("model")[-1]
