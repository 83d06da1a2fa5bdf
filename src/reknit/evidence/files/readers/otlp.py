"""OTLP: the Collector's file output, export requests, and Tempo's traces."""

import re
from typing import Any, TypeVar

import msgspec

from reknit.evidence.files.base import FileReader, Json, Place, Records
from reknit.evidence.otlp import decoding
from reknit.protocol.records import Span

_R = TypeVar("_R")
_KEYS = frozenset({"resourceSpans", "resourceLogs", "resourceMetrics", "resource_spans", "resource_logs"})


class Otlp(FileReader):
    """Reads OTLP's JSON."""

    name = "otlp"

    def claims(self, document: Json) -> bool:
        """By the request's list of resources, which Tempo calls batches."""
        match document.get("batches"):
            case [{"resource": _} | {"scopeSpans": _} | {"instrumentationLibrarySpans": _}, *_]:
                return True
        return not _KEYS.isdisjoint(document)

    def read(self, document: Json, place: Place) -> Records:
        """Its spans or its logs. Metrics are passed over."""
        if "resource_spans" in document or "resource_logs" in document:
            document = _camel(document)
        if "resourceSpans" in document or "batches" in document:
            resources = msgspec.convert(document.get("resourceSpans") or document.get("batches") or [], list[Json])
            yield from _whole(decoding.read_traces({"resourceSpans": [_current(one) for one in resources]}))
        if "resourceLogs" in document:
            yield from _whole(decoding.read_logs(document))


def read_protobuf(message: bytes) -> list[Span]:
    """The spans of an export request in protobuf."""
    return _whole(decoding.read_traces(message))


def _whole(decoded: decoding.Decoded[_R]) -> list[_R]:
    """Raises ValueError if any record was rejected, since a total without it would be wrong."""
    if decoded.rejected:
        raise ValueError(decoded.reason)
    return decoded.records


def _current(resource: Json) -> Json:
    """Before OTLP 1.0, a scope was called an instrumentation library."""
    if groups := msgspec.convert(resource.get("instrumentationLibrarySpans"), list[Json] | None):
        return {**resource, "scopeSpans": [{"scope": one.get("instrumentationLibrary"), **one} for one in groups]}
    return resource


def _camel(node: Any) -> Any:
    """Protobuf's JSON may keep the fields' own names. Attribute names are values, so none is touched."""
    if isinstance(node, dict):
        return {re.sub("_(.)", lambda found: found[1].upper(), key): _camel(value) for key, value in node.items()}
    return [_camel(item) for item in node] if isinstance(node, list) else node
