"""Each framework on the clients and formats that its driver does not use."""

import agents
import openai
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import AzureChatOpenAI, ChatOpenAI

import reknit
from reknit.protocol import names
from tests.frameworks.drivers import AgentsSdk, LangChain, PydanticAi
from tests.frameworks.scripted import INPUT, OUTPUT, call

CLAUDE = "claude-sonnet-4-5"


def langchain(make):
    return LangChain, lambda url, tools: create_agent(make(url), tools)


def pydantic(name):
    return PydanticAi, lambda url, tools: pydantic_ai.Agent(name, tools=tools)


def on_chat(url, tools):
    model = agents.OpenAIChatCompletionsModel("gpt-4o", openai.AsyncOpenAI())
    options = agents.ModelSettings(include_usage=True)
    return AgentsSdk(*tools).agent(model_settings=options).clone(model=model)


PAIRS = {
    "langchain-anthropic": langchain(lambda url: ChatAnthropic(model=CLAUDE, base_url=url)),
    "langchain-responses": langchain(lambda url: ChatOpenAI(model="gpt-4o", use_responses_api=True)),
    "langchain-azure": langchain(
        lambda url: AzureChatOpenAI(model="gpt-4o", azure_endpoint=url, api_version="2024-10-21", api_key="none")
    ),
    "agents-sdk-chat": (AgentsSdk, on_chat),
    "pydantic-ai-anthropic": pydantic(f"anthropic:{CLAUDE}"),
    "pydantic-ai-groq": pydantic("groq:llama-3.3-70b-versatile"),
}


def search(query: str) -> str:
    """Search the manual."""
    return "Nothing."


@pytest.mark.parametrize("way", ["sync", "stream"])
@pytest.mark.parametrize("pair", PAIRS)
def test_calls_are_counted_and_a_stop_arrives_as_itself(supervisor, model, monkeypatch, pair, way):
    monkeypatch.setenv("GROQ_BASE_URL", model.url)
    monkeypatch.setenv("GROQ_API_KEY", "none")
    reknit.init(service="support", budget=reknit.Budget(steps=4))
    model.decide = lambda request: [call("search", query="returns")]
    kind, make = PAIRS[pair]
    driver = kind()
    driver.agent = lambda: make(model.url, [search])
    with pytest.raises(reknit.BudgetExceeded):
        driver.run(way)
    (run,) = supervisor.flushed("run")
    assert (run[names.RUN_INPUT_TOKENS], run[names.RUN_OUTPUT_TOKENS]) == (2 * INPUT, 2 * OUTPUT)
    assert (run[names.RUN_TOOL_CALLS], run[names.RUN_COST] > 0) == (2, True)
    assert [span.failed or names.BLAMELESS in span for span in supervisor.spans("model")] == [False, False, True]
