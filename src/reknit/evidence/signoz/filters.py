"""The one compiler from predicates to SigNoz's filter language: for the feed, series, alert rules and panels."""

import re
from collections.abc import Iterable
from contextlib import suppress
from math import isfinite
from typing import Final, Literal

from reknit.evidence.protocol import EvidenceError
from reknit.evidence.signoz.fields import DATA_TYPES, TYPES, DataType
from reknit.measures.predicates import BODY, DURATION, ERROR, NAME, SEVERITY, All, AnyOf, Not, Predicate, Test, any_of
from reknit.protocol import names

Signal = Literal["traces", "logs"]
# An expression, or a constant: the language has no word for either of those.
Filter = str | bool

COLUMNS: Final[dict[str, tuple[str, DataType]]] = {
    NAME: ("name", "string"),
    ERROR: ("has_error", "bool"),
    DURATION: ("duration_nano", "number"),
    BODY: ("body", "string"),
    SEVERITY: ("severity_number", "number"),
}
CONTEXTS: Final[dict[Signal, str]] = {"traces": "span", "logs": "log"}

_NOTHING: Final[dict[Signal, str]] = {"traces": "span.duration_nano < 0", "logs": "log.severity_number < 0"}
_SEGMENT: Final = r"[a-zA-Z_@#][a-zA-Z0-9_@#/-]*"
_KEY: Final = re.compile(rf"{_SEGMENT}(\.({_SEGMENT}|[0-9]+))*")
_CHANGED_BY_JSON: Final = re.compile('["\\\\<>&\x00-\x1f\u2028\u2029]')


class Unaskable(EvidenceError):
    """A predicate that SigNoz's filter language cannot express."""


def quote(text: str) -> str:
    """Text as a string literal."""
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def both(*parts: Filter) -> Filter:
    """The filter that holds where all the parts do."""
    return _join("AND", False, parts)


def either(*parts: Filter) -> Filter:
    """The filter that holds where any part does."""
    return _join("OR", True, parts)


def negated(part: Filter) -> Filter:
    """The filter that holds where this one does not."""
    return not part if isinstance(part, bool) else f"NOT ({part})"


def expression(condition: Filter, signal: Signal) -> str:
    """A filter as the text that a query takes, which is empty for one that always holds."""
    if isinstance(condition, str):
        return condition
    return "" if condition else _NOTHING[signal]


def compiled(predicate: Predicate, signal: Signal = "traces") -> Filter:
    """A predicate as a filter. Raises `Unaskable`."""
    match predicate:
        case Test():
            return _test(predicate, signal)
        case Not(part):
            return negated(compiled(part, signal))
        case All(parts):
            return both(*(compiled(part, signal) for part in parts))
        case AnyOf(parts):
            return either(*(compiled(part, signal) for part in parts))


def named(key: str, target: str) -> Predicate:
    """The predicate for a target, which is its attribute's value as text, whatever the attribute's type."""
    values: list[str | float | bool] = [target]
    if key not in TYPES:
        if target in ("True", "False"):
            values.append(target == "True")
        with suppress(ValueError):
            if isfinite(float(target)):
                values.append(float(target))
    return any_of(*(Test(key, "=", value) for value in values))


def among(field: str, values: Iterable[str]) -> Filter:
    """The filter for a field that has one of these values."""
    listed = ", ".join(map(quote, values))
    return f"{field} IN ({listed})" if listed else False


def one_of(field: str, values: Iterable[str]) -> Filter:
    """The same as `among`, for so many values that SigNoz's condition for each would pass ClickHouse's limit."""
    listed = "|".join(map(_literally, sorted(values)))
    return f"{field} REGEXP {quote(f'^({listed})$')}" if listed else False


def attribute(key: str, data_type: DataType) -> str:
    """An attribute's name as a filter spells it. Raises `Unaskable`."""
    # With its context and type spelt out, a key is never taken for a resource's, nor split at a prefix like "span.".
    if not _KEY.fullmatch(key):
        raise Unaskable(f"SigNoz cannot filter on the attribute {key!r}; use letters, digits, _, - and dots in it.")
    return f"attribute.{key}:{data_type}"


def of_service(service: str, environment: str | None = None, signal: Signal = "traces") -> Filter:
    """The filter for a service: in one environment, or else in all."""
    return both(_resource(names.SERVICE, service, signal), environment is None or in_environment(environment, signal))


def in_environment(environment: str, signal: Signal = "traces") -> Filter:
    """The filter for an environment. A record that names none is in the default one."""
    unnamed = environment == names.DEFAULT_ENVIRONMENT and f"resource.{names.ENVIRONMENT} NOT EXISTS"
    return either(_resource(names.ENVIRONMENT, environment, signal), unnamed)


def _resource(key: str, value: str, signal: Signal) -> Filter:
    # SigNoz first looks for the bare value in JSON-encoded labels, and so misses one that JSON would escape.
    # It leaves that shortcut out of an OR with a column.
    return either(f"resource.{key} = {quote(value)}", bool(_CHANGED_BY_JSON.search(value)) and _NOTHING[signal])


def _test(test: Test, signal: Signal) -> Filter:
    key = test.key
    value = test.value
    if test.op == "exists":
        types = (TYPES[key],) if key in TYPES else DATA_TYPES
        return key in COLUMNS or either(*(f"{attribute(key, one)} EXISTS" for one in types))
    data_type = _data_type(test)
    if key in COLUMNS and COLUMNS[key][1] != data_type:
        return False
    field = f"{CONTEXTS[signal]}.{COLUMNS[key][0]}" if key in COLUMNS else attribute(key, data_type)
    if test.op == "contains":
        return f"{field} {_containing(str(value))}"
    if isinstance(value, str):
        return test.op == "=" and f"{field} = {quote(value)}"
    if isinstance(value, bool):
        return f"{field} {test.op} {str(value).lower()}"
    return value is not None and f"{field} {test.op} {round(value * 1e9) if key == DURATION else value!r}"


def _data_type(test: Test) -> DataType:
    if test.op == "contains" or isinstance(test.value, str):
        return "string"
    return "bool" if isinstance(test.value, bool) else "number"


def _containing(text: str) -> str:
    """CONTAINS would read % and _ as wildcards, and ILIKE knows the two cases of ASCII letters only."""
    if text.isascii():
        return "ILIKE " + quote("%" + re.sub(r"[\\%_]", r"\\\g<0>", text) + "%")
    return "REGEXP " + quote("(?i)" + _literally(text))


def _literally(text: str) -> str:
    """Text as a regular expression of ClickHouse's."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def _join(word: str, decisive: bool, parts: tuple[Filter, ...]) -> Filter:
    if any(part is decisive for part in parts):
        return decisive
    texts = list(dict.fromkeys(part for part in parts if isinstance(part, str)))
    if len(texts) < 2:
        return texts[0] if texts else not decisive
    joined = f" {word} ".join(texts)
    return f"({joined})" if word == "OR" else joined  # AND binds more tightly, and NOT brings its own brackets
