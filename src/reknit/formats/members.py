"""Read JSON alike whether it is plain, or a client has parsed it into objects."""

from collections.abc import Mapping
from typing import Any


def member(value: Any, key: str) -> Any:
    """A member of a JSON object, or of the model that a client parsed it into; None if there is none."""
    if value is None:
        return None
    if isinstance(value, dict):
        return value.get(key)
    members = getattr(value, "__dict__", {})
    if key in members:
        return members[key]
    extra = getattr(value, "__pydantic_extra__", None)
    return extra.get(key) if extra else None


def plain(value: Any) -> Any:
    """The value as plain JSON. Users put a client's own response objects back into their history."""
    return value.model_dump(mode="json", exclude_unset=True, by_alias=True) if hasattr(value, "model_dump") else value


def without(mapping: Mapping[str, Any], *unwanted: str) -> dict[str, Any]:
    """A copy of an object, less some of its members."""
    return {key: value for key, value in mapping.items() if key not in unwanted}
