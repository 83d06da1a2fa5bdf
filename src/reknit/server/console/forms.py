"""From what a person typed to the bodies that the API takes."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from fastapi import HTTPException
from pydantic import BaseModel, ValidationError

_Body = TypeVar("_Body", bound=BaseModel)


def checked(kind: type[_Body], fields: Mapping[str, Any]) -> _Body:
    """A form's fields as a request body, or else a 422 that names the first mistake."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise HTTPException(422, f"{' '.join(map(str, problem['loc'][:3]))}: {problem['msg']}.") from None


def settings(field: str, text: str) -> dict[str, str]:
    """Names and values, from lines of name=value."""
    found = {}
    for line in filter(str.strip, text.split("\n")):
        name, equals, given = map(str.strip, line.partition("="))
        if not (name and equals) or name in found:
            raise HTTPException(422, f"{field}: write each name once, as name=value on a line, not {line.strip()!r}.")
        found[name] = given
    return found


def value(text: str) -> Any:
    """JSON, or else text."""
    try:
        return msgspec.json.decode(text.lower() if text in ("True", "False") else text)
    except (msgspec.DecodeError, RecursionError):
        if text.startswith(("{", "[", '"')):
            raise HTTPException(422, f"{text[:80]!r} begins as JSON, but is not. Put text in double quotes.") from None
        return text
