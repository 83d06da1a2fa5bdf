"""The sequential tests behind an alarm. docs/alarms.md has the reasoning.

Two ask whether a stream's share has risen from its own past. Three ask whether it is over its limit, whatever its past.
While the share is steady and no higher than the limit, each stands at K or more with a chance of at most 1/K.
"""

from functools import lru_cache
from math import log
from typing import Final

_TOTAL: Final = 0.95  # an outage is tested for as this share, so that one good unit does not undo its evidence
_CLEANEST: Final = 0.01  # no record counts as cleaner than this, or a moment's hiccup would be an incident
_PARTS: Final = (0.35, 0.35, 0.1, 0.1, 0.1)  # each test's part of the allowance for false alarms


class CusumTests:
    """The steps and the thresholds of one measure's CUSUMs. A stream keeps only their scores."""

    def __init__(self, limit: float, is_relative: bool) -> None:
        self._cleanest = min(_CLEANEST, limit / 5)
        total = max(_TOTAL, (3 + limit) / 4)
        self._rises = (min(1.5 * limit, (1 + limit) / 2), total)
        faults = () if is_relative else (min(1.35 * limit, (1 + 3 * limit) / 4), min(2 * limit, (1 + limit) / 2), total)
        self._ratios = [(fault / limit, (1 - fault) / (1 - limit)) for fault in faults]
        self._all_bad = [log(bad) for bad, _ in self._ratios]
        self._all_good = [log(1 - rise) for rise in self._rises] + [log(good) for _, good in self._ratios]
        self._handicaps = [-log(part) for part in _PARTS[: len(self._all_good)]]

    def start(self) -> list[float]:
        """The scores of a stream that shows nothing."""
        return [0.0] * len(self._all_good)

    def add(self, scores: list[float], share: float, mean: float) -> list[float]:
        """The scores after one more unit. `mean` is that of all units so far, this one included."""
        steps = self._steps(share, mean) if share else self._all_good
        return [score + step if score > -step else 0.0 for score, step in zip(scores, steps, strict=True)]

    def passed(self, scores: list[float], threshold: float) -> list[int]:
        """The positions of the scores that have reached their thresholds."""
        if max(scores) < threshold:
            return []
        return [index for index, handicap in enumerate(self._handicaps) if scores[index] >= threshold + handicap]

    def _steps(self, share: float, mean: float) -> list[float]:
        usual = max(mean, self._cleanest)
        steps = [log(share * (1 + rise * (1 - usual) / usual) + (1 - share) * (1 - rise)) for rise in self._rises]
        if share == 1:
            return steps + self._all_bad
        return steps + [log(share * bad + (1 - share) * good) for bad, good in self._ratios]


cusum_tests: Final = lru_cache(maxsize=256)(CusumTests)
