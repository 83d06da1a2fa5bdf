"""What every wire format must do. A new format adds its entry to SAMPLES, and to `test_signs_contract`."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest

from reknit.formats import FORMATS, Usage, WireRequest, format_for, mentions_overflow, read_any_usage
from reknit.formats.base import CONVERSATION
from reknit.formats.invoke import INVOKE, INVOKED_CHAT, INVOKED_MESSAGES, INVOKED_NOVA
from reknit.formats.trimming import trim
from testkit.aws_events import aws_chunk, aws_event

LONG = "word " * 400
USED = Usage(input=120, output=7, cache_read=100)
TOO_LONG = "prompt is too long: 2000 tokens > 1000 maximum"


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One format's way of writing the same call: to `first`, capped at 50 tokens, answered by `first-1` with USED."""

    request: Callable[..., WireRequest]  # from a history, and whether to stream
    user: Callable[[str], dict]
    tool_turn: Callable[[str, str], list]  # from a call's id and its result; any reasoning says "THOUGHT"
    picture: Callable[[str], dict]  # a message, from the encoded picture
    counts: dict
    response: Callable[[dict], dict]  # from the counts
    stream: Callable[[dict], list[bytes]]  # from the counts; the text is in the second part
    stream_error: bytes
    overflow: dict
    answered_by: str | None = "first-1"  # Bedrock's responses do not say


def event(**data):
    return b"event: any\r\ndata: " + json.dumps(data, ensure_ascii=False).encode() + b"\r\n\r\n"


def user(content):
    return {"role": "user", "content": content}


def posted(path, history_key, cap_key):
    def request(history, stream=False):
        return WireRequest(path, {"model": "first", history_key: history, cap_key: 50, "stream": stream})

    return request


def gemini_request(history, stream=False):
    method = "streamGenerateContent" if stream else "generateContent"
    return WireRequest(
        f"/v1beta/models/first:{method}", {"contents": history, "generationConfig": {"maxOutputTokens": 50}}
    )


def gemini_says(text, counts, **candidate):
    candidate["content"] = {"role": "model", "parts": [{"text": text}]}
    return {"modelVersion": "first-1", "candidates": [candidate], "usageMetadata": counts}


def converse_request(history, stream=False):
    path = "/model/first/converse-stream" if stream else "/model/first/converse"
    return WireRequest(path, {"messages": history, "inferenceConfig": {"maxTokens": 50}})


def converse_events(counts):
    return {
        "messageStart": {"role": "assistant"},
        "contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": LONG + "é"}},
        "messageStop": {"stopReason": "end_turn"},
        "metadata": {"usage": counts},
    }


def invoked(sample, events, **members):
    """A format's sample as InvokeModel carries it."""

    def request(history, stream=False):
        path = "/model/first/invoke-with-response-stream" if stream else "/model/first/invoke"
        return WireRequest(path, {"messages": history, **members})

    return replace(
        sample,
        request=request,
        stream=lambda counts: [aws_chunk(one) for one in events(counts)],
        stream_error=SAMPLES["converse"].stream_error,
        overflow={"message": TOO_LONG},
        answered_by=None,
    )


def events_of(sample):
    return lambda counts: [json.loads(one.partition(b"data:")[2]) for one in sample.stream(counts) if b"{" in one]


SAMPLES = {
    "chat": Sample(
        request=posted("/chat/completions", "messages", "max_completion_tokens"),
        user=user,
        tool_turn=lambda id, result: [
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "THOUGHT"}, {"type": "text", "text": "Looking."}],
                "tool_calls": [{"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}}],
            },
            {"role": "tool", "tool_call_id": id, "content": result},
        ],
        picture=lambda data: user([{"type": "image_url", "image_url": {"url": data}}]),
        counts={"prompt_tokens": 120, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 100}},
        response=lambda counts: {"model": "first-1", "choices": [{"message": {"content": LONG}}], "usage": counts},
        stream=lambda counts: [
            event(model="first-1", choices=[{"delta": {"role": "assistant"}}]),
            event(choices=[{"delta": {"content": LONG + "é"}}]),
            event(choices=[{"delta": {}, "finish_reason": "stop"}]),
            event(choices=[], usage=counts),
            b"data: [DONE]",
        ],
        stream_error=event(error={"message": "overloaded"}),
        overflow={"error": {"message": TOO_LONG, "code": "context_length_exceeded"}},
    ),
    "responses": Sample(
        request=posted("/responses", "input", "max_output_tokens"),
        user=user,
        tool_turn=lambda id, result: [
            {"type": "reasoning", "encrypted_content": "THOUGHT"},
            {"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": id, "output": result},
        ],
        picture=lambda data: user([{"type": "input_image", "image_url": data}]),
        counts={"input_tokens": 120, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 100}},
        response=lambda counts: {"model": "first-1", "output": [{"content": [{"text": LONG}]}], "usage": counts},
        stream=lambda counts: [
            event(type="response.created", response={"model": "first-1", "usage": None}),
            event(type="response.output_text.delta", delta=LONG + "é"),
            event(type="response.completed", response={"model": "first-1", "usage": counts}),
        ],
        stream_error=event(type="response.failed", response={"error": {"message": "overloaded"}}),
        overflow={"error": {"message": TOO_LONG}},
    ),
    "messages": Sample(
        request=posted("/v1/messages", "messages", "max_tokens"),
        user=user,
        tool_turn=lambda id, result: [
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "THOUGHT"}, {"type": "tool_use", "id": id, "name": "f"}],
            },
            user([{"type": "tool_result", "tool_use_id": id, "content": result}]),
        ],
        picture=lambda data: user([{"type": "image", "source": {"type": "base64", "data": data}}]),
        counts={"input_tokens": 20, "output_tokens": 7, "cache_read_input_tokens": 100},
        response=lambda counts: {"model": "first-1", "content": [{"type": "text", "text": LONG}], "usage": counts},
        stream=lambda counts: [
            event(type="message_start", message={"model": "first-1", "usage": {**counts, "output_tokens": 1}}),
            event(type="content_block_delta", delta={"type": "text_delta", "text": LONG + "é"}),
            event(type="message_delta", delta={}, usage={"input_tokens": None, "output_tokens": 7}),
        ],
        stream_error=event(type="error", error={"message": "overloaded"}),
        overflow={"type": "error", "error": {"type": "invalid_request_error", "message": TOO_LONG}},
    ),
    "gemini": Sample(
        request=gemini_request,
        user=lambda text: {"role": "user", "parts": [{"text": text}]},
        tool_turn=lambda id, result: [
            {
                "role": "model",
                "parts": [
                    {"text": "THOUGHT", "thought": True},
                    {"functionCall": {"id": id, "name": "f", "args": {}}, "thoughtSignature": "THOUGHT"},
                ],
            },
            {"role": "user", "parts": [{"functionResponse": {"id": id, "name": "f", "response": {"result": result}}}]},
        ],
        picture=lambda data: {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": data}}]},
        counts={
            "promptTokenCount": 110,
            "toolUsePromptTokenCount": 10,
            "cachedContentTokenCount": 100,
            "candidatesTokenCount": 3,
            "thoughtsTokenCount": 4,
        },
        response=lambda counts: gemini_says(LONG, counts, finishReason="STOP"),
        stream=lambda counts: [
            event(**gemini_says("", {"promptTokenCount": 110})),
            event(**gemini_says(LONG + "é", {"promptTokenCount": 110})),
            event(**gemini_says("", counts, finishReason="STOP")),
        ],
        stream_error=event(error={"code": 503, "message": "overloaded", "status": "UNAVAILABLE"}),
        overflow={
            "error": {"message": "The input token count (2000) exceeds the maximum number of tokens allowed (1000)."}
        },
    ),
    "converse": Sample(
        request=converse_request,
        user=lambda text: user([{"text": text}]),
        tool_turn=lambda id, result: [
            {
                "role": "assistant",
                "content": [
                    {"reasoningContent": {"reasoningText": {"text": "THOUGHT", "signature": id[1:]}}},
                    {"toolUse": {"toolUseId": id, "name": "f", "input": {}}},
                ],
            },
            user([{"toolResult": {"toolUseId": id, "content": [{"json": {"found": result}}]}}]),
        ],
        picture=lambda data: user([{"image": {"format": "png", "source": {"bytes": data}}}]),
        counts={"inputTokens": 20, "outputTokens": 7, "cacheReadInputTokens": 100},
        response=lambda counts: {"output": {"message": {"content": [{"text": LONG}]}}, "usage": counts},
        stream=lambda counts: [aws_event(*one) for one in converse_events(counts).items()],
        stream_error=aws_event("serviceUnavailableException", {"message": "overloaded"}, "exception"),
        overflow={"message": TOO_LONG},
        answered_by=None,
    ),
}
SAMPLES["invoke_messages"] = invoked(
    SAMPLES["messages"], events_of(SAMPLES["messages"]), anthropic_version="bedrock-2023-05-31", max_tokens=50
)
SAMPLES["invoke_chat"] = invoked(SAMPLES["chat"], events_of(SAMPLES["chat"]), max_tokens=50)
SAMPLES["invoke_nova"] = invoked(
    SAMPLES["converse"],
    lambda counts: [dict([one]) for one in converse_events(counts).items()],
    inferenceConfig={"maxTokens": 50},
)
DIALECTS = (INVOKED_MESSAGES, INVOKED_CHAT, INVOKED_NOVA)
CONVERSATIONS = [one for one in (*FORMATS.values(), *DIALECTS) if one.writes_text and one.operation == CONVERSATION]


@pytest.fixture(params=CONVERSATIONS, ids=lambda format: format.name)
def format(request):
    return request.param


@pytest.fixture
def sample(format):
    return SAMPLES[format.name]


@pytest.fixture
def conversation(sample):
    """Six questions, each with a tool call. No test may change it."""
    history = []
    for turn in range(6):
        history += [sample.user(f"question-{turn}"), *sample.tool_turn(f"<{turn}>", LONG)]
    request = sample.request(history)
    original = copy.deepcopy(request)
    yield request
    assert request == original


def test_it_alone_serves_its_path(format, conversation):
    for path in (conversation.path, f"/proxy{conversation.path}"):
        assert [one for one in FORMATS.values() if one.serves(path)] == [INVOKE if format in DIALECTS else format]
        assert format_for(path).dialect(conversation) is format
    assert not any(map(format.serves, ("/embeddings", "/threads/1/messages", f"{conversation.path}/count_tokens")))


def test_it_reads_a_request(format, sample, conversation):
    assert format.model(conversation) == "first"
    assert format.output_cap(conversation.body) == 50
    assert format.output_cap({}) is None
    assert not format.asks_for_stream(conversation)
    assert format.asks_for_stream(sample.request([], stream=True))
    assert format.hosted_tools(conversation.body) == []
    assert not format.held_by_provider(conversation.body)
    assert not format.answers_later(conversation.body)
    assert format.with_messages(conversation.body, format.messages(conversation.body)) == conversation.body


def test_it_weighs_text_by_its_length_but_not_a_picture(format, sample, conversation):
    assert 3000 < format.prompt_tokens(conversation.body) < 3400
    assert 100 < format.prompt_tokens(sample.request([sample.picture("A" * 900_000)]).body) < 2000


def test_a_body_that_it_does_not_understand_is_not_free(format):
    strangers = [other.request([other.user(LONG)]).body for other in SAMPLES.values()]
    strangers.append({"contents": [{"parts": [{"text": LONG}]}], "tools": []})
    strangers.append({"messages": [], "input": None, "prompt": LONG})
    assert all(format.prompt_tokens(body) >= 500 for body in strangers)
    unknown = {"unheard_of": LONG}
    assert trim(format, unknown, 100) is unknown


@pytest.mark.parametrize("limit", [300, 900, 2000])
def test_a_trim_fits_and_keeps_calls_with_their_results(format, conversation, limit):
    trimmed = trim(format, conversation.body, limit)
    kept = format.messages(trimmed)
    assert format.prompt_tokens(trimmed) <= limit
    assert format.speaker(kept[0]) == "user"
    assert format.speaker(kept[-1]) == "result"
    assert "question-5" in str(kept)
    assert {str(kept).count(f"<{turn}>") for turn in range(6)} == {0, 2}


def test_a_note_comes_last(format, conversation):
    *before, note = format.messages(format.with_note(conversation.body, "Stop repeating."))
    assert "Stop repeating." in str(note)
    assert "question-5" in str(before)


def test_a_switch_changes_the_model_and_drops_its_reasoning(format, conversation):
    switched = format.switch(conversation, "second")
    assert format.model(switched) == "second"
    assert format.serves(switched.path)
    assert "first" not in str(switched)
    assert "THOUGHT" not in str(switched)
    assert str(switched).count("<3>") == 2
    assert format.switch_obstacle(conversation.body, 100_000) is None
    assert "does not fit" in format.switch_obstacle(conversation.body, 1000)


def test_it_reads_a_response(format, sample):
    response = format.read_response(sample.response(sample.counts))
    assert (response.usage, response.model, response.error) == (USED, sample.answered_by, None)
    assert format.tokens_in(response.answer) >= 500
    assert read_any_usage(sample.counts) == USED


@pytest.mark.parametrize("absurd", [-1, 1e15, "7", None, True])
def test_a_count_that_is_absent_or_absurd_is_unknown(format, sample, absurd):
    assert format.read_response(sample.response(dict.fromkeys(sample.counts, absurd))).usage is None
    assert format.read_response(absurd).usage is None


@pytest.mark.parametrize("size", [1, 7, 100_000])
def test_a_stream_reads_the_same_however_it_is_split(format, sample, size):
    content = b"".join(sample.stream(sample.counts))
    reader = format.stream_reader()
    for start in range(0, len(content), size):
        reader.feed(content[start : start + size])
    assert reader.close() == USED
    assert (reader.model, reader.complete, reader.error) == (sample.answered_by, True, None)


def test_a_stream_that_is_cut_short_gives_only_an_estimate(format, sample):
    reader = format.stream_reader()
    reader.feed(b"".join(sample.stream(sample.counts)[:2]))
    usage = reader.close()
    assert not reader.complete
    assert reader.output_estimate >= 500
    assert usage is None or (usage.estimated and usage.output >= 500)


def test_it_finds_an_error_in_a_stream(format, sample):
    reader = format.stream_reader()
    reader.feed(sample.stream_error)
    reader.close()
    assert "overloaded" in format.error_message(reader.error)


def test_it_knows_an_overflow(format, sample):
    message = format.error_message(sample.overflow)
    assert format.is_overflow(400, message)
    assert mentions_overflow(message)
    assert format.share_that_fits(message) == pytest.approx(0.4)
    assert not format.is_overflow(500, message)
    assert not format.is_overflow(400, format.error_message("no such model"))


def test_a_budget_can_cap_it(format, conversation):
    capped = format.with_output_cap(conversation.body, format.cap_names(conversation)[0], 20)
    assert format.output_cap(capped) == 20


def test_a_stream_is_split_at_its_events(format, sample):
    first, second = sample.stream(sample.counts)[:2]
    reader = format.stream_reader()
    assert reader.event_end(bytearray(first[:-2]), 0) is None
    assert reader.event_end(bytearray(first + second), 0) == len(first)


COUNTED = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 120, "outputTokenCount": 0}}
# A path, a body and a response with 120 tokens, for each format that takes one input rather than a conversation.
SINGLE_INPUTS = [
    ("/embeddings", {"model": "first", "input": [LONG]}, {"usage": {"prompt_tokens": 120}}),
    ("/embeddings", {"model": "first", "input": [[7] * 500]}, {"usage": {"total_tokens": 120}}),
    (
        "/v1beta/models/first:batchEmbedContents",
        {"requests": [{"content": {"parts": [{"text": LONG}]}}]},
        {"usageMetadata": {"promptTokenCount": 120}},
    ),
    (
        "/v1/publishers/google/models/first-embedding:predict",
        {"instances": [{"content": LONG}]},
        {"predictions": [{"embeddings": {"statistics": {"token_count": 60}}}] * 2},
    ),
    ("/model/first-embed/invoke", {"inputText": LONG}, {"inputTextTokenCount": 120}),
    ("/model/first/invoke", {"texts": [LONG], "input_type": "search_query"}, COUNTED),
    ("/model/first/invoke", {"prompt": LONG}, COUNTED),
    ("/model/first/invoke", {"inputText": LONG}, {"inputTextTokenCount": 120, "results": [{"tokenCount": 0}]}),
]


@pytest.mark.parametrize(("path", "body", "response"), SINGLE_INPUTS)
def test_a_single_input_is_weighed_and_counted(path, body, response):
    request = WireRequest(path, body)
    format = format_for(path).dialect(request)
    assert format.model(request).startswith("first")
    assert 500 <= format.prompt_tokens(body) < 520
    assert format.read_response(response).usage == Usage(120, 0)
    assert format.read_response({}).usage is None
    if format.writes_text:
        assert format.prompt_tokens(trim(format, body, 200)) <= 200
    else:
        assert trim(format, body, 200) is body
        assert "vectors" in format.model_obstacle(request, "second")


def test_tools_that_are_changed_in_place_are_counted_afresh():
    chat = FORMATS["chat"]
    function = {"name": "find", "description": ""}
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"type": "function", "function": function}]}
    before = chat.prompt_tokens(body)
    assert chat.prompt_tokens(body) == before
    function["description"] = "word" * 100
    assert chat.prompt_tokens(body) == before + 100
    function["default"] = object()  # no longer JSON
    assert chat.prompt_tokens(body) == before + 101
