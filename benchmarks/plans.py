"""Plans: a replay of AgentDojo's recorded runs (needs REKNIT_SHARED), and the time of a check and of a checkpoint."""

import os
import sqlite3
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median

import reknit
from reknit.guard import state
from reknit.guard.plans.rules import Progress, assess
from testkit.agentdojo import replay


def in_turn(works: Mapping[str, Callable[[], object]], batch: int, rounds: int) -> dict[str, float]:
    """Median microseconds a call. They take turns, so that a busy moment falls on all."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            began = time.perf_counter()
            for _ in range(batch):
                work()
            times[name].append((time.perf_counter() - began) / batch * 1e6)
    return {name: median(found) for name, found in times.items()}


def time_checks() -> dict[str, float]:
    step = reknit.Step("book", times=None, require="args.price <= 400")
    rich = reknit.Step("book", times=None, require=["args.price <= 400", "args.to == 'LIS'"], adds={"f": "args.price"})
    one = reknit.Plan("Book", [step])
    many = reknit.Plan("Book", [*(reknit.Step(f"tool{n}") for n in range(49)), rich], totals={"f": 1e15})
    arguments = {"flight": "FR 8342", "to": "LIS", "price": 320}
    progress = Progress()
    book = reknit.tool(name="book", poller=True)(lambda flight, to, price: "booked")

    def twenty_calls(plan: reknit.Plan | None) -> None:
        with reknit.run("benchmark", plan=plan):
            for _ in range(20):
                book(**arguments)

    checks = {
        "Check, one condition": lambda: assess(one, progress, "book", arguments, False),
        "Check, 50 steps, two conditions and a total": lambda: assess(many, progress, "book", arguments, False),
    }
    calls = {
        "Whole tool call, no plan": lambda: twenty_calls(None),
        "Whole tool call, planned": lambda: twenty_calls(one),
    }
    return in_turn(checks, 20, 300) | {name: spent / 20 for name, spent in in_turn(calls, 1, 300).items()}


def time_checkpoints(folder: Path) -> dict[str, float]:
    """Both in WAL mode with synchronous = FULL, on the same disk."""
    from langgraph.checkpoint.base import empty_checkpoint
    from langgraph.checkpoint.sqlite import SqliteSaver

    kept = {"messages": [{"role": "user", "content": f"{n:03} " + "word " * 45} for n in range(40)]}
    connection = sqlite3.connect(folder / "langgraph.db", check_same_thread=False)
    connection.execute("PRAGMA synchronous = FULL")
    saver = SqliteSaver(connection)
    config = {"configurable": {"thread_id": "1", "checkpoint_ns": ""}}
    works: dict[str, Callable[[], object]] = {
        "10 KB checkpoint, Reknit": lambda: reknit.checkpoint("step", kept),
        "10 KB checkpoint, LangGraph's SqliteSaver.put": lambda: saver.put(
            config, {**empty_checkpoint(), "channel_values": kept}, {"source": "loop", "step": 1}, {}
        ),
    }
    with reknit.run("benchmark", key="one"):
        return in_turn(works, 1, 1000)


def main() -> None:
    if shared := os.environ.get("REKNIT_SHARED"):
        print("| Recorded runs, replayed | Stopped | Without `not_done_on` |\n|---|---|---|")
        declared, undeclared = replay(Path(shared)), replay(Path(shared), declared=False)
        for name in declared:
            shares = (
                f"{count} of {total} ({count / total:.1%}) |" for count, total in (declared[name], undeclared[name])
            )
            print(f"| {name} |", *shares)
    state.guard = state.GuardState(state.Settings())  # its spans are made, and go nowhere
    with tempfile.TemporaryDirectory() as folder:
        os.environ["REKNIT_HOME"] = folder
        print("\n| Work | Median |\n|---|---|")
        for name, microseconds in (time_checks() | time_checkpoints(Path(folder))).items():
            print(f"| {name} | {microseconds:,.1f} µs |")


if __name__ == "__main__":
    main()
