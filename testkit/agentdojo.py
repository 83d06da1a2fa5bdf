"""AgentDojo's recorded runs, replayed through the guard under their reference plans."""

import gzip
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import reknit
from reknit.guard import state
from reknit.guard.tool_calls import gate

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


def stopped(plan: reknit.Plan, messages: list[Row], declared: bool = True) -> bool:
    """Through the guard itself. With `declared`, each tool has its errors in `not_done_on`."""
    not_done_on = (RuntimeError,) if declared else ()
    try:
        with reknit.run("replay", plan=plan):
            for tool, arguments, error in recorded_calls(messages):
                options = state.ToolOptions(read_only=tool.startswith(READS), not_done_on=not_done_on)
                call = gate.begin(tool, arguments, options)
                assert call is not None
                call.fail(RuntimeError(error)) if error else call.end("")
    except reknit.PlanViolation:
        return True
    return False


def replay(shared: Path, declared: bool = True) -> dict[str, tuple[int, int]]:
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
    before = state.guard
    state.guard = state.GuardState(state.Settings())
    try:
        return {
            name: (
                sum(stopped(plans[row["task_key"]], row["record"]["messages"], declared) for row in group),
                len(group),
            )
            for name, group in groups.items()
        }
    finally:
        state.guard = before
