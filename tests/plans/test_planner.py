import asyncio
import json

import anthropic
import openai
import pytest

import reknit
from tests.guard.fakes import Provider, completion, reply

GOOD = {
    "goal": "Book a flight",
    "steps": [{"tool": "book_flight", "times": 2, "require": ["args.price <= 400"]}],
    "totals": [{"argument": "price", "at_most": 400}],
}
BAD = {**GOOD, "steps": [{"tool": "book_flight", "times": 1, "require": ["args.cost <= 400"]}]}


@pytest.fixture
def provider():
    server = Provider()
    yield server
    server.close()


def script(provider, *drafts):
    answers = [completion() for _ in drafts]
    for answer, draft in zip(answers, drafts, strict=True):
        answer["choices"][0]["message"]["content"] = json.dumps(draft)
    provider.respond = lambda request: reply(answers.pop(0))


def planned(provider, travel, *drafts, **options):
    script(provider, *drafts)
    client = openai.OpenAI(base_url=provider.url, api_key="none", max_retries=0)
    tools = [travel.search, travel.book]
    return reknit.Plan.write("Fly me out and back, $400 in all", client=client, model="gpt-4o", tools=tools, **options)


def test_a_models_plan_is_checked_corrected_once_and_enforced(spans, provider, travel):
    plan = planned(provider, travel, BAD, {**GOOD, "replans": 99}, replans=0)
    step = provider.requests[0]["response_format"]["json_schema"]["schema"]["properties"]["steps"]["items"]
    assert (step["properties"]["tool"]["enum"], plan.replans) == (["book_flight"], 0)
    assert "has no argument 'cost'" in provider.requests[1]["messages"][-1]["content"]
    with pytest.raises(reknit.PlanViolation, match="total of price"), reknit.run("book", plan=plan):
        travel.book(300)
        travel.book(300)


def test_an_async_client_plans_the_same_way_at_the_runs_expense(spans, provider, travel):
    async def main():
        client = openai.AsyncOpenAI(base_url=provider.url, api_key="none")
        async with client, reknit.run("plan") as run:
            plan = await reknit.Plan.write_async("Fly", client=client, model="gpt-4o", tools=[travel.book], replans=0)
        return plan.totals, plan.replans, run._state.model_calls

    script(provider, BAD, GOOD, BAD, BAD)
    assert asyncio.run(main()) == ({"price": 400}, 0, 2)
    with pytest.raises(ValueError, match="no usable plan"):
        asyncio.run(main())


def test_the_wrong_kind_of_client_is_named_before_any_call(provider, travel):
    address, task = {"base_url": provider.url, "api_key": "none"}, {"model": "gpt-4o", "tools": [travel.book]}
    with pytest.raises(TypeError, match="write_async"):
        reknit.Plan.write("Fly", client=openai.AsyncOpenAI(**address), **task)
    with pytest.raises(TypeError, match="not async"):
        asyncio.run(reknit.Plan.write_async("Fly", client=openai.OpenAI(**address), **task))
    assert provider.requests == []


def test_a_model_that_cannot_plan_gives_no_plan(spans, provider, travel):
    with pytest.raises(ValueError, match="no usable plan in 2 tries"):
        planned(provider, travel, BAD, ["not a plan"])


def test_no_plan_is_written_after_a_tool_has_answered(spans, provider, travel):
    with reknit.run("book"), pytest.raises(RuntimeError, match="before the run calls any tool"):
        travel.search()
        planned(provider, travel, GOOD)


def test_anthropics_structured_output(provider):
    content, usage = [{"type": "text", "text": json.dumps(GOOD)}], {"input_tokens": 1, "output_tokens": 1}
    provider.respond = lambda request: reply(
        {"type": "message", "role": "assistant", "content": content, "usage": usage}
    )
    tools = [{"name": "book_flight", "input_schema": {"properties": {"price": {"type": "number"}}}}]
    client = anthropic.Anthropic(base_url=provider.url, api_key="none")
    assert reknit.Plan.write("Fly", client=client, model="claude", tools=tools).totals == {"price": 400}
    client = anthropic.AsyncAnthropic(base_url=provider.url, api_key="none")
    assert asyncio.run(reknit.Plan.write_async("Fly", client=client, model="claude", tools=tools)).totals == {
        "price": 400
    }
    assert provider.requests[0]["output_config"]["format"]["type"] == "json_schema"
