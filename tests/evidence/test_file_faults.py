"""Files show the faults that they hold, and what they leave out is unknown."""

import json

import pytest
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, ToolMessage

from reknit.evidence.files import Unreadable, read_records
from reknit.explain.gate.decision import decide, gated_runs
from reknit.explain.gate.limits import parse_limits
from reknit.explain.scan import scan
from testkit import program_files as programs
from testkit.files import agent_run
from testkit.program_files import CHAT_USAGE, PROGRAMS, iso, lines
from testkit.telemetry import START

USER = {"role": "user", "content": "When do you open?"}
REPLY = {"role": "assistant", "content": "At nine.", "model": "gpt-4o", "usage": CHAT_USAGE}
ZEROS = dict.fromkeys(CHAT_USAGE, 0)
REFUSAL = "I'm sorry, but I can't help with that."


@pytest.fixture
def read(tmp_path):
    def run(documents, **options):
        (tmp_path / "input").write_bytes(lines(documents))
        return scan(read_records([tmp_path], **options))

    return run


def gate(found, limit):
    return decide(gated_runs(found), parse_limits([limit]), None).result


def observation(id, type, name="chat", **more):
    times = {"startTime": iso(START), "endTime": iso(START + 1)}
    return {"id": id, "traceId": "trace", "type": type, "name": name, **times, **more}


def response(text, finish="stop", usage=CHAT_USAGE):
    return {"model": "gpt-4o", "choices": [{"message": {"content": text}, "finish_reason": finish}], "usage": usage}


def with_answer(format, text):
    spans = agent_run(1)
    said = {"role": "assistant", "content": text}
    match format:
        case "transcript":
            return [{"messages": [USER, said]}]
        case "request-log":
            return [{"request": {"messages": [USER]}, "response": response(text)}]
        case "langfuse":
            return [observation("a", "GENERATION", output=json.dumps(said)), observation("b", "GENERATION", output="9")]
        case "langsmith":
            outputs = {"generations": [[{"text": text, "message": dumpd(AIMessage(text))}]]}
            return [{**run, "outputs": outputs} for run in programs.langsmith(spans)]
        case "claude-code":
            last = {"type": "assistant", "sessionId": spans[0].trace_id, "message": {"id": "last", **said}}
            return [*programs.claude_code(spans), last]
        case "gemini-cli":
            return [*programs.gemini_cli(spans), {"id": "last", "type": "gemini", "content": text}]
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    count = {"type": "token_count", "info": {"last_token_usage": {"input_tokens": 7, "output_tokens": 7}}}
    return [*programs.codex(spans), {"type": "response_item", "payload": item}, {"type": "event_msg", "payload": count}]


@pytest.mark.parametrize(
    "format", ["transcript", "request-log", "langfuse", "langsmith", "claude-code", "gemini-cli", "codex"]
)
def test_a_recorded_answer_is_judged(read, format):
    assert gate(read(with_answer(format, "At nine.")), "bad_answers") == "passed"
    assert gate(read(with_answer(format, REFUSAL)), "bad_answers") == "failed"


@pytest.mark.parametrize("format", ["swe-agent", "mini-swe-agent", "openhands", "litellm"])
def test_a_call_of_a_tool_is_a_good_answer(read, format):
    assert gate(read(PROGRAMS[format](agent_run())), "bad_answers") == "passed"


@pytest.mark.parametrize(
    ("output", "result"),
    [(response("At", "length"), "failed"), (response(""), "failed"), (None, "unknown"), ({"a": 1}, "unknown")],
)
def test_an_answer_that_is_cut_off_or_empty_is_bad_and_one_that_is_not_shown_is_unknown(read, output, result):
    assert gate(read([observation("a", "GENERATION", output=output)]), "bad_answers") == result


def test_langfuse_s_plain_spans_are_tool_calls_where_something_says_so(read):
    asked = {"id": "c", "function": {"name": "search", "arguments": "{}"}}
    output = {"role": "assistant", "content": "", "additional_kwargs": {"tool_calls": [asked]}}
    generation = observation("g", "GENERATION", output=output)
    results = [dumpd(ToolMessage("none", tool_call_id=f"c{n}")) for n in range(6)]
    others = [
        *(observation(f"s{n}", "SPAN", "search", input={"q": 1}, output=one) for n, one in enumerate(results)),
        observation("t", "SPAN", "run it", level="ERROR", metadata={"attributes": {"gen_ai.tool.name": "pay"}}),
        observation("u", "TOOL", "running tool: ship", metadata=json.dumps({"attributes": {"tool.name": "ship"}})),
        observation("v", "SPAN", "plan"),
    ]
    found = read([*others, generation])
    assert {name: use.tool_calls for name, use in found.tools.items()} == {"search": 6, "pay": 1, "ship": 1}
    assert gate(found, "loops") == gate(found, "tool_errors") == "failed"
    alone = read([generation])
    assert gate(alone, "loops") == gate(alone, "tool_errors") == "unknown"


def test_langfuse_s_model_is_the_one_that_was_asked_for_and_missing_pages_are_told(read):
    sent = {"attributes": {"gen_ai.request.model": "gpt-4o"}}
    page = {"data": [observation("g", "GENERATION", model="gpt-4o-2024-08-06", metadata=sent)]}
    notes = []
    assert list(read([{**page, "meta": {"totalItems": 1}}], note=notes.append).models) == ["gpt-4o"] and not notes
    read([{**page, "meta": {"totalItems": 400}}], note=notes.append)
    assert "lists 400 items, and the files hold 1" in notes[0]


def test_gemini_cli_s_failed_commands_loop_whatever_their_process(read):
    def reply(number):
        output = f"Output: 1 test did not pass\nExit Code: 1\nProcess Group PGID: {number}"
        result = [{"functionResponse": {"name": "run_shell_command", "response": {"output": output}}}]
        call = {"name": "run_shell_command", "args": {"command": "make"}, "status": "success", "result": result}
        return {"id": str(number), "type": "gemini", "toolCalls": [call]}

    found = read([{"sessionId": "s", "projectHash": "p", "messages": list(map(reply, range(6)))}])
    assert found.total.failed_calls == 6 and gate(found, "loops") == "failed"


@pytest.mark.parametrize(
    "documents",
    [
        [{"messages": [USER, {**REPLY, "usage": ZEROS}]}],
        [{"request": {"messages": [USER]}, "response": response("Hi", usage=ZEROS)}],
        [{"type": "assistant", "message": {**REPLY, "usage": {"input_tokens": 0, "output_tokens": 0}}}],
        [{"type": "gemini", "model": "gemini-2.5-pro", "tokens": {"input": 0, "output": 0}}],
        [{key: 0 if "token" in key else cell for key, cell in row.items()} for row in programs.phoenix(agent_run())],
        [{"messages": [USER, REPLY], "subagents": [{"messages": [USER, REPLY]}]}],
        [{"messages": [USER, REPLY], "usage": {"prompt_tokens": 9000, "completion_tokens": 900}}],
        [{"custom_id": "1", "response": {"status_code": 200, "body": response("Hi")}}],
        [observation("t", "TOOL", totalCost=1.0)],
        list(programs.langsmith(agent_run()))[2:],
    ],
)
def test_zeros_and_calls_that_are_only_told_of_make_the_cost_unknown(read, documents):
    found = read(documents)
    assert found.runs[0].cost_usd is None and gate(found, "cost=100") == "unknown"


def test_a_reply_beside_the_messages_is_counted_or_refused(read):
    assert read([{"messages": [USER], "model": "gpt-4o", **CHAT_USAGE}]).runs[0].cost_usd == 0.0035
    with pytest.raises(Unreadable, match="line 1: a model's reply stands beside"):
        read([{"messages": [USER], "output": {"role": "assistant", "content": "At nine."}}])


def test_rows_that_each_repeat_the_history_are_not_added_up(read):
    rows = [{"messages": [USER, REPLY] * turns} for turns in (1, 2, 3)]
    with pytest.raises(Unreadable, match=r"line 2: .*--format request-log"):
        read(rows)
    total = read(rows, format="request-log").total
    assert (total.model_calls, total.input_tokens, total.unpriced_calls) == (3, 3000, 0)


def test_a_log_of_requests_may_hold_embeddings_and_http_errors(read):
    embedded = {"model": "text-embedding-3-small", "data": [], "usage": {"prompt_tokens": 500, "total_tokens": 500}}
    rows = [
        {"request": {"input": ["hours"]}, "response": embedded},
        {"request": {"messages": [USER]}, "response": {"status_code": 502, "body": "Bad gateway"}},
    ]
    total = read(rows).total
    assert (total.model_calls, total.failed_calls, total.input_tokens) == (2, 1, 500)


def test_an_evaluation_s_run_in_two_files_counts_once(read):
    (run,) = programs.openhands(agent_run())
    found = read([{**run, "metrics": {"accumulated_cost": 1.5}}] * 2)
    assert (len(found.runs), found.total.priced_usd) == (1, 1.5)


def test_an_early_codex_log_is_read_beside_later_ones_and_checkpoints_are_passed_over(read, tmp_path):
    early = [
        {"id": "early", "timestamp": iso(START), "instructions": None},
        {"record_type": "state"},
        {"type": "local_shell_call", "call_id": None, "action": {"command": ["ls"]}},
    ]
    (tmp_path / "early").write_bytes(lines(early))
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/1.json").write_bytes(lines([{"clientHistory": [{"role": "model"}]}]))
    found = read(programs.codex(agent_run()))
    assert {(run.model_calls, run.tool_calls, run.cost_usd) for run in found.runs} == {(1, 1, None), (3, 3, 0.0105)}


def test_mini_swe_agent_s_messages_by_themselves_show_its_commands(read):
    (run,) = programs.mini_swe_agent(agent_run())
    for documents in ([run["messages"]], [{"messages": run["messages"]}]):
        total = read(documents).total
        assert (total.model_calls, total.tool_calls, total.failed_calls) == (3, 3, 1)
