"""Public agent runs as lists of tool calls, and how a loop rule fares on them."""

import gzip
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reknit.guard.limits.loops import failure, replay
from reknit.guard.signs.results import is_error

Calls = list[tuple[str, dict[str, Any], Any]]
Rule = Callable[[Calls], dict[str, int]]  # the first call at which it takes each action


@dataclass(frozen=True)
class Recorded:
    calls: Calls
    succeeded: bool
    hit_step_limit: bool


def recorded_runs(shared: Path) -> Iterator[Recorded]:
    data = shared / "data"
    for path in [*sorted(data.glob("tau*_bench/*.jsonl.gz")), data / "agentdojo/benign.jsonl.gz"]:
        with gzip.open(path) as lines:
            for row in map(json.loads, lines):
                labels = row["labels"]
                record = row["record"]
                calls = calls_of(record.get("traj") or record["messages"])
                succeeded = labels.get("reward") == 1 or labels.get("utility") is True
                yield Recorded(calls, succeeded, labels.get("termination_reason") == "max_steps")


def calls_of(messages: list[dict[str, Any]]) -> Calls:
    """The agent's own calls, each with its result. Results follow their calls in order; ids are not always unique."""
    calls: Calls = []
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] != "tool":
            waiting = list(message.get("tool_calls") or ()) if message["role"] == "assistant" else []
        elif waiting:
            call = waiting.pop(0)
            if isinstance(call.get("function"), dict):
                name = call["function"]["name"]
                arguments = json.loads(call["function"]["arguments"])
            else:
                name = call.get("name") or call["function"]
                arguments = call.get("arguments") or call.get("args") or {}
            calls.append((name, arguments, _result(message)))
    return calls


def _result(message: dict[str, Any]) -> Any:
    said = [message.get("content"), message.get("error")]
    return failure(said) if message.get("error") or is_error(message.get("content")) else said


def reknit_rule(calls: Calls) -> dict[str, int]:
    return {action: step for step, action in reversed(list(replay(calls)))}


def three_identical(calls: Calls, *, in_a_row: bool) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for step, (name, arguments, _) in enumerate(calls, 1):
        key = json.dumps([name, arguments], sort_keys=True)
        counts = Counter({key: counts[key]}) if in_a_row else counts
        counts[key] += 1
        if counts[key] == 3:
            return {"stop": step}
    return {}


def measure(rule: Rule, runs: list[Recorded]) -> dict[str, float]:
    good = [rule(run.calls) for run in runs if run.succeeded]
    stuck = [(rule(run.calls), len(run.calls)) for run in runs if run.hit_step_limit]
    return {
        "stopped": sum("stop" in actions for actions in good) / len(good),
        "nudged": sum(bool(actions) for actions in good) / len(good),
        "caught": sum("stop" in actions for actions, _ in stuck) / len(stuck),
        "saved": sum(size - actions.get("stop", size + 1) + 1 for actions, size in stuck) / sum(n for _, n in stuck),
    }
