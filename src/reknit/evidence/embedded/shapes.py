"""What the store keeps beside a span so that a measure over time can be counted without reading any record.

A span's shape is its scope, its status and the names that built-in measures test. Many spans share one, so a predicate
is asked once of each shape, and only its tests of size are left for the database.
"""

import operator
from collections.abc import Callable, Iterator
from hashlib import blake2b
from typing import Any, Final

import msgspec
from sqlalchemy import ColumnElement, and_, false, not_, or_, true

from reknit.evidence.attributes import label
from reknit.measures.predicates import DURATION, ERROR, All, AnyOf, Not, Predicate, Test, checker
from reknit.protocol import names, signs
from reknit.protocol.records import Span
from reknit.store.tables.telemetry import shapes, spans

KEYS: Final = (
    names.KIND,
    names.TOOL,
    names.MODEL,
    names.RUN_NAME,
    names.RUN_MODEL,
    names.SCORE_NAME,
    names.BLAMELESS,
    names.SHORT_CIRCUIT,
    names.FORK_OF,
    names.RUN_OVERFLOWED,
    names.RUN_LOOPED,
    names.RUN_DRIFTED,
    names.RUN_STOPPED,
    names.TREATED,
    names.HOLDOUT,
    # Add only at the end: a shape that an earlier release stored lacks the later ones, as its spans do.
    signs.ENDING,
    signs.ANSWER,
    signs.RESULT,
    signs.RUN_SERVED,
    signs.RUN_UNSERVED,
)
_SIZES: Final = {
    DURATION: spans.c.duration,
    names.RUN_COST: spans.c.run_cost,
    names.RUN_LARGEST_PROMPT: spans.c.largest_prompt,
    names.SCORE_VALUE: spans.c.score,
}
_COMPARE: Final[dict[str, Callable[[Any, Any], Any]]] = {
    "=": operator.eq,
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
}
_NO_SIZES: Final = (None, None, None)
_LARGEST: Final = 4096  # bytes of a shape, beyond which its names are cut

Condition = ColumnElement[bool]


def shape(span: Span) -> bytes:
    """A span's shape, as JSON."""
    parts = (span.service, span.environment, span.error, *map(span.attributes.get, KEYS))
    record = msgspec.json.encode(parts)
    if len(record) > _LARGEST:
        return msgspec.json.encode([label(part) if isinstance(part, str) else part for part in parts])
    return record


def shape_id(record: bytes) -> int:
    """The id of a shape: a hash that fits a signed 64-bit column."""
    return int.from_bytes(blake2b(record, digest_size=8).digest(), signed=True)


def example(record: str) -> Span:
    """A span with this shape and nothing else."""
    service, environment, error, *values = msgspec.json.decode(record)
    return Span(
        service=service,
        environment=environment,
        error=error,
        attributes=dict(zip(KEYS, values, strict=False)),
        trace_id="",
        span_id="",
        name="",
        start=0,
        duration=0,
    )


def mentions(predicate: Predicate, target_key: str | None, target: str) -> list[Condition]:
    """Text that a shape must hold for its spans to be events: a quick first filter, where there are very many."""
    texts = list(_required(predicate))
    if target_key in KEYS and target[:1].isalpha() and target not in ("True", "False"):  # so it was sent as text
        texts.append(target)
    return [shapes.c.record.contains(msgspec.json.encode(text).decode(), autoescape=True) for text in texts]


def _required(predicate: Predicate) -> Iterator[str]:
    match predicate:
        case Test(key, "=", str(value)) if key in KEYS:
            yield value
        case All(parts):
            for part in parts:
                yield from _required(part)


def sizes(span: Span) -> tuple[float | None, ...]:
    """The values of the columns run_cost, largest_prompt and score."""
    get = span.attributes.get
    found = (get(names.RUN_COST), get(names.RUN_LARGEST_PROMPT), get(names.SCORE_VALUE))
    if found == _NO_SIZES:
        return found
    return tuple(float(value) if isinstance(value, (int, float)) else None for value in found)


def remainder(predicate: Predicate, shaped: Span) -> Condition | bool | None:
    """What is left of a predicate for spans of one shape: an answer, SQL, or None if only their records can tell."""
    match predicate:
        case Test():
            return _test(predicate, shaped)
        case Not(part):
            left = remainder(part, shaped)
            if left is None:
                return None
            return not left if isinstance(left, bool) else not_(left)
        case All(parts) | AnyOf(parts):
            decisive = isinstance(predicate, AnyOf)
            found = [remainder(part, shaped) for part in parts]
            if any(left is decisive for left in found):
                return decisive
            if any(left is None for left in found):
                return None
            conditions = [left for left in found if isinstance(left, ColumnElement)]
            return (or_ if decisive else and_)(*conditions) if conditions else not decisive


def as_sql(left: Condition | bool) -> Condition:
    """What `remainder` left of a predicate, as SQL."""
    if isinstance(left, bool):
        return true() if left else false()
    return left


def _test(test: Test, shaped: Span) -> Condition | bool | None:
    if test.key in KEYS or test.key == ERROR:
        return checker(test)(shaped)
    if (column := _SIZES.get(test.key)) is None:
        return None
    if test.op == "exists":
        return column.is_not(None)
    if test.op == "contains" or not isinstance(test.value, int | float):
        return None
    # Never null, so that negating it means what it does in Python.
    return and_(column.is_not(None), _COMPARE[test.op](column, float(test.value)))
