"""When gbstats' sequential test shows the treated side to be worse. `benchmarks.rollouts` runs it in its environment.

Each line of input is a stream: `t` for a treated session and `c` for a control, in capitals if it succeeded.
"""

import json
import sys

from gbstats.frequentist.tests import SequentialConfig, SequentialTwoSidedTTest
from gbstats.models.statistics import ProportionStatistic

TUNINGS = (5000, 200)  # its default, and about the sessions at which a large drop shows


def first_alarm(stream: str, tuning: int) -> int | None:
    """The treated runs at the first look whose interval lies under zero. It looks after each treated failure."""
    config = SequentialConfig(sequential_tuning_parameter=tuning)
    seen = dict.fromkeys("cCtT", 0)
    for letter in stream:
        seen[letter] += 1
        if letter != "t":
            continue
        control = ProportionStatistic(n=seen["c"] + seen["C"], sum=seen["C"])
        treated = ProportionStatistic(n=seen["t"] + seen["T"], sum=seen["T"])
        if SequentialTwoSidedTTest(control, treated, config).compute_result().ci[1] < 0:
            return treated.n
    return None


if __name__ == "__main__":
    streams = sys.stdin.read().split()
    json.dump({tuning: [first_alarm(stream, tuning) for stream in streams] for tuning in TUNINGS}, sys.stdout)
