"""Phoenix's spans: its data frame in JSON or CSV, or a page of its API."""

from collections.abc import Iterator
from typing import Any, Final

import msgspec
from msgspec import Struct, field

from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import Count, Id, Moment, flattened, make_span, seconds
from reknit.formats.members import members_of
from reknit.protocol.records import Event, Span

_SPAN_ID: Final = "context.span_id"
_TRACE_ID: Final = "context.trace_id"
_ATTRIBUTE: Final = "attributes."
_COUNTS: Final = "llm.token_count."


class _Event(Struct):
    name: str = ""
    timestamp: Moment | None = None
    attributes: Json | None = None


class _PhoenixSpan(Struct):
    start_time: Moment
    span_id: Id = field(name=_SPAN_ID, default=None)
    trace_id: Id = field(name=_TRACE_ID, default=None)
    parent_id: Id = None
    name: str | None = None
    span_kind: str | None = None
    end_time: Moment | None = None
    status_code: str | None = None
    status_message: Any = None
    events: list[_Event] | str | None = None  # in CSV, as Python prints them


class Phoenix(FileReader):
    """Reads one span, or a whole frame that was saved by columns."""

    name = "phoenix"
    columns = _PhoenixSpan.__struct_encode_fields__
    marking_columns = (_SPAN_ID, _TRACE_ID)

    def claims(self, document: Json) -> bool:
        """By its flattened ids, or by the kind and the status beside its context."""
        return _TRACE_ID in document or (
            "span_kind" in document and "status_code" in document and "context" in document
        )

    def read(self, document: Json, place: Place) -> Records:
        """The spans."""
        return map(_span, _rows(document) if isinstance(document.get(_TRACE_ID), dict) else [document])


def _rows(frame: Json) -> Iterator[Json]:
    columns = msgspec.convert(frame, dict[str, Json])
    for index in columns[_TRACE_ID]:
        yield {_SPAN_ID: index} | {name: cells.get(index) for name, cells in columns.items()}


def _span(row: Json) -> Span:
    cells = {key: value for key, value in row.items() if value is not None and value == value}  # pandas has NaN
    raw = msgspec.convert(cells | flattened(members_of(row.get("context")), "context."), _PhoenixSpan, strict=False)
    given = {key.removeprefix(_ATTRIBUTE): value for key, value in cells.items() if key.startswith(_ATTRIBUTE)}
    attributes = flattened({**members_of(row.get("attributes")), **given})
    for key, value in attributes.items():
        if key.startswith(_COUNTS):
            attributes[key] = _count(key, value)
    if raw.span_kind and raw.span_kind != "UNKNOWN":
        attributes.setdefault("openinference.span.kind", raw.span_kind)
    start = seconds(raw.start_time)
    events = raw.events if isinstance(raw.events, list) else []
    return make_span(
        name=raw.name,
        trace_id=raw.trace_id,
        span_id=raw.span_id,
        parent_id=raw.parent_id,
        start=start,
        end=seconds(raw.end_time) if raw.end_time else None,
        resource={},
        attributes=attributes,
        error=raw.status_code == "ERROR",
        message=raw.status_message,
        events=tuple(Event(one.name, seconds(one.timestamp or start), one.attributes or {}) for one in events),
    )


def _count(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return msgspec.convert(value, Count, strict=False)
    except msgspec.ValidationError:
        raise ValueError(f"{key} is {str(value)[:40]!r}, which is not a whole number in plain digits") from None
