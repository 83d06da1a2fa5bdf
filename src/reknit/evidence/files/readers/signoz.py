"""SigNoz's spans: a download from its traces page in JSON Lines or CSV, or the rows of a raw query."""

from typing import Any, Final

import msgspec
from msgspec import Struct

from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import Moment, flattened, make_span, seconds
from reknit.evidence.recorded_signs import parsed
from reknit.formats.members import members_of
from reknit.protocol.records import Event

_ATTRIBUTES: Final = ("attributes", "attributes_string", "attributes_number", "attributes_bool")
_RESOURCE: Final = ("resource", "resources_string")
_OF_AGENTS: Final = ("gen_ai.", "llm.", "ai.", "openinference.", "traceloop.", "reknit.")


class _Row(Struct):
    trace_id: str
    span_id: str
    timestamp: Moment
    duration_nano: float
    parent_span_id: str | None = None
    name: str | None = None
    has_error: bool | None = None
    status_code_string: str | None = None
    status_message: Any = None
    events: list[Any] | None = None


class SigNozExport(FileReader):
    """Reads one row."""

    name = "signoz"
    columns = (*_Row.__struct_fields__, *_ATTRIBUTES, *_RESOURCE)
    marking_columns = ("span_id", "duration_nano")

    def claims(self, document: Json) -> bool:
        """By its names for a span's id and duration."""
        return "duration_nano" in document and "span_id" in document

    def read(self, document: Json, place: Place) -> Records:
        """The span. A download has only the columns that the page showed, which may leave out all that matters."""
        if not any(key in _ATTRIBUTES or key.startswith(_OF_AGENTS) for key in (*document, *place.outer)):
            raise ValueError("this SigNoz export has no attributes; download it again with all columns")
        raw = msgspec.convert({"timestamp": place.outer.get("timestamp"), **document}, _Row, strict=False)
        columns = flattened({key: value for key, value in document.items() if "." in key and value != ""})
        start = seconds(raw.timestamp)
        yield make_span(
            name=raw.name,
            trace_id=raw.trace_id,
            span_id=raw.span_id,
            parent_id=raw.parent_span_id,
            start=start,
            end=start + raw.duration_nano / 1e9,
            resource=columns | _joined(document, _RESOURCE),
            attributes=columns | _joined(document, _ATTRIBUTES),
            error=bool(raw.has_error) or raw.status_code_string == "Error",
            message=raw.status_message,
            events=tuple(_event(members_of(parsed(event)), start) for event in raw.events or ()),
        )


def _joined(row: Json, columns: tuple[str, ...]) -> Json:
    joined: Json = {}
    for column in filter(row.get, columns):
        if not isinstance(row[column], dict):
            raise ValueError(f"{column} must be an object in JSON")
        joined |= flattened(row[column])
    return joined


def _event(event: Any, start: float) -> Event:
    time = seconds(msgspec.convert(event.get("timeUnixNano") or start, Moment))
    return Event(str(event.get("name")), time, members_of(event.get("attributes") or event.get("attributeMap")))
