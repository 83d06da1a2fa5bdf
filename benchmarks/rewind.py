"""How often the search blames the planted node and at what cost, and how soon a long thread's timeline opens.

python -m benchmarks.rewind [--cases N] [--first-seed N] [--only search|timeline]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, Final

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver

from benchmarks import long_threads
from benchmarks.long_threads import CHECKPOINTS
from reknit.rewind import Graph, Rewind
from testkit.planted import CANDIDATES, SHAPES, failed_run, gate

TRIALS: Final = 5
REPEATS: Final = 5


def search(cases: int, first_seed: int) -> None:
    print(
        "| Graphs | Cases | Right node | Wrong node | No blame | Model calls | From the start | Ratio | To everywhere |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    total: Counter[str] = Counter()
    for shape in SHAPES:
        for flaky in (False, True):
            counts: Counter[str] = Counter()
            for seed in range(first_seed, first_seed + cases):
                if (seed % 3 == 0) == flaky:
                    counts += _case(shape, seed, flaky)
            _row(f"{shape}, flaky" if flaky else shape, counts)
            total += counts
    _row("all", total)
    print(
        f"\nFrom the start: each of {len(CANDIDATES)} candidates at each node, and an unchanged run, {TRIALS} times."
        "\nTo everywhere: the ratio to trying each candidate on all nodes at once, which names no node."
    )


def _case(shape: str, seed: int, flaky: bool) -> Counter[str]:
    world, graph, thread = failed_run(shape, seed, flaky, InMemorySaver())
    one_run = world.calls
    world.calls = 0
    found = Rewind(graph, gate=gate).search(thread, CANDIDATES.values(), trials=TRIALS, max_usd=100)
    blamed = found.blamed and found.blamed.partition("#")[0]
    return Counter(
        {
            "cases": 1,
            "none" if blamed is None else "right" if blamed == world.faulty else "wrong": 1,
            "calls": world.calls,
            "from the start": one_run * TRIALS * (len(CANDIDATES) * len(world.nodes) + 1),
            "everywhere": one_run * TRIALS * (len(CANDIDATES) + 1),
        }
    )


def _row(name: str, counts: Counter[str]) -> None:
    if cases := counts["cases"]:
        calls = counts["calls"]
        whole = counts["from the start"]
        print(
            f"| {name} | {cases} | {counts['right'] / cases:.1%} | {counts['wrong']} | {counts['none']} "
            f"| {calls:,} | {whole:,} | {calls / whole:.2f} | {calls / counts['everywhere']:.2f} |",
            flush=True,
        )


def timeline() -> None:
    print(
        f"\n| {CHECKPOINTS:,} checkpoints | SQLite file | Python | Warm subprocess | Command | The graph's import "
        "| Reknit's share | LangGraph's history |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name, said in (("steady", "1 KB of state"), ("growing", "one more message at each")):
        with tempfile.TemporaryDirectory() as folder:
            _open(name, said, Path(folder, "checkpoints.db"))
    print(
        f"\nMedians of {REPEATS}. The graph's import: a new Python that only imports the graph's module, and so "
        "LangGraph.\nReknit's share: the command's time beyond that. The server keeps a warm subprocess."
    )


def _open(name: str, said: str, file: Path) -> None:
    config: Any = {"configurable": {"thread_id": "long"}, "recursion_limit": 2 * CHECKPOINTS}
    reference = f"{long_threads.__name__}:{name}"
    # An address with no scheme is refused before any connection, so no supervisor takes part.
    command = ["-m", "reknit", "rewind", "long", "--graph", reference, "--checkpoints", str(file), "--url", "none"]
    with SqliteSaver.from_conn_string(str(file)) as saver:
        graph = getattr(long_threads, name).compile(checkpointer=saver)
        graph.invoke({"count": 0}, config)
        assert len(Rewind(graph).timeline("long").steps) == CHECKPOINTS - 2
        with Rewind.isolated(Graph(graph=reference, checkpoints=str(file))) as warm:
            warm.threads()
            times = [_timed(lambda: Rewind(graph).timeline("long")), _timed(lambda: warm.timeline("long"))]
        assert f"act#{CHECKPOINTS // 2 - 1} " in _python(*command)  # which also compiles the bytecode
        whole = _timed(lambda: _python(*command))
        # Without the clean-up at exit, which the command does not wait for either.
        imports = _timed(lambda: _python("-c", f"import os, {long_threads.__name__}; os._exit(0)"))
        times += [whole, imports, whole - imports, _timed(lambda: list(graph.get_state_history(config)), 1)]
    print(
        f"| {said} | {file.stat().st_size / 1e6:.0f} MB | {' | '.join(f'{one:.2f} s' for one in times)} |", flush=True
    )


def _python(*arguments: str) -> str:
    variables = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # an installed package has its bytecode
    return subprocess.check_output([sys.executable, *arguments], env=variables, text=True)


def _timed(work: Callable[[], object], repeats: int = REPEATS) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return median(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=30, help="of each shape; a third are flaky")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--only", choices=["search", "timeline"])
    options = parser.parse_args()
    if options.only != "timeline":
        search(options.cases, options.first_seed)
    if options.only != "search":
        timeline()
