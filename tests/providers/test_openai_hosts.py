"""The openai client at Azure and at other providers, and its embeddings."""

import openai
import pytest
from langchain_openai import AzureChatOpenAI

import reknit
from reknit.formats.providers import provider_at
from reknit.guard.runs import current
from reknit.protocol import names
from tests.guard.fakes import lease
from tests.providers.fakes import INPUT, OUTPUT

SMALL = "text-embedding-3-small"


def azure(cloud):
    return {"azure_endpoint": cloud.url, "api_version": "2024-10-21", "api_key": "none"}


def test_a_deployment_with_no_model_is_named_priced_and_switched(guarded, cloud):
    chat = AzureChatOpenAI(azure_deployment="support-eu", **azure(cloud))
    chat.invoke("Hi")
    guarded.grant(lease("switch_model", models={"support-eu": "support-mini"}))
    chat.invoke("Hi")
    assert [path.split("/")[3] for path in cloud.paths] == ["support-eu", "support-mini"]
    call = guarded.flushed("model")[0]
    assert (call[names.PROVIDER], call[names.MODEL]) == ("azure.ai.openai", "support-eu")
    assert call[names.COST] == pytest.approx((INPUT * 2.5 + OUTPUT * 10) / 1e6)  # that of gpt-4o, which answered


@pytest.mark.parametrize(
    ("url", "provider"),
    [
        ("https://acme.openai.azure.com/openai/v1/", "azure.ai.openai"),
        ("https://europe-west4-aiplatform.googleapis.com/v1", "gcp.vertex_ai"),
        ("https://generativelanguage.googleapis.com/v1beta/openai/", "gcp.gemini"),
        ("https://bedrock-runtime.us-east-1.amazonaws.com/openai/v1", "aws.bedrock"),
        ("https://api.x.ai/v1", "x_ai"),
        ("https://api.x.ai.example.com/v1", None),
    ],
)
def test_an_address_names_its_provider(url, provider):
    assert provider_at(url) == provider


@pytest.mark.parametrize("at_azure", [False, True])
def test_embeddings_take_dollars_and_tokens_but_no_steps(guarded, cloud, at_azure):
    client = openai.OpenAI(base_url=cloud.url, api_key="none")
    if at_azure:
        client = openai.AzureOpenAI(azure_deployment="vectors", **azure(cloud))
    with pytest.raises(reknit.BudgetExceeded), reknit.run("index", budget=reknit.Budget(tokens=3 * INPUT, steps=2)):
        for _ in range(10):
            client.embeddings.create(model=SMALL, input="Hi")
    assert len(cloud.requests) == 3
    call = guarded.flushed("model")[0]
    assert (call.name, call[names.COST]) == (f"embeddings {SMALL}", pytest.approx(INPUT * 0.02 / 1e6))


def test_no_cure_changes_an_embedding(guarded, cloud):
    guarded.grant(lease("switch_model", models={SMALL: "other"}), lease("trim_context", id="L2", max_tokens=500))
    text = "word " * 2000
    with reknit.run("index", budget=reknit.Budget(usd=1, cheaper={SMALL: "other"})):
        current.get().run.note = "Stop repeating."
        openai.OpenAI(base_url=cloud.url, api_key="none").embeddings.create(model=SMALL, input=text)
        assert (current.get().run.note, current.get().run.largest_prompt) == ("Stop repeating.", None)
    assert cloud.requests == [{"model": SMALL, "input": text, "encoding_format": "base64"}]
