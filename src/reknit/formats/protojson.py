"""Read Google's JSON, which spells each member in camelCase or in snake_case, and takes one item for a list."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from reknit.formats.members import members_of, without


@cache
def snake_case(name: str) -> str:
    """The other spelling of a member's name."""
    return re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), name)


def member(value: Any, name: str) -> Any:
    """A member in either spelling, or None."""
    if value is None:
        return None
    members = value if type(value) is dict else members_of(value)
    found = members.get(name)
    return members.get(snake_case(name)) if found is None else found


def items(value: Any) -> list[Any]:
    """The items of a repeated member."""
    if isinstance(value, list):
        return value
    return [value] if isinstance(value, dict) else []


def without_members(value: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """A copy of an object, less these members in both spellings."""
    return without(value, *names, *map(snake_case, names))


def with_member(value: Mapping[str, Any], name: str, content: Any) -> dict[str, Any]:
    """A copy of an object with this member, which then has one spelling."""
    return {**without_members(value, name), name: content}
