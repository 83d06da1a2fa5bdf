"""Reads a JSON request record by record, so that one which cannot be read costs no other."""

import re
from dataclasses import dataclass
from typing import Any, Final

import msgspec
from msgspec import Raw, Struct

from reknit.evidence.otlp import json_encoding
from reknit.evidence.otlp.limits import MAX_RECORDS, check_count

_HIGH: Final = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW: Final = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE: Final = re.compile(rb"%s(?!%s)|%s(?<!%s%s)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_MAX_REPAIRS: Final = 100_000


class _Group(Struct, rename="camel"):
    scope: json_encoding.JsonScope | None = None
    spans: list[Raw] | None = None
    log_records: list[Raw] | None = None


class _Resource(Struct, rename="camel"):
    resource: Raw = Raw(b"null")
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
    repaired = _without_lone_surrogates(body)
    request = msgspec.json.decode(repaired, type=_Request)
    of_spans = records_key == "spans"
    found = Salvaged((request.resource_spans if of_spans else request.resource_logs) or [])
    groups = [group for one in found.resources for group in (one.scope_spans if of_spans else one.scope_logs) or ()]
    check_count(sum(len(getattr(group, records_key) or ()) for group in groups), MAX_RECORDS, "records")
    for resource in found.resources:
        resource.resource = msgspec.json.decode(resource.resource, type=json_encoding.JsonResource | None, strict=False)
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
        found.reason = found.reason or "half of a character, as in text cut inside an emoji, was replaced by U+FFFD"
    return found


def _without_lone_surrogates(body: bytes) -> bytes:
    """JavaScript writes one for a string that was cut inside an emoji."""
    if b"\0" in body:  # which is no JSON, and stands for an escaped backslash below
        return body
    repaired, count = _LONE_SURROGATE.subn(rb"\\ufffd", body.replace(b"\\\\", b"\0"), _MAX_REPAIRS)
    return repaired.replace(b"\0", b"\\\\") if count else body
