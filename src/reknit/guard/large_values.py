"""Tell a value that is too large to read at every call, and take a sample of it, at a cost that has a bound."""

from collections.abc import Collection
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any, Final

LARGE: Final = 2**20  # bytes, where an item in a collection counts as `_ITEM`
_ITEM: Final = 100
_SCALARS: Final = frozenset({int, float, bool, type(None)})
_TEXTS: Final = (str, bytes, bytearray, memoryview)
_SAMPLED_CHARACTERS: Final = 4096
_SAMPLED_ITEMS: Final = 12
_SAMPLED_LEVELS: Final = 3


def is_large(value: Any) -> bool:
    """Whether its data passes about a megabyte or ten thousand items, as a circular value does."""
    if type(value) is str:
        return len(value) > LARGE
    if type(value) in _SCALARS:
        return False
    room = LARGE
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if type(value) in _SCALARS:
            continue
        if isinstance(value, _TEXTS):
            room -= len(value)
        else:
            parts = _parts(value)
            room -= _ITEM * len(parts)
            if room >= 0:
                waiting += parts
        if room < 0:
            return True
    return False


def sample(value: Any, levels: int = _SAMPLED_LEVELS) -> Any:
    """Plain data that stands for a value: its size, and a little of what it holds."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, _TEXTS):
        stride = len(value) // _SAMPLED_CHARACTERS + 1
        spread = value[::stride]
        return len(value), ascii(bytes(spread) if isinstance(spread, memoryview) else spread)
    parts = _parts(value)
    return len(parts), [sample(part, levels - 1) for part in islice(parts, _SAMPLED_ITEMS if levels else 0)]


def _parts(value: Any) -> Collection[Any]:
    """What an encoder would go on to read. An object that is not data, such as a connection, has no parts."""
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    kind = type(value)
    if is_dataclass(kind):
        return [getattr(value, field.name, None) for field in fields(kind)]
    if hasattr(kind, "model_dump"):
        return getattr(value, "__dict__", {}).values()
    names = getattr(kind, "__struct_fields__", None) or [one.name for one in getattr(kind, "__attrs_attrs__", ())]
    return [getattr(value, name, None) for name in names]
