"""The detector's own tests on a bare stream of outcomes, for more runs than a whole supervisor could be given."""

from collections import Counter
from collections.abc import Sequence
from random import Random

from reknit.supervisor.detection.baseline import HealthyRate
from reknit.supervisor.detection.cusums import CusumTests


def crossings(seed: int, *, runs: int, limit: float, share: float, thresholds: Sequence[float]) -> Counter[float]:
    """For each threshold, in how many excursions of a steady stream some CUSUM reached it. An alarm needs that."""
    random = Random(seed).random
    tests = CusumTests(limit, False)
    rate = HealthyRate()
    scores = tests.start()
    lowest = min(thresholds)
    reached: set[float] = set()
    counts = Counter[float]()
    for _ in range(runs):
        bad = random() < share
        rate.add(bad, is_new_unit=True)
        scores = tests.add(scores, bad, rate.share if bad else 0.0)
        if bad and tests.passed(scores, lowest):
            reached.update(threshold for threshold in thresholds if tests.passed(scores, threshold))
        elif reached and not any(scores):
            counts.update(reached)
            reached = set()
    return counts + Counter(reached)
