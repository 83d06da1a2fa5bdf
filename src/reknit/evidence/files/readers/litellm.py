"""LiteLLM's request logs: the payload that its callbacks write, or the rows of its spend logs."""

from typing import Any, Final

import msgspec
from msgspec import Struct, field

from reknit.evidence.files.base import Json, Place, Records
from reknit.evidence.files.fields import Amount, Count, Moment, first_of, seconds
from reknit.evidence.files.readers.request_log import LoggedRequest, RequestLog
from reknit.evidence.files.usage import read_usage
from reknit.evidence.recorded_signs import parsed
from reknit.formats import Usage
from reknit.formats.members import members_of

_NO_MODEL: Final = ("mcp", "file_", "_file", "batch", "vector_store", "fine_tuning")  # in a call's type


class _Row(Struct):
    call_type: str | None = None
    id: str | None = None
    request_id: str | None = None
    session_id: str | None = None
    trace_id: str | None = None
    start: Moment | None = field(name="startTime", default=None)
    end: Moment | None = field(name="endTime", default=None)
    model: str | None = None
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    response_cost: Amount | None = None
    spend: Amount | None = None
    cache_hit: bool | str | None = None
    status: str | None = None
    error_str: Any = None
    metadata: Any = None
    messages: Any = None
    proxy_server_request: Any = None
    response: Any = None


class LiteLlmLog(RequestLog):
    """Reads one row. The conversation is there only if LiteLLM was told to keep it."""

    name = "litellm"
    columns = _Row.__struct_encode_fields__
    marking_columns = ("request_id", "spend")
    is_general = False

    def claims(self, document: Json) -> bool:
        """By its names for a call's type or id, and for its cost."""
        is_call = "call_type" in document or "request_id" in document
        has_cost = "response_cost" in document or "spend" in document
        return (is_call and has_cost) or ("call_type" in document and "startTime" in document)

    def accepts(self, document: Json) -> bool:
        """Also a row from which the cost was left out."""
        return self.claims(document) or "call_type" in document

    def read(self, document: Json, place: Place) -> Records:
        """Nothing yet, as for any log of requests."""
        raw = msgspec.convert(document, _Row, strict=False)
        if not (raw.model or raw.call_type or raw.start):
            raise ValueError("this row has no model, type of call or time, so it is no request")
        id = raw.id or raw.request_id
        cost = raw.response_cost or raw.spend
        if not (cost or raw.total_tokens) and any(word in (raw.call_type or "") for word in _NO_MODEL):
            return ()
        if id and raw.start:  # pages and exports overlap
            if (id, raw.start) in self._seen:
                return ()
            self._seen.add((id, raw.start))
        metadata = members_of(parsed(raw.metadata))
        row = LoggedRequest(
            file_name=place.file_name,
            name=id or f"line {place.line}",
            session=raw.session_id or raw.trace_id,
            start=seconds(raw.start) if raw.start else None,
            end=seconds(raw.end) if raw.end else None,
            usage=_usage(raw, metadata),
            cost=cost,
            failure=_failure(raw, metadata),
        )
        request = members_of(parsed(raw.proxy_server_request))
        self._add(row, parsed(raw.messages) or first_of(request, "messages", "input"), parsed(raw.response))
        row.model = raw.model or row.model  # a response has the name that the proxy gives the model
        if str(raw.cache_hit).lower() == "true":  # it repeats the first call's tokens, and no provider was paid
            row.usage = Usage(0, 0)
            row.cost = None
        return ()


def _usage(raw: _Row, metadata: Any) -> Usage | None:
    """It writes zeros for what it does not know."""
    if not (raw.prompt_tokens or raw.completion_tokens):
        return None
    counts = {"prompt_tokens": raw.prompt_tokens or 0, "completion_tokens": raw.completion_tokens or 0}
    return read_usage(metadata.get("usage_object")) or read_usage({**counts, "total_tokens": raw.total_tokens})


def _failure(raw: _Row, metadata: Any) -> str | None:
    if (raw.status or metadata.get("status")) != "failure":
        return None
    return str(raw.error_str or members_of(metadata.get("error_information")).get("error_message") or "")
