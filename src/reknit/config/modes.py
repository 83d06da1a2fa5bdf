"""Failure modes that users define over their own span attributes or log messages."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from reknit.config.section import Section
from reknit.measures.definitions import Measure, live
from reknit.measures.predicates import All, Not, Predicate, Test
from reknit.protocol import names
from reknit.protocol.leases import TargetKind

TARGET_KINDS: dict[str | None, TargetKind] = {
    names.TOOL: "tool",
    names.MODEL: "model",
    names.RUN_NAME: "run",
    names.SESSION: "session",
}


class Condition(Section):
    """What one key's value must be. Every test that is given must hold."""

    equals: bool | int | float | str | None = None
    not_equals: bool | int | float | str | None = None
    over: float | None = None
    under: float | None = None
    at_least: float | None = None
    contains: str | None = None  # whatever the case
    exists: bool | None = None

    def tests(self, key: str) -> Iterator[Predicate]:
        """The tests that are given, as predicates on this key."""
        if self.equals is not None:
            yield Test(key, "=", self.equals)
        if self.not_equals is not None:
            yield All((Test(key, "exists"), Not(Test(key, "=", self.not_equals))))
        if self.over is not None:
            yield Test(key, ">", self.over)
        if self.under is not None:
            yield Test(key, "<", self.under)
        if self.at_least is not None:
            yield Test(key, ">=", self.at_least)
        if self.contains is not None:
            yield Test(key, "contains", self.contains)
        if self.exists is not None:
            yield Test(key, "exists") if self.exists else Not(Test(key, "exists"))


def _bare_value_is_equals(value: Any) -> Any:
    if value is None or (isinstance(value, dict) and all(item is None for item in value.values())):
        raise ValueError("give a value, or a condition such as {over: 3}")
    return value if isinstance(value, dict | Condition) else {"equals": value}


# By key; all must hold.
Conditions = Annotated[dict[str, Annotated[Condition, BeforeValidator(_bare_value_is_equals)]], Field(min_length=1)]


def _predicate(conditions: dict[str, Condition]) -> All:
    return All(tuple(test for key, condition in conditions.items() for test in condition.tests(key)))


def custom_measure(
    name: str,
    *,
    signal: Literal["traces", "logs"],
    events: dict[str, Condition] | None,
    bad: dict[str, Condition],
    target: str | None,
    limit: float | None,
) -> Measure:
    """The measure of a user's own failure mode.

    Without `events`, the denominator is every record that has the keys which `bad` tests.
    """
    return Measure(
        failure=name,
        target_kind=TARGET_KINDS.get(target, "service"),
        target_key=target,
        signal=signal,
        event=live(_predicate(events) if events else All(tuple(Test(key, "exists") for key in bad))),
        always_bad=_predicate(bad),
        limit=limit or 0.3,
        noun=f"{'spans' if signal == 'traces' else 'log records'} matched {name}",
    )
