"""What is asked of the engine, as plain data that can cross to another process."""

from dataclasses import dataclass, field
from typing import Any

from reknit.rewind.records import Change, NodeUsage


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeSpan:
    """One node's span, with the model calls that it made itself."""

    span_id: str
    within: str | None  # the task of the node around it
    models: tuple[str, ...]
    usage: NodeUsage


@dataclass(frozen=True, slots=True, kw_only=True)
class TracedRun:
    """A run that telemetry has, with the range of checkpoints that it made."""

    id: str
    trace_id: str
    first: str  # checkpoints
    last: str
    failed: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    """A thread, or one run's part of it, with all that telemetry knows of it."""

    thread: str
    first: str | None = None  # checkpoints
    last: str | None = None
    active_at: float | None = None  # a moment at which its latest run was under way
    service: str | None = None
    environment: str | None = None
    runs: tuple[TracedRun, ...] = ()  # the oldest first
    measured: dict[str, NodeSpan] = field(default_factory=dict)  # by task


@dataclass(frozen=True, slots=True, kw_only=True)
class ForkOptions:
    """What holds for a fork, or for all the forks of a search."""

    allow: tuple[str, ...] = ()
    answers: tuple[Any, ...] = ()  # for the approvals that it asks, in order
    max_usd: float | None = None
    max_tokens: int | None = None
    seconds: float | None = None
    alone: bool = False  # the process does nothing else, so even a call on a thread that ran before it is the fork's


@dataclass(frozen=True, slots=True, kw_only=True)
class ForkSpec:
    """A request for one fork."""

    target: Target
    before: str
    change: Change
    only_node: bool
    options: ForkOptions


@dataclass(frozen=True, slots=True, kw_only=True)
class SearchSpec:
    """A request for a search."""

    target: Target
    candidates: tuple[Change, ...]
    trials: int
    nodes: tuple[str, ...]
    options: ForkOptions
