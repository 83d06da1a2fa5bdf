"""The attribute that separates bad runs from good ones. No I/O.

Each candidate split gets Fisher's exact test. Splits are chosen without looking at which runs are bad, and the chance
is multiplied by how many were tried, so adding attributes cannot make a coincidence look like a cause.

Failing changes which attributes a run has: it lacks what it would have set later, and has what its error handling set.
So a cause must separate the runs that have the attribute, by its value.
"""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from math import exp, isfinite, lgamma, log
from typing import Any, Final, Literal

from reknit.protocol import names
from reknit.protocol.records import Attributes, Span

SIGNIFICANT: Final = 0.04  # the most often that anything is named when nothing is there
_FEWEST: Final = 3  # runs on a side
_GAP: Final = 0.2  # between the two sides' shares; with many runs, less is real but explains little
_CUTS: Final = 6  # quantiles at which a number is tried
_LONGEST: Final = 120  # a longer value is content, not a setting
_NAMED: Final = 3

_SETTINGS: Final = (names.PROMPT_PREFIX, names.KNOB_PREFIX, names.RUN_NAME, names.REQUEST_MODEL)
_NOT_A_CAUSE: Final = re.compile(
    # What says that, or how, the run went wrong
    r"(^|_)(errors?|errored|exception|failed|failures?|success|succeeded|outcome|status|finish_reasons?|score)(_|$)"
    r"|(^|_)(usage|cost|duration|latency|elapsed|output|result|retries)(_|$)"
    r"|(^|_)(token_count|(input|prompt|completion|total)_tokens)(_|$)"
    # What tells one run or moment from the next
    r"|(^|_)(trace|span|run|request|response|call|message|session|conversation|thread|correlation)_(uu)?id$"
    r"|(^|_)(uuid|timestamp|time|at)$"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Separator:
    """A condition on one attribute that holds of bad runs more often than of good ones."""

    attribute: str
    relation: Literal["=", ">", "<="]
    value: str | float
    bad: int  # the bad runs of which it holds
    good: int
    chance: float  # of so sharp a split by luck, allowing for everything that was tried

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
    separators: tuple[Separator, ...] = ()  # the sharpest first
    marks: tuple[str, ...] = ()  # attributes that the bad runs have and the good ones lack, whatever their values

    @property
    def sentence(self) -> str:
        """The finding in words."""
        if min(self.bad, self.good) < _FEWEST:
            return f"There are too few runs to contrast: {self.bad} bad and {self.good} good."
        if self.marks and not self.separators:
            marks = " and ".join(self.marks)
            return f"No cause was found. The bad runs tend to have {marks}, but failing may be what sets that."
        if not self.separators:
            return f"No attribute separates the {self.bad} bad runs from the {self.good} good ones."
        best, *others = self.separators
        told = f"{best.condition} in {best.bad} of {self.bad} bad runs, and {best.good} of {self.good} good ones."
        equivalent = [other.condition for other in others if (other.bad, other.good) == (best.bad, best.good)]
        return f"{told} The counts are the same for {' and '.join(equivalent)}." if equivalent else told


def traits(closing: Span, models: Iterable[str] = ()) -> Attributes:
    """What is compared of a run: the attributes of its own span, its release, and the models that it called."""
    return {**closing.attributes, names.VERSION: closing.version, names.REQUEST_MODEL: frozenset(models)}


def contrast(bad: Sequence[Attributes], good: Sequence[Attributes], *, ignore: Collection[str] = ()) -> Contrast:
    """Find the attributes that separate the bad runs from the good.

    Give each side oldest first. `ignore` names the attributes by which a run was judged bad.
    """
    bad, good = _one_a_session(bad, good)
    found = Contrast(bad=len(bad), good=len(good))
    if min(len(bad), len(good)) < _FEWEST:
        return found
    columns: defaultdict[str, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
    for side, runs in enumerate((bad, good)):
        for run in runs:
            for key, value in run.items():
                if value is not None and key not in ignore and _may_be_cause(key):
                    columns[key][side].append(value)
    tried = [best for key, column in columns.items() if (best := _best_split(key, *column))]
    named = []
    for log_chance, split in sorted(tried, key=lambda one: (one[0], not one[1].attribute.startswith(_SETTINGS))):
        chance = exp(log_chance) * len(tried)
        if chance <= SIGNIFICANT and _far_apart(split.bad, split.good, found):
            named.append(replace(split, chance=chance))
    marks = sorted(_marks(columns, found))
    return replace(found, separators=tuple(named[:_NAMED]), marks=tuple(key for _, key in marks[:_NAMED]))


def _marks(columns: Mapping[str, tuple[list[Any], list[Any]]], sizes: Contrast) -> Iterator[tuple[float, str]]:
    """The attributes that bad runs have and good ones lack, each after the logarithm of its chance."""
    for key, (bad, good) in columns.items():
        if _far_apart(len(bad), len(good), sizes):
            log_chance = _log_fisher(len(bad), len(good), sizes.bad, sizes.good)
            if exp(log_chance) * len(columns) <= SIGNIFICANT:
                yield log_chance, key


def _far_apart(bad: int, good: int, sizes: Contrast) -> bool:
    return bad / sizes.bad - good / sizes.good >= _GAP


def _one_a_session(*sides: Sequence[Attributes]) -> list[list[Attributes]]:
    """A session's runs share their attributes and their luck, so they are one observation; unless they are all."""
    kept = [list({str(run.get(names.SESSION) or n): run for n, run in enumerate(side)}.values()) for side in sides]
    return kept if max(map(len, kept)) > 2 else [list(side) for side in sides]


@lru_cache(maxsize=4096)
def _may_be_cause(key: str) -> bool:
    if key.startswith("reknit."):  # the rest are totals, verdicts and cures: what a fault does, not where it is from
        return key.startswith(_SETTINGS)
    return not _NOT_A_CAUSE.search(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", key).lower())


def _best_split(key: str, bad: list[Any], good: list[Any]) -> tuple[float, Separator] | None:
    """With the logarithm of its chance, allowing for the other splits of this attribute."""
    if min(len(bad), len(good)) < _FEWEST:
        return None
    values = [*bad, *good]
    numeric = all(type(value) in (int, float) and isfinite(value) for value in values) and len(set(values)) > 2
    if numeric and not re.search(r"(^|[._])(id|version|release)$", key):
        if _counts_up(bad) and _counts_up(good):
            return None  # a clock or a serial number, which separates any later runs from any earlier ones
        bad = sorted(bad)
        good = sorted(good)
        values = sorted(values)
        # A perfect separator would cut where the sides' sizes do.
        ranks = [len(values) * step // (_CUTS + 1) for step in range(1, _CUTS + 1)] + [len(bad) - 1, len(good) - 1]
        splits = list(_cuts(key, bad, good, {values[rank] for rank in ranks} - {values[-1]}))
    else:
        numeric = False
        splits = list(_categories(key, bad, good))
    if not splits:
        return None

    def log_p_value(split: Separator) -> float:
        return _log_fisher(split.bad, split.good, len(bad), len(good))

    best = min(splits, key=log_p_value)
    log_chance = log_p_value(best) + log(len(splits))
    if numeric and log_chance < log(SIGNIFICANT):  # the chance stands; the cut that is shown is the clearest
        best = min(
            (split for split in _cuts(key, bad, good, set(values)) if split.relation == best.relation), key=log_p_value
        )
    return log_chance, best


def _counts_up(values: list[float]) -> bool:
    """Concurrent runs end a little out of order, so only every few are compared."""
    spaced = values[:: max(1, len(values) // 8)]
    return len(spaced) >= _FEWEST and all(one < other for one, other in pairwise(spaced))


def _cuts(key: str, bad: list[float], good: list[float], cuts: set[float]) -> Iterator[Separator]:
    for cut in sorted(cuts):
        bad_under = bisect_right(bad, cut)
        good_under = bisect_right(good, cut)
        yield Separator(attribute=key, relation="<=", value=cut, bad=bad_under, good=good_under, chance=1)
        bad_over = len(bad) - bad_under
        good_over = len(good) - good_under
        yield Separator(attribute=key, relation=">", value=cut, bad=bad_over, good=good_over, chance=1)


def _categories(key: str, bad: list[Any], good: list[Any]) -> Iterator[Separator]:
    among_bad, among_good = (
        Counter(one for value in side for one in (value if isinstance(value, frozenset) else (str(value),)))
        for side in (bad, good)
    )
    fewest = max(_FEWEST, _GAP * len(bad))  # which leaves out ids, whatever they are called
    for value, runs in sorted((among_bad + among_good).items()):
        if fewest <= runs < len(bad) + len(good) and len(value) <= _LONGEST:
            yield Separator(
                attribute=key, relation="=", value=value, bad=among_bad[value], good=among_good[value], chance=1
            )


def _log_fisher(bad: int, good: int, all_bad: int, all_good: int) -> float:
    """The chance that at least so many of the runs with a trait are bad, if the trait does not matter."""
    if bad * all_good <= good * all_bad:
        return 0.0
    first = _log_choose(all_bad, bad) + _log_choose(all_good, good) - _log_choose(all_bad + all_good, bad + good)
    term = total = 1.0
    while bad < all_bad and good and term > 1e-6:
        term *= (all_bad - bad) * good / ((bad + 1) * (all_good - good + 1))
        total += term
        bad += 1
        good -= 1
    return first + log(total)


def _log_choose(n: int, k: int) -> float:
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)
