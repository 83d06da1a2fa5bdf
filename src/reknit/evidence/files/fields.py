"""Ids, times and numbers as exports write them, and the span that they make. What is wrong raises ValueError."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from hashlib import blake2b
from typing import Annotated, Any, Final

from msgspec import Meta

from reknit.evidence.attributes import UNENDED
from reknit.evidence.files.base import Json
from reknit.evidence.otlp.decoding import origin
from reknit.protocol.records import Event, Span

Id = str | int | None
Moment = str | float
Count = Annotated[int, Meta(ge=0, lt=10**12)]
Amount = Annotated[float, Meta(ge=0, lt=1e12)]

_HEX: Final = re.compile(r"(?:0x)?([0-9a-f]+)")
_ROUNDED: Final = re.compile(r"\d([.,]\d+)?e\+\d+")
_NUMBER: Final = re.compile(r"\d+(\.\d*)?")
_SHORTEST_UNIQUE_ID: Final = 16
_DEEPEST: Final = 8


@lru_cache(maxsize=256)  # a trace's id and a parent's come again and again
def hex_id(given: Id, size: int) -> str | None:
    """An id as `size` bytes of hex. One that is not a number in hex, such as a UUID, is hashed to one."""
    text = f"{given:x}" if isinstance(given, int) else (given or "").lower()
    if text in ("", "none"):
        return None
    if (found := _HEX.fullmatch(text)) and len(found[1]) <= 2 * size:
        return found[1].zfill(2 * size) if found[1].strip("0") else None
    if _ROUNDED.fullmatch(text):
        raise ValueError(f"the id {given} was rounded by a spreadsheet; give the file as it was exported")
    if len(digits := text.replace("-", "")) == 2 * size and _HEX.fullmatch(digits):
        return digits  # a UUID stays as its owner would search for it
    return blake2b(text.encode(errors="replace"), digest_size=size).hexdigest()


def made_up_id(*parts: object) -> str:
    """A trace id for a run that has none, the same whenever its parts are."""
    return blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def is_unique(id: str) -> bool:
    """Whether an id is long enough to be a random one. Local models and mocks count theirs from 0 each time."""
    return len(id) >= _SHORTEST_UNIQUE_ID


def seconds(moment: Moment) -> float:
    """A time in ISO 8601, or as a count since the epoch whose size tells its unit."""
    if isinstance(moment, float) and 0 <= moment < 1e10:
        return moment
    try:
        if isinstance(moment, str) and not _NUMBER.fullmatch(moment):
            parsed = datetime.fromisoformat(moment.strip('"'))  # Langfuse's CSV quotes its times twice
            readings = [(parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()]
        else:
            readings = [float(moment) / unit for unit in (1, 1e3, 1e6, 1e9)]
    except (ValueError, OverflowError):
        readings = []
    for reading in readings:
        if 0 <= reading < 1e10:
            return reading
    raise ValueError(f"{str(moment)[:60]!r} is not a time in ISO 8601, such as 2026-10-01T09:00:00Z")


def flattened(attributes: Mapping[str, Any], prefix: str = "", depth: int = 0) -> Json:
    """Nested attributes under their dotted names, without the empty cells of a table."""
    flat: Json = {}
    for key, value in attributes.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, dict) and depth < _DEEPEST and not f"{prefix}{key}".endswith(_CONTENT):
            flat |= flattened(value, f"{prefix}{key}.", depth + 1)
        elif value is not None and value == value:  # pandas fills a gap with NaN
            flat[prefix + key] = value
    return flat


_CONTENT: Final = (".value", ".arguments", ".result", "parameters")  # attributes that are JSON as a whole


def make_span(
    *,
    name: str | None,
    trace_id: Id,
    span_id: Id,
    parent_id: Id,
    start: float,
    end: float | None,
    resource: Json,
    attributes: Json,
    error: bool = False,
    message: object = None,
    events: tuple[Event, ...] = (),
) -> Span:
    """A span from an export's fields. With no `end`, it was still under way."""
    trace = hex_id(trace_id, 16)
    own = hex_id(span_id, 8)
    if not trace or not own:
        raise ValueError(f"the span {(name or '')[:80]!r} lacks a trace id or a span id")
    if end is None:
        attributes[UNENDED] = True
    scope, version = origin(resource)
    return Span(
        service=scope.service,
        environment=scope.environment,
        version=version,
        trace_id=trace,
        span_id=own,
        parent_id=hex_id(parent_id, 8),
        name=name or "",
        start=start,
        duration=0.0 if end is None else max(0.0, end - start),
        error=error,
        message=str(message or ""),
        attributes=attributes,
        events=events,
    )


def present(attributes: Json) -> Json:
    """The attributes that have a value."""
    return {key: value for key, value in attributes.items() if value is not None}


def first_of(found: Mapping[str, Any], *keys: str) -> Any:
    """The first of these members that is not null."""
    for key in keys:
        if (value := found.get(key)) is not None:
            return value
    return None
