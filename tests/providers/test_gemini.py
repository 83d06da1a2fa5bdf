"""What is particular to Gemini: functions that the client calls by itself, signatures, and embeddings."""

import asyncio
import gc

import mcp
import pytest

import reknit
from reknit.formats import Usage, WireRequest
from reknit.formats.gemini import GEMINI
from reknit.protocol import names, signs
from tests.guard.fakes import event, lease
from tests.providers.drivers import Gemini, gemini_client
from tests.providers.fakes import INPUT, OUTPUT


def by_models(client, config):
    return client.models.generate_content(model=Gemini.model, contents="Hi", config=config)


def by_streamed_chat(client, config):
    return list(client.chats.create(model=Gemini.model, config=config).send_message_stream("Hi"))


def by_async_chat(client, config):
    async def ask():
        async with client.aio as aio:
            await aio.chats.create(model=Gemini.model).send_message("Hi", config)

    asyncio.run(ask())


def by_async_stream(client, config):
    async def ask():
        async with client.aio as aio:
            async for _ in await aio.models.generate_content_stream(model=Gemini.model, contents="Hi", config=config):
                pass

    asyncio.run(ask())


every_loop = pytest.mark.parametrize("ask", [by_models, by_streamed_chat, by_async_chat, by_async_stream])


def search(query: str) -> str:
    """Search the manual."""
    return "Nothing."


@every_loop
def test_automatic_function_calling_is_one_run_under_one_budget(supervisor, cloud, ask):
    reknit.init(service="support", budget=reknit.Budget(steps=5))
    cloud.script(("search", {"query": str(n)}) for n in range(8))
    with pytest.raises(reknit.BudgetExceeded):
        ask(gemini_client(cloud.url), {"tools": [search]})
    assert len(cloud.requests) == 3
    [run] = supervisor.flushed("run")
    assert [call[names.RUN_ID] for call in supervisor.spans("tool") if not call.failed] == [run[names.RUN_ID]] * 2


@every_loop
def test_an_open_circuit_is_told_to_the_model(guarded, cloud, ask):
    guarded.grant(lease("break_circuit", target_kind="tool", target="search"))
    cloud.script([("search", {"query": "returns"})])
    ask(gemini_client(cloud.url), {"tools": [reknit.tool(search)]})
    assert "unavailable" in str(cloud.requests[1]["contents"][-1])
    assert len(guarded.flushed("tool")) == 1


def test_a_call_with_no_function_opens_no_run(guarded, cloud):
    by_models(gemini_client(cloud.url), {"tools": [search], "automatic_function_calling": {"disable": True}})
    assert guarded.flushed("run") == []


def test_a_switch_to_an_older_model_leaves_no_signature_and_no_level(guarded, cloud):
    guarded.grant(lease("switch_model", models={Gemini.model: "gemini-2.5-flash"}))
    Gemini(cloud.url).ask(["found"])
    assert cloud.models == ["gemini-2.5-flash"]
    assert "thought" not in str(cloud.requests).lower()


def test_a_cap_over_the_models_own_is_taken_back(guarded, cloud):
    with reknit.run("ticket", budget=reknit.Budget(tokens=100_000)):
        assert Gemini(cloud.url, streams=True).ask() == "Done."
    assert ["maxOutputTokens" in request["generationConfig"] for request in cloud.requests] == [True, False]


def test_a_budget_refuses_an_interaction_which_it_cannot_count(guarded, cloud):
    with pytest.raises(reknit.BudgetExceeded), reknit.run("ticket", budget=reknit.Budget(usd=1)):
        client = gemini_client(cloud.url)
        client.interactions.create(model=Gemini.model, input="Hi")
    assert cloud.requests == []


def test_a_dropped_stream_is_charged_an_estimate(guarded, cloud):
    with gemini_client(cloud.url) as client:
        next(client.models.generate_content_stream(model=Gemini.model, contents="Hi"))
    gc.collect()
    [call] = guarded.flushed("model")
    assert (call[names.INPUT_TOKENS], call[names.ESTIMATED], call[signs.ENDING]) == (INPUT, True, signs.ABANDONED)


@pytest.mark.parametrize("vertex", [False, True])
def test_embeddings_are_counted_and_priced(guarded, cloud, vertex):
    with gemini_client(cloud.url, vertex) as client:
        client.models.embed_content(model="gemini-embedding-001", contents="Hi")
    [call] = guarded.flushed("model")
    assert (call[names.OPERATION], call[names.INPUT_TOKENS]) == ("embeddings", INPUT)
    assert call[names.COST] == pytest.approx(INPUT * 0.15 / 1e6)


@pytest.mark.parametrize(("model", "searches"), [("gemini-2.5-flash", 1), ("gemini-3-flash-preview", 2)])
def test_searches_and_the_tier_are_read_as_billed(model, searches):
    counts = {"promptTokenCount": INPUT, "candidatesTokenCount": OUTPUT, "trafficType": "ON_DEMAND_FLEX"}
    candidate = {"groundingMetadata": {"webSearchQueries": ["a", "b"]}}
    response = [{"candidates": [candidate]}, {"modelVersion": model, "usageMetadata": counts}]  # without alt=sse
    assert GEMINI.read_response(response).usage == Usage(INPUT, OUTPUT, searches=searches, tier="flex")


def test_a_blocked_prompt_is_a_filtered_answer():
    assert GEMINI.read_answer({"promptFeedback": {"blockReason": "SAFETY"}}).finish == signs.FILTERED


def test_cached_content_stays_with_its_model():
    assert "holds" in GEMINI.switch_obstacle({"cached_content": "cachedContents/1"}, None)


def test_a_switch_from_a_tuned_endpoint_goes_to_googles_own_model():
    request = WireRequest("/v1/projects/p/locations/l/endpoints/12:generateContent", {})
    assert GEMINI.switch(request, "g").path == "/v1/projects/p/locations/l/publishers/google/models/g:generateContent"


def test_a_streams_last_counts_replace_all_the_earlier_ones():
    reader = GEMINI.stream_reader()
    reader.feed(event({"usageMetadata": {"promptTokenCount": 9, "candidatesTokenCount": 21}}))
    counts = {"promptTokenCount": 80, "thoughtsTokenCount": 70}
    reader.feed(event({"candidates": [{"finishReason": "STOP"}], "usageMetadata": counts}))
    assert reader.close() == Usage(80, 70)


def test_a_budget_refuses_a_batch_and_deep_research(guarded, cloud):
    client = gemini_client(cloud.url)
    with pytest.raises(reknit.BudgetExceeded), reknit.run("ticket", budget=reknit.Budget(usd=1)):
        client.batches.create(model=Gemini.model, src=[{"contents": [{"parts": [{"text": "Hi"}]}]}])
    with pytest.raises(reknit.BudgetExceeded), reknit.run("ticket", budget=reknit.Budget(usd=1)):
        client.interactions.create(agent="deep-research-pro-preview-12-2025", input="Hi", background=True)
    assert not cloud.requests


def test_a_plan_holds_for_the_tools_of_an_mcp_session(guarded, cloud):
    calls = []

    class Session(mcp.ClientSession):
        def __init__(self):
            pass

        async def list_tools(self):
            return mcp.types.ListToolsResult(tools=[mcp.Tool(name="refund", inputSchema={"type": "object"})])

        async def call_tool(self, name, arguments):
            calls.append(arguments)
            return mcp.types.CallToolResult(content=[])

    async def ask():
        async with gemini_client(cloud.url).aio as aio:
            await aio.models.generate_content(model=Gemini.model, contents="Hi", config={"tools": [Session()]})

    cloud.script(("refund", {"amount": amount}) for amount in (10, 900))
    plan = reknit.Plan("Refund", [reknit.Step("refund", times=None, require="args.amount < 50")])
    with pytest.raises(reknit.PlanViolation), reknit.run("ticket", plan=plan):
        asyncio.run(ask())
    assert calls == [{"amount": 10}]
