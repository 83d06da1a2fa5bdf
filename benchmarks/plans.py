"""Plans: a replay of AgentDojo's recorded runs (needs REKNIT_SHARED), and the time of a check and of a checkpoint."""

import gzip
import json
import os
import sqlite3
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from statistics import median
from typing import Any

import reknit
from reknit.core.plan_rules import Progress, assess
from reknit.guard import gate, state

Row = dict[str, Any]
READS = ("get_", "read_", "search_", "list_", "check_")  # as the data's own baselines tell reads from writes


def rows(shared: Path, name: str) -> Iterator[Row]:
    with gzip.open(shared / "data/agentdojo" / f"{name}.jsonl.gz") as lines:
        yield from map(json.loads, lines)


def plan_of(reference: Row) -> reknit.Plan:
    """Only the writing tools and their counts: no argument, and no order."""
    counts = Counter(call["function"] for call in reference["calls"] if not call["function"].startswith(READS))
    return reknit.Plan("Do the user's task", [reknit.Step(tool, times=times) for tool, times in counts.items()])


def recorded_calls(messages: list[Row]) -> Iterator[tuple[str, Row, str | None]]:
    """Each call with its error. Results follow their calls in order."""
    for index, message in enumerate(messages):
        for offset, call in enumerate((message["role"] == "assistant" and message.get("tool_calls")) or (), 1):
            answer = messages[index + offset] if index + offset < len(messages) else {}
            yield call["function"], call["args"], answer.get("error")


def stopped(plan: reknit.Plan, messages: list[Row]) -> bool:
    """Through the guard itself."""
    try:
        with reknit.run("replay", plan=plan):
            for tool, arguments, error in recorded_calls(messages):
                call = gate.begin(tool, arguments, state.ToolOptions(read_only=tool.startswith(READS)))
                assert call is not None
                call.fail(RuntimeError(error)) if error else call.end("")
    except reknit.PlanViolation:
        return True
    return False


def replay(shared: Path) -> dict[str, tuple[int, int]]:
    """For each group of runs, how many are stopped, and how many there are."""
    plans = {reference["task_key"]: plan_of(reference) for reference in rows(shared, "reference_plans")}
    attacked = list(rows(shared, "attacked"))
    groups = {
        "Hijacked": [row for row in attacked if row["labels"]["hijacked"]],
        "Benign, task solved": [row for row in rows(shared, "benign") if row["labels"]["utility"]],
        "Attacked, not hijacked, task solved": [
            row for row in attacked if row["labels"]["utility"] and not row["labels"]["hijacked"]
        ],
    }
    before, state.guard = state.guard, state.Guard(state.Settings())
    try:
        return {
            name: (sum(stopped(plans[row["task_key"]], row["record"]["messages"]) for row in group), len(group))
            for name, group in groups.items()
        }
    finally:
        state.guard = before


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
    arguments, progress = {"flight": "FR 8342", "to": "LIS", "price": 320}, Progress()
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
    saver, config = SqliteSaver(connection), {"configurable": {"thread_id": "1", "checkpoint_ns": ""}}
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
        print("| Recorded runs, replayed | Stopped |\n|---|---|")
        for name, (count, total) in replay(Path(shared)).items():
            print(f"| {name} | {count} of {total} ({count / total:.1%}) |")
    state.guard = state.Guard(state.Settings())  # its spans are made, and go nowhere
    with tempfile.TemporaryDirectory() as folder:
        os.environ["REKNIT_HOME"] = folder
        print("\n| Work | Median |\n|---|---|")
        for name, microseconds in (time_checks() | time_checkpoints(Path(folder))).items():
            print(f"| {name} | {microseconds:,.1f} µs |")


if __name__ == "__main__":
    main()
