"""Every wire format, and the questions to ask of all of them when the format is not known."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Final, TypeVar

from reknit.formats.base import WireFormat
from reknit.formats.usage import Usage

F = TypeVar("F", bound=WireFormat)

_formats: dict[str, WireFormat] = {}
FORMATS: Final[Mapping[str, WireFormat]] = MappingProxyType(_formats)


def register(format: F) -> F:
    """Add a format to `FORMATS`, and return it."""
    if format.name in _formats:
        raise ValueError(f"there is already a wire format named {format.name}")
    _formats[format.name] = format
    return format


def format_for(path: str) -> WireFormat | None:
    """The format of a POST to this path, without its query; None if that is no model call that Reknit knows."""
    for format in _formats.values():
        if format.serves(path):
            return format
    return None


def read_any_usage(counts: Mapping[str, Any]) -> Usage | None:
    """A usage object that was kept apart from its request, read by the format whose keys it has."""
    for format in _formats.values():
        if any(key in counts for key in format.usage_marks):
            return format.read_usage(counts)
    readings = (format.read_usage(counts) for format in _formats.values() if format.writes_text)
    return next(filter(None, readings), None)


def mentions_overflow(message: str) -> bool:
    """Whether an error's text says, in any format, that a prompt was too long."""
    return any(format.is_overflow(None, message) for format in _formats.values())
