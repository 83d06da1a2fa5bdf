"""Each kind of file gives its right totals, an unknown, or a refusal that names the place."""

import json
import tracemalloc

import pytest
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, messages_to_dict
from typer.testing import CliRunner

from reknit.cli import app
from reknit.evidence.files import Unreadable, framing, read_records
from reknit.explain.scan import scan
from testkit.files import agent_run, console
from testkit.program_files import CHAT_USAGE, PROGRAMS, TABLES, claude_code, codex, iso, lines, table
from testkit.telemetry import START

SONNET = "claude-sonnet-4-5"


@pytest.fixture
def read(tmp_path):
    """Scan one named file, or a folder of several."""

    def run(content=None, *, files=None, **options):
        for name, one in (files or {"input": content}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(one if isinstance(one, bytes) else lines(one))
        return scan(read_records([tmp_path if files else tmp_path / "input"], **options))

    return run


def totals(found):
    total = found.total
    cost = None if total.unpriced_calls else round(total.priced_usd, 6)
    return total.model_calls, total.tool_calls, total.input_tokens, total.output_tokens, cost


def findings(run):
    return [(one.failure, one.step) for one in run.findings]


@pytest.mark.parametrize(
    ("format", "written"),
    [
        *((name, lines) for name in PROGRAMS),
        *((name, lambda rows: json.dumps(rows, indent=1).encode()) for name in PROGRAMS),
        *((name, lambda rows: json.dumps({"data": rows, "meta": {"page": 1}}).encode()) for name in TABLES),
        *((name, table) for name in TABLES),
        *((name, lambda rows: table([{key.upper(): row[key] for key in row} for row in rows])) for name in TABLES),
        *((name, lambda rows: b"\xef\xbb\xbfExport\n\n" + table(rows).replace(b"\n", b"\r\n\r\n")) for name in TABLES),
    ],
)
def test_every_program_s_file_gives_the_same_runs(read, format, written):
    content = written([*PROGRAMS[format](agent_run()), *PROGRAMS[format](agent_run(15, looping=True))])
    found = read(content)
    fine, stuck = found.runs
    assert totals(found) == (18, 18, 18_000, 1800, 0.063) == totals(read(content, format=format))
    assert (fine.status, findings(fine)) == ("ok", [("tool_errors", 2)])
    assert findings(stuck)[0] == ("runaway_loop", 5)


def test_a_named_format_reads_no_other_and_an_unknown_name_lists_them(read):
    with pytest.raises(Unreadable, match="line 2: expected the format codex"):
        read(claude_code(agent_run()), format="codex")
    with pytest.raises(Unreadable, match=r"no format called 'claude'.*claude-code, codex"):
        read(b"", format="claude")


def test_a_resumed_session_repeats_no_call(read):
    spans = agent_run(5)
    files = {"a.jsonl": claude_code(spans[:6]), "b.jsonl": claude_code(spans, "resumed"), "c": claude_code(spans)}
    found = read(files=files)
    assert totals(found) == (5, 5, 5000, 500, 0.0175) and [run.model_calls for run in found.runs] == [3, 2]


@pytest.mark.parametrize("parent_s_name", ["a", "z"])
def test_a_fork_repeats_no_call_but_a_stranger_with_the_same_counts_is_counted(read, parent_s_name):
    spans = agent_run(5)
    fork = [line for line in codex(spans, id="fork", forked_from_id="parent") if line["type"] != "token_usage_record"]
    files = {parent_s_name: codex(spans[:6], id="parent"), "fork": fork, "stranger": codex(agent_run(2))}
    assert totals(read(files=files)) == (7, 7, 7000, 700, 0.0245)


def test_a_codex_turn_without_counts_is_unknown(read):
    uncounted = [line for line in codex(agent_run()) if "token" not in json.dumps(line)]
    found = read(uncounted)
    assert totals(found) == (3, 3, 0, 0, None) and found.total.uncounted_calls == 3


def test_a_subagent_is_a_run_and_without_its_log_the_cost_is_unknown(read):
    main = list(claude_code(agent_run(1), "s"))
    main[-1]["toolUseResult"] = {"agentId": "a1", "usage": {"input_tokens": 7, "output_tokens": 7}}
    notes = []
    assert totals(read(main, note=notes.append)) == (1, 1, 1000, 100, None) and "1 subagent" in notes[0]
    inner = [{**line, "isSidechain": True, "agentId": "a1"} for line in claude_code(agent_run(2), "s")]
    main.append({"type": "progress", "sessionId": "s", "uuid": "p", "data": {"agentId": "a1", "message": inner[1]}})
    found = read(files={"input": main, "s/subagents/agent-a1.jsonl": inner})
    assert totals(found) == (3, 3, 3000, 300, 0.0105) and len(found.runs) == 2


def test_a_folder_s_other_files_are_passed_over_unless_they_hold_calls(read):
    files = {"log": lines(claude_code(agent_run())), "notes.txt": b"# Notes\n{", "settings.json": b'{"theme": "dark"}'}
    files |= {"empty": b"", "picture.png": b"\x89PNG\r\n\x1a\n\0\0", "tool-results/1.txt": console(agent_run())}
    notes = []
    assert totals(read(files=files, note=notes.append))[0] == 3 and "Passed over 5 paths" in notes[0]
    with pytest.raises(Unreadable, match=r"other\.json, line 1: expected a format"):
        read(files={"other.json": [{"steps": [{"metrics": {"prompt_tokens": 5}}]}]})


def test_an_openhands_folder_is_one_run_with_the_usage_in_its_state(read):
    def event(number, kind, **more):
        return [{"id": f"e{number}", "timestamp": iso(START + number), "source": "agent", "kind": kind, **more}]

    used = {"prompt_tokens": 2000, "completion_tokens": 200, "cache_read_tokens": 1000}
    metrics = {"model_name": "gpt-4o", "accumulated_cost": 0.0, "accumulated_token_usage": used}
    files = {
        "c/base_state.json": [{"stats": {"usage_to_metrics": {"agent": metrics}}}],
        "c/events/event-9.json": event(9, "ActionEvent", tool_name="ls", tool_call_id="t", action={"path": "."}),
        "c/events/event-10.json": event(10, "ObservationEvent", tool_call_id="t", observation={"is_error": True}),
        "c/events/event-11.json": event(11, "MessageEvent"),
    }
    found = read(files=files)
    assert totals(found) == (2, 1, 2000, 200, 0.00575) and findings(*found.runs) == [("tool_errors", 1)]


@pytest.mark.parametrize("order", [list, reversed])
def test_requests_in_any_order_and_with_short_ids_count_each_call_once(read, order):
    spans = agent_run(6)
    rows = json.loads(json.dumps(list(PROGRAMS["request-log"](spans))).replace(spans[0].trace_id, "c"))
    found = read(order(rows))
    assert totals(found) == (6, 6, 6000, 600, 0.021) and (len(found.runs), found.total.failed_calls) == (1, 1)


def test_logs_of_requests_that_overlap_count_each_once(read):
    rows = list(PROGRAMS["request-log"](agent_run(4)))
    assert totals(read(files={"monday": rows[:3], "week": rows})) == (4, 4, 4000, 400, 0.014)


def test_rows_that_each_end_with_their_reply_are_not_taken_for_conversations(read):
    turn = [{"role": "user", "content": "More."}, {"role": "assistant", "content": "Here."}]
    rows = lines({"model": "gpt-4o", "usage": CHAT_USAGE, "messages": turn * turns} for turns in (1, 2, 3))
    with pytest.raises(Unreadable, match=r"line 2: .*--format request-log"):
        read(rows)
    assert totals(read(rows, format="request-log")) == (3, 0, 3000, 300, 0.0105)


def test_litellm_s_cache_hits_and_repeated_rows_cost_nothing(read):
    (row,) = PROGRAMS["litellm"](agent_run(1))
    hit = {**row, "request_id": "hit", "cache_hit": "True", "spend": 0, "response": None}
    assert totals(read([row, row, hit])) == (2, 1, 1000, 100, 0.0035)


LANGCHAIN = [
    AIMessage("", tool_calls=[{"name": "track", "args": {}, "id": "t"}]),
    ToolMessage("No such parcel.", tool_call_id="t", status="error"),
]
FAILING_TURNS = {
    "converse": [
        {"role": "assistant", "content": [{"toolUse": {"toolUseId": "t", "name": "track", "input": {}}}]},
        {
            "role": "user",
            "content": [{"toolResult": {"toolUseId": "t", "status": "error", "content": [{"text": "No"}]}}],
        },
    ],
    "gemini": [
        {"role": "model", "parts": [{"function_call": {"name": "track", "args": {}}, "text": None}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "track", "response": {"error": "No"}}}]},
    ],
    "vercel": [
        {"role": "assistant", "content": [{"type": "tool-call", "toolCallId": "t", "toolName": "track", "input": {}}]},
        {"role": "tool", "content": [{"type": "tool-result", "output": {"type": "error-text", "value": "No"}}]},
    ],
    "pydantic-ai": [
        {"kind": "response", "parts": [{"part_kind": "tool-call", "tool_name": "track", "args": "{}"}]},
        {"kind": "request", "parts": [{"part_kind": "retry-prompt", "tool_name": "track", "content": "No"}]},
    ],
    "dumps": dumpd(LANGCHAIN),
    "messages_to_dict": messages_to_dict(LANGCHAIN),
}


@pytest.mark.parametrize("style", FAILING_TURNS)
def test_a_history_in_any_style_shows_its_loop(read, style):
    (run,) = read([15 * FAILING_TURNS[style]]).runs
    assert (run.model_calls, run.tool_calls, run.findings[0].target) == (15, 15, "track")
    assert {one.failure for one in run.findings} == {"runaway_loop", "tool_errors"}


def test_langchain_s_dumps_keep_their_usage(read):
    usage = {
        "input_tokens": 1000,
        "output_tokens": 100,
        "total_tokens": 1100,
        "input_token_details": {"cache_read": 800},
    }
    reply = AIMessage("Hi", usage_metadata=usage, response_metadata={"model_name": "gpt-4o"})
    assert totals(read([dumpd([HumanMessage("Hello"), reply])])) == (1, 0, 1000, 100, 0.0025)


@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        ({"cache_creation_input_tokens": 900, "cache_creation": {"ephemeral_1h_input_tokens": 900}}, 0.0072),
        ({"input_tokens": 1000, "cache_read_tokens": 900}, 0.00207),
        ({"input_tokens": 1000, "tokens_from_our_cache": 900}, None),
    ],
)
def test_a_cache_has_its_own_price_or_leaves_the_cost_unknown(read, usage, cost):
    reply = {"role": "assistant", "model": SONNET, "usage": {"input_tokens": 100, "output_tokens": 100, **usage}}
    assert totals(read([{"messages": [reply]}])) == (1, 0, 1000, 100, cost)


def test_speakers_that_may_be_models_leave_the_cost_unknown(read):
    assert read([[{"role": "Planner", "content": "Search first."}]]).runs[0].cost_usd is None


GENERATION = {"id": "o", "traceId": "t", "type": "GENERATION", "startTime": iso(START), "model": SONNET}


@pytest.mark.parametrize("cost", [{"costDetails": {"total": 0.03}}, {"calculatedTotalCost": 0.03}, {}])
def test_langfuse_s_cost_is_found_or_else_its_cache_is_priced(read, cost):
    usage = {"input": 50, "input_cache_read": 90_000, "output": 200, "total": 90_250}
    found = read([{**GENERATION, "usageDetails": usage, **cost}])
    assert totals(found) == (1, 0, 90_050, 200, 0.03 if cost else 0.03015)


def printed(attributes, number=1, parent=None, end=START + 1):
    context = {"trace_id": "0xa1", "span_id": f"{number:x}"}
    times = {"start_time": START, "end_time": end}
    return {"name": "s", "context": context, "parent_id": parent, **times, "attributes": attributes}


def counted(**counts):
    tokens = {f"llm.token_count.{key.replace('__', '.')}": value for key, value in counts.items()}
    return {"openinference.span.kind": "LLM", "llm.model_name": "gemini-2.5-flash", **tokens}


GEN_AI = {"gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({**GEN_AI, "gen_ai.operation.name": "acompletion", "gen_ai.cost.total_cost": 0.5}, (1, 0, 1000, 100, 0.5)),
        ({**GEN_AI, "gen_ai.operation.name": "inference"}, (1, 0, 1000, 100, 0.0035)),
        ({**GEN_AI, "gen_ai.operation.name": "run_team"}, (0, 0, 1000, 100, None)),
        ({"prompt_tokens": 1000, "completion_tokens": 100}, (0, 0, 1000, 100, None)),
        (
            counted(prompt=1000, completion=580, completion_details__reasoning=280, total=1300),
            (1, 0, 1000, 300, 0.00105),
        ),
        (
            counted(prompt=100, completion=300, completion_details__reasoning=280, total=1300),
            (1, 0, 1000, 300, 0.00105),
        ),
        (counted(prompt=1000, completion=20, total=1300), (1, 0, 1000, 300, None)),
        (counted(prompt=1000, completion=300, total=900), (1, 0, 1000, 300, None)),
        (counted(total=1300), (1, 0, 1300, 0, None)),
    ],
)
def test_a_span_s_counts_are_reconciled_or_unpriced(read, attributes, expected):
    assert totals(read([printed(attributes)])) == expected


def test_claude_code_s_spans_have_its_counts_and_its_tools_failures(read):
    call = {"span.type": "llm_request", "model": SONNET, "input_tokens": 900, "output_tokens": 100}
    spans = [
        printed({"span.type": "interaction"}),
        printed({**call, "cache_read_tokens": 100}, 2, "1"),
        printed({"span.type": "tool", "tool_name": "Read"}, 3, "1"),
        printed({"span.type": "tool.execution", "success": False, "error": "ENOENT"}, 4, "3"),
    ]
    found = read(spans)
    assert totals(found) == (1, 1, 1000, 100, 0.00423)
    assert [(one.target, one.detail) for one in found.runs[0].findings] == [("Read", "ENOENT")]


@pytest.mark.parametrize("options", [(), ("--format", "\x1b[2J")])
def test_a_file_s_name_and_text_cannot_drive_the_terminal(tmp_path, options):
    (tmp_path / "\x1b[2Jnotes").write_text("notes")
    (tmp_path / "log").write_bytes(lines({**line, "cwd": "\x1b[2J[bold]"} for line in claude_code(agent_run())))
    (tmp_path / "\x1b[2Jbad").write_bytes(lines([{"\x1b[2J": 1}]))
    for paths in ([tmp_path], [tmp_path / "\x1b[2Jbad"]):
        result = CliRunner().invoke(app, ["scan", *map(str, paths), *options], color=True)
        assert "\x1b[2J" not in result.output and "\\x1b[2J" in result.output


def test_a_root_is_running_until_it_is_written_with_its_end(read):
    assert read([printed({}, end=None)]).runs[0].status == "running"
    assert read([printed({}), printed({}, end=None)]).runs[0].status == "ok"


def test_spans_joined_by_an_escaped_line_end_all_count(read):
    content = "".join(json.dumps(printed(GEN_AI, number)) + "\\n" for number in range(1, 21))
    assert read(content.encode()).total.model_calls == 20


NODE_S_PRINT = rb"""listening on 3000
{
  resource: { attributes: { 'service.name': 'shop' } },
  instrumentationScope: { name: 'ai', version: undefined },
  traceId: 'a1',
  parentSpanContext: undefined,
  name: 'ai.toolCall',
  id: 'b2',
  timestamp: 1790000000000000,
  duration: 1500000.5,
  attributes: {
    'ai.operationId': 'ai.toolCall',
    'ai.toolCall.name': "it's",
    'ai.toolCall.args': '{"id: ": "x"}'... 12 more characters
  },
  status: {
    code: 2,
    message: 'no "such"\n' +
      `'key': \x1B`
  },
  events: [ { name: 'exception', attributes: [Object], time: [ 1790000001, 0 ] } ]
}
"""


def test_what_node_prints_is_read(read):
    (run,) = read(NODE_S_PRINT).runs
    assert (run.service, run.duration) == ("shop", pytest.approx(1.5))
    assert [(one.target, one.detail) for one in run.findings] == [("it's", "no \"such\"\n'key': \x1b")]


SPAN = json.dumps(printed(GEN_AI)).encode()
SESSION = lines(claude_code(agent_run(1)))
ROWS = table(list(PROGRAMS["langfuse"](agent_run(1))))


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (SPAN + b"\napp-1 | " + SPAN + b"\n", "line 2, column 1: this is not JSON"),
        (SPAN + b'\n{"spanId": "1", "startTime": 5}\n', "line 2: expected a format"),
        (SESSION + b'{"type": "reply", "sessionId": "s", "uuid": "u", "usage": {"input_tokens": 5}}', "line 5: a line"),
        (SESSION + b'{"usage": {"input_tokens": 5}}', "line 5: expected a format"),
        (SESSION[:-9], "line 4: the file ends in the middle"),
        (b'{"messages": [{"type": "bot", "tokens": 5}]}', "line 1: message 1: its type, 'bot'"),
        (b'[{"role": "assistant", "parts": [{"type": "tool-weather"}]}]', "message 1: its part 'tool-weather'"),
        (b'{"data": [{"id": "t", "htmlPath": "/t", "observations": ["o"]}]}', "export the observations"),
        (b'{"span_id": "1", "trace_id": "1", "duration_nano": 5}', "download it again with all columns"),
        (ROWS.replace(b"0.0035", b'"0,0035"'), "line 2: .*total_cost"),
        (ROWS + b"1,2\n", "line 5: this row has 2 cells"),
        (b"day,prompt_tokens\nMonday,5\n", "line 2: expected a format"),
        (b"request_id,spend\nTotal,5\n", "line 2: this row has no model"),
        (b'{"run_type": "model", "start_time": 5}', "the run_type 'model'"),
        (b"run_type,start_time,prompt_tokens\nllm,5,1.000\n", "line 2: prompt_tokens is 1.000"),
        (b"PAR1\x15", "it is Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_calls_that_are_not_understood_are_refused_even_in_a_folder(read, content, told):
    with pytest.raises(Unreadable, match=told):
        read(files={"input": content})


def test_a_list_on_one_line_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(framing, "_CHUNK", 10_000)
    path = tmp_path / "export.json"
    path.write_text(json.dumps(200 * [{**GENERATION, "input": "x" * 20_000}]))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_records([path])) == 200
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
