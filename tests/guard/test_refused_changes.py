"""Requests that a provider refuses for what the guard changed, and refusals that are no fault of the caller's."""

import json

import anthropic
import httpx2
import openai
import pytest

import reknit
from reknit.formats import WireRequest
from reknit.formats.chat import CHAT
from reknit.formats.messages import MESSAGES
from reknit.formats.responses import RESPONSES
from reknit.protocol import names
from tests.guard.fakes import EVENTS, completion, event, lease, reply

HI = [{"role": "user", "content": "Hi"}]


def refusal(message, status=400, **more):
    return reply({"error": {"message": message, **more}}, status)


def binds_thinking(request):
    """Each thinking block is valid only after the messages that it was made after, their thinking apart."""

    def signature(messages):
        return str(hash(json.dumps([one["content"][-1] for one in messages])))

    messages = request["messages"]
    for place, message in enumerate(messages):
        first = message["content"][0]
        if (
            isinstance(first, dict)
            and first["type"] == "thinking"
            and first["signature"] != signature(messages[:place])
        ):
            return refusal(f"messages.{place}.content.0: The block is bound to a different conversation.")
    thinking = {"type": "thinking", "thinking": "", "signature": signature(messages)}
    return reply({"content": [thinking, {"type": "tool_use", "id": str(len(messages)), "name": "look", "input": {}}]})


@pytest.mark.parametrize(("cure", "refused"), [("trim", 0), ("trim that ends", 1), ("note", 1)])
def test_a_conversation_with_bound_thinking_outlasts_a_cure(guarded, provider, cure, refused):
    provider.respond = binds_thinking
    client = anthropic.Anthropic(base_url=provider.url, api_key="none")
    if cure != "note":
        guarded.grant(lease("trim_context", max_tokens=1500))
    history = list(HI)
    with reknit.run("answer") as run:
        for turn in range(8):
            if turn == 5 and cure != "trim":
                guarded.grant()
            run._state.note = "Stop repeating." if (cure, turn) == ("note", 3) else None
            answer = client.messages.create(model="claude-opus-5-5", max_tokens=9, messages=history)
            result = {"type": "tool_result", "tool_use_id": answer.content[1].id, "content": "word " * 500}
            history += [{"role": "assistant", "content": answer.content}, {"role": "user", "content": [result]}]
    assert len(provider.requests) == 8 + refused


def test_a_history_that_the_application_broke_is_left_to_it(guarded, provider):
    provider.respond = binds_thinking
    history = [*HI, {"role": "assistant", "content": [{"type": "thinking", "signature": "other"}]}, *HI]
    with pytest.raises(anthropic.BadRequestError):
        anthropic.Anthropic(base_url=provider.url, api_key="none").messages.create(
            model="m", max_tokens=9, messages=history
        )


@pytest.mark.parametrize(
    ("message", "share"),
    [
        (
            "maximum context length is 131072 tokens. However, you requested 1024 output tokens and your prompt "
            "contains at least 130049 input tokens, for a total of at least 131073 tokens.",
            130_048 / 133_000,
        ),
        (
            "maximum context length is 140000 tokens. However, you requested 193000 tokens (133000 in the messages, "
            "60000 in the completion).",
            80_000 / 133_000,
        ),
        (
            "'max_tokens' is too large: 1024. This model's maximum context length is 131072 tokens and your request "
            "has 133000 input tokens (1024 > 131072 - 133000).",
            130_048 / 133_000,
        ),
        ("Error 400 on shard 100: the context length is exceeded", 0.5 / 0.8),
    ],
)
def test_the_room_for_a_prompt_is_the_window_less_the_cap(message, share):
    assert CHAT.share_that_fits(message, 133_000) == pytest.approx(0.8 * share)


def test_a_switch_follows_azures_deployment(guarded):
    addresses = []
    transport = httpx2.MockTransport(
        lambda request: addresses.append(str(request.url)) or httpx2.Response(200, json=completion())
    )
    client = openai.AzureOpenAI(
        azure_endpoint="http://127.0.0.1",
        azure_deployment="big",
        api_key="none",
        api_version="1",
        http_client=httpx2.Client(transport=transport),
    )
    guarded.grant(lease("switch_model", models={"big": "small"}))
    for model in ("big", None, "other"):
        client.chat.completions.create(model=model, messages=HI)
    address = "http://127.0.0.1/openai/deployments/{}/chat/completions?api-version=1"
    assert addresses == [address.format(name) for name in ("small", "small", "big")]


def test_a_switch_leaves_out_what_the_new_model_refuses():
    def switched(format, model, **body):
        return format.switch(WireRequest("", body), model).body

    assert switched(CHAT, "gpt-5-mini", max_tokens=9, temperature=0) == {
        "model": "gpt-5-mini",
        "max_completion_tokens": 9,
    }
    items = [{"type": kind, "id": "1"} for kind in ("reasoning", "web_search_call", "custom_tool_call")]
    assert switched(RESPONSES, "b", input=items)["input"] == [{"type": "custom_tool_call"}]
    edits = {"edits": [{"type": "clear_thinking_20251015"}]}
    assert switched(MESSAGES, "b", fallbacks=[{"model": "c"}], context_management=edits) == {"model": "b"}
    assert "holds the conversation" in MESSAGES.switch_obstacle({"thread": {"type": "continue"}}, None)


@pytest.mark.parametrize("own_is_taken", [True, False])
def test_the_users_own_request_follows_a_refused_switch_and_counts_against_it(guarded, provider, ask, own_is_taken):
    guarded.grant(lease("switch_model", models={"gpt-4o": "other"}))
    provider.respond = lambda request: (
        reply(completion()) if own_is_taken and request["model"] == "gpt-4o" else refusal("no")
    )
    with reknit.run("answer"):
        if own_is_taken:
            ask(top_p=0.5)
        else:
            with pytest.raises(openai.BadRequestError):
                ask(top_p=0.5)
    assert provider.requests[1:] == [{"model": "gpt-4o", "messages": HI, "top_p": 0.5}]
    assert guarded.flushed("run")[0].attributes.get(names.REFUSED_LEASES) == ("L1" if own_is_taken else None)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("stream_options", "Unrecognized request argument supplied: stream_options"),
        ("max_tokens", "Unsupported parameter: 'max_tokens' is not supported with this model."),
        ("max_tokens", "max_tokens is too large: 66664. This model supports at most 16384 completion tokens."),
    ],
)
def test_what_a_budget_added_is_refused_only_once(guarded, provider, ask, setting, message):
    provider.respond = lambda request: refusal(message) if setting in request else (200, EVENTS, event(completion()))
    for _ in range(2):
        with reknit.run("answer", budget_usd=1):
            assert len(list(ask(stream=True))) == 1
    assert [setting in request for request in provider.requests] == [True, False, False]


@pytest.mark.parametrize(
    ("status", "message", "blameless"),
    [
        (400, "The model `x` has been decommissioned and is no longer supported.", None),
        (400, "Your credit balance is too low to access the Anthropic API.", None),
        (400, "You have reached your specified API usage limits.", None),
        (413, "Request too large for model `x` on tokens per minute (TPM): Limit 8000, Requested 32979", None),
        (400, "`temperature` is deprecated for this model.", "bad_request"),
        (413, "Request too large", "overflow"),
    ],
)
def test_an_outage_counts_whatever_its_status(guarded, provider, ask, status, message, blameless):
    provider.respond = lambda request: refusal(message, status)
    with pytest.raises(openai.APIStatusError):
        ask()
    assert guarded.flushed()[0].attributes.get(names.BLAMELESS) == blameless


def test_an_answer_that_fills_the_window_is_an_overflow(guarded, provider):
    provider.respond = lambda request: reply({"content": [], "stop_reason": "model_context_window_exceeded"})
    with reknit.run("answer"):
        anthropic.Anthropic(base_url=provider.url, api_key="none").messages.create(model="m", max_tokens=9, messages=HI)
    assert guarded.flushed("run")[0][names.RUN_OVERFLOWED] is True
