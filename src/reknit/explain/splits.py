"""The ways to split some runs by an attribute, each with the odds that it is a cause before any outcome is looked at.

A set of runs is an integer, whose bit N stands for the Nth run.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache, reduce
from math import isfinite
from operator import or_
from typing import Any, Final, Literal, NamedTuple

from reknit.protocol import names

FEWEST: Final = 3  # runs on a side
_CUTS: Final = 7  # quantiles at which a number is tried
_LONGEST: Final = 120  # a longer value is content, not a setting
_SETTING_ODDS: Final = 0.08  # of each release, model, prompt, knob and run name
_OTHER_ODDS: Final = 0.3  # of the application's own attributes, together
_NEW_VALUE_ODDS: Final = 0.5  # of a value that appears late and then is common
_LATE: Final = 10  # runs

_SETTINGS: Final = (names.PROMPT_PREFIX, names.KNOB_PREFIX, names.RUN_NAME, names.REQUEST_MODEL, names.VERSION)
_NOT_A_CAUSE: Final = re.compile(
    # What says that, or how, the run went wrong
    r"(^|_)(errors?|errored|exception|failed|failures?|success|succeeded|outcome|status|finish_reasons?|score)(_|$)"
    r"|(^|_)(usage|cost|duration|latency|elapsed|output|result|retries)(_|$)"
    r"|(^|_)(token_count|(input|prompt|completion|total)_tokens)(_|$)"
    # What tells one run or moment from the next
    r"|(^|_)(trace|span|run|request|response|call|message|session|conversation|thread|correlation)_(uu)?id$"
    r"|(^|_)(uuid|timestamp|time|at)$"
)

Column = Mapping[int, Any]  # an attribute's values, by the run's place; a frozenset is several at once


class Split(NamedTuple):
    """A condition on one attribute."""

    attribute: str
    relation: Literal["=", ">", "<="]
    value: str | float
    holds: int  # the runs of which it holds
    among: int  # the runs that have the attribute
    odds: float
    is_new: bool = False  # the value has only lately appeared


@lru_cache(maxsize=4096)
def may_be_cause(key: str) -> bool:
    """Whether an attribute's name allows that it is a cause, and not an outcome or an id."""
    if key.startswith("reknit."):  # the rest are totals, verdicts and cures: what a fault does, not where it is from
        return key.startswith(_SETTINGS)
    return key != names.RESPONSE_MODEL and not _NOT_A_CAUSE.search(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", key).lower())


def runs_in(column: Column) -> int:
    """The runs that have an attribute."""
    return sum(1 << place for place in column)


def by_value(column: Column) -> dict[str, int]:
    """The runs that have each value."""
    found = defaultdict[str, int](int)
    for place, value in column.items():
        for one in value if isinstance(value, frozenset) else (str(value),):
            found[one] |= 1 << place
    return found


def rivals(values: Mapping[str, int], holds: int) -> int:
    """The runs with a value that never comes with this one.

    A run may have several values, as of the models that it called. One that merely lacks a value may have ended sooner.
    """
    return reduce(or_, (runs for runs in values.values() if not runs & holds), 0)


def before_first(holds: int) -> int:
    """The runs that began before any of these."""
    return (holds & -holds) - 1


def splits_of(columns: Mapping[str, Column]) -> Iterator[Split]:
    """Every split worth trying. The more attributes an application sets, the less each is suspected."""
    found = {key: splits for key, column in columns.items() if (splits := list(_splits(key, column)))}
    others = sum(not key.startswith(_SETTINGS) for key in found)
    for key, splits in found.items():
        odds = _SETTING_ODDS if key.startswith(_SETTINGS) else min(_SETTING_ODDS, _OTHER_ODDS / others)
        for split in splits:
            yield split._replace(odds=_NEW_VALUE_ODDS if split.is_new else odds / len(splits))


def cuts(key: str, column: Column, every: int = 1) -> Iterator[Split]:
    """A number's splits, after every so many runs in its order."""
    among = runs_in(column)
    ordered = sorted(column, key=column.__getitem__)
    under = 0
    due = every
    for rank, place in enumerate(ordered[:-1], 1):
        under |= 1 << place
        if rank >= due and column[place] < column[ordered[rank]]:
            due = rank + every
            yield Split(key, "<=", column[place], under, among, 0.0)
            yield Split(key, ">", column[place], among & ~under, among, 0.0)


def _splits(key: str, column: Column) -> Iterator[Split]:
    values = column.values()
    is_number = all(type(value) in (int, float) and isfinite(value) for value in values) and len(set(values)) > 2
    if is_number and not re.search(r"(^|[._])(id|version|release)$", key):
        yield from cuts(key, column, max(FEWEST, len(column) // (_CUTS + 1)))
        return
    among = runs_in(column)
    runs = by_value(column)
    for value, holds in sorted(runs.items()):
        if holds.bit_count() < FEWEST or len(value) > _LONGEST:  # which leaves out ids
            continue
        earlier = among & before_first(holds)
        others = rivals(runs, holds)
        later = (holds | others) & ~earlier
        is_new = earlier.bit_count() >= _LATE and holds.bit_count() > max(FEWEST, 0.8 * later.bit_count())
        if is_new:
            others |= earlier
        if others:
            yield Split(key, "=", value, holds, holds | others, 0.0, is_new)
