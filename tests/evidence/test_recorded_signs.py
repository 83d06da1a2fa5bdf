"""Signs in other instrumentors' spans."""

import json
from itertools import permutations

import pytest

from reknit.evidence.dialects import translate
from reknit.evidence.totals import fold
from reknit.protocol import names, signs
from testkit.telemetry import START, genai_call, span

REFUSAL = "I'm sorry, but I can't help with that."
REASONS = "gen_ai.response.finish_reasons"


def messages(*parts, finish="stop"):
    return {"gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": parts, "finish_reason": finish}])}


def tool_call(result, **fields):
    return span("search", {names.OPERATION: "execute_tool", "gen_ai.tool.call.result": result}, **fields)


@pytest.mark.parametrize(
    ("recorded", "finish", "sign"),
    [
        ({}, None, None),
        ({REASONS: ["stop"]}, signs.STOP, None),
        ({REASONS: '["MAX_TOKENS"]'}, signs.LENGTH, signs.CUT_OFF),
        ({REASONS: ["length"], "gen_ai.request.max_tokens": 1}, signs.LENGTH, None),
        ({"ai.response.finishReason": "content-filter"}, signs.FILTERED, signs.FILTERED),
        ({"ai.response.finishReason": "tool-calls", "ai.response.text": ""}, signs.TOOL_CALLS, signs.OK),
        ({"gen_ai.completion.0.finish_reason": "stop", "gen_ai.completion.0.content": ""}, signs.STOP, signs.EMPTY),
        ({"llm.output_messages.0.message.content": REFUSAL}, None, signs.REFUSED),
        ({"llm.output_messages.0.message.content": "__REDACTED__"}, None, None),
        (messages({"type": "text", "content": REFUSAL}), signs.STOP, signs.REFUSED),
        (messages({"type": "tool_call", "name": "search"}), signs.STOP, signs.OK),
        (messages({"type": "text"}), signs.STOP, None),
        (messages({"type": "reasoning", "content": "Hm."}), signs.STOP, signs.EMPTY),
        ({REASONS: 7, "gen_ai.output.messages": "[{"}, None, None),
    ],
)
def test_an_answer_has_only_the_signs_that_were_recorded(recorded, finish, sign):
    found = translate(genai_call(more=recorded)).attributes
    assert (found.get(signs.FINISH), found.get(signs.ANSWER)) == (finish, sign)


@pytest.mark.parametrize(
    ("result", "sign"),
    [
        ('{"error": "quota"}', signs.ERROR),
        (json.dumps({"output": {"kwargs": {"content": "Error: down", "tool_call_id": "1"}}}), signs.ERROR),
        ("[]", signs.EMPTY),
        ("null", signs.OK),
        ("[REDACTED]", None),
    ],
)
def test_a_result_is_read_by_the_guards_rule(result, sign):
    found = translate(tool_call(result))
    assert (found.attributes.get(signs.RESULT), found.error) == (sign, sign == signs.ERROR)


@pytest.mark.parametrize(
    ("later", "why"),
    [
        (lambda **at: tool_call('["a"]', **at), signs.BAD_ANSWER),
        (lambda **at: genai_call(more={REASONS: ["stop"]}, **at), signs.ERROR_RESULT),
    ],
)
def test_a_traces_outcome_is_the_same_in_any_order(later, why):
    root = span("agent", {names.OPERATION: "invoke_agent"}, duration=9)
    calls = [
        tool_call("Error: down", parent=root, start=START + 1),
        genai_call(root, more={REASONS: ["length"]}, start=START + 3),
        later(parent=root, start=START + 5),
    ]
    for order in permutations(map(translate, [root, *calls])):
        totals = {}
        stored = {}
        for one in order:
            changed = fold(totals, [one], list(stored.values()))
            stored |= {each.span_id: each for each in (one, *changed)}
        run = stored[root.span_id].attributes
        assert (run[signs.RUN_SERVED], run[signs.RUN_UNSERVED]) == (False, why)
        assert (signs.RUN_ANSWER in run) == (why == signs.BAD_ANSWER)
