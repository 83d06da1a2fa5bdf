"""The same guard in every format, with the providers' own clients."""

import anthropic
import httpx2
import openai
import pytest
from aiohttp import web

from reknit.protocol import names, signs
from testkit.gateway.provider import ANSWER
from tests.gateway.agents import AGENTS, CHAT, hello, openai_client
from tests.guard.fakes import chunk, event, lease

every_agent = pytest.mark.parametrize("agent", AGENTS)
both_ways = pytest.mark.parametrize("stream", [False, True])
REFUSED = (openai.APIStatusError, anthropic.APIStatusError, httpx2.HTTPStatusError)


@every_agent
@both_ways
def test_a_conversation_is_one_run_with_its_tool_and_its_cost(start, agent, stream):
    gateway = start(budget={"usd": 1})
    assert agent(gateway, stream) == ANSWER
    (run,) = gateway.ended(names.RUN)
    (tool,) = gateway.ended(names.TOOL_CALL)
    first, second = gateway.ended(names.MODEL_CALL)
    assert {span.parent_id for span in (first, tool, second)} == {run.span_id}
    assert first.ended <= tool.started < tool.ended <= second.started
    assert (tool.attributes[names.TOOL], tool.attributes[signs.RESULT]) == ("search", signs.OK)
    assert run.attributes[names.RUN_INPUT_TOKENS] == 2000
    assert run.attributes[names.RUN_COST] > 0
    assert run.attributes[signs.RUN_SERVED] is True
    assert not gateway.guard.warnings


@every_agent
def test_an_error_in_a_result_is_a_failed_tool_call(gateway, agent):
    agent(gateway, False, "Error: the index is down")
    (tool,) = gateway.ended(names.TOOL_CALL)
    assert tool.error and tool.attributes[signs.RESULT] == signs.ERROR
    assert gateway.ended(names.RUN)[0].attributes[signs.RUN_SERVED] is False


@every_agent
def test_an_open_circuit_withdraws_the_tool_and_tells_the_model(gateway, agent):
    gateway.leases = [lease("break_circuit", target_kind="tool", target="search")]
    assert agent(gateway, False) == ANSWER
    (sent,) = gateway.provider.received
    assert not {"tools", "tool_choice"} & sent.body.keys()
    assert b"The tool search is unavailable" in sent.content
    assert gateway.ended(names.TOOL_CALL)[0].attributes[names.SHORT_CIRCUIT] == names.REFUSED
    assert gateway.ended(names.RUN)[0].attributes[names.ACTED] == "L1"


def test_other_tools_stay_and_a_holdout_keeps_them_all(gateway):
    gateway.leases = [lease("break_circuit", target_kind="tool", target="search", holdout=0.5)]
    tools = [{"type": "function", "function": {"name": name}} for name in ("search", "cache")]
    for _ in range(40):
        gateway.http.post(CHAT, json=hello(tools=tools, tool_choice=tools[0]))
    seen = {(len(one.body["tools"]), "tool_choice" in one.body) for one in gateway.provider.received}
    assert seen == {(1, False), (2, True)}
    assert len(gateway.guard.starts) == 40


@every_agent
def test_a_loop_is_nudged_and_then_stopped_with_no_retry(start, agent):
    gateway = start(stop_loops=True)
    gateway.provider.loops = True
    answered = gateway.provider.received

    async def go_on_looping(request):
        if b"nothing new" in answered[-1].content:
            nudges.append(len(answered))

    nudges = []
    gateway.provider.respond = go_on_looping
    with pytest.raises(REFUSED) as refused:
        agent(gateway, False)
    assert refused.value.response.status_code == 400
    assert "kept calling search" in refused.value.response.json()["error"]["message"]
    assert nudges[0] == 6
    assert gateway.proxy.metrics.refusals == {"loop": 1}
    assert gateway.ended(names.RUN)[0].attributes[names.RUN_STOPPED] == "loop"


@every_agent
@both_ways
def test_a_budget_stops_a_run_in_the_providers_own_shape(start, agent, stream):
    gateway = start(budget={"tokens": 4000})
    gateway.provider.loops = True
    with pytest.raises(REFUSED) as refused:
        agent(gateway, stream)
    assert refused.value.response.status_code == 402
    error = refused.value.response.json()
    shapes = {"messages": {"type", "message"}, "gemini": {"code", "message", "status"}}
    assert error["error"].keys() == shapes.get(agent.__name__, {"message", "type", "param", "code"})
    assert gateway.proxy.metrics.refusals == {"budget": 1}
    assert len(gateway.provider.received) <= 4


@every_agent
def test_a_switch_reaches_the_provider(gateway, agent):
    models = {"gpt-4o": "gpt-4.1", "claude-haiku-4-5": "claude-sonnet-4-5", "gemini-2.5-flash": "gemini-2.5-pro"}
    gateway.leases = [lease("switch_model", models=models)]
    assert agent(gateway, True) == ANSWER
    assert gateway.ended(names.MODEL_CALL)[0].attributes[names.RESPONSE_MODEL] in models.values()
    assert len(gateway.ended(names.RUN)) == 1


def test_an_overflow_is_trimmed_and_sent_again(start):
    gateway = start(trim_on_overflow=True)

    async def refuse_long(request):
        if request.content_length > 30_000:
            error = {"message": "This model's maximum context length is 8000 tokens. However, you sent 10000 tokens."}
            return web.json_response({"error": {**error, "code": "context_length_exceeded"}}, status=400)
        return None

    gateway.provider.respond = refuse_long
    turns = [{"role": role, "content": "word " * 200} for role in ("assistant", "user")] * 20
    assert gateway.http.post(CHAT, json=hello(*turns)).status_code == 200
    assert len(gateway.provider.received) == 2


def test_the_usage_that_a_budget_asks_for_is_hidden(start):
    gateway = start(budget={"usd": 1})
    reply = gateway.http.post(CHAT, json=hello(stream=True))
    assert gateway.provider.received[0].body["stream_options"] == {"include_usage": True}
    assert "usage" not in reply.text and reply.text.endswith("data: [DONE]\n\n")
    assert gateway.ended(names.MODEL_CALL)[0].attributes[names.OUTPUT_TOKENS] == 100


def test_a_stream_that_a_budget_cut_short_ends_in_an_error(start):
    gateway = start(budget={"tokens": 500})

    async def write_to_the_cap(request):
        cap = gateway.provider.received[-1].body["max_tokens"]
        last = {"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}]}
        usage = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": cap}}
        body = chunk("So") + event(last) + event(usage) + b"data: [DONE]\n\n"
        return web.Response(body=body, content_type="text/event-stream")

    gateway.provider.respond = write_to_the_cap
    with openai_client(gateway) as client, pytest.raises(openai.APIError, match="cut short"):
        list(client.chat.completions.create(**hello(stream=True)))


@pytest.mark.parametrize("kind", ["session_budget", "daily_budget"])
def test_a_session_or_a_day_has_a_budget_across_runs(start, kind):
    gateway = start(**{kind: {"tokens": 2200}})

    def ask(session):
        return gateway.http.post(CHAT, json=hello(max_tokens=100), headers={"Reknit-Session": session}).status_code

    assert [ask("ann"), ask("ann"), ask("ann")] == [200, 200, 402]
    assert ask("bob") == (200 if kind == "session_budget" else 402)
