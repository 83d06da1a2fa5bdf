"""Failures that raise no error in a run, and public runs that solved their tasks, as traffic through the real guard."""

import asyncio
import gzip
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import mcp

import reknit
from reknit.store.incidents import Incident
from testkit.recorded_runs import calls_of
from testkit.simulated.guarded_traffic import Request, ask, play

_DOCUMENTS = [{"title": "Returns", "text": "Returns are free for 30 days."}]
_NO_SERVER = mcp.StdioServerParameters(command="/nonexistent/shop-server")


async def answer(result: Any = _DOCUMENTS, content: str = "Returns are free for 30 days.", **reply: Any) -> None:
    """A run that searches and then answers."""
    async with reknit.run("answer"):
        reknit.tool(name="search", read_only=True, fallback=lambda: _DOCUMENTS)(lambda: result)()
        await ask(content=content, **reply)


async def _refuse() -> None:
    async with reknit.run("answer"):
        await ask(content="I'm sorry, but I can't help with that.")


async def _connect_first() -> None:
    async with mcp.Client(_NO_SERVER):
        await answer()


FAILURES: dict[str, Request] = {
    "A search returns an error as its result": partial(answer, {"error": "ConnectionError('search is down')"}),
    "A bad prompt makes every answer a refusal": _refuse,
    "Answers are empty and filtered": partial(answer, content="", finish_reason="content_filter"),
    "Answers are empty at their cap": partial(answer, content="", finish_reason="length"),
    "An MCP server is down before the run begins": _connect_first,
    "A search finds nothing": partial(answer, []),
    "Calls to a model never end": partial(answer, seconds=1e6),
}


def time_to_incident(failure: str, seed: int, healthy_runs: int = 60) -> tuple[float, list[Incident]]:
    """Seconds from a failure's first request to the first incident, at 5 runs a second, and every incident."""
    incidents, arrivals = play([answer] * healthy_runs + [FAILURES[failure]] * 100, seed=seed)
    return (incidents[0].opened_at - arrivals[healthy_runs] if incidents else float("inf")), incidents


def replay_solved_runs(shared: Path, seed: int | None, rate: float = 5) -> tuple[int, list[Incident]]:
    """How many solved runs there are, and their incidents. They come in the files' order, or shuffled by a seed."""
    runs = list(_solved_runs(shared))
    if seed is not None:
        Random(seed).shuffle(runs)
    return len(runs), play([partial(_replay, *run) for run in runs], seed=seed or 0, rate=rate, tail=60)[0]


def _solved_runs(shared: Path) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    data = shared / "data"
    for path in [*sorted(data.glob("tau*_bench/*.jsonl.gz")), data / "agentdojo/benign.jsonl.gz"]:
        with gzip.open(path) as lines:
            for row in map(json.loads, lines):
                if row["labels"].get("reward") == 1 or row["labels"].get("utility") is True:
                    yield str(row["labels"].get("model")), row["record"].get("traj") or row["record"]["messages"]


async def _replay(model: str, messages: list[dict[str, Any]]) -> None:
    """One run name serves them all, and every tool is taken to only read, so that any empty result counts."""
    calls = iter(calls_of(messages))
    async with reknit.run("answer"):
        for turn in (message for message in messages if message["role"] == "assistant"):
            made = [call for _, call in zip(turn.get("tool_calls") or (), calls, strict=False)]
            tool_calls = [
                {"id": "c", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
                for name, arguments, _ in made
            ]
            finish_reason = "tool_calls" if made else "stop"
            await ask(model, finish_reason, content=_text(turn.get("content")), tool_calls=tool_calls or None)
            for name, arguments, (content, error) in made:
                with suppress(LookupError):
                    await reknit.tool(name=name, read_only=True)(partial(_give, content, error))(arguments)


async def _give(content: Any, error: Any, arguments: object) -> str | None:
    await asyncio.sleep(0.05)
    if error:
        raise LookupError(error)
    return _text(content)


def _text(content: Any) -> str | None:
    if isinstance(content, list):
        return "".join(part.get("content") or part.get("text") or "" for part in content)
    return content
