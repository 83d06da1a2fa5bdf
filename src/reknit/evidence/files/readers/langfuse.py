"""Langfuse's observations: a downloaded trace, a page of its API, or an export in JSON or CSV."""

import re
from collections import deque
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import chain
from typing import Any, Final

import msgspec
from msgspec import Struct

from reknit.evidence.attributes import (
    ARGUMENTS,
    CACHE_WRITE_1H_TOKENS,
    INSTRUMENTOR,
    REASONING_TOKENS,
    RESULT,
    TOTAL_TOKENS,
    UNSEEN_CALLS,
    count,
)
from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import Amount, Count, Moment, first_of, hex_id, make_span, present, seconds
from reknit.evidence.files.replies import read_reply
from reknit.evidence.recorded_signs import parsed
from reknit.formats.members import members_of
from reknit.formats.protojson import snake_case
from reknit.protocol import names
from reknit.protocol.records import Span

_TYPES: Final = "GENERATION SPAN EVENT AGENT TOOL CHAIN RETRIEVER EVALUATOR EMBEDDING GUARDRAIL".split()  # noqa: SIM905
_MODEL_CALLS: Final = ("GENERATION", "EMBEDDING")
_PAID_STEPS: Final = ("TOOL", "RETRIEVER", "EVALUATOR", "GUARDRAIL")
_OPENINFERENCE_KIND: Final = "openinference.span.kind"
_INFERRED: Final = {INSTRUMENTOR: "langfuse span"}  # so that it counts once with a tool's own observation in it
_MOST_UNDECIDED: Final = 2000  # spans that wait for the reply which asked for them, since exports come newest first
_COUNTS: Final = {
    names.INPUT_TOKENS: "input|^prompt_tokens$",
    names.OUTPUT_TOKENS: "output|^completion_tokens$",
    names.CACHE_READ_TOKENS: "cache_read|(?<!un)cached",
    names.CACHE_WRITE_TOKENS: "cache_creation|cache_write|ephemeral",
    CACHE_WRITE_1H_TOKENS: "1h",
    REASONING_TOKENS: "reasoning|thoughts",
    TOTAL_TOKENS: "^total$",
}


class _OlderUsage(Struct):
    input: Count | None = None
    output: Count | None = None
    total: Count | None = None
    unit: str | None = None


class _Observation(Struct):
    id: str
    trace_id: str
    start_time: Moment
    type: str
    end_time: Moment | None = None
    parent_observation_id: str | None = None
    name: str | None = None
    environment: str | None = None
    session_id: str | None = None
    level: str | None = None
    status_message: Any = None
    model: str | None = None
    provided_model_name: str | None = None
    usage_details: dict[str, Amount | None] | None = None
    usage: _OlderUsage | None = None
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    input_usage: Count | None = None
    output_usage: Count | None = None
    cost_details: dict[str, Amount | None] | None = None
    total_cost: Amount | None = None
    calculated_total_cost: Amount | None = None
    input: Any = None
    output: Any = None
    metadata: Any = None


class Langfuse(FileReader):
    """Reads each observation as Langfuse has read it, since the attributes that it came with do not always survive."""

    name = "langfuse"
    columns = _Observation.__struct_fields__
    marking_columns = ("id", "trace_id", "type", "start_time")

    def __init__(self, note: Callable[[str], None]) -> None:
        super().__init__(note)
        self._asked: set[tuple[str, str | None]] = set()  # traces, and the tools that their models asked for
        self._listed = 0  # the most items that a page of the API says there are
        self._read = 0
        self._undecided: deque[_Observation] = deque()

    def claims(self, document: Json) -> bool:
        """An observation, by its type; a trace with its observations; or a page of either."""
        if page := _page(document):
            return self.claims(page[0])
        if "traceId" in document or "trace_id" in document:
            has_start = "startTime" in document or "start_time" in document
            if has_start and "id" in document and document.get("type") in _TYPES:
                return True
        match document.get("observations"):
            case [{"traceId": _} | {"trace_id": _}, *_]:
                return True
            case list():
                return "htmlPath" in document or "scores" in document or "trace" in document
        return "bookmarked" in document and "timestamp" in document

    def read(self, document: Json, place: Place) -> Records:
        """The spans of the observations."""
        if page := _page(document):
            self._listed = max(self._listed, count(document["meta"]["totalItems"]))
            return chain.from_iterable(map(self._spans, msgspec.convert(page, list[Json])))
        return self._spans(document)

    def _spans(self, document: Json) -> Records:
        self._read += 1
        observations = [document] if "type" in document else document.get("observations")
        if not isinstance(observations, list) or not all(isinstance(one, dict) for one in observations):
            raise ValueError("this is a Langfuse trace without its calls; export the observations instead")
        session = members_of(document.get("trace") or document).get("sessionId")
        for observation in observations:
            raw = _converted(observation)
            raw.session_id = raw.session_id or session
            if raw.type == "SPAN":
                self._undecided.append(raw)
            else:
                yield _span(raw, self._attributes(raw))
            if len(self._undecided) > _MOST_UNDECIDED:
                yield self._decided(self._undecided.popleft())

    def end(self) -> Records:
        """The spans that were still held."""
        if self._read < self._listed:
            self.note(f"Langfuse lists {self._listed:,} items, and the files hold {self._read:,}. Give every page.")
        return map(self._decided, self._undecided)

    def _attributes(self, raw: _Observation) -> Json:
        if raw.type == "TOOL":
            return _tool_call(raw, _tool_name(raw) or raw.name)
        if raw.type not in _MODEL_CALLS:
            return {names.OPERATION: "invoke_agent" if raw.type == "AGENT" else "invoke_workflow", **_usage(raw)}
        model = raw.model or raw.provided_model_name
        asked = _in_metadata(raw.metadata, "attributes", names.REQUEST_MODEL).get(names.REQUEST_MODEL)
        attributes = {names.OPERATION: "chat", names.REQUEST_MODEL: asked or model, names.RESPONSE_MODEL: model}
        attributes |= {**_usage(raw), names.COST: _cost(raw)}
        if raw.output is not None and raw.type == "GENERATION" and raw.level != "ERROR":
            reply = read_reply(raw.output)
            reply.add_signs(attributes)
            self._asked.update((raw.trace_id, tool) for tool in reply.tools)
        return attributes

    def _decided(self, raw: _Observation) -> Span:
        """Older versions and plain decorators record a tool call as a span like any other."""
        if tool := _tool_name(raw):
            return _span(raw, _tool_call(raw, tool) | _INFERRED)
        if (raw.trace_id, raw.name) in self._asked:
            return _span(raw, _tool_call(raw, raw.name) | _INFERRED)
        return _span(raw, self._attributes(raw))


def _page(document: Json) -> list[Any]:
    if "meta" in document:
        match document:
            case {"meta": {"totalItems": _}, "data": [dict(), *_] as items}:
                return list(items)
    return []


def _converted(observation: Json) -> _Observation:
    fields = {snake_case(key): value for key, value in observation.items() if value != ""}
    for key in ("usage_details", "cost_details"):
        if isinstance(fields.get(key), str):
            fields[key] = parsed(fields[key])
    raw = msgspec.convert(fields, _Observation, strict=False)
    raw.start_time = seconds(raw.start_time)
    raw.end_time = seconds(raw.end_time) if raw.end_time else None
    if not (hex_id(raw.trace_id, 16) and hex_id(raw.id, 8)):
        raise ValueError(f"the span {(raw.name or '')[:80]!r} lacks a trace id or a span id")
    hex_id(raw.parent_observation_id, 8)  # a refusal must come while its line is known
    return raw


def _tool_name(raw: _Observation) -> Any:
    """The tool that the span's own attributes name. An observation's name may be a sentence about it."""
    sent = _in_metadata(raw.metadata, "attributes", "tool.name")
    return first_of(sent, names.TOOL, "tool.name") if sent.get(_OPENINFERENCE_KIND, "TOOL") == "TOOL" else None


def _tool_call(raw: _Observation, tool: Any) -> Json:
    """LangChain's tools answer with a message, whose id is new each time."""
    attributes = {names.OPERATION: "execute_tool", names.TOOL: tool, ARGUMENTS: raw.input, RESULT: raw.output}
    if isinstance(raw.output, str) and "tool_call_id" not in raw.output:
        return attributes
    output = members_of(parsed(raw.output))
    message = members_of(output.get("kwargs")) or output
    if "tool_call_id" in message:
        attributes[RESULT] = message.get("content")
        attributes[names.ERROR_TYPE] = "tool_error" if message.get("status") == "error" else None
    return attributes


def _span(raw: _Observation, attributes: Json) -> Span:
    resource = _in_metadata(raw.metadata, "resourceAttributes", names.SERVICE)
    if raw.type in _PAID_STEPS and _cost(raw):  # only a model call's cost is added up
        attributes[UNSEEN_CALLS] = True
    start = seconds(raw.start_time)
    end = start if raw.type == "EVENT" else None
    return make_span(
        name=raw.name,
        trace_id=raw.trace_id,
        span_id=raw.id,
        parent_id=raw.parent_observation_id,
        start=start,
        end=seconds(raw.end_time) if raw.end_time else end,
        resource={names.SERVICE: resource.get(names.SERVICE), names.ENVIRONMENT: raw.environment},
        attributes=present({**attributes, names.SESSION: raw.session_id}),
        error=raw.level == "ERROR",
        message=raw.status_message,
    )


def _in_metadata(metadata: Any, key: str, *sought: str) -> Mapping[str, Any]:
    """Attributes that came with the span. Metadata in JSON text is parsed only if it names what is sought."""
    if not metadata or (isinstance(metadata, str) and not any(name in metadata for name in sought)):
        return {}
    return members_of(parsed(members_of(parsed(metadata)).get(key)))


def _cost(raw: _Observation) -> float | None:
    details = raw.cost_details or {}
    return details.get("total") or raw.total_cost or raw.calculated_total_cost or sum(filter(None, details.values()))


def _usage(raw: _Observation) -> Json:
    """It takes cached and reasoning tokens out of the main counts, and lists them beside."""
    details = present(raw.usage_details or {}) or _older_details(raw)
    if not any(details.values()):  # it writes zeros for what it was not told
        return {}

    counts: Json = {}
    for kind, tokens in details.items():
        for name in _names_for(kind):
            counts[name] = counts.get(name, 0) + tokens
    return counts


@lru_cache(maxsize=256)
def _names_for(kind: str) -> tuple[str, ...]:
    """The counts of which one of its kinds of usage is a part."""
    return tuple(name for name, pattern in _COUNTS.items() if re.search(pattern, kind))


def _older_details(raw: _Observation) -> Json:
    if not (raw.usage or raw.input_usage or raw.prompt_tokens or raw.output_usage or raw.completion_tokens):
        return {}
    older = raw.usage or _OlderUsage()
    if older.unit not in (None, "TOKENS"):
        return {}
    sent = older.input or raw.input_usage or raw.prompt_tokens
    made = older.output or raw.output_usage or raw.completion_tokens
    return present({"input": sent, "output": made, "total": older.total})
