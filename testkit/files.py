"""One made-up run, written in each format that `reknit scan` reads."""

import json

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext, Status, StatusCode

from reknit.evidence.attributes import ARGUMENTS, INSTRUMENTOR, RESULT
from reknit.protocol import names
from testkit.telemetry import START, as_json, genai_call, span, traces_request


def tool_call(parent, name="search", arguments=None, result="nothing", **fields):
    attributes = {
        names.OPERATION: "execute_tool",
        names.TOOL: name,
        ARGUMENTS: json.dumps(arguments or {}),
        RESULT: result,
    }
    return span(f"execute_tool {name}", attributes, parent=parent, **fields)


def agent_run(turns=3, *, looping=False):
    """Each turn is a model call and a tool call. Unless it loops, the second tool call fails."""
    root = span("answer", {names.OPERATION: "invoke_agent"}, duration=2.0 * turns)
    spans = []
    for turn in range(turns):
        page = 0 if looping else turn
        failed = turn == 1 and not looping
        result = "Error: timed out" if failed else f"Page {page}: " + "the caf\u00e9 opens at nine. " * 6
        ending = {"error": failed, "message": result * failed}
        spans.append(genai_call(root, start=START + 2 * turn, more={INSTRUMENTOR: None}))
        spans.append(
            tool_call(root, "search", {"query": "hours", "page": page}, result, start=START + 2 * turn + 1, **ending)
        )
    return [*spans, root]


def batch(spans):
    request = traces_request(spans)
    for resource in request.resource_spans[1:]:  # an exporter names its resource once a batch
        request.resource_spans[0].scope_spans[0].spans.extend(resource.scope_spans[0].spans)
    del request.resource_spans[1:]
    return request


def otlp_json(spans):
    return as_json(batch(spans)) + b"\n"


def collector_protobuf(spans):
    body = batch(spans).SerializeToString()
    return len(body).to_bytes(4) + body


def tempo(spans):
    old = otlp_json(spans).replace(b'"resourceSpans"', b'"batches"')
    return old.replace(b'"scopeSpans"', b'"instrumentationLibrarySpans"')


def jaeger(spans):
    def written(one):
        tags = {**one.attributes, **({"error": True, "otel.status_description": one.message} if one.error else {})}
        parents = [{"refType": "CHILD_OF", "traceID": one.trace_id, "spanID": one.parent_id}] if one.parent_id else []
        return {
            "traceID": one.trace_id,
            "spanID": one.span_id,
            "operationName": one.name,
            "references": parents,
            "startTime": round(one.start * 1e6),
            "duration": round(one.duration * 1e6),
            "tags": [{"key": key, "value": value} for key, value in tags.items()],
            "processID": "p1",
        }

    trace = {
        "traceID": spans[0].trace_id,
        "spans": [*map(written, spans)],
        "processes": {"p1": {"serviceName": "shop"}},
    }
    return json.dumps({"data": [trace], "errors": None}).encode() + b"\n"


def console(spans):
    """By the SDK's own printer."""

    def context(one, span_id):
        return span_id and SpanContext(int(one.trace_id, 16), int(span_id, 16), is_remote=False)

    return "".join(
        ReadableSpan(
            one.name,
            context(one, one.span_id),
            context(one, one.parent_id),
            Resource({names.SERVICE: one.service}),
            one.attributes,
            status=Status(StatusCode.ERROR, one.message) if one.error else Status(),
            start_time=round(one.start * 1e9),
            end_time=round((one.start + one.duration) * 1e9),
        ).to_json()
        + "\n"
        for one in spans
    ).encode()


def messages(spans):
    found = [{"role": "user", "content": "When do you open?"}]
    for one in spans:
        if names.TOOL in one.attributes:
            function = {"name": one.attributes[names.TOOL], "arguments": one.attributes[ARGUMENTS]}
            call = {"id": f"call_{one.span_id}", "type": "function", "function": function}
            found.append({"role": "assistant", "content": None, "tool_calls": [call]})
            found.append({"role": "tool", "tool_call_id": call["id"], "content": one.attributes[RESULT]})
    return found


WRITERS = {
    "otlp-json": otlp_json,
    "otlp-protobuf": lambda spans: batch(spans).SerializeToString(),
    "collector-protobuf": collector_protobuf,
    "tempo": tempo,
    "jaeger": jaeger,
    "console": console,
    "transcripts": lambda spans: json.dumps({"messages": messages(spans)}, ensure_ascii=False).encode() + b"\n",
}
