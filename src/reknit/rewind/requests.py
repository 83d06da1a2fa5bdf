"""What is asked of the engine, as plain data that can cross to another process."""

from dataclasses import dataclass
from typing import Any

from reknit.rewind.history.telemetry import Target
from reknit.rewind.records import Change


@dataclass(frozen=True, slots=True, kw_only=True)
class Terms:
    """What holds for a fork, or for all the forks of a search."""

    allow: tuple[str, ...] = ()
    answers: tuple[Any, ...] = ()  # for the approvals that it asks, in order
    max_usd: float | None = None
    max_tokens: int | None = None
    seconds: float | None = None
    alone: bool = False  # the process does nothing else, so even a call on a thread that ran before it is the fork's


@dataclass(frozen=True, slots=True, kw_only=True)
class ForkTask:
    target: Target
    before: str
    change: Change
    only_node: bool
    terms: Terms


@dataclass(frozen=True, slots=True, kw_only=True)
class SearchTask:
    target: Target
    candidates: tuple[Change, ...]
    trials: int
    nodes: tuple[str, ...]
    terms: Terms
