"""The last callers' way to the formats, until they ask the registry."""

from typing import Any

from reknit.formats.overflow import is_overflow
from reknit.formats.registry import FORMATS
from reknit.formats.usage import Usage

__all__ = ["Usage", "is_overflow", "read_usage"]


def read_usage(format: str, usage: Any) -> Usage | None:
    """A usage object in the named format."""
    return FORMATS[format].read_usage(usage)
