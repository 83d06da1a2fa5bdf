"""The sequential tests behind an alarm. docs/alarms.md has the reasoning.

Two ask whether a stream's share has risen from its own past. Four ask whether it is over its limit, whatever its past.
While the share is steady and no higher than the limit, each stands at K or more with a chance of at most 1/K.
"""

from functools import lru_cache
from math import log
from typing import Final

_TOTAL: Final = 0.95  # an outage is tested for as this share, so that one good unit does not undo its evidence
_CLEANEST: Final = 0.01  # no record counts as cleaner than this, or a moment's hiccup would be an incident
_OVER_LIMIT: Final = ((0.35, 0.25), (0.65, 0.375), (1.0, 0.5))  # by a part of the limit, and at most of what is left
_PARTS: Final = (0.35, 0.35, 0.05, 0.05, 0.05, 0.1)  # each test's part of the allowance for false alarms
_NEW_STREAMS_PART: Final = 0.05
_LEADING: Final = 3  # the test that a new stream's head start is given to


class CusumTests:
    """The steps and the thresholds of one measure's CUSUMs. A stream keeps only their scores."""

    def __init__(self, limit: float, is_relative: bool) -> None:
        self._cleanest = min(_CLEANEST, limit / 5)
        total = max(_TOTAL, (3 + limit) / 4)
        self._rises = (min(1.5 * limit, (1 + limit) / 2), total)
        partial = [limit + min(rise * limit, part * (1 - limit)) for rise, part in _OVER_LIMIT]
        faults = () if is_relative else (*partial, total)
        self._ratios = [(fault / limit, (1 - fault) / (1 - limit)) for fault in faults]
        self._all_bad = [log(bad) for bad, _ in self._ratios]
        self._all_good = [log(1 - rise) for rise in self._rises] + [log(good) for _, good in self._ratios]
        self._handicaps = [-log(part) for part in _PARTS[: len(self._all_good)]]

    def start(self) -> list[float]:
        """The scores of a stream that shows nothing."""
        return [0.0] * len(self._all_good)

    def head_start(self, threshold: float, streams: int, units: float, bad: float) -> list[float]:
        """The scores of one of so many streams, after its first `units`, of which `bad` were.

        A fault may begin at any unit, and `threshold` pays for them all. There is only one first unit, so a fault
        that was there from the start needs less. A healthy stream soon uses the difference up.
        """
        scores = self.start()
        if self._ratios:
            if_bad, if_good = map(log, self._ratios[_LEADING - len(self._rises)])
            lead = threshold + self._handicaps[_LEADING] - log(2 * streams / _NEW_STREAMS_PART)
            scores[_LEADING] = max(0.0, lead + bad * if_bad + (units - bad) * if_good)
        return scores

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
