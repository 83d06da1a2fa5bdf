"""The attribute that separates bad runs from good ones. No I/O.

Any change that came before a fault separates the later runs from the earlier ones. So each candidate is weighed against
the account that needs no cause: that the fault began at some moment, and has struck all runs alike since. The weight is
a Bayes factor, times odds that were fixed without looking at which runs are bad.

Failing changes which attributes a run has: it lacks what it would have set later, and has what its error handling set.
So a cause must separate the runs that have the attribute, by its value.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from heapq import nlargest
from math import exp, lgamma, log
from typing import Any, Final, Literal, NamedTuple

from reknit.explain.splits import (
    FEWEST,
    Column,
    Split,
    before_first,
    by_value,
    cuts,
    may_be_cause,
    rivals,
    runs_in,
    splits_of,
)
from reknit.protocol import names
from reknit.protocol.records import Attributes

_NAMED_AT: Final = 5.0  # the odds at which a cause is named
_POSSIBLE_AT: Final = 0.5
_CLEAR_DIFFERENCE: Final = 40.0  # times likelier than that all runs have always fared alike
_GAP: Final = 0.2  # between two sides' shares; with many runs, less is real but explains little
_MOST_NAMED: Final = 4
_LONG_BEFORE: Final = 8  # good runs with a condition, for the fault to have begun only after them
_MOST_WEIGHED: Final = 16
_MOST_ATTRIBUTES: Final = 200
_ALIKE: Final = 0.85  # of their runs in common, for two conditions to be one cause
_ALONGSIDE: Final = 0.1  # of the best one's odds, for such a condition to be named with it
_RIVAL: Final = 0.2  # and for any other to be listed
# Beta distributions of the share of bad runs, where the fault strikes and where it does not
_SICK: Final = (1.5, 1.0)
_WELL: Final = (0.6, 5.0)
# The chance that the fault was there from the first run that could show it
_FROM_THE_START: Final = 0.3
_FROM_THE_CHANGE: Final = 0.9

NewValues = Mapping[tuple[str, str], float]  # attributes and values that changes brought, with the odds of each


class ComparedRun(NamedTuple):
    """What is compared of a run."""

    traits: Attributes
    is_bad: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Separator:
    """A condition on one attribute that holds of bad runs more often than of good ones."""

    attribute: str
    relation: Literal["=", ">", "<="]
    value: str | float
    bad: int  # the bad runs of which it holds, since the fault began
    good: int
    bad_without: int | None = None  # those of which it does not; None in the first release's records
    good_without: int | None = None
    chance: float  # that it is not the cause, allowing for everything that was tried
    is_alike: bool = False  # it holds of much the same runs as the first separator, so the two cannot be told apart

    @property
    def condition(self) -> str:
        """The condition as text."""
        value = self.value if isinstance(self.value, str) else f"{self.value:.10g}"
        return f"{self.attribute} {self.relation} {value}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Contrast:
    """What sets some bad runs apart from some good ones."""

    bad: int
    good: int
    separators: tuple[Separator, ...] = ()  # the likeliest first
    possible: Separator | None = None  # with no separator: one that these runs neither show nor rule out
    marks: tuple[str, ...] = ()  # attributes that the bad runs have and the good ones lack, whatever their values

    def counts(self, one: Separator) -> str:
        """A separator with its counts, in words."""
        bad = self.bad if one.bad_without is None else one.bad + one.bad_without
        good = self.good if one.good_without is None else one.good + one.good_without
        return f"{one.condition} in {one.bad} of {bad} bad runs, and {one.good} of {good} good ones"


def contrast(runs: Sequence[ComparedRun], *, new: NewValues | None = None, ignore: Collection[str] = ()) -> Contrast:
    """Find the attributes that separate the bad runs from the good.

    Give the runs in the order that they began. `ignore` names the attributes by which a run was judged bad.
    """
    outcomes = _Outcomes(runs)
    found = Contrast(bad=outcomes.bad.bit_count(), good=len(runs) - outcomes.bad.bit_count())
    if min(found.bad, found.good) < FEWEST:
        return found
    new = new or {}
    columns = _columns(runs, set(ignore), {attribute for attribute, _ in new})
    independent = _one_a_session(runs)
    ordinary = {
        key: {place: value for place, value in column.items() if place in independent}
        for key, column in columns.items()
        if may_be_cause(key)
    }
    splits = [split for split in splits_of(ordinary) if (split.attribute, split.value) not in new]
    splits = [*_changes(columns, new), *nlargest(_MOST_WEIGHED, splits, key=outcomes.promise)]
    weighed = sorted(_weigh(splits, outcomes), key=lambda one: -one.odds)
    found = replace(found, marks=tuple(_marks(ordinary, outcomes, runs_in(dict.fromkeys(independent)))))
    return _conclude(found, weighed, outcomes, ordinary) if weighed else found


class _Outcomes:
    """Which runs are bad, and how likely that is if the fault strikes only some."""

    def __init__(self, runs: Sequence[ComparedRun]) -> None:
        self.bad = sum(run.is_bad << place for place, run in enumerate(runs))
        everything = (1 << len(runs)) - 1
        self._onsets = [everything >> place << place for place in range(len(runs))]  # the runs from each on
        self.since_onset = self.likeliest_onset(everything, everything)
        self._without_cause: dict[int, float] = {}

    def fit(self, struck: int, among: int) -> float:
        """The logarithm of the outcomes' likelihood, if the fault strikes these runs."""
        spared = among & ~struck
        sick = _log_likelihood((struck & self.bad).bit_count(), struck.bit_count(), _SICK)
        return sick + _log_likelihood((spared & self.bad).bit_count(), spared.bit_count(), _WELL)

    def likeliest_onset(self, struck: int, among: int) -> int:
        return max(self._onsets, key=lambda since: self.fit(struck & since, among), default=0)

    def promise(self, split: Split) -> float:
        """A quick estimate of the logarithm of a split's odds."""
        onsets = (-1, self.since_onset)
        best = max(self.fit(split.holds & since, split.among) for since in onsets)
        return log(split.odds) + best - max(self.fit(split.among & since, split.among) for since in onsets)

    def odds(self, split: Split) -> float:
        if split.among not in self._without_cause:
            self._without_cause[split.among] = self._at_any_onset(split.among, split.among, _FROM_THE_START)
        fit = self._at_any_onset(split.holds, split.among, _FROM_THE_CHANGE if split.is_new else _FROM_THE_START)
        # However likely a change is to do harm, the runs must show that there is any difference to explain.
        if fit - self.fit(split.among, split.among) < log(_CLEAR_DIFFERENCE):
            return 0.0
        odds = split.odds * exp(min(fit - self._without_cause[split.among], 500.0))
        # A change's timing does not outweigh the runs that have gone on without it, and failed too.
        return min(odds, _POSSIBLE_AT) if split.is_new and self._controls_fail(split) else odds

    def _controls_fail(self, split: Split) -> bool:
        since = split.among & ~before_first(split.holds)
        return self.fit(split.holds, since) < self.fit(since, since)

    def _at_any_onset(self, struck: int, among: int, from_the_start: float) -> float:
        fits = [self.fit(struck & since, among) for since in self._onsets]
        best = max(fits)
        later = sum(exp(fit - best) for fit in fits) / len(fits)
        return best + log(from_the_start * exp(fits[0] - best) + (1 - from_the_start) * later)


@lru_cache(maxsize=16384)
def _log_likelihood(bad: int, runs: int, prior: tuple[float, float]) -> float:
    return _log_beta(prior[0] + bad, prior[1] + runs - bad) - _log_beta(*prior)


def _log_beta(a: float, b: float) -> float:
    return lgamma(a) + lgamma(b) - lgamma(a + b)


def _columns(runs: Sequence[ComparedRun], ignore: set[str], changed: set[str]) -> dict[str, dict[int, Any]]:
    columns = defaultdict[str, dict[int, Any]](dict)
    for place, run in enumerate(runs):
        for key, value in run.traits.items():
            if value is not None and key not in ignore and (key in changed or may_be_cause(key)):
                columns[key][place] = value
    return dict(nlargest(_MOST_ATTRIBUTES, columns.items(), key=lambda item: (item[0] in changed, len(item[1]))))


def _one_a_session(runs: Sequence[ComparedRun]) -> set[int]:
    """A session's runs share their attributes and their luck, so they are one observation; unless they are all."""
    sessions = {(str(run.traits.get(names.SESSION) or place), run.is_bad): place for place, run in enumerate(runs)}
    return set(sessions.values()) if len({session for session, _ in sessions}) > 2 else set(range(len(runs)))


def _changes(columns: Mapping[str, Column], new: NewValues) -> Iterator[Split]:
    for (attribute, value), odds in new.items():
        column = columns.get(attribute, {})
        values = by_value(column)
        if holds := values.get(value):
            others = rivals(values, holds) | (runs_in(column) & before_first(holds))
            if others.bit_count() >= FEWEST:
                yield Split(attribute, "=", value, holds, holds | others, odds, is_new=True)


def _weigh(splits: Sequence[Split], outcomes: _Outcomes) -> Iterator[Split]:
    """The splits with their odds in the light of the outcomes. A number's cuts count as one, under the best."""
    by_cause = defaultdict[object, list[Split]](list)
    for split in splits:
        if _is_far_apart(_separator(split, outcomes)):
            cause = (split.attribute, split.value if split.relation == "=" else split.relation)
            by_cause[cause].append(split._replace(odds=outcomes.odds(split)))
    for alike in by_cause.values():
        yield max(alike, key=lambda one: one.odds)._replace(odds=sum(one.odds for one in alike))


def _conclude(
    found: Contrast, weighed: Sequence[Split], outcomes: _Outcomes, columns: Mapping[str, Column]
) -> Contrast:
    best = weighed[0]
    total = 1 + sum(one.odds for one in weighed)
    alike = [one for one in weighed if one.odds >= _ALONGSIDE * best.odds and _overlap(one, best) >= _ALIKE]
    others = [one for one in weighed if one not in alike and one.odds >= max(_NAMED_AT, _RIVAL * best.odds)]
    if best.odds < _NAMED_AT:
        possible = _separator(best, outcomes, 1 - best.odds / total) if best.odds >= _POSSIBLE_AT else None
        return replace(found, possible=possible)
    chance = 1 - sum(one.odds for one in alike) / total
    separators = [
        *(replace(_separator(_clearest(one, outcomes, columns), outcomes, chance), is_alike=True) for one in alike),
        *(_separator(_clearest(one, outcomes, columns), outcomes, 1 - one.odds / total) for one in others),
    ]
    return replace(found, separators=tuple(separators[:_MOST_NAMED]))


def _clearest(split: Split, outcomes: _Outcomes, columns: Mapping[str, Column]) -> Split:
    """A number's odds stand, but the cut that is shown is the best of all."""
    if split.relation == "=":
        return split
    since = outcomes.likeliest_onset(split.holds, split.among)
    alike = (one for one in cuts(split.attribute, columns[split.attribute]) if one.relation == split.relation)
    return max(alike, key=lambda one: outcomes.fit(one.holds & since, one.among))


def _overlap(one: Split, other: Split) -> float:
    both = one.among & other.among
    return (one.holds & other.holds).bit_count() / max(1, ((one.holds | other.holds) & both).bit_count())


def _separator(split: Split, outcomes: _Outcomes, chance: float = 1.0) -> Separator:
    """Runs from before the fault say nothing of an attribute that they had too."""
    since = -1 if split.is_new else outcomes.likeliest_onset(split.holds, split.among)
    if (split.holds & ~since).bit_count() < _LONG_BEFORE:
        since = -1
    holds = split.holds & since
    without = split.among & ~split.holds & since
    return Separator(
        attribute=split.attribute,
        relation=split.relation,
        value=split.value,
        bad=(holds & outcomes.bad).bit_count(),
        good=(holds & ~outcomes.bad).bit_count(),
        bad_without=(without & outcomes.bad).bit_count(),
        good_without=(without & ~outcomes.bad).bit_count(),
        chance=chance,
    )


def _is_far_apart(one: Separator) -> bool:
    bad_without = one.bad_without or 0
    without = bad_without + (one.good_without or 0)
    if one.bad < FEWEST or not without:
        return False
    share = one.bad / (one.bad + one.good)
    return share >= min(bad_without / without + _GAP, 4 * (bad_without + 1) / without)


def _marks(columns: Mapping[str, Column], outcomes: _Outcomes, among: int) -> list[str]:
    """The attributes whose presence alone would be named."""
    present = [
        Split(key, "=", "", holds, among, 0.2 / len(columns))
        for key, column in columns.items()
        if (holds := runs_in(column)) != among
    ]
    weighed = _weigh(nlargest(_MOST_NAMED, present, key=outcomes.promise), outcomes)
    return sorted(one.attribute for one in weighed if one.odds >= _NAMED_AT)
