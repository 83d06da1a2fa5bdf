"""Records to and from the API's JSON, whose times are RFC 3339 where a record's are seconds since the epoch."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from datetime import datetime
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

import msgspec

from reknit.common.time import Time, rfc3339

T = TypeVar("T")
_Convert = Callable[[Any], Any]


def from_json(document: Any, shape: type[T]) -> T:
    """The record, or the list of records, that a JSON document holds. The document is used up.

    Raises:
        ValueError: It does not have that shape.
    """
    convert = _time_converter(shape, _seconds)  # type: ignore[arg-type]
    try:
        return msgspec.convert(convert(document) if convert else document, shape)
    except (TypeError, AttributeError, msgspec.ValidationError) as error:
        raise ValueError(str(error)) from None


def to_json(value: object) -> Any:
    """A record, or a list of records, as the JSON document that the API gives for it."""
    if isinstance(value, list):
        return [to_json(item) for item in value]
    document = msgspec.to_builtins(value)
    convert = _time_converter(type(value), rfc3339)  # type: ignore[arg-type]
    return convert(document) if convert else document


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


@cache
def _time_converter(shape: Any, convert_time: _Convert) -> _Convert | None:
    """A function that converts each time in a document of this shape, or None if the shape holds no time.

    msgspec has no hook for a type that it knows, and pydantic takes longer to import than a command to run.
    """
    if shape == Time:
        return convert_time
    if is_dataclass(shape):
        return _record_converter(shape, convert_time)
    origin = get_origin(shape)
    if origin not in (Union, UnionType, list, tuple, dict):
        return None
    inner = [argument for argument in get_args(shape) if argument not in (NoneType, ...)][-1]
    convert = _time_converter(inner, convert_time)
    if convert is None:
        return None
    if origin is dict:
        return lambda items: {key: convert(item) for key, item in items.items()}
    if origin in (list, tuple):
        return lambda items: [convert(item) for item in items]
    return lambda value: None if value is None else convert(value)


def _record_converter(shape: Any, convert_time: _Convert) -> _Convert | None:
    converters = {}
    for field in fields(shape):
        if convert := _time_converter(field.type, convert_time):  # type: ignore[arg-type]
            converters[field.name] = convert

    def convert_record(document: dict[str, Any]) -> dict[str, Any]:
        for name, convert in converters.items():
            if name in document:
                document[name] = convert(document[name])
        return document

    return convert_record if converters else None
