"""The fault benchmark: the production supervisor against simulated services, on a simulated clock.

python -m benchmarks.faults [--seeds 2000] [--only traps,speed,detection,leases,blips,healthy,steady,silent]
"""

import argparse
import gzip
import os
from collections import Counter
from collections.abc import Iterator
from math import exp, log
from pathlib import Path
from statistics import median

from testkit.simulated import lean, scenarios, silent_failures
from testkit.simulated.common_rule import CommonRule

Row = tuple[str, str, str]


def _share(hits: int, total: int) -> str:
    return f"{hits / total:.2%} ({hits:,} of {total:,})"


def traps(seeds: int) -> Iterator[Row]:
    few = max(10, seeds // 10)  # the common rule needs minutes of traffic for each
    for trap in (scenarios.WORKS, scenarios.HALVES_QUALITY, *scenarios.FALSE_HEALS[:-1]):
        hits = 0
        last = Counter[str]()
        for seed in range(seeds):
            world = trap.play(seed)
            hits += trap.counts(world)
            last[world.verdicts[-1] if world.verdicts else "none"] += 1
        common = sum("healed" in trap.play(seed, CommonRule).verdicts for seed in range(few))
        verdicts = ", ".join(f"{verdict} {count:,}" for verdict, count in last.most_common())
        ours = f"`{trap.wanted or 'healed'}` {_share(hits, seeds)}; last verdicts: {verdicts}"
        yield trap.name, ours, f"`healed` {_share(common, few)}"


def speed(seeds: int) -> Iterator[Row]:
    for name, rate, fault in (
        ("A 50% fault at 5 runs a second", 5, 0.5),
        ("A 50% fault at 20 runs a second", 20, 0.5),
        ("A total outage at 2 runs a minute", 1 / 30, 1.0),
    ):
        cures, verdicts, _ = zip(
            *(scenarios.time_to_cure(seed, rate=rate, fault=fault) for seed in range(seeds)), strict=True
        )
        few = range(max(10, seeds // 10))
        common = median(scenarios.time_to_cure(seed, CommonRule, rate=rate, fault=fault)[0] for seed in few)
        ours = f"Medians: cured in {median(cures):.1f} s, verdict {median(verdicts):.1f} s later"
        if rate < 1:
            ours += (
                f"; cured within 5 min {sum(one <= 300 for one in cures) / seeds:.0%},"
                f" verdict within 30 min {sum(one <= 1800 for one in verdicts) / seeds:.0%}"
            )
        yield name, ours, f"Fires in {common:.0f} s: {common / median(cures):.1f} times as long"


def detection(seeds: int) -> Iterator[Row]:
    """The time to a cure alone, by the length of the healthy record, in which 2% of calls fail."""
    for rate, fault, history, target, count in (
        (5, 0.5, 120, 7, seeds),
        (5, 0.5, 1500, 7, max(10, seeds // 5)),
        (20, 0.5, 120, 7, seeds),
        (1 / 30, 1.0, 2880, 300, max(10, seeds // 3)),
    ):
        plays = (
            scenarios.time_to_cure(one, rate=rate, fault=fault, history=history, judge=False) for one in range(count)
        )
        times = [seconds for seconds, *_ in plays]
        within = _share(sum(seconds <= target for seconds in times), count)
        name = f"A {fault:.0%} fault at {60 * rate:,.0f} runs a minute, after {history:,} healthy runs"
        yield name, f"Cured in a median of {median(times):.1f} s; within {target} s in {within}", ""


def leases(seeds: int) -> Iterator[Row]:
    gaps = sum(scenarios.outlasts_lease(seed) for seed in range(seeds))
    yield "The fault outlasts three leases", f"A moment without the cure: {_share(gaps, seeds)}", ""


def blips(seeds: int) -> Iterator[Row]:
    hours = max(4, seeds // 5)
    pages, cured = zip(*(scenarios.blips(seed) for seed in range(hours)), strict=True)
    ours = f"{sum(pages)} pages in {hours} hours; a real fault straight after was cured in {_share(sum(cured), hours)}"
    yield "Two ten-second provider blips an hour", ours, ""


def healthy(seeds: int) -> Iterator[Row]:
    for rate, days in ((1 / 30, seeds / 40), (1, seeds / 1000), (20, seeds / 10_000)):
        found = [scenarios.healthy_days(seed, days=days, rate=rate, learned=seed >= 2) for seed in range(4)]
        name = f"Four services at 0.9 of every limit, {60 * rate:,.0f} runs a minute, {24 * days:,.1f} hours each"
        yield name, f"{sum(found)} false incidents", ""
    if shared := os.environ.get("REKNIT_SHARED"):
        for path in sorted(Path(shared, "data", "azure_llm_traffic").glob("*.gz")):
            lines = gzip.decompress(path.read_bytes()).splitlines()
            name = f"Azure's `{path.name.split('.')[0]}` request sizes, {len(lines):,} requests"
            yield name, f"{scenarios.real_request_sizes(lines)} false incidents", ""


def steady(seeds: int) -> Iterator[Row]:
    """The CUSUMs alone, on one stream. 2,000 seeds make a month at 20 runs a second."""
    runs = 20 * 30 * 86400 * seeds // 2000
    thresholds = (6.0, 9.0, 12.0, log(2 * 20 * 30 * 86400))
    counts = lean.crossings(0, runs=runs, limit=0.3, share=0.27, thresholds=thresholds)
    found = (f"{counts[one]:,} at {one:.1f} (bound {runs * exp(-one):,.1f})" for one in thresholds)
    yield f"{runs:,} runs of one stream at 27%, with a limit of 30%", f"Thresholds reached: {'; '.join(found)}", ""


def silent(seeds: int) -> Iterator[Row]:
    """Through the real guard and client, at 5 runs a second."""
    for failure in silent_failures.FAILURES:
        plays = [silent_failures.time_to_incident(failure, seed) for seed in range(max(5, seeds // 100))]
        times = [seconds for seconds, _ in plays]
        single = _share(sum(len(incidents) == 1 for _, incidents in plays), len(plays))
        yield failure, f"An incident in {median(times):.1f} s, at most {max(times):.1f}; exactly one in {single}", ""
    if shared := os.environ.get("REKNIT_SHARED"):
        for seed in (None, 1, 2):
            runs, incidents = silent_failures.replay_solved_runs(Path(shared), seed)
            name = f"{runs} solved public runs, {'shuffled' if seed else 'in order'}"
            yield name, " ".join([f"{len(incidents)} incidents", *(one.summary for one in incidents)]), ""


def main() -> None:
    parts = {part.__name__: part for part in (traps, speed, detection, leases, blips, healthy, steady, silent)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2000)
    parser.add_argument("--only", default=",".join(parts))
    options = parser.parse_args()
    print("| Scenario | Reknit | The common rule |\n|---|---|---|")
    for name in options.only.split(","):
        for row in parts[name](options.seeds):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
