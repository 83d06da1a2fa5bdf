"""Conditions on one span or log record: plain data, so that each evidence source can compile them."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Final, Literal

from reknit.core.records import Log, Span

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
    """False when the key is absent, or its value is of another type."""

    __test__ = False  # not for pytest to collect

    key: str
    op: Op
    value: str | float | bool | None = None


@dataclass(frozen=True, slots=True)
class Not:
    part: "Predicate"


@dataclass(frozen=True, slots=True)
class All:
    parts: tuple["Predicate", ...]


@dataclass(frozen=True, slots=True)
class AnyOf:
    parts: tuple["Predicate", ...]


Predicate = Test | Not | All | AnyOf
Check = Callable[[Span | Log], bool]
NEVER: Final = AnyOf(())

_ORDER: Final[dict[str, Callable[[Any, Any], bool]]] = {
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
}


def all_of(*parts: Predicate) -> All:
    return All(parts)


def any_of(*parts: Predicate) -> AnyOf:
    return AnyOf(parts)


def keys(predicate: Predicate) -> Iterator[str]:
    match predicate:
        case Test(key):
            yield key
        case Not(part):
            yield from keys(part)
        case All(parts) | AnyOf(parts):
            for part in parts:
                yield from keys(part)


def reader(key: str) -> Callable[[Span | Log], Any]:
    if key.startswith("@"):
        return operator.attrgetter(key[1:])
    return lambda record: record.attributes.get(key)


def checker(predicate: Predicate) -> Check:
    """Compile to a function, since the supervisor asks of every span."""
    match predicate:
        case Test():
            return _test(predicate)
        case Not(Test(key, "exists")) if not key.startswith("@"):  # the commonest of all
            return lambda record: record.attributes.get(key) is None
        case Not(part):
            check = checker(part)
            return lambda record: not check(record)
        case All(parts):
            return _until(False, parts)
        case AnyOf(parts):
            return _until(True, parts)


def _until(decisive: bool, parts: tuple[Predicate, ...]) -> Check:
    checks = [checker(part) for part in parts]

    def check(record: Span | Log) -> bool:
        for one in checks:
            if one(record) is decisive:
                return decisive
        return not decisive

    return check


def _test(test: Test) -> Check:
    read, value = reader(test.key), test.value
    if test.op == "exists":
        return lambda record: read(record) is not None
    if test.op == "=":
        return lambda record: bool(read(record) == value)
    if test.op == "contains":
        part = str(value).lower()
        return lambda record: isinstance(found := read(record), str) and part in found.lower()
    compare = _ORDER[test.op]
    return lambda record: isinstance(found := read(record), int | float) and compare(found, value)
