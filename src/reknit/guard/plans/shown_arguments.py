"""A call's arguments as a person who decides on the call sees them.

The journal knows an object that is not plain data by its `repr`, which by default is only `<Account object>`.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final

import msgspec

from reknit.guard.large_values import is_large
from reknit.guard.plans import entries

_DEFAULT_REPR: Final = b" object>"
_SECRET_NAME: Final = re.compile(r"key|token|secret|passw|pwd|credential|auth|cookie|header|dsn", re.IGNORECASE)
_PASSWORD_IN_URL: Final = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_MASK: Final = "[masked]"
_DEEPEST: Final = 3  # levels of objects and collections
_MOST_ITEMS: Final = 50
_LARGEST: Final = 32 * 1024  # bytes of JSON for one argument


def with_objects(arguments: Mapping[str, Any], journalled: msgspec.Raw) -> dict[str, Any] | None:
    """The arguments with each object's public attributes. None if the journal's form of them shows all there is."""
    if _DEFAULT_REPR not in bytes(journalled):
        return None
    shown = msgspec.json.decode(journalled, type=dict[str, Any])
    for name, known_as in shown.items():
        if _DEFAULT_REPR in msgspec.json.encode(known_as):
            with suppress(Exception):  # an object that cannot be read keeps its `repr`
                opened = entries.canonical_json({name: _opened(arguments[name], 0)})
                if len(bytes(opened)) <= _LARGEST:
                    shown[name] = msgspec.json.decode(opened)[name]
    return shown


def _opened(value: Any, depth: int) -> Any:
    """The depth counts from the outermost object, since what is outside it is in the journal whole."""
    deeper = depth + 1 if depth else 0
    if isinstance(value, str):
        return _PASSWORD_IN_URL.sub(_MASK, value) if depth else value
    is_collection = isinstance(value, Mapping | list | tuple | set)
    if depth and (is_large(value) or (is_collection and (depth > _DEEPEST or len(value) > _MOST_ITEMS))):
        return f"<{type(value).__name__}>"
    if isinstance(value, Mapping):
        return {key: _member(str(key), item, deeper) for key, item in value.items()}
    if is_collection:
        return [_opened(item, deeper) for item in value]
    has_own_repr = any("__repr__" in vars(kind) for kind in type(value).__mro__[:-1])
    if has_own_repr or depth >= _DEEPEST:
        return value
    public = {name: _member(name, item, depth + 1) for name, item in _attributes(value).items() if name[:1] != "_"}
    return {f"<{type(value).__name__}>": public} if public else value


def _member(name: str, value: Any, depth: int) -> Any:
    """An object may be a client, whose settings nobody meant to pass on."""
    return _MASK if depth and _SECRET_NAME.search(name) else _opened(value, depth)


def _attributes(value: Any) -> dict[str, Any]:
    """What an object holds. No property is read, since it may do work."""
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    held = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return {**held, **getattr(value, "__dict__", {})}
