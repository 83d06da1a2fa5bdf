"""How soon a failing tool is cured and the cure is judged, in real time, with real agent processes and a real server.

Each trial is one agent process, with a service of its own, that makes one tool call a run. Its tool goes from 2% to
50% errors. The cure counts as in force when the agent first serves the fallback. The fixed threshold is computed, not
waited for: the same calls, left uncured, after five healthy minutes, with the share checked at every call.
"""

import argparse
import contextlib
import json
import random
import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from statistics import median

import reknit
from reknit.demo.harness.processes import Child, Sandbox

HEALTHY = 0.02
SICK = 0.5
LIMIT = 0.3
WINDOW = 300
HEALTHY_RUNS = 120
TARGETS = {5: (10, 15), 20: (4, 6)}  # seconds to the cure and then to the verdict, by runs a second
CONFIG = {"policy": {"mode": "live"}, "failures": {"tool_errors": {"cures": ["break_circuit"]}}}


@dataclass(frozen=True)
class Trial:
    fault_at: float
    cure: float
    verdict: float
    healed: bool
    threshold: float


def failures(seed: int, healthy_runs: int) -> Iterator[bool]:
    """Whether each call would fail. The calls just before the fault, and all after it, depend on the seed alone."""
    before = random.Random(f"before {seed}")
    after = random.Random(f"after {seed}")
    yield from reversed([before.random() < HEALTHY for _ in range(healthy_runs)])
    while True:
        yield after.random() < SICK


def fixed_threshold_seconds(seed: int, rate: int) -> float:
    size = WINDOW * rate
    calls = failures(seed, size)
    window = deque(islice(calls, size), maxlen=size)
    count = 0
    while sum(window) <= LIMIT * size:
        window.append(next(calls))
        count += 1
    return count / rate


def agent(seed: int, rate: int) -> None:
    reknit.init(service=f"trial-{seed}")
    marked: set[str] = set()

    def mark(event: str) -> None:
        if event not in marked:
            marked.add(event)
            print(json.dumps({event: time.time()}), flush=True)

    @reknit.tool(read_only=True, fallback=lambda fails: mark("cured"))
    def search(fails: bool) -> None:
        if fails:
            raise ConnectionError("the search service is down")

    began = time.monotonic()
    for number, fails in enumerate(failures(seed, HEALTHY_RUNS)):
        time.sleep(max(0, began + number / rate - time.monotonic()))
        if number == HEALTHY_RUNS:
            mark("fault")
        with contextlib.suppress(ConnectionError), reknit.run("answer"):
            search(fails)


def marks(child: Child) -> dict[str, float]:
    lines = (line for line in child.output().splitlines() if line.startswith("{"))
    return {event: at for line in lines for event, at in json.loads(line).items()}


def trials_in(sandbox: Sandbox, seeds: range, rate: int) -> list[Trial]:
    """Side by side, against the sandbox's supervisor."""
    trials: dict[int, Trial] = {}
    root = {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}
    services = {f"trial-{seed}": seed for seed in seeds}
    agents = {
        seed: sandbox.start_agent(service, ["benchmarks.loop", "--agent", str(seed), str(rate)], root)
        for service, seed in services.items()
    }
    deadline = time.monotonic() + 300
    while len(trials) < len(seeds):
        if time.monotonic() > deadline:
            sys.exit(f"No verdict within 300 s for seeds {sorted(set(seeds) - set(trials))}.")
        time.sleep(0.5)
        sandbox.check()
        for incident in sandbox.api.get("/api/v1/incidents"):
            seed = services.get(incident["service"])
            if seed is not None and incident["failure"] == "tool_errors" and incident["verdict"] and seed not in trials:
                seen = marks(agents[seed])
                trials[seed] = Trial(
                    fault_at=seen["fault"],
                    cure=seen["cured"] - seen["fault"],
                    verdict=datetime.fromisoformat(incident["verdict_at"]).timestamp() - seen["cured"],
                    healed=incident["verdict"] == "healed",
                    threshold=fixed_threshold_seconds(seed, rate),
                )
    for service in services:
        sandbox.kill(service)
    return list(trials.values())


def side_by_side(seeds: range, rate: int) -> list[Trial]:
    with Sandbox(CONFIG) as sandbox:
        sandbox.start_supervisor()
        return trials_in(sandbox, seeds, rate)


def spread(values: list[float]) -> str:
    return f"{median(values):.1f} s ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=21)
    parser.add_argument("--at-once", type=int, default=11)
    parser.add_argument("--agent", type=int, nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.agent:
        agent(*options.agent)
        return
    print(
        "| Runs a second | Healed | Fault to cure in the agent | Target | Cure to verdict | Target "
        "| Fixed five-minute threshold (computed) | Cured sooner by |"
    )
    print("|---" * 8 + "|")
    seeds = range(options.trials)
    for rate, (cure_target, verdict_target) in TARGETS.items():
        batches = (seeds[first : first + options.at_once] for first in seeds[:: options.at_once])
        trials = [trial for batch in batches for trial in side_by_side(batch, rate)]
        cures = [trial.cure for trial in trials]
        threshold = median(trial.threshold for trial in trials)
        print(
            f"| {rate} | {sum(trial.healed for trial in trials)} of {len(trials)} | {spread(cures)} | {cure_target} s "
            f"| {spread([trial.verdict for trial in trials])} | {verdict_target} s "
            f"| {threshold:.0f} s | {threshold / median(cures):.0f} times |",
            flush=True,
        )
    print("\nMedians, with the fastest and the slowest trial.")


if __name__ == "__main__":
    main()
