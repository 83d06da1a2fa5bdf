"""Shorten a tool's result that a format carries as JSON rather than as text."""

from collections.abc import Callable
from typing import Any

import msgspec


def edited_as_text(value: Any, edit: Callable[[str], str]) -> str | None:
    """The value's JSON text once edited; None if the edit leaves it as it is. A table has no one long string to cut."""
    text = msgspec.json.encode(value, enc_hook=str).decode()
    edited = edit(text)
    return None if edited == text else edited
