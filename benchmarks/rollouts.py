"""How soon a rollout proves a change or stops it, beside GrowthBook's gbstats, and on recorded outcomes.

python -m benchmarks.rollouts [--seeds 2000] [--worlds 100] [--gbstats PYTHON] [--only table|peer|worlds|replays]

`--gbstats` names the Python of an environment that has gbstats. The replays read the folder in REKNIT_SHARED.
"""

import argparse
import gzip
import json
import os
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations
from pathlib import Path
from statistics import fmean, median

from testkit.simulated.rollouts import Played, Sessions, Stream, play_stream, play_world

SAME = {"80% to 80%": Stream(0.8, 0.8, 0.1), "95% to 95%": Stream(0.95, 0.95, 0.05)}
HARMED = {"80% to 50%": Stream(0.8, 0.5, 0.05), "95% to 65%": Stream(0.95, 0.65, 0.05)}
WORSE = {
    "80% to 70%": Stream(0.8, 0.7, 0.1),
    "95% to 90%": Stream(0.95, 0.9, 0.05),
    "80% to 70%, a daily cycle of 15 points either way": Stream(0.8, 0.7, 0.1, cycle=0.15),
    "80% to 70%, heavy sessions": Stream(0.8, 0.7, 0.1, heavy=True),
    "80% to 70%, all of the drop in heavy sessions": Stream(0.8, 0.7, 0.1, heavy=True, only_when_heavy=True),
    "80% to 70%, scores 300 sessions late": Stream(0.8, 0.7, 0.1, score_delay=300),
}
HOPELESS = 0.05  # from this capital, the chance of `proved` is at most 1 in 3,500
PEER_SESSIONS = 2000
REPLAY_MARGIN = 0.1
REPLAYS = 1000  # of each data set, about
FEWEST_RUNS = 20  # of a model


def summary(played: Sequence[Played]) -> str:
    """The share of each verdict, with the median runs that it took."""
    parts = []
    for verdict, count in Counter(one.verdict for one in played).most_common():
        part = f"{verdict or 'none'} {count / len(played):.2%}"
        ended = [one for one in played if one.verdict == verdict]
        if verdict == "proved":
            part += f" after {median(one.runs for one in ended):.0f} runs"
        elif verdict == "harmful":
            part += f" after {median(one.treated_runs for one in ended):.0f} treated runs"
        parts.append(part)
    return "; ".join(parts)


def table(seeds: int) -> Iterator[str]:
    """The rollout's own tests on each stream."""
    for name, stream in (SAME | HARMED).items():
        yield f"{name}: {summary([play_stream(stream, seed) for seed in range(seeds)])}"
    for name, stream in WORSE.items():
        proved = sum(play_stream(stream, seed, hopeless=HOPELESS).verdict == "proved" for seed in range(seeds))
        yield f"{name}: proved {proved / seeds:.2%} ({proved} of {seeds})"


def worlds(seeds: int) -> Iterator[str]:
    """The plain streams through the whole supervisor."""
    for name, stream in (SAME | HARMED).items():
        yield f"{name}, whole supervisor: {summary([play_world(stream, seed) for seed in range(seeds)])}"


def peer(seeds: int, python: str) -> Iterator[str]:
    """gbstats on the sessions that the rollout saw, and on more at the same share if it has not alarmed by then."""
    for name, stream in (HARMED | SAME).items():
        lines = []
        for seed in range(seeds if name in HARMED else seeds // 10):
            played = play_stream(stream, seed)
            more = Sessions(stream, -seed - 1)
            while name in HARMED and len(played.sessions) < PEER_SESSIONS:
                treated, _, loss = more.draw(played.share)
                played.sessions.append((treated, loss))
            lines.append("".join("cCtT"[2 * treated + (not loss)] for treated, loss in played.sessions))
        script = Path(__file__).with_name("rollouts_peer.py")
        reply = subprocess.run([python, script], input="\n".join(lines), capture_output=True, text=True, check=True)
        for tuning, alarms in json.loads(reply.stdout).items():
            raised = [runs for runs in alarms if runs is not None]
            after = f" after {median(raised):.0f} treated runs" if raised else ""
            yield f"{name}, gbstats tuned to {tuning}: alarm {len(raised) / len(alarms):.1%} of {len(alarms)}{after}"


def recorded_successes(shared: Path, pattern: str) -> dict[tuple[str, str], float]:
    """Each model's share of successful runs, by domain. A run drawn from its records succeeds with that chance."""
    outcomes = defaultdict(list)
    for path in sorted((shared / "data").glob(pattern)):
        with gzip.open(path) as lines:
            for labels in (json.loads(line)["labels"] for line in lines):
                succeeded = labels.get("reward") == 1 or labels.get("utility") is True
                outcomes[labels.get("domain", ""), labels["model"]].append(succeeded)
    return {key: fmean(runs) for key, runs in outcomes.items() if len(runs) >= FEWEST_RUNS}


def replays(shared: Path) -> Iterator[str]:
    """Every model against every other in the same domain."""
    for name, pattern in (("tau2", "tau2_bench/*.jsonl.gz"), ("AgentDojo", "agentdojo/benign.jsonl.gz")):
        successes = recorded_successes(shared, pattern)
        pairs = [(successes[old], successes[new]) for old, new in permutations(successes, 2) if old[0] == new[0]]
        groups = defaultdict(list)
        for index, (old, new) in enumerate(pairs):
            group = "as good or better" if new >= old else "worse, within the margin"
            group = "worse by the margin or more" if old - new >= REPLAY_MARGIN else group
            seeds = range(index * REPLAYS, index * REPLAYS + REPLAYS // len(pairs))
            groups[group] += [play_stream(Stream(old, new, REPLAY_MARGIN), seed) for seed in seeds]
        for group, played in sorted(groups.items()):
            yield f"{name} ({len(pairs)} pairs), {group}, {len(played)} rollouts: {summary(played)}"


def main() -> None:
    """Print the figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2000)
    parser.add_argument("--worlds", type=int, default=100)
    parser.add_argument("--gbstats", metavar="PYTHON")
    parser.add_argument("--only", action="append", choices=("table", "peer", "worlds", "replays"))
    options = parser.parse_args()
    shared = os.environ.get("REKNIT_SHARED")
    parts = {
        "table": table(options.seeds),
        "peer": peer(options.seeds, options.gbstats) if options.gbstats else ["gbstats: skipped, without --gbstats"],
        "worlds": worlds(options.worlds),
        "replays": replays(Path(shared)) if shared else ["Replays: skipped, without REKNIT_SHARED"],
    }
    for name in options.only or parts:
        for line in parts[name]:
            print(line, flush=True)


if __name__ == "__main__":
    main()
