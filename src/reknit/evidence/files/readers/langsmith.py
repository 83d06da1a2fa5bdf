"""LangSmith's runs, from its API, its SDK or its command."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Final

import msgspec
from msgspec import Struct

from reknit.evidence.attributes import ARGUMENTS, RESULT, UNSEEN_CALLS, count, label
from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import Amount, Count, Moment, first_of, make_span, present, seconds
from reknit.evidence.files.replies import Reply, read_reply
from reknit.evidence.files.usage import find_usage, read_usage, usage_attributes
from reknit.formats import Usage
from reknit.formats.members import members_of
from reknit.protocol import names
from reknit.protocol.records import Span

_RUN_TYPES: Final = ("llm", "embedding", "tool", "chain", "agent", "retriever", "prompt", "parser")


class _Run(Struct):
    run_type: str
    start_time: Moment
    id: str | None = None
    run_id: str | None = None
    trace_id: str | None = None
    parent_run_id: str | None = None
    name: str | None = None
    end_time: Moment | None = None
    error: Any = None
    status: str | None = None
    session_name: str | None = None  # the project
    extra: Json | None = None
    inputs: Any = None
    outputs: Any = None
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_token_details: Json | None = None
    token_usage: Json | None = None
    total_cost: Amount | None = None
    costs: dict[str, Amount | None] | None = None
    child_runs: list[Json] | None = None


class LangSmith(FileReader):
    """Reads one run, which is LangSmith's word for a span, and those nested in it."""

    name = "langsmith"
    columns = _Run.__struct_fields__
    marking_columns = ("run_type", "start_time")

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__(note)
        self._roots: list[Span] = []
        self._sent = Counter[str]()  # by trace, the input tokens of its model calls

    def claims(self, document: Json) -> bool:
        """By its type of run."""
        return "run_type" in document and "start_time" in document

    def read(self, document: Json, place: Place) -> Records:
        """Their spans. A root that adds up tokens waits until its calls are known."""
        for span in _spans(document, None, None):
            sent = count(span.attributes.get(names.INPUT_TOKENS))
            if span.attributes[names.OPERATION] == "chat":
                self._sent[span.trace_id] += sent
            elif sent and span.parent_id is None:
                self._roots.append(span)
                continue
            yield span

    def end(self) -> Records:
        """The roots. One that counts more than its calls do was cut by a page or a filter, so its cost is unknown."""
        for root in self._roots:
            is_cut = 0 < self._sent[root.trace_id] < root.attributes[names.INPUT_TOKENS]
            yield replace(root, attributes={**root.attributes, UNSEEN_CALLS: True}) if is_cut else root


def _spans(document: Json, trace_id: str | None, parent_id: str | None) -> Iterator[Span]:
    raw = msgspec.convert(document, _Run, strict=False)
    raw.run_type = raw.run_type.strip().lower()
    if raw.run_type not in _RUN_TYPES:
        raise ValueError(f"the run_type {raw.run_type[:40]!r} is not one that Reknit knows")
    own_id = raw.id or raw.run_id
    parent_id = raw.parent_run_id or parent_id
    trace_id = raw.trace_id or trace_id or (None if parent_id else own_id)
    metadata = members_of((raw.extra or {}).get("metadata") or document.get("custom_metadata"))
    attributes = {**_attributes(raw, metadata), names.SESSION: first_of(metadata, "session_id", "thread_id")}
    yield make_span(
        name=raw.name,
        trace_id=trace_id,
        span_id=own_id,
        parent_id=parent_id,
        start=seconds(raw.start_time),
        end=seconds(raw.end_time) if raw.end_time else None,
        resource={names.SERVICE: raw.session_name},
        attributes=present(attributes),
        error=bool(raw.error) or raw.status == "error" or members_of(_output(raw)).get("status") == "error",
        message=raw.error,
    )
    for child in raw.child_runs or ():
        yield from _spans(child, trace_id, own_id)


def _attributes(raw: _Run, metadata: Any) -> Json:
    if raw.run_type == "tool":
        output = _output(raw)
        result = output.get("content") if isinstance(output, dict) and "tool_call_id" in output else output
        return {names.OPERATION: "execute_tool", names.TOOL: raw.name, ARGUMENTS: raw.inputs, RESULT: result}
    if raw.run_type not in ("llm", "embedding"):  # it adds up the usage below it, which counts only if that is missing
        return {names.OPERATION: "invoke_workflow", **usage_attributes(_own_usage(raw), None, None)}
    usage, answered_by, _ = find_usage({**members_of(raw.outputs), "reply": _reply(raw.outputs)} if raw.outputs else {})
    asked = members_of((raw.extra or {}).get("invocation_params"))
    model = metadata.get("ls_model_name") or first_of(asked, "model", "model_name") or answered_by
    cost = raw.total_cost or (raw.costs or {}).get("total_cost")
    priced = usage_attributes(usage or _own_usage(raw), label(answered_by or model), cost)
    attributes = {names.OPERATION: "chat", names.REQUEST_MODEL: model, **priced}
    if raw.outputs and not raw.error:
        _read_reply(raw.outputs).add_signs(attributes)
    return attributes


def _read_reply(outputs: Any) -> Reply:
    match outputs:
        case {"generations": [[dict(generation), *_], *_] | [dict(generation), *_]}:
            reply = read_reply(generation.get("message") or generation.get("text"))
            reply.finish = reply.finish or members_of(generation.get("generation_info")).get("finish_reason")
            return reply
    return read_reply(outputs)


def _own_usage(raw: _Run) -> Usage | None:
    counts = raw.token_usage or {
        "prompt_tokens": raw.prompt_tokens,
        "completion_tokens": raw.completion_tokens or 0,
        "total_tokens": raw.total_tokens,
    }
    if raw.prompt_token_details:
        counts["prompt_token_details"] = raw.prompt_token_details
    return read_usage(counts)


def _reply(outputs: Any) -> Any:
    match outputs:
        case {"generations": [[{"message": dict(message)}, *_], *_] | [{"message": dict(message)}, *_]}:
            return message.get("kwargs", message)
    return None


def _output(raw: _Run) -> Any:
    """What a tool returned; for a message, its fields."""
    if raw.run_type != "tool" or not isinstance(raw.outputs, dict):
        return None
    output = raw.outputs.get("output", raw.outputs)
    return output.get("kwargs") if isinstance(output, dict) and "lc" in output else output
