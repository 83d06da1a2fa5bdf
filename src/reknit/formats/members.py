"""Read JSON alike whether it is plain, or a client has parsed it into objects."""

from collections.abc import Mapping
from typing import Any


def members_of(value: Any) -> Mapping[str, Any]:
    """The members of a JSON object, or of the model that a client parsed it into. Anything else has none."""
    if isinstance(value, dict):
        return value
    if value is None:  # as most of a response's optional members are
        return {}
    declared: Mapping[str, Any] = getattr(value, "__dict__", {})
    extra = getattr(value, "__pydantic_extra__", None)
    return {**extra, **declared} if extra else declared


def plain(value: Any) -> Any:
    """The value as plain JSON. Users put a client's own response objects back into their history."""
    return value.model_dump(mode="json", exclude_unset=True, by_alias=True) if hasattr(value, "model_dump") else value


def without(mapping: Mapping[str, Any], *unwanted: str) -> dict[str, Any]:
    """A copy of an object, less some of its members."""
    return {key: value for key, value in mapping.items() if key not in unwanted}
