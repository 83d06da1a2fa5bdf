"""A graph's values as JSON, and how two of them differ."""

import sys
from collections.abc import Iterable, Mapping, Set
from dataclasses import fields, is_dataclass
from enum import Enum
from itertools import islice
from math import isfinite
from typing import Any, Final, NamedTuple

from langchain_core.messages import BaseMessage
from pydantic import BaseModel

from reknit.guard.telemetry.spans import text
from reknit.rewind.records import Difference


class SizeLimit(NamedTuple):
    """How much of a value is shown."""

    characters: int
    items: int
    depth: int


BRIEF: Final = SizeLimit(400, 3, 6)  # for each of a thousand steps, whose states may each hold a whole conversation
AMPLE: Final = SizeLimit(20_000, 200, 20)
WHOLE: Final = SizeLimit(sys.maxsize, sys.maxsize // 16, 100)


def plain(value: Any, size: SizeLimit = WHOLE, depth: int = 0) -> Any:
    """A value as JSON. Messages lose their ids, which differ in every run, and a long list keeps its end."""
    if isinstance(value, Enum):
        value = value.value
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float) and isfinite(value):
        return float(value)
    if isinstance(value, str):
        return text(value, size.characters) + ("…" if len(value) > size.characters else "")
    if depth > size.depth:
        return "…"
    if isinstance(value, list | tuple):
        left_out = len(value) - size.items if len(value) > 2 * size.items else 0
        items = [plain(item, size, depth + 1) for item in value[left_out:]]
        return [f"… {left_out:,} earlier", *items] if left_out else items
    if isinstance(value, Set):
        return plain(sorted(value, key=str), size, depth)
    if (named := _named(value)) is None:
        return plain(str(value), size)
    shown = {text(key): plain(item, size, depth + 1) for key, item in islice(named.items(), 10 * size.items)}
    return shown if len(named) <= 10 * size.items else {**shown, "…": f"{len(named) - len(shown):,} more"}


def _named(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, dict):
        return value
    if isinstance(value, BaseMessage):
        own = value.__dict__
        calls = [{"name": call["name"], "args": call["args"]} for call in own.get("tool_calls", ())]
        extras = {"name": value.name, "tool_calls": calls, "failed": own.get("status") == "error"}
        return {"type": value.type, "content": value.content, **{key: one for key, one in extras.items() if one}}
    if isinstance(value, BaseModel):
        return dict(value)
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value if isinstance(value, Mapping) else None


def shown(state: Mapping[str, Any], size: SizeLimit = WHOLE) -> dict[str, Any]:
    """A state as JSON, with every key, however many."""
    return {key: plain(value, size) for key, value in state.items()}


def differences(
    before: Mapping[str, Any], after: Mapping[str, Any], size: SizeLimit, keys: Iterable[str] | None = None
) -> tuple[Difference, ...]:
    """How two states differ, key by key."""
    found = []
    for key in {**before, **after} if keys is None else keys:
        old = before.get(key)
        new = after.get(key)
        if (key in before) != (key in after):
            kind: Any = "added" if key in after else "removed"
            found.append(Difference(key=key, kind=kind, before=plain(old, size), after=plain(new, size)))
        elif isinstance(old, list) and isinstance(new, list) and len(new) > len(old) and _same(old, new[: len(old)]):
            found.append(Difference(key=key, kind="appended", after=plain(new[len(old) :], size)))
        elif not _same(old, new):
            found.append(Difference(key=key, kind="changed", before=plain(old, size), after=plain(new, size)))
    return tuple(found)


def _same(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except ValueError:  # arrays compare item by item
        return bool(plain(one) == plain(other))
