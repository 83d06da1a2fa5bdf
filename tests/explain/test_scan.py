import gzip
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from reknit.cli import app
from reknit.evidence.attributes import ARGUMENTS, INSTRUMENTOR, RESULT
from reknit.evidence.files import Unreadable, framing, read_records
from reknit.explain.scan import scan
from reknit.guard.limits.loops import replay
from reknit.protocol import names
from reknit.protocol.records import Event
from testkit.files import WRITERS, agent_run, console, messages, otlp_json, tool_call
from testkit.recorded_runs import recorded_runs
from testkit.telemetry import START, span

TRACES = [name for name in WRITERS if name != "transcripts"]
LOOP = [(5, "nudge"), (9, "block"), (10, "block"), (11, "block"), (12, "stop")]


@pytest.fixture
def command(tmp_path):
    def run(*contents, options=("--json",)):
        for number, content in enumerate(contents):
            (tmp_path / f"file{number}").write_bytes(content)
        return CliRunner().invoke(app, ["scan", *(str(tmp_path / f"file{n}") for n in range(len(contents))), *options])

    return run


@pytest.fixture
def scanned(command):
    def run(*contents):
        result = command(*contents)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return run


def loop_of(run):
    return [(one["step"], one["action"]) for one in run["findings"] if one["failure"] == "runaway_loop"]


def line(found):
    return json.dumps({"messages": found}).encode() + b"\n"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("format", TRACES)
def test_every_format_gives_the_same_runs_in_file_order(scanned, format, pack):
    stuck, fine = agent_run(15, looping=True), agent_run()
    first, second = scanned(pack(WRITERS[format](fine) + WRITERS[format](stuck)))["runs"]
    expected = {
        "id": fine[0].trace_id,
        "trace_id": fine[0].trace_id,
        "service": "shop",
        "name": "answer",
        "status": "ok",
    }
    expected |= {"spans": 7, "model_calls": 3, "tool_calls": 3, "input_tokens": 3000, "output_tokens": 300}
    assert first.items() >= expected.items() and first["cost_usd"] == pytest.approx(0.0105)
    assert [(one["failure"], one["step"], one["detail"]) for one in first["findings"]] == [
        ("tool_errors", 2, "Error: timed out")
    ]
    assert loop_of(second) == LOOP


def test_the_savings_are_the_refused_calls_and_all_after_the_stop(scanned, command):
    content = otlp_json(agent_run(15, looping=True))
    saved = scanned(content)["saved"]
    assert (saved["tool_calls"], saved["model_calls"], saved["input_tokens"]) == (7, 3, 3000)
    assert (
        "would have saved 3 model calls, 7 tool calls, 3,300 tokens, cost $0.0105"
        in command(content, options=()).stdout
    )


def test_a_run_split_over_files_and_sent_twice_counts_once(scanned):
    spans = agent_run()
    found = scanned(otlp_json(spans[4:]), console(spans[:5]))
    assert [run["spans"] for run in found["runs"]] == [7] and found["duplicate_spans"] == 1


@pytest.mark.parametrize("missing", [ARGUMENTS, RESULT])
def test_calls_without_recorded_content_are_never_a_loop(scanned, missing):
    spans = agent_run(15, looping=True)
    found = scanned(
        otlp_json([replace(one, attributes={k: v for k, v in one.attributes.items() if k != missing}) for one in spans])
    )
    assert not found["runs"][0]["findings"] and found["unrecorded_tool_calls"] == 15


def test_a_result_wrapped_with_a_new_id_each_time_is_still_the_same(scanned):
    root = span()
    results = (json.dumps({"type": "tool", "data": {"content": "no", "tool_call_id": f"c{n}"}}) for n in range(12))
    calls = [tool_call(root, result=result, start=START + n) for n, result in enumerate(results)]
    assert loop_of(scanned(otlp_json([*calls, root]))["runs"][0]) == LOOP


def test_the_guard_s_own_account_of_a_loop_needs_no_content(scanned):
    root = span()
    events = (Event("reknit.would", START, {"reknit.action": "nudge"}),)
    call = span("t", {names.KIND: names.TOOL_CALL, names.TOOL: "t"}, parent=root, events=events)
    assert loop_of(scanned(otlp_json([call, root]))["runs"][0]) == [(1, "nudge")]


def test_usage_that_only_an_agent_s_span_can_report_is_counted(scanned):
    attributes = {"openinference.span.kind": "AGENT", "llm.token_count.prompt": 9, "llm.cost.total": 0.5}
    attributes[INSTRUMENTOR] = "openinference.instrumentation.claude_agent_sdk"
    assert scanned(otlp_json([span("query", attributes)]))["runs"][0]["cost_usd"] == 0.5


def _restyle(style, asked, answer):
    call = asked["tool_calls"][0]
    name, text = call["function"]["name"], call["function"]["arguments"]
    match style:
        case "objects":
            call["function"]["arguments"] = json.loads(text)
        case "parts":
            answer["content"] = [{"type": "text", "text": answer["content"]}]
        case "no ids":
            del call["id"], answer["tool_call_id"]
        case "named agent":
            asked["role"] = "Researcher"
        case "one id":
            call["id"] = answer["tool_call_id"] = "call_0"
        case "broken arguments":
            call["function"]["arguments"] = text[:-1]
        case "functions":
            asked = {"role": "assistant", "function_call": call["function"]}
            answer = {"role": "function", "name": name, "content": answer["content"]}
        case "responses":
            asked = {"type": "function_call", "id": "fc", "call_id": call["id"], "name": name, "arguments": text}
            answer = {"type": "function_call_output", "call_id": call["id"], "output": answer["content"]}
        case "anthropic":
            use = {"type": "tool_use", "id": call["id"], "name": name, "input": json.loads(text)}
            result = {"type": "tool_result", "tool_use_id": call["id"], "content": answer["content"]}
            asked, answer = {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}
    return asked, answer


@pytest.mark.parametrize(
    "style",
    [
        "plain",
        "objects",
        "parts",
        "no ids",
        "one id",
        "named agent",
        "broken arguments",
        "functions",
        "responses",
        "anthropic",
    ],
)
def test_transcripts_in_any_style(scanned, style):
    def written(spans):
        first, *rest = messages(spans)
        return line(
            [first, *(one for pair in zip(rest[::2], rest[1::2], strict=True) for one in _restyle(style, *pair))]
        )

    stuck, fine, twin = scanned(written(agent_run(15, looping=True)) + 2 * written(agent_run(15)))["runs"]
    assert loop_of(stuck) == LOOP and (stuck["model_calls"], stuck["tool_calls"], stuck["cost_usd"]) == (15, 15, None)
    assert [(one["failure"], one["step"]) for one in fine["findings"]] == [("tool_errors", 2)]
    assert twin["id"] != fine["id"] and twin["tool_calls"] == 15


def test_parallel_results_find_their_calls_in_any_order(scanned):
    calls = [{"id": name, "function": {"name": name, "arguments": ""}} for name in ("a", "b", "never")]
    results = [{"role": "tool", "tool_call_id": "b", "content": '{"error": "down"}'}]
    results.append({"role": "tool", "tool_call_id": "a", "content": '{"error": null, "note": "Errors: none"}'})
    usage = {"prompt_tokens": 1000, "completion_tokens": 100}
    (run,) = scanned(line([{"role": "assistant", "model": "gpt-4o", "usage": usage, "tool_calls": calls}, *results]))[
        "runs"
    ]
    assert [(one["step"], one["target"]) for one in run["findings"]] == [(2, "b")]
    assert (run["tool_calls"], run["cost_usd"]) == (3, pytest.approx(0.0035))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_console_output_as_a_shell_saves_it_with_the_program_s_own_lines(command, encoding):
    spans = agent_run()
    printed = (
        f"starting\n[INFO] {{'a': 1}}\n{console(spans[:3]).decode()}Working... {console(spans[3:]).decode()}{{done\n"
    )
    result = command(printed.replace("\n", "\r\n").encode(encoding))
    assert json.loads(result.stdout)["runs"][0]["spans"] == 7 and "passed over 4 lines" in result.stderr


def test_a_document_may_span_many_reads(scanned, monkeypatch):
    monkeypatch.setattr(framing, "_CHUNK", 50)
    pretty = json.dumps(json.loads(otlp_json(agent_run())), indent=1).encode()
    assert [run["spans"] for run in scanned(pretty + b"\n\n" + console(agent_run(2)))["runs"]] == [7, 5]


GOOD = otlp_json(agent_run())


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (b"", "line 1: the file is empty"),
        (b"id,name\n1,x\n", "line 1, column 1: this is not JSON"),
        (GOOD + b'{"resourceSpans": oops}\n' + GOOD, "line 2, column 19: this is not JSON"),
        (GOOD + GOOD[:200], "line 2: the file ends in the middle"),
        (GOOD + b'\n{"hello": 1}', "line 3: expected a format that Reknit reads"),
        (GOOD.replace(b'"spanId": "0', b'"spanId": "', 1), "line 1: span 'chat': a trace id takes 16 bytes"),
        (b'{"resourceSpans": [{"scopeSpans": 3}]}', "$.resourceSpans[0].scopeSpans"),
        (line([]) + line([{"role": "user"}, "hi"]), "line 2: message 2: it must be an object"),
        (WRITERS["collector-protobuf"](agent_run())[:-9], "byte 0: the file ends in the middle"),
        (gzip.compress(GOOD)[:-30], "gzip data is damaged or cut short"),
        (b"\x28\xb5\x2f\xfd....", "packed with zstd"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"resourceMetrics": []}', "no spans or transcripts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named_with_its_place(command, content, told):
    result = command(content)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "file0" in result.stderr and told in result.stderr


def test_a_record_past_the_limit_is_refused(command, monkeypatch):
    monkeypatch.setattr(framing, "MAX_DOCUMENT", 1000)
    assert "one record may take" in command(gzip.compress(otlp_json(agent_run(100)))).stderr


@pytest.mark.parametrize("format", ["otlp-json", "jaeger", "console", "transcripts"])
@given(data=st.data())
def test_no_value_of_the_wrong_type_is_a_crash(tmp_path_factory, format, data):
    node = document = json.JSONDecoder().raw_decode(WRITERS[format](agent_run(1)).decode())[0]
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (node[key] and isinstance(node[key], dict | list) and data.draw(st.integers(0, 5))):
            break
        node = node[key]
    node[key] = data.draw(
        st.sampled_from([None, -1, 10**400, float("nan"), "", "\ud800", [], [[1]], {}, {"a": 1}, True])
    )
    path = tmp_path_factory.getbasetemp() / f"odd-{format}"
    path.write_text(json.dumps(document))
    try:
        assert sum(run.spans for run in scan(read_records([path])).runs) <= 3
    except Unreadable as error:
        assert "line 1" in str(error)


def test_every_public_trace_has_its_span_count(shared, scanned):
    rows = [
        json.loads(row)
        for path in (shared / "data/otel_traces").glob("*.gz")
        for row in gzip.decompress(path.read_bytes()).splitlines()
    ]
    assert len(rows) >= 29
    for row in rows:
        found = scanned(json.dumps(row["record"]).encode())
        counted = sum(run["spans"] for run in found["runs"]) + found["duplicate_spans"]
        no_run = row["labels"]["format"] == "span_list" and '"create_agent"' in json.dumps(row["record"])
        assert counted + no_run == row["labels"]["span_count"]  # building an agent is a trace, and no run
        assert found["total"]["model_calls"] + found["total"]["tool_calls"], row["labels"]


def test_public_transcripts_get_the_live_rule_s_findings(shared):
    data = shared / "data"
    paths = [*sorted(data.glob("tau*_bench/*.jsonl.gz")), data / "agentdojo/benign.jsonl.gz"]
    runs = scan(read_records(paths)).runs
    found = [[(one.step, one.action) for one in run.findings if one.failure == "runaway_loop"] for run in runs]
    assert found == [list(replay(run.calls)) for run in recorded_runs(shared)] and any(found)


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_text_in_a_file_cannot_drive_or_break_the_terminal(command, options):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "\x1b[2J[bold]", "arguments": "\ud83d"}}]}
    result = command(line([call, {"role": "tool", "content": "Error: cut mid-emoji \ud83d"}]), options=options)
    assert result.exit_code == 0 and "\x1b" not in result.stdout and "[2J[bold]" in result.stdout


USAGE = {"prompt_tokens": 1000, "completion_tokens": 100}
ASKED, REPLY = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}


@pytest.mark.parametrize(
    "logged",
    [
        {"messages": [ASKED, REPLY], "usage": USAGE},
        {"messages": [ASKED], "choices": [{"message": REPLY}], "usage": USAGE},
        {"request": {"messages": [ASKED]}, "response": {"choices": [{"message": REPLY}], "usage": USAGE}},
        {"messages": [ASKED, {**REPLY, "usage": {"prompt_tokens": "1000", "completion_tokens": 100.0}}]},
        {"messages": [ASKED, {**REPLY, "usage": {**USAGE, "total_tokens": "1100"}}]},
    ],
)
def test_a_logged_call_s_usage_is_found_wherever_it_is_kept(scanned, logged):
    (run,) = scanned(json.dumps({"model": "gpt-4o", **logged}).encode())["runs"]
    assert (run["model_calls"], run["input_tokens"], run["cost_usd"]) == (1, 1000, pytest.approx(0.0035))


def test_langchain_s_saved_messages_keep_their_tool_calls(scanned):
    asked = {"type": "ai", "data": {"tool_calls": [{"name": "search", "args": {}, "id": "1"}]}}
    (run,) = scanned(line([asked, {"type": "tool", "data": {"tool_call_id": "1", "content": "Error: down"}}]))["runs"]
    assert (run["tool_calls"], run["findings"][0]["target"]) == (1, "search")


@pytest.mark.parametrize(
    "attributes",
    [
        {names.OPERATION: "invoke_agent", names.REQUEST_MODEL: "gpt-4o", names.INPUT_TOKENS: 1000},
        {names.OPERATION: "chat", names.REQUEST_MODEL: "in-house", names.INPUT_TOKENS: 1000, "gen_ai.usage.cost": 0.0},
        {names.OPERATION: "chat", names.REQUEST_MODEL: "gpt-4o"},
    ],
    ids=["a hosted agent", "a recorder's zero", "no count of the prompt"],
)
def test_a_cost_that_is_not_known_is_never_given_as_a_figure(scanned, attributes):
    found = scanned(otlp_json([replace(span("answer"), attributes={**attributes, names.OUTPUT_TOKENS: 100})]))
    (run,), total = found["runs"], found["total"]
    assert (run["cost_usd"], run["output_tokens"], total["output_tokens"], total["unpriced_calls"]) == (
        None,
        100,
        100,
        1,
    )
