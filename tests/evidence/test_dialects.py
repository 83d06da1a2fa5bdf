import gzip
import json
from dataclasses import replace

import pytest

from reknit.evidence.dialects import translate
from reknit.evidence.otlp import decoding
from reknit.evidence.totals import assemble
from reknit.measures.modes import BUILT_IN
from reknit.measures.predicates import checker
from reknit.protocol import names
from reknit.protocol.records import Event
from testkit.telemetry import START, genai_call, guarded_run, span

ASKED, ANSWERED = "gpt-4o", "gpt-4o-2024-08-06"
ONE_CALL = {
    "genai": {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": ASKED,
        "gen_ai.response.model": ANSWERED,
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.usage.output_tokens": 100,
        "gen_ai.usage.cache_read.input_tokens": 400,
        "gen_ai.conversation.id": "s1",
    },
    "genai, old, with numbers as text": {
        "gen_ai.system": "openai",
        "gen_ai.request.model": ASKED,
        "gen_ai.response.model": ANSWERED,
        "gen_ai.usage.prompt_tokens": "1000",
        "gen_ai.usage.completion_tokens": "100",
        "gen_ai.usage.cache_read_input_tokens": "400",
        "session.id": "s1",
    },
    "openinference": {
        "openinference.span.kind": "LLM",
        "llm.system": "openai",
        "llm.model_name": ANSWERED,
        "llm.invocation_parameters": json.dumps({"model": ASKED}),
        "llm.token_count.prompt": 1000,
        "llm.token_count.completion": 100,
        "llm.token_count.total": 1100,
        "llm.token_count.prompt_details.cache_read": 400,
        "session.id": "s1",
    },
    "openllmetry": {
        "llm.request.type": "chat",
        "gen_ai.system": "OpenAI",
        "gen_ai.request.model": ASKED,
        "gen_ai.response.model": ANSWERED,
        "gen_ai.usage.prompt_tokens": 1000,
        "gen_ai.usage.completion_tokens": 100,
        "gen_ai.usage.cache_read_input_tokens": 400,
        "llm.usage.total_tokens": 1100,
        "traceloop.association.properties.session_id": "s1",
    },
    "vercel": {
        "ai.operationId": "ai.streamText.doStream",
        "ai.model.provider": "openai.chat",
        "ai.model.id": ASKED,
        "ai.response.model": ANSWERED,
        "ai.usage.inputTokens": 1000,
        "ai.usage.outputTokens": 100,
        "ai.usage.cachedInputTokens": 400,
        "ai.telemetry.metadata.sessionId": "s1",
    },
}
ONE_TOOL = [
    {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search"},
    {"mcp.method.name": "tools/call"},
    {"openinference.span.kind": "TOOL", "tool.name": "search"},
    {"traceloop.span.kind": "tool", "traceloop.entity.name": "search"},
    {"ai.operationId": "ai.toolCall", "ai.toolCall.name": "search"},
]


def is_bad(one):
    return any(checker(measure.event)(one) and checker(measure.bad)(one) for measure in BUILT_IN)


def tokens(more, **usage):
    found = translate(genai_call(more=more, **usage)).attributes
    return found[names.INPUT_TOKENS], found[names.OUTPUT_TOKENS], found.get(names.COST)


@pytest.mark.parametrize("dialect", ONE_CALL)
def test_one_model_call_is_the_same_record_in_every_dialect(dialect):
    found = translate(span("call", ONE_CALL[dialect])).attributes
    expected = {
        names.KIND: names.MODEL_CALL,
        names.PROVIDER: "openai",
        names.MODEL: ASKED,
        names.RESPONSE_MODEL: ANSWERED,
        names.INPUT_TOKENS: 1000,
        names.OUTPUT_TOKENS: 100,
        names.CACHE_READ_TOKENS: 400,
        names.SESSION: "s1",
        names.COST: pytest.approx((600 * 2.5 + 400 * 1.25 + 100 * 10) / 1e6),
    }
    assert {key: found.get(key) for key in expected} == expected


@pytest.mark.parametrize("attributes", ONE_TOOL)
def test_one_tool_call_is_the_same_record_in_every_dialect(attributes):
    found = translate(span("tools/call search", attributes))
    assert (found.kind, found.attributes[names.TOOL], found.error) == (names.TOOL_CALL, "search", False)


def test_the_guards_spans_and_ordinary_ones_are_left_alone():
    for one in (*guarded_run(), span("GET /", {"http.route": "/"}), translate(genai_call())):
        assert translate(one) is one


def test_cached_tokens_are_inside_the_input_however_they_were_reported():
    cache = {names.CACHE_READ_TOKENS: 128_955, names.CACHE_WRITE_TOKENS: 1253}
    assert tokens(cache, sent=130_213) == tokens(cache, sent=5)
    assert tokens(cache, sent=5)[0] == 130_213
    small = {names.CACHE_READ_TOKENS: 200}
    assert tokens(small | {"llm.usage.total_tokens": 1100})[0] == 1000
    assert tokens(small | {"llm.usage.total_tokens": 1300})[0] == 1200


def test_reasoning_is_priced_once_inside_the_output_or_beside_it():
    reasoning = {"gen_ai.usage.reasoning_tokens": 60, "gen_ai.usage.total_tokens": 1160}
    assert tokens(reasoning, received=160) == tokens(reasoning, received=100) == tokens({}, received=160)
    assert tokens({"gen_ai.usage.reasoning_tokens": 150}, received=10) == tokens({}, received=160)


def test_a_cost_is_the_emitters_or_the_listed_one_or_unknown():
    unlisted = {names.REQUEST_MODEL: "our-own-model"}
    assert tokens(unlisted)[2] is None
    assert tokens(unlisted | {"llm.cost.total": "0.5"})[2] == 0.5
    assert names.COST not in translate(genai_call(sent=None, received=None)).attributes


@pytest.mark.parametrize(
    "fields",
    [
        {"message": "GraphInterrupt((Interrupt(value='Approve?', id='1'),))Traceback"},
        {"message": "(Interrupt(value='Approve?', id='1'),)"},
        {"events": (Event("exception", START, {"exception.type": "langgraph.errors.GraphInterrupt"}),)},
    ],
)
def test_a_graphs_interrupt_is_no_failure(fields):
    root = span("graph", {"openinference.span.kind": "CHAIN"}, error=True, **fields)
    tool = span("ask", ONE_TOOL[2], parent=root, error=True, **fields)
    ((run, spans),) = assemble(map(translate, [root, tool]))
    assert run.status == "ok"
    assert not any(map(is_bad, spans))
    assert is_bad(translate(replace(tool, message="ValueError: not a GraphInterrupt", events=())))


@pytest.mark.parametrize(
    ("more", "failed"),
    [
        ({"error.type": "tool_error"}, True),
        ({"output.value": '{"content": [], "isError": true}'}, True),
        ({"traceloop.entity.output": "{'isError': True}"}, True),
        ({"gen_ai.tool.call.result": {"isError": True}}, True),
        ({"output.value": '{"content": [{"text": "Found."}], "isError": false}'}, False),
        ({"output.value": json.dumps({"content": [{"text": '{"isError": true}'}]})}, False),
    ],
)
def test_a_tools_error_result_is_a_failure_under_an_unset_status(more, failed):
    assert is_bad(translate(span("search", ONE_TOOL[0] | more))) == failed


@pytest.mark.parametrize(
    ("kind", "message", "blameless"),
    [
        ("BadRequestError", "This model's maximum context length is 8192 tokens", "overflow"),
        ("BadRequestError", "unknown parameter", "bad_request"),
        ("RateLimitError", "Request too large for gpt-4o on tokens per min", None),
        ("APITimeoutError", "timed out", None),
    ],
)
def test_a_model_is_blamed_only_for_its_own_failures(kind, message, blameless):
    found = translate(genai_call(more={names.ERROR_TYPE: kind}, error=True, message=message))
    assert found.attributes.get(names.BLAMELESS) == blameless


def test_traces_that_real_frameworks_exported_give_their_span_counts_and_usage(shared):
    with gzip.open(shared / "data/otel_traces/otlp_json_batches.jsonl.gz") as lines:
        traces = [json.loads(line) for line in lines]
    assert traces
    for trace in traces:
        spans = [
            one for part in trace["record"] for one in decoding.decode_traces(json.dumps(part).encode(), "json").records
        ]
        ((run, _),) = assemble(map(translate, spans))
        # The LangChain agent ran under two instrumentors, and OpenAI's saw each call once.
        calls = [one.attributes for one in spans if one.name == "ChatCompletion"]
        assert (run.spans, run.model_calls) == (trace["labels"]["span_count"], len(calls))
        assert run.input_tokens == sum(call.get("llm.token_count.prompt", 0) for call in calls)
        assert run.cost_usd > 0 if run.input_tokens else run.cost_usd is None


@pytest.mark.parametrize("more", [{}, {names.REQUEST_MODEL: "gpt-4o"}])
def test_building_an_agent_is_neither_a_step_nor_a_call(more):
    built = span("create_agent clerk", {names.OPERATION: "create_agent", names.AGENT: "clerk", **more})
    assert translate(built).kind is None


def test_a_guards_span_counts_when_it_comes_by_the_applications_exporter():
    usage = {"reknit.usage.input_tokens": 1000, "reknit.usage.output_tokens": 100, "reknit.usage.cost_usd": 0.5}
    found = translate(span("chat", {names.KIND: names.MODEL_CALL, names.ESTIMATED: True, **usage})).attributes
    assert [found[key] for key in (names.INPUT_TOKENS, names.OUTPUT_TOKENS, names.COST)] == [1000, 100, 0.5]
    assert found[names.ESTIMATED]
