"""Zipkin's spans, in version 2 of its JSON."""

from typing import Final

import msgspec
from msgspec import Struct

from reknit.evidence.attributes import INSTRUMENTOR
from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.files.fields import make_span, seconds
from reknit.evidence.recorded_signs import parsed
from reknit.protocol import names
from reknit.protocol.records import Event

_FLAGS: Final = {"true": True, "True": True, "false": False, "False": False}


class _Endpoint(Struct, rename="camel"):
    service_name: str | None = None


class _Annotation(Struct):
    timestamp: float = 0
    value: str = ""


class _ZipkinSpan(Struct, rename="camel"):
    trace_id: str
    id: str
    parent_id: str | None = None
    name: str | None = None
    timestamp: float = 0  # microseconds
    duration: float | None = None
    shared: bool | None = None
    local_endpoint: _Endpoint | None = None
    tags: Json | None = None
    annotations: list[_Annotation] | None = None


class Zipkin(FileReader):
    """Reads one span."""

    name = "zipkin"

    def claims(self, document: Json) -> bool:
        """By its ids, with an endpoint or with tags."""
        has_ids = "traceId" in document and "id" in document
        return has_ids and ("localEndpoint" in document or isinstance(document.get("tags"), dict))

    def read(self, document: Json, place: Place) -> Records:
        """The span. All its tags are text, so the guard's own flags are read back."""
        raw = msgspec.convert(document, _ZipkinSpan, strict=False)
        tags = raw.tags or {}
        flags = {key: _FLAGS.get(str(value), value) for key, value in tags.items() if key.startswith("reknit.")}
        if library := tags.get("otel.library.name"):
            tags.setdefault(INSTRUMENTOR, library)
        start = seconds(raw.timestamp / 1e6)
        yield make_span(
            name=raw.name,
            trace_id=raw.trace_id,
            span_id=f"{raw.id} shared" if raw.shared else raw.id,  # a server's half has its client's id
            parent_id=raw.id if raw.shared else raw.parent_id,
            start=start,
            end=None if raw.duration is None else start + raw.duration / 1e6,
            resource={**tags, names.SERVICE: (raw.local_endpoint or _Endpoint()).service_name},
            attributes=tags | flags,
            error=tags.get("error", "false") not in ("false", False) or tags.get("otel.status_code") == "ERROR",
            message=tags.get("otel.status_description") or tags.get("error"),
            events=tuple(map(_event, raw.annotations or ())),
        )


def _event(annotation: _Annotation) -> Event:
    """OpenTelemetry's exporters write an event as its name and its attributes in JSON, some without the braces."""
    text = annotation.value
    match parsed(f"{{{text}}}" if text.startswith('"') else text):
        case dict(named) if len(named) == 1 and isinstance(attributes := next(iter(named.values())), dict):
            return Event(next(iter(named)), annotation.timestamp / 1e6, attributes)
    return Event(text, annotation.timestamp / 1e6)
