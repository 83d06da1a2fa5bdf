"""Langfuse's observations: a downloaded trace, a page of its API, or an export in JSON or CSV."""

import re
from functools import lru_cache
from typing import Any, Final

import msgspec
from msgspec import Struct

from reknit.evidence.attributes import ARGUMENTS, CACHE_WRITE_1H_TOKENS, REASONING_TOKENS, RESULT, TOTAL_TOKENS
from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import Amount, Count, Moment, make_span, present, seconds
from reknit.evidence.recorded_signs import parsed
from reknit.formats.members import members_of
from reknit.formats.protojson import snake_case
from reknit.protocol import names
from reknit.protocol.records import Span

_TYPES: Final = "GENERATION SPAN EVENT AGENT TOOL CHAIN RETRIEVER EVALUATOR EMBEDDING GUARDRAIL".split()  # noqa: SIM905
_MODEL_CALLS: Final = ("GENERATION", "EMBEDDING")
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

    def claims(self, document: Json) -> bool:
        """An observation, by its type, or a trace with its observations."""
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
        observations = [document] if "type" in document else document.get("observations")
        if not isinstance(observations, list) or not all(isinstance(one, dict) for one in observations):
            raise ValueError("this is a Langfuse trace without its calls; export the observations instead")
        session = members_of(document.get("trace") or document).get("sessionId")
        return [_span(observation, session) for observation in observations]


def _span(observation: Json, session: Any) -> Span:
    fields = {snake_case(key): value for key, value in observation.items() if value != ""}
    for key in ("usage_details", "cost_details"):
        if isinstance(fields.get(key), str):
            fields[key] = parsed(fields[key])
    raw = msgspec.convert(fields, _Observation, strict=False)
    attributes: Json = {names.OPERATION: "invoke_agent" if raw.type == "AGENT" else "invoke_workflow"}
    if raw.type == "TOOL":
        attributes = {names.OPERATION: "execute_tool", names.TOOL: raw.name, ARGUMENTS: raw.input, RESULT: raw.output}
    elif raw.type in _MODEL_CALLS:
        attributes = {names.OPERATION: "chat", names.REQUEST_MODEL: raw.model or raw.provided_model_name}
        attributes[names.COST] = _cost(raw)
    start = seconds(raw.start_time)
    end = start if raw.type == "EVENT" else None
    return make_span(
        name=raw.name,
        trace_id=raw.trace_id,
        span_id=raw.id,
        parent_id=raw.parent_observation_id,
        start=start,
        end=seconds(raw.end_time) if raw.end_time else end,
        resource={names.SERVICE: _service(raw.metadata), names.ENVIRONMENT: raw.environment},
        attributes=present({**attributes, **_usage(raw), names.SESSION: raw.session_id or session}),
        error=raw.level == "ERROR",
        message=raw.status_message,
    )


def _service(metadata: Any) -> Any:
    if not metadata or (isinstance(metadata, str) and names.SERVICE not in metadata):
        return None
    return members_of(parsed(members_of(parsed(metadata)).get("resourceAttributes"))).get(names.SERVICE)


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
