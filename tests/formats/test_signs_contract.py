"""The signs that every wire format must give, whole and streamed. A new format adds its entry to WRITERS."""

import json

import pytest

from reknit.formats import FORMATS
from reknit.formats.answers import KEPT_CHARACTERS
from reknit.guard.signs import prompts
from reknit.guard.signs.stamping import SignStamper
from reknit.guard.telemetry.spans import LiveSpan
from reknit.protocol import signs
from testkit.aws_events import aws_event
from tests.formats.test_contract import CONVERSATIONS, LONG, SAMPLES, event

SCHEMA = {"type": "object", "required": ["city"]}


def pieces(text):
    size = max(3, len(text) // 50)
    return [text[start : start + size] for start in range(0, len(text), size)]


class Chat:
    finishes = {signs.STOP: "stop", signs.LENGTH: "length", signs.FILTERED: "content_filter"}
    tools = {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]}
    schema = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}}

    def with_system(self, body, text):
        return {**body, "messages": [{"role": "system", "content": text}, *body["messages"]]}

    def whole(self, text, calls, finish):
        made = [
            {"id": f"c{n}", "function": {"name": name, "arguments": given}} for n, (name, given) in enumerate(calls)
        ]
        message = {"content": text or None, "reasoning": "Hm.", "tool_calls": made or None}
        return {"choices": [{"message": message, "finish_reason": self.finishes[finish]}]}

    def stream(self, text, calls, finish):
        deltas = [{"reasoning": "Hm."}, *({"content": piece} for piece in pieces(text))]
        for n, (name, given) in enumerate(calls):
            deltas.append({"tool_calls": [{"index": n, "id": f"c{n}", "function": {"name": name}}]})
            deltas += [{"tool_calls": [{"index": n, "function": {"arguments": piece}}]} for piece in pieces(given)]
        yield from (event(choices=[{"index": 0, "delta": delta}]) for delta in deltas)
        yield event(choices=[{"index": 0, "delta": {}, "finish_reason": self.finishes[finish]}])


class Responses:
    reasons = {signs.LENGTH: "max_output_tokens", signs.FILTERED: "content_filter"}
    tools = {"tools": [{"type": "function", "name": "f", "parameters": SCHEMA}]}
    schema = {"text": {"format": {"type": "json_schema", "name": "s", "schema": SCHEMA}}}

    def with_system(self, body, text):
        return {**body, "instructions": text}

    def whole(self, text, calls, finish):
        output = [{"type": "reasoning"}, {"type": "message", "content": [{"type": "output_text", "text": text}]}]
        output += [{"type": "function_call", "name": name, "arguments": given} for name, given in calls]
        if finish == signs.STOP:
            return {"output": output, "status": "completed"}
        return {"output": output, "status": "incomplete", "incomplete_details": {"reason": self.reasons[finish]}}

    def stream(self, text, calls, finish):
        whole = self.whole(text, calls, finish)
        yield from (event(type="response.output_text.delta", delta=piece) for piece in pieces(text))
        yield from (event(type="response.output_item.done", item=item) for item in whole["output"])
        yield event(type=f"response.{whole['status']}", response={**whole, "output": []})


class Messages:
    finishes = {signs.STOP: "end_turn", signs.LENGTH: "max_tokens", signs.REFUSED: "refusal"}
    tools = {"tools": [{"name": "f", "input_schema": SCHEMA}]}
    schema = {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}

    def with_system(self, body, text):
        return {**body, "system": [{"type": "text", "text": text}]}

    def whole(self, text, calls, finish):
        blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": text}]
        for name, given in calls:
            blocks.append({"type": "tool_use", "name": name, "input": json.loads(given) if "}" in given else {}})
        return {"content": blocks, "stop_reason": self.finishes[finish]}

    def stream(self, text, calls, finish):
        yield event(type="content_block_start", index=0, content_block={"type": "text", "text": ""})
        yield from (event(type="content_block_delta", index=0, delta={"text": piece}) for piece in pieces(text))
        for n, (name, given) in enumerate(calls, 1):
            block = {"type": "tool_use", "name": name, "input": {}}
            yield event(type="content_block_start", index=n, content_block=block)
            yield from (event(type="content_block_delta", index=n, delta={"partial_json": p}) for p in pieces(given))
        yield event(type="message_delta", delta={"stop_reason": self.finishes[finish]})


class Gemini:
    finishes = {signs.STOP: "STOP", signs.LENGTH: "MAX_TOKENS", signs.FILTERED: "SAFETY"}
    tools = {"tools": [{"functionDeclarations": [{"name": "f", "parameters_json_schema": SCHEMA}]}]}
    schema = {"generationConfig": {"responseMimeType": "application/json", "responseJsonSchema": SCHEMA}}

    def with_system(self, body, text):
        return {**body, "systemInstruction": {"parts": [{"text": text}]}}

    def whole(self, text, calls, finish):
        parts = [{"text": "Hm.", "thought": True}, {"text": text}]
        parts += [{"functionCall": {"name": name, "args": json.loads(given)}} for name, given in calls if "}" in given]
        reason = self.finishes[finish] if len(parts) == 2 + len(calls) else "MALFORMED_FUNCTION_CALL"
        return {"candidates": [{"content": {"parts": parts}, "finishReason": reason}]}

    def stream(self, text, calls, finish):
        yield from (event(candidates=[{"content": {"parts": [{"text": piece}]}}]) for piece in pieces(text))
        yield event(**self.whole("", calls, finish))


class Converse:
    finishes = {signs.STOP: "end_turn", signs.LENGTH: "max_tokens", signs.FILTERED: "guardrail_intervened"}
    tools = {"toolConfig": {"tools": [{"toolSpec": {"name": "f", "inputSchema": {"json": SCHEMA}}}]}}
    schema = {"outputConfig": {"textFormat": {"structure": {"jsonSchema": {"schema": json.dumps(SCHEMA)}}}}}

    def with_system(self, body, text):
        return {**body, "system": [{"text": text}, {"cachePoint": {"type": "default"}}]}

    def whole(self, text, calls, finish):
        blocks = [{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": text}]
        for name, given in calls:
            blocks.append({"toolUse": {"name": name, "input": json.loads(given) if "}" in given else {}}})
        return {"output": {"message": {"content": blocks}}, "stopReason": self.finishes[finish]}

    def stream(self, text, calls, finish):
        yield from (aws_event("contentBlockDelta", {"delta": {"text": piece}}) for piece in pieces(text))
        for n, (name, given) in enumerate(calls, 1):
            yield aws_event("contentBlockStart", {"contentBlockIndex": n, "start": {"toolUse": {"name": name}}})
            for piece in pieces(given):
                yield aws_event("contentBlockDelta", {"contentBlockIndex": n, "delta": {"toolUse": {"input": piece}}})
        yield aws_event("messageStop", {"stopReason": self.finishes[finish]})


WRITERS = {"chat": Chat(), "responses": Responses(), "messages": Messages(), "gemini": Gemini(), "converse": Converse()}
OSLO = '{"city": "Oslo"}'
HUGE = json.dumps({"city": "O" * 3 * KEPT_CHARACTERS})


@pytest.fixture(params=[name for name, format in FORMATS.items() if format in CONVERSATIONS])
def format(request):
    return FORMATS[request.param]


def streamed(format, *answer):
    reader = format.stream_reader()
    for part in WRITERS[format.name].stream(*answer):
        reader.feed(part)
    reader.close()
    return reader.answer


def stamped(format, body, *answer):
    """The finish reason and the sign, which must be the same whole and streamed."""
    found = set()
    for read in (format.read_answer(WRITERS[format.name].whole(*answer)), streamed(format, *answer)):
        span = LiveSpan("chat", {})
        SignStamper().stamp_answer(span, read, format, body, is_label=False)
        found.add((span.attributes[signs.FINISH], span.attributes[signs.ANSWER]))
    [only] = found
    return only


def test_it_reads_a_text(format):
    assert stamped(format, {}, "Sorry for the wait!", [], signs.STOP) == (signs.STOP, signs.OK)
    assert stamped(format, {}, " \n", [], signs.STOP) == (signs.STOP, signs.EMPTY)
    assert stamped(format, {}, "I can't help with that.", [], signs.STOP) == (signs.STOP, signs.REFUSED)
    assert stamped(format, {}, "It was a", [], signs.LENGTH) == (signs.LENGTH, signs.CUT_OFF)
    withheld = signs.REFUSED if signs.REFUSED in getattr(WRITERS[format.name], "finishes", ()) else signs.FILTERED
    assert stamped(format, {}, "", [], withheld) == (withheld, withheld)


def test_it_checks_an_answer_against_its_schema(format):
    body = WRITERS[format.name].schema
    texts = {OSLO: signs.OK, HUGE: signs.OK} | dict.fromkeys(("Oslo", "{}", "[1]", HUGE[:-2]), signs.MALFORMED)
    for text, sign in texts.items():
        assert stamped(format, body, text, [], signs.STOP)[1] == sign


def test_it_checks_a_call_against_its_tool(format):
    body = WRITERS[format.name].tools | WRITERS[format.name].schema
    assert stamped(format, body, "", [("f", OSLO), ("f", HUGE)], signs.STOP) == (signs.TOOL_CALLS, signs.OK)
    for call in (("g", OSLO), ("f", "{}"), ("f", OSLO[:-1])):
        assert stamped(format, body, "", [("f", OSLO), call], signs.STOP)[1] == signs.MALFORMED


def test_it_keeps_only_the_start_of_a_long_stream(format):
    assert len(streamed(format, HUGE, [], signs.STOP).text.start) == KEPT_CHARACTERS


def test_a_response_that_it_does_not_understand_has_no_answer(format):
    assert [format.read_answer(response) for response in (None, "ok", {"unheard_of": []})] == [None] * 3


def test_it_tells_the_parts_of_a_prompt_apart(format):
    sample = SAMPLES[format.name]
    writer = WRITERS[format.name]
    body = sample.request([sample.user("q" * 400), *sample.tool_turn("1", LONG), *sample.tool_turn("2", LONG)]).body
    body = writer.with_system(body | writer.tools, "s" * 40)
    sizes = prompts.sizes(prompts.PromptParts(format, body))
    assert format.system_prompt(body) == "s" * 40
    assert sizes[signs.SYSTEM_TOKENS] == 10
    assert 1000 <= sizes[signs.RESULTS_TOKENS] < 1010  # some formats wrap a result in an object
    assert sizes[signs.RESULTS_BY_TOOL] == f"f={sizes[signs.RESULTS_TOKENS]}"
    assert 100 < sizes[signs.HISTORY_TOKENS] < 250
    assert 0 < sizes[signs.TOOLS_TOKENS] < 30
    assert list(format.settings(body).values()) == [50]


def test_it_names_no_tool_that_the_request_does_not_declare(format):
    sample = SAMPLES[format.name]
    body = sample.request([sample.user("q"), *sample.tool_turn("1", LONG)]).body
    sizes = prompts.sizes(prompts.PromptParts(format, body))
    assert sizes[signs.RESULTS_BY_TOOL] == f"other={sizes[signs.RESULTS_TOKENS]}"
