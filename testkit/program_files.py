"""One made-up run, as tracing systems export it and as coding agents and gateways log it.

Each writer takes the spans of `agent_run`, whose model calls use 1,000 tokens in and 100 out on gpt-4o.
"""

import csv
import io
import json
from datetime import UTC, datetime

from reknit.evidence.attributes import ARGUMENTS, RESULT
from reknit.protocol import names

MODEL = "gpt-4o"
COST = 0.0035
CHAT_USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}


def lines(documents):
    return "".join(json.dumps(document) + "\n" for document in documents).encode()


def table(rows):
    out = io.StringIO()
    writer = csv.DictWriter(out, list({column: None for row in rows for column in row}), lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({key: json.dumps(cell) if isinstance(cell, dict | list) else cell for key, cell in row.items()})
    return out.getvalue().encode()


def iso(time):
    return datetime.fromtimestamp(time, UTC).isoformat().replace("+00:00", "Z")


def _kind(span, model, tool, other):
    return {"chat": model, "execute_tool": tool}.get(span.attributes[names.OPERATION], other)


def _attributes(span):
    return {key: value for key, value in span.attributes.items() if value is not None}


def _turns(spans):
    """Each tool call's span, after an id that is as unique as a provider's."""
    tools = (span for span in spans if names.TOOL in span.attributes)
    return [(f"{tool.trace_id}{number}", tool) for number, tool in enumerate(tools)]


def _arguments(tool):
    return json.loads(tool.attributes[ARGUMENTS])


def langfuse(spans):
    for span in spans:
        used = {"model": MODEL, "usageDetails": {"input": 1000, "output": 100, "total": 1100}, "totalCost": COST}
        content = {"input": span.attributes.get(ARGUMENTS), "output": span.attributes.get(RESULT)}
        yield {
            "id": span.span_id,
            "traceId": span.trace_id,
            "parentObservationId": span.parent_id,
            "type": _kind(span, "GENERATION", "TOOL", "AGENT"),
            "name": span.attributes.get(names.TOOL, span.name),
            "startTime": iso(span.start),
            "endTime": iso(span.start + span.duration),
            "level": "ERROR" if span.error else "DEFAULT",
            "statusMessage": span.message,
        } | _kind(span, used, content, {})


def langsmith(spans):
    calls = sum(_kind(span, 1, 0, 0) for span in spans)
    for span in spans:
        used = {"extra": {"metadata": {"ls_model_name": MODEL}}, **CHAT_USAGE}
        content = {"inputs": span.attributes.get(ARGUMENTS), "outputs": {"output": span.attributes.get(RESULT)}}
        yield {
            "id": span.span_id,
            "trace_id": span.trace_id,
            "parent_run_id": span.parent_id,
            "run_type": _kind(span, "llm", "tool", "chain"),
            "name": span.attributes.get(names.TOOL, span.name),
            "start_time": iso(span.start),
            "end_time": iso(span.start + span.duration),
            "error": span.message or None,
        } | _kind(span, used, content, {"prompt_tokens": 1000 * calls, "completion_tokens": 100 * calls})


def phoenix(spans):
    for span in spans:
        used = {"llm.model_name": MODEL, "llm.token_count.prompt": 1000.0, "llm.token_count.completion": 100.0}
        given = span.attributes.get
        content = {"tool.name": given(names.TOOL), "input.value": given(ARGUMENTS), "output.value": given(RESULT)}
        yield {
            "name": span.name,
            "span_kind": _kind(span, "LLM", "TOOL", "AGENT"),
            "parent_id": span.parent_id,
            "start_time": iso(span.start),
            "end_time": iso(span.start + span.duration),
            "status_code": "ERROR" if span.error else "OK",
            "status_message": span.message,
            "context.span_id": span.span_id,
            "context.trace_id": span.trace_id,
        } | {f"attributes.{key}": value for key, value in _kind(span, used, content, {}).items()}


def signoz(spans):
    for span in spans:
        yield {
            "timestamp": iso(span.start),
            "trace_id": span.trace_id,
            "span_id": span.span_id,
            "parent_span_id": span.parent_id or "",
            "name": span.name,
            "duration_nano": round(span.duration * 1e9),
            "has_error": span.error,
            "status_message": span.message,
            "attributes": _attributes(span),
            "resource": {names.SERVICE: span.service},
        }


def zipkin(spans):
    for span in spans:
        tags = {key: str(value) for key, value in _attributes(span).items()}
        yield {
            "traceId": span.trace_id,
            "id": span.span_id,
            "parentId": span.parent_id,
            "name": span.name,
            "timestamp": round(span.start * 1e6),
            "duration": round(span.duration * 1e6),
            "localEndpoint": {"serviceName": span.service},
            "tags": tags | ({"error": span.message} if span.error else {}),
        }


def js_sdk(spans):
    for span in spans:
        yield {
            "name": span.name,
            "spanContext": {"traceId": span.trace_id, "spanId": span.span_id},
            "parentSpanId": span.parent_id,
            "startTime": [int(span.start), 0],
            "endTime": [int(span.start + span.duration), 0],
            "status": {"code": 2 if span.error else 0, "message": span.message},
            "attributes": _attributes(span),
        }


def claude_code(spans, session=None):
    def line(role, time, **message):
        about = {"sessionId": session or spans[0].trace_id, "cwd": "/srv/shop", "timestamp": iso(time)}
        return {**about, "type": role, "message": {"role": role, **message}}

    yield {"type": "summary", "summary": "Opening hours", "leafUuid": "u1"}
    for id, tool in _turns(spans):
        use = {"type": "tool_use", "id": id, "name": "search", "input": _arguments(tool)}
        for part, made in (({"type": "text", "text": "Looking."}, 1), (use, 100)):
            usage = {"input_tokens": 1000, "output_tokens": made}
            yield line("assistant", tool.start, id=f"msg_{id}", model=MODEL, content=[part], usage=usage)
        result = {"type": "tool_result", "tool_use_id": id, "content": tool.attributes[RESULT], "is_error": tool.error}
        yield line("user", tool.start + 1, content=[result])


def codex(spans, **meta):
    def line(kind, time, **payload):
        return {"timestamp": iso(time), "type": kind, "payload": payload}

    yield line("session_meta", spans[0].start, **{"id": spans[0].trace_id, **meta})
    yield line("turn_context", spans[0].start, model=MODEL)
    last = {"input_tokens": 1000, "cached_input_tokens": 0, "output_tokens": 100}
    for number, (id, tool) in enumerate(_turns(spans), 1):
        call = {"type": "function_call", "name": "search", "arguments": tool.attributes[ARGUMENTS], "call_id": id}
        info = {"total_token_usage": {key: number * value for key, value in last.items()}, "last_token_usage": last}
        output = f"Exit code: {tool.error:d}\nWall time: {number} seconds\nOutput:\n{tool.attributes[RESULT]}"
        yield line("response_item", tool.start, **call)
        yield line("token_usage_record", tool.start, response_id=f"resp_{id}", usage=last)
        yield line("event_msg", tool.start, type="token_count", info=info)
        yield line("response_item", tool.start + 1, type="function_call_output", call_id=id, output=output)
        yield line("event_msg", tool.start + 1, type="token_count", info=info)


def gemini_cli(spans):
    yield {"sessionId": spans[0].trace_id, "projectHash": "00ff"}
    for id, tool in _turns(spans):
        response = {"error" if tool.error else "output": tool.attributes[RESULT]}
        call = {"id": id, "name": "search", "args": _arguments(tool), "status": "error" if tool.error else "success"}
        call["result"] = [{"functionResponse": {"id": id, "name": "search", "response": response}}]
        reply = {"id": id, "timestamp": iso(tool.start), "type": "gemini", "content": "", "model": MODEL}
        yield reply
        yield {**reply, "tokens": {"input": 1000, "output": 60, "thoughts": 40, "total": 1100}, "toolCalls": [call]}
        yield {"$set": {"lastUpdated": iso(tool.start)}}


def _reply(id, tool):
    function = {"name": "search", "arguments": tool.attributes[ARGUMENTS]}
    return {"role": "assistant", "content": None, "tool_calls": [{"id": id, "type": "function", "function": function}]}


def _response(id, tool):
    return {"id": id, "model": MODEL, "choices": [{"message": _reply(id, tool)}], "usage": CHAT_USAGE}


def request_log(spans):
    history = [{"role": "user", "content": "When do you open?"}]
    for id, tool in _turns(spans):
        yield {"request": {"model": MODEL, "messages": list(history)}, "response": _response(id, tool)}
        history += [_reply(id, tool), {"role": "tool", "tool_call_id": id, "content": tool.attributes[RESULT]}]


def litellm(spans):
    for row, (id, tool) in zip(request_log(spans), _turns(spans), strict=True):
        about = {"request_id": id, "call_type": "acompletion", "startTime": iso(tool.start - 1), "spend": COST}
        yield {**about, "endTime": iso(tool.start), **CHAT_USAGE, **row["request"], "response": row["response"]}


def swe_agent(spans):
    tools = [tool for _, tool in _turns(spans)]
    steps = [
        {"action": f"search {tool.attributes[ARGUMENTS]}", "observation": tool.attributes[RESULT]} for tool in tools
    ]
    each = {"instance_cost": COST, "tokens_sent": 1000, "tokens_received": 100, "api_calls": 1}
    stats = {key: value * len(tools) for key, value in each.items()}
    yield {"trajectory": [*steps, {"action": "", "observation": spans[0].trace_id}], "info": {"model_stats": stats}}


def mini_swe_agent(spans):
    messages = [{"role": "user", "content": spans[0].trace_id}]
    for id, tool in _turns(spans):
        text = f"```bash\nsearch {tool.attributes[ARGUMENTS]}\n```"
        messages.append({"role": "assistant", "content": text, "extra": {"response": _response(id, tool)}})
        messages.append(
            {"role": "user", "content": f"<returncode>{tool.error:d}</returncode>{tool.attributes[RESULT]}"}
        )
    yield {"trajectory_format": "mini-swe-agent-1", "info": {"exit_status": "Submitted"}, "messages": messages}


def openhands(spans):
    history = []
    for id, tool in _turns(spans):
        metadata = {"function_name": "search", "model_response": _response(id, tool)}
        about = {"source": "agent", "timestamp": iso(tool.start), "tool_call_metadata": metadata}
        seen = {"content": tool.attributes[RESULT], "extras": {"metadata": {"exit_code": int(tool.error)}}}
        history.append({"id": len(history), **about, "action": "run", "args": {"thought": id, **_arguments(tool)}})
        history.append({"id": len(history), **about, "observation": "run", "cause": len(history) - 1, **seen})
    yield {"instance_id": spans[0].trace_id, "history": history}


TABLES = {"langfuse": langfuse, "langsmith": langsmith, "phoenix": phoenix, "signoz": signoz, "litellm": litellm}
PROGRAMS = {  # by the name that --format takes
    **TABLES,
    "zipkin": zipkin,
    "js-sdk": js_sdk,
    "claude-code": claude_code,
    "codex": codex,
    "gemini-cli": gemini_cli,
    "request-log": request_log,
    "swe-agent": swe_agent,
    "mini-swe-agent": mini_swe_agent,
    "openhands": openhands,
}
