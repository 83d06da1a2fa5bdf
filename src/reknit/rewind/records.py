"""What rewinding takes and gives. These need no LangGraph, and are the API's JSON as they stand."""

from dataclasses import dataclass, field
from typing import Any, Literal

from reknit.common.time import Time

StepStatus = Literal["ok", "error", "paused", "pending"]
RunStatus = Literal["finished", "error", "paused", "unfinished"]
TrialsFinding = Literal["fix", "helps", "unproven", "fails", "no_effect", "stopped", "control"]
ForkStatus = Literal["finished", "error", "paused", "stopped"]


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeUsage:
    """What a step, or several, used. None is unknown."""

    model_calls: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None
    seconds: float | None = None

    @property
    def tokens(self) -> int | None:
        """Its tokens in and out together."""
        return None if self.input_tokens is None else self.input_tokens + (self.output_tokens or 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class Difference:
    """How one key of the state differs. For `appended`, `after` holds only the new items."""

    key: str
    kind: Literal["added", "changed", "removed", "appended"]
    before: Any = None
    after: Any = None


@dataclass(frozen=True, slots=True, kw_only=True)
class TimelineStep:
    """One visit to a node. A subgraph's steps follow that of its node, whose tokens and cost leave theirs out."""

    id: str  # `node#visit`: what to fork before
    node: str  # `outer/inner` inside a subgraph
    visit: int  # from 1
    turn: int  # which of the thread's inputs it answers, from 1
    status: StepStatus
    started_at: Time
    input: Any  # abridged, like the output and the changes, unless the step is asked for alone
    output: dict[str, Any]
    changes: tuple[Difference, ...]
    error: str | None
    asks: tuple[Any, ...]  # what it asked a person
    models: tuple[str, ...]
    usage: NodeUsage
    checkpoint_id: str  # the one that it started from, which parallel steps share
    span_id: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Timeline:
    """A thread's steps in order, with its final state."""

    thread_id: str
    run_id: str | None  # of the latest run, if telemetry has it
    trace_id: str | None
    fork_of: str | None  # the thread that this one was forked from
    status: RunStatus
    steps: tuple[TimelineStep, ...]
    state: dict[str, Any]  # at the end, abridged
    usage: NodeUsage
    notes: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Thread:
    """A thread of the graph's checkpointer."""

    id: str
    started_at: Time  # of its latest input


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """What a fork does otherwise. An empty one is an unchanged replay.

    Args:
        state: New values for keys of the state. Each is replaced, whatever its reducer.
        model: The model to send in place of every model.
        models: From the model that is asked for to the one to send.
        prompts: Versions, by the name given to `reknit.prompt`.
        knobs: Values, by the name given to `reknit.knob`.

    Example:
        Change(model="gpt-4o", prompts={"coder": "v1"})
    """

    state: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    models: dict[str, str] = field(default_factory=dict)
    prompts: dict[str, str] = field(default_factory=dict)
    knobs: dict[str, bool | int | float | str] = field(default_factory=dict)

    def __str__(self) -> str:
        parts = [f"model {self.model}"] if self.model else []
        parts += [f"model {old} -> {new}" for old, new in self.models.items()]
        for kind, values in (("prompt", self.prompts), ("knob", self.knobs), ("state", self.state)):
            parts += [f"{kind} {name} = {str(value)[:60]}" for name, value in values.items()]
        return ", ".join(parts) or "unchanged"


@dataclass(frozen=True, slots=True, kw_only=True)
class Verdict:
    """The gate's decision on a final state, with the judge's score."""

    passed: bool | None  # None when it was stopped or is paused, or finished with no gate to decide
    output: str  # the gate's own, or else why it did not run
    exit_code: int | None = None
    score: float | None = None  # the judge's, which decides nothing


@dataclass(frozen=True, slots=True, kw_only=True)
class ForkWrite:
    """A call of a writing tool in a fork."""

    tool: str
    arguments: Any
    handling: Literal["replayed", "ran", "refused"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Pair:
    """One row of the runs side by side, by step id. `kept` steps did not run again."""

    original: str | None
    fork: str | None
    relation: Literal["kept", "same", "different", "only_original", "only_fork"]
    output: tuple[Difference, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Comparison:
    """How a fork differs from its run."""

    diverges_at: str | None  # the first step whose output or place differs
    pairs: tuple[Pair, ...]
    state: tuple[Difference, ...]  # between the final states
    original: NodeUsage  # both from the fork point on
    fork: NodeUsage


@dataclass(frozen=True, slots=True, kw_only=True)
class Fork:
    """The result of one fork, beside the run that it came from."""

    before: str
    change: Change
    status: ForkStatus
    reason: str | None  # why it did not finish
    verdict: Verdict
    original_verdict: Verdict
    original: Timeline
    fork: Timeline
    comparison: Comparison
    writes: tuple[ForkWrite, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Trials:
    """One change, tried before one step."""

    before: str
    change: Change
    label: str
    passed: int
    trials: int
    stopped: int  # of the trials, those that reached no verdict
    finding: TrialsFinding
    chance: float | None  # of doing this much better than the unchanged replay by luck alone
    usage: NodeUsage  # of the mean trial
    output: str  # of the latest trial's verdict


@dataclass(frozen=True, slots=True, kw_only=True)
class Search:
    """The result of a search for a fix."""

    thread_id: str
    outcome: Literal["fixed", "improved", "no_fix", "not_reproduced", "blocked"]
    summary: str
    blamed: str | None  # a step's id; only with a change that fixes the run or helps
    suspect: str | None  # without blame: the latest step from which any trial passed
    cheapest: Trials | None  # of the fixes
    control: Trials | None  # unchanged, from the step at which a change fixed the run or helped
    replay: Trials  # unchanged, from the start
    tried: tuple[Trials, ...]
    usage: NodeUsage  # of the whole search
    cut_short: str | None
    notes: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeRecord:
    """One node's figures over many runs."""

    node: str
    visits: int
    pass_rate: float  # of its visits, those that neither raised nor reported a failure
    surfaced: int  # failed runs in which the failure first showed here
    mean_cost_usd: float | None
    mean_tokens: float | None
    median_seconds: float | None
    p95_seconds: float | None


@dataclass(frozen=True, slots=True, kw_only=True)
class RunRecord:
    """One run's outcome and usage."""

    thread_id: str
    run_id: str | None
    started_at: Time
    passed: bool | None  # None while it is paused or unfinished
    surfaced_at: str | None
    usage: NodeUsage


@dataclass(frozen=True, slots=True, kw_only=True)
class Reliability:
    """A graph's pass rate over its latest runs, by node and by run."""

    passed: int
    failed: int
    pass_rate: float | None
    interval: tuple[float, float]  # 95%
    surfaced_at_end: int  # failures that no node showed
    nodes: tuple[NodeRecord, ...]
    runs: tuple[RunRecord, ...]  # the newest first; each input of a thread is one
    notes: tuple[str, ...]
