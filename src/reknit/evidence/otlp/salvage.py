"""Reads what can be read of a request that does not parse, so that one bad value costs no other record."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final

import msgspec
from google.protobuf.message import DecodeError
from msgspec import Raw, Struct

from reknit.evidence.otlp import json_encoding
from reknit.evidence.otlp.limits import MAX_RECORDS, check_count, text_places

_HIGH: Final = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW: Final = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE: Final = re.compile(rb"%s(?!%s)|%s(?<!%s%s)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_MAX_REPAIRS: Final = 100_000
_REPAIRED: Final = "half of a character, as in text cut inside an emoji, was replaced"


class _Group(Struct, rename="camel"):
    scope: json_encoding.JsonScope | None = None
    spans: list[Raw] | None = None
    log_records: list[Raw] | None = None


class _RawOrigin(Struct):
    attributes: list[Raw] | None = None


class _Resource(Struct, rename="camel"):
    resource: _RawOrigin | None = None
    scope_spans: list[_Group] | None = None
    scope_logs: list[_Group] | None = None


class _Request(Struct, rename="camel"):
    resource_spans: list[_Resource] | None = None
    resource_logs: list[_Resource] | None = None


@dataclass(slots=True)
class Salvaged:
    """A request's resources without the records that could not be read, and why the first of those could not."""

    resources: list[Any]
    rejected: int = 0
    reason: str = ""


def salvage(body: bytes, records_key: str) -> Salvaged:
    """The `spans` or the `log_records` of a body. Raises msgspec's errors if it is no request at all."""
    repaired = without_lone_surrogates(body)
    request = msgspec.json.decode(repaired, type=_Request)
    of_spans = records_key == "spans"
    found = Salvaged((request.resource_spans if of_spans else request.resource_logs) or [])
    groups = [group for one in found.resources for group in (one.scope_spans if of_spans else one.scope_logs) or ()]
    check_count(sum(len(getattr(group, records_key) or ()) for group in groups), MAX_RECORDS, "records")
    for resource in found.resources:
        if resource.resource:
            resource.resource = _readable_origin(resource.resource, found)
    decoder = msgspec.json.Decoder(json_encoding.JsonSpan if of_spans else json_encoding.LogRecord, strict=False)
    for group in groups:
        kept = []
        for raw in getattr(group, records_key) or ():
            try:
                kept.append(decoder.decode(raw))
            except (msgspec.DecodeError, UnicodeError) as error:
                found.rejected += 1
                found.reason = found.reason or f"a record cannot be read: {str(error)[:300]}"
        setattr(group, records_key, kept)
    if repaired is not body:
        found.reason = found.reason or f"{_REPAIRED} by U+FFFD"
    return found


def _readable_origin(origin: _RawOrigin, found: Salvaged) -> json_encoding.JsonResource:
    """A resource without the attributes that cannot be read, since all of its records depend on it."""
    kept = []
    for raw in origin.attributes or ():
        try:
            kept.append(msgspec.json.decode(raw, type=json_encoding.KeyValue, strict=False))
        except (msgspec.DecodeError, UnicodeError) as error:
            found.reason = found.reason or f"an attribute of a resource cannot be read: {str(error)[:300]}"
    return json_encoding.JsonResource(kept)


def parse_protobuf(body: bytes, kind: Any) -> tuple[Any, str]:
    """A message of this class, and a warning if its text had to be repaired. Raises protobuf's `DecodeError`.

    Protobuf refuses a whole message for one string that is not UTF-8, as JavaScript's exporter may write.
    """
    with suppress(DecodeError):
        return kind.FromString(body), ""
    repaired = bytearray(body)
    for start, end in text_places(body, kind.DESCRIPTOR):
        if not (text := body[start:end]).isascii():
            # A question mark for each bad byte keeps every length true.
            repaired[start:end] = text.decode(errors="surrogateescape").encode(errors="replace")
    return kind.FromString(bytes(repaired)), f"{_REPAIRED} by question marks"


def without_lone_surrogates(body: bytes) -> bytes:
    """JSON with U+FFFD for each. JavaScript writes one for a string that was cut inside an emoji."""
    if b"\0" in body:  # which is no JSON, and stands for an escaped backslash below
        return body
    repaired, count = _LONE_SURROGATE.subn(rb"\\ufffd", body.replace(b"\\\\", b"\0"), _MAX_REPAIRS)
    return repaired.replace(b"\0", b"\\\\") if count else body
