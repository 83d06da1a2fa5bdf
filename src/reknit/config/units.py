"""Durations and sizes, as a configuration writes them."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field

_UNITS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_PART = re.compile(r"(\d+(?:\.\d+)?)\s*(sec|min|[smhd])\s*")


def seconds(value: object) -> float:
    """Read `90s`, `10m` or `1h30m` as seconds. A bare number is refused: nobody agrees on its unit."""
    text = str(value).strip().lower()
    if not text or _PART.sub("", text):
        raise ValueError(f"{value!r} is not a duration; write a number and a unit, such as 90s, 10m or 2h")
    return sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))


Duration = Annotated[float, BeforeValidator(seconds, json_schema_input_type=str), Field(gt=0, le=30 * 86400)]


Age = Annotated[float, BeforeValidator(seconds, json_schema_input_type=str), Field(ge=3600)]


def _bytes(value: object) -> int:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)\s*([mgt])(i?)b?", str(value).strip().lower())
    if not found:
        raise ValueError(f"{value!r} is not a size; write a number and a unit, such as 500MB, 10GB or 8Gi")
    number, prefix, binary = found.groups()
    base = 1024 if binary else 1000
    size = int(float(number) * base ** (2 + "mgt".index(prefix)))
    if size < 10**7:
        raise ValueError("a store needs at least 10MB")
    return size


ByteSize = Annotated[int, BeforeValidator(_bytes, json_schema_input_type=str)]
