"""The loop rule and two simple rules, replayed on public agent runs. Needs REKNIT_SHARED."""

import os
from pathlib import Path

from testkit.recorded_runs import Rule, measure, recorded_runs, reknit_rule, three_identical


def main() -> None:
    runs = list(recorded_runs(Path(os.environ["REKNIT_SHARED"])))
    lengths = sorted(len(run.calls) for run in runs if run.succeeded)
    limit = lengths[-1 - int(0.005 * len(lengths))]  # the lowest that stops at most 0.5% of these same good runs
    rules: dict[str, Rule] = {
        "Reknit": reknit_rule,
        "Three identical calls in a row": lambda calls: three_identical(calls, in_a_row=True),
        "Three identical calls anywhere": lambda calls: three_identical(calls, in_a_row=False),
        f"A limit of {limit} calls": lambda calls: {"stop": limit + 1} if len(calls) > limit else {},
    }
    stuck = sum(run.hit_step_limit for run in runs)
    print(f"{len(runs):,} runs, of which {len(lengths)} succeeded and {stuck} hit their step limit.\n")
    print("| Rule | Good runs stopped | Good runs nudged or stopped | Stuck runs stopped | Their tool calls saved |")
    print("|---|---|---|---|---|")
    for name, rule in rules.items():
        stopped, nudged, caught, saved = measure(rule, runs).values()
        print(f"| {name} | {stopped:.2%} | {nudged:.2%} | {caught:.0%} | {saved:.0%} |")


if __name__ == "__main__":
    main()
