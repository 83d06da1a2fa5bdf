"""Made-up runs as OTLP requests, made quickly enough that the sender takes little of the machine."""

import random
import time
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count, islice
from typing import Any, Literal

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans

from reknit.evidence.otlp.decoding import Encoding
from reknit.protocol import names
from testkit.telemetry import as_json, pairs

Dialect = Literal["guard", "genai", "openinference"]

BATCH = 512
RUN = 8  # spans
SPAN_BYTES = 1300
TOOLS = ("search", "fetch", "rank", "lookup")
_PATTERNS = 128  # different runs, which are then given fresh ids and times

# What stands in a pattern for each thing that changes.
_TRACE = b"<a trace's id..>"
_SPAN = b"<a span>"
_RUN = b"<a run.>"
_SESSION = "<a session.>"
_RUN_TEXT = "<a run, in hex.>"
_START = 1_111_111_111_111_111_111
_END = 2_222_222_222_222_222_222


def _attributes(step: int, dialect: Dialect, tokens: int) -> dict[str, Any]:
    """A run is three model calls, four tool calls and its own span."""
    own: dict[str, Any]
    if step == RUN - 1:
        kind = names.RUN
        genai = {names.OPERATION: "invoke_agent", names.AGENT: "answer"}
        own = {names.RUN_COST: tokens * 1e-5, names.RUN_LARGEST_PROMPT: tokens, names.RUN_MODEL: "gpt-4o"}
        own |= {names.RUN_MODEL_CALLS: 3, names.RUN_TOOL_CALLS: 4, names.RUN_INPUT_TOKENS: 3 * tokens}
        inference = {"openinference.span.kind": "AGENT", "agent.name": "answer"}
    elif step % 2:
        kind = names.MODEL_CALL
        own = {names.MODEL: "gpt-4o", names.COST: tokens * 3e-6}
        genai = {names.OPERATION: "chat", names.PROVIDER: "openai", names.REQUEST_MODEL: "gpt-4o"}
        genai |= {names.RESPONSE_MODEL: "gpt-4o-2024-08-06", names.INPUT_TOKENS: tokens, names.OUTPUT_TOKENS: 90}
        inference = {"openinference.span.kind": "LLM", "llm.system": "openai", "llm.model_name": "gpt-4o-2024-08-06"}
        inference |= {"llm.token_count.prompt": tokens, "llm.token_count.completion": 90}
        inference |= {"llm.token_count.total": tokens + 90, "llm.invocation_parameters": '{"model": "gpt-4o"}'}
        for number, role in enumerate(("system", "user", "assistant", "tool")):
            message = f"llm.input_messages.{number}.message"
            inference |= {f"{message}.role": role, f"{message}.content": "Where is my order? " * 3}
    else:
        kind = names.TOOL_CALL
        genai = {names.OPERATION: "execute_tool", names.TOOL: TOOLS[step // 2]}
        own = {}
        inference = {"openinference.span.kind": "TOOL", "tool.name": TOOLS[step // 2], "input.value": '{"order": 7}'}
    own |= {names.KIND: kind, names.RUN_ID: _RUN_TEXT, names.RUN_NAME: "answer"}
    return {"guard": genai | own, "genai": genai, "openinference": inference}[dialect] | {names.SESSION: _SESSION}


def _id(raw: bytes, encoding: Encoding) -> bytes:
    return raw.hex().encode() if encoding == "json" else raw


def _time(nanos: int, encoding: Encoding) -> bytes:
    return b"%d" % nanos if encoding == "json" else nanos.to_bytes(8, "little")


@cache
def _pattern(number: int, step: int, dialect: Dialect, encoding: Encoding, failing: bool) -> bytes:
    """One encoded span, as a format string."""
    rng = random.Random(f"{number} {step}")
    closes = step == RUN - 1
    group = ScopeSpans()
    span = group.spans.add(
        trace_id=_TRACE,
        span_id=_RUN if closes else _SPAN,
        parent_span_id=b"" if closes else _RUN,
        name="answer" if closes else "call",
        start_time_unix_nano=_START,
        end_time_unix_nano=_END,
        status={"code": 2 if rng.random() < 0.01 or (failing and step == 0) else 0},
        attributes=pairs(_attributes(step, dialect, rng.randrange(500, 3000))),
    )
    span.attributes.extend(pairs({"output.value": rng.randbytes((SPAN_BYTES - span.ByteSize() - 23) // 2).hex()}))
    encoded = (as_json(span) if encoding == "json" else group.SerializeToString()).replace(b"%", b"%%")
    marks = {"trace": _id(_TRACE, encoding), "span": _id(_SPAN, encoding), "run": _id(_RUN, encoding)}
    marks |= {"start": _time(_START, encoding), "end": _time(_END, encoding)}
    for name, mark in (marks | {"session": _SESSION.encode(), "text": _RUN_TEXT.encode()}).items():
        encoded = encoded.replace(mark, f"%({name})s".encode())
    return encoded


def _spans(dialect: Dialect, encoding: Encoding, failing: bool, clock: Callable[[], float]) -> Iterator[bytes]:
    rng = random.Random()
    fields = dict[bytes, bytes]()  # unseeded, since a store that is used again knows a repeat
    for run in count():
        if run % 2 == 0:
            fields[b"session"] = rng.randbytes(6).hex().encode()
        run_id = rng.randbytes(8)
        pattern = rng.randrange(_PATTERNS)
        fields |= {b"trace": _id(rng.randbytes(16), encoding), b"run": _id(run_id, encoding)}
        fields[b"text"] = run_id.hex().encode()
        for step in range(RUN):
            start = int(clock() * 1e9)
            fields[b"span"] = _id(rng.randbytes(8), encoding)
            fields[b"start"] = _time(start, encoding)
            fields[b"end"] = _time(start + 10**6 + rng.getrandbits(20), encoding)
            yield _pattern(pattern, step, dialect, encoding, failing) % fields


def batches(
    dialect: Dialect = "guard",
    encoding: Encoding = "protobuf",
    *,
    service: str = "shop",
    failing: bool = False,
    clock: Callable[[], float] = time.time,
) -> Iterator[bytes]:
    """Without end. Runs straddle batches, as an exporter's do, and each session has two."""
    spans = islice(_spans(dialect, encoding, failing, clock), RUN // 2, None)
    while True:
        some = islice(spans, BATCH)
        request = ExportTraceServiceRequest()
        resource = request.resource_spans.add(resource={"attributes": pairs({names.SERVICE: service})})
        group = resource.scope_spans.add(scope={"name": dialect})
        if encoding == "json":
            group.spans.add()
            yield as_json(request).replace(b"[{}]", b"[%s]" % b",".join(some))
        else:
            group.MergeFromString(b"".join(some))
            yield request.SerializeToString()


def spread_over(seconds: float, spans: int, *, ending: float) -> Callable[[], float]:
    """A clock that takes so long over so many spans."""
    return count(ending - seconds, seconds / spans).__next__
