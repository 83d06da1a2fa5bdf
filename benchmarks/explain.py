"""How often the contrast names a planted cause among decoys, and how long a large trace takes to explain.

The runs are simulated. Run as `python -m benchmarks.explain`.
"""

import timeit
from statistics import median

from reknit.evidence.protocol import RunDetail
from reknit.explain.facts import DEFAULT_TOKENS
from reknit.explain.run import explain_run
from testkit.planted_causes import accuracy, large_trace


def seconds_to_explain(detail: RunDetail) -> float:
    return median(timeit.repeat(lambda: explain_run(detail).within(DEFAULT_TOKENS), "gc.enable()", number=1, repeat=5))


def main() -> None:
    print("| Spans | Shape | Time to explain |\n|---|---|---|")
    for size, shape, nesting in (
        (1000, "mixed", 0.3),
        (10_000, "flat", 0),
        (10_000, "mixed", 0.3),
        (10_000, "deep", 1),
    ):
        print(f"| {size:,} | {shape} | {seconds_to_explain(large_trace(size, nesting)) * 1000:.0f} ms |")
    print()
    print("| Runs | Exposed runs that fail | True cause first | None planted, none named |\n|---|---|---|---|")
    for runs, sick in ((30, 0.9), (60, 0.9), (60, 0.6), (150, 0.9), (150, 0.6), (400, 0.4)):
        first, silent = accuracy(200, runs, sick)
        print(f"| {runs} | {sick:.0%} | {first:.1%} | {silent:.1%} |")


if __name__ == "__main__":
    main()
