"""Conditions on one span or log record: plain data, so that each evidence source can compile them."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Final, Literal

from reknit.protocol.records import Log, Span

# A key is an attribute's name, or one of these fields of the record itself.
NAME: Final = "@name"
ERROR: Final = "@error"
DURATION: Final = "@duration"  # seconds
BODY: Final = "@body"
SEVERITY: Final = "@severity"
FIELDS: Final = {"traces": (NAME, ERROR, DURATION), "logs": (BODY, SEVERITY)}

Op = Literal["=", ">", ">=", "<", "<=", "contains", "exists"]


@dataclass(frozen=True, slots=True)
class Test:
    """A comparison of one key's value. It is false when the key is absent, or its value is of another type."""

    __test__ = False  # not for pytest to collect

    key: str
    op: Op
    value: str | float | bool | None = None


@dataclass(frozen=True, slots=True)
class Not:
    """The opposite of a predicate."""

    part: "Predicate"


@dataclass(frozen=True, slots=True)
class All:
    """Holds when every part does, and so always if there are none."""

    parts: tuple["Predicate", ...]


@dataclass(frozen=True, slots=True)
class AnyOf:
    """Holds when some part does, and so never if there are none."""

    parts: tuple["Predicate", ...]


Predicate = Test | Not | All | AnyOf
Check = Callable[[Span | Log], bool]
NEVER: Final = AnyOf(())

_OPERATORS: Final = {"=": "==", ">": ">", ">=": ">=", "<": "<", "<=": "<="}


def all_of(*parts: Predicate) -> All:
    """A predicate that holds when every part does."""
    return All(parts)


def any_of(*parts: Predicate) -> AnyOf:
    """A predicate that holds when some part does."""
    return AnyOf(parts)


def keys(predicate: Predicate) -> Iterator[str]:
    """Every key that a predicate tests."""
    match predicate:
        case Test(key):
            yield key
        case Not(part):
            yield from keys(part)
        case All(parts) | AnyOf(parts):
            for part in parts:
                yield from keys(part)


def reader(key: str) -> Callable[[Span | Log], Any]:
    """A function that gives a record's value for a key."""
    if key.startswith("@"):
        return operator.attrgetter(key[1:])
    return lambda record: record.attributes.get(key)


def checker(predicate: Predicate) -> Check:
    """A predicate as a function of a record.

    Compile to one expression, since the supervisor asks of every span and a call costs more than a test.
    """
    given: list[object] = []

    def name(value: object) -> str:
        """Keys and values are passed as arguments, so that nobody's text is ever part of the source."""
        given.append(value)
        return f"given{len(given)}"

    expression = _source(predicate, name)
    return _maker(expression, len(given))(*given)


@lru_cache(maxsize=256)
def _maker(expression: str, arguments: int) -> Callable[..., Check]:
    parameters = ",".join(f"given{number + 1}" for number in range(arguments))
    maker: Callable[..., Check] = eval(f"lambda {parameters}: lambda record: {expression}", {"numbers": (int, float)})
    return maker


def _source(predicate: Predicate, name: Callable[[object], str]) -> str:
    match predicate:
        case Test(key, op, value):
            read = f"{name(reader(key))}(record)" if key.startswith("@") else f"record.attributes.get({name(key)})"
            if op == "exists":
                return f"{read} is not None"
            if op == "contains":
                return f"isinstance(found := {read}, str) and {name(str(value).lower())} in found.lower()"
            comparison = f"{_OPERATORS[op]} {name(value)}"
            if op == "=":
                return f"{read} {comparison}"
            return f"isinstance(found := {read}, numbers) and found {comparison}"
        case Not(part):
            return f"not ({_source(part, name)})"
        case All(parts):
            return " and ".join(f"({_source(part, name)})" for part in parts) or "True"
        case AnyOf(parts):
            return " or ".join(f"({_source(part, name)})" for part in parts) or "False"
