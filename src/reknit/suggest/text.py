"""Names from telemetry as YAML and Python that can only ever be text, and figures as both read them."""

import re
from decimal import Decimal
from typing import Final

import yaml

_BARE: Final = re.compile(r"[A-Za-z][A-Za-z0-9_./-]*")
_LONGEST_KEY: Final = 1000  # characters, as written; YAML allows 1,024


def printable(text: str) -> str:
    """The text on one line, with whatever a terminal or a parser could act on escaped."""
    return "".join(char if char.isprintable() else _escaped(char) for char in text)


def quoted(text: str) -> str:
    """A string in double quotes, which YAML and Python both read back as this text."""
    return '"' + printable(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def scalar(text: str) -> str:
    """A name in YAML: bare if it is plain and reads as text, unlike `no`, and otherwise quoted."""
    return text if _BARE.fullmatch(text) and yaml.safe_load(text) == text else quoted(text)


def fits_as_key(text: str) -> bool:
    """Whether YAML can take this name as a key."""
    return len(quoted(text)) <= _LONGEST_KEY


def figure(value: float) -> str:
    """A number with no exponent, which YAML would take for text."""
    return f"{Decimal(repr(value)).normalize():f}"


def _escaped(char: str) -> str:
    return f"\\u{ord(char):04x}" if ord(char) <= 0xFFFF else f"\\U{ord(char):08x}"
