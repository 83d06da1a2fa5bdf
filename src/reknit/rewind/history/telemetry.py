"""What telemetry adds to checkpoints: which thread a run used, and what each node spent."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Final, Protocol

from reknit.protocol import graph_names, names
from reknit.protocol.records import RunSummary, Span
from reknit.rewind.records import NodeUsage

if TYPE_CHECKING:
    from reknit.evidence.protocol import RunDetail

_RECENT: Final = 2000  # runs among which a thread's are looked for
_MOST_RUNS: Final = 50  # of one thread
_MOST_GUESSES: Final = 10
_SLACK: Final = 0.01  # seconds, as the API rounds its times


class Telemetry(Protocol):
    """The part of `Evidence` that is needed here."""

    def runs(self, *, limit: int) -> list[RunSummary]: ...

    def run(self, run_id: str) -> "RunDetail | None": ...


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeSpan:
    """One node's span, with the model calls that it made itself."""

    span_id: str
    within: str | None  # the task of the node around it
    models: tuple[str, ...]
    usage: NodeUsage


@dataclass(frozen=True, slots=True, kw_only=True)
class Traced:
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
    runs: tuple[Traced, ...] = ()  # the oldest first
    measured: dict[str, NodeSpan] = field(default_factory=dict)  # by task


def measure(spans: Sequence[Span]) -> dict[str, NodeSpan]:
    """By task. A node that paused and ran again has both spans' time and calls."""
    by_id = {span.span_id: span for span in spans}

    def task_around(span: Span) -> str | None:
        for _ in spans:  # bounded, as parents from outside could form a ring
            if (parent := by_id.get(span.parent_id or "")) is None:
                break
            if graph_names.TASK in (span := parent).attributes:
                return str(span.attributes[graph_names.TASK])
        return None

    nodes: defaultdict[str, list[Span]] = defaultdict(list)
    calls: defaultdict[str | None, list[Mapping[str, Any]]] = defaultdict(list)
    for span in spans:
        if graph_names.TASK in span.attributes:
            nodes[span.attributes[graph_names.TASK]].append(span)
        elif span.kind == names.MODEL_CALL and span.attributes.get(names.BLAMELESS) != "guard":
            calls[task_around(span)].append(span.attributes)
    found = {}
    for task, own in nodes.items():
        made = calls[task]
        costs = [call.get(names.COST) for call in made]
        usage = NodeUsage(
            model_calls=len(made),
            input_tokens=sum(call.get(names.INPUT_TOKENS, 0) for call in made),
            output_tokens=sum(call.get(names.OUTPUT_TOKENS, 0) for call in made),
            cost_usd=None if None in costs else float(sum(filter(None, costs))),
            seconds=sum(span.duration for span in own),
        )
        models = tuple(dict.fromkeys(str(call[names.REQUEST_MODEL]) for call in made if names.REQUEST_MODEL in call))
        found[task] = NodeSpan(span_id=own[-1].span_id, within=task_around(own[-1]), models=models, usage=usage)
    return found


def target_of_run(telemetry: Telemetry, id: str) -> Target | None:
    """By a run's id or a trace's."""
    detail = telemetry.run(id.lower())
    for span in detail.spans if detail else ():
        if detail and (thread := span.attributes.get(graph_names.THREAD)):
            target = _with_runs(Target(thread=str(thread)), [detail])
            if target.runs:
                return replace(target, first=target.runs[0].first, last=target.runs[0].last)
    return None


def with_telemetry(telemetry: Telemetry, targets: Sequence[Target]) -> list[Target]:
    """A thread's runs are those whose session it is, or else one that was under way while it was."""
    recent = telemetry.runs(limit=_RECENT)
    by_session: defaultdict[str | None, list[RunSummary]] = defaultdict(list)
    for run in recent:
        by_session[run.session].append(run)
    found = []
    for target in targets:
        known = _with_runs(target, (telemetry.run(run.id) for run in by_session[target.thread][:_MOST_RUNS]))
        if not known.runs and (at := target.active_at) is not None:
            open_then = [run for run in recent if -_SLACK <= at - run.started_at <= run.duration + _SLACK]
            for run in open_then[:_MOST_GUESSES]:
                if (known := _with_runs(target, [telemetry.run(run.id)])).runs:
                    break
        found.append(known)
    return found


def _with_runs(target: Target, details: Iterable["RunDetail | None"]) -> Target:
    runs = []
    spans = list[Span]()
    for detail in sorted(filter(None, details), key=lambda detail: detail.run.started_at):
        ends = [
            str(span.attributes[key])
            for span in detail.spans
            if span.attributes.get(graph_names.THREAD) == target.thread
            and not span.attributes.get(graph_names.NAMESPACE)
            for key in (graph_names.FIRST_CHECKPOINT, graph_names.LAST_CHECKPOINT)
            if key in span.attributes
        ]
        if ends:
            run = detail.run
            failed = run.status in ("failed", "stopped")
            runs.append(Traced(id=run.id, trace_id=run.trace_id, first=min(ends), last=max(ends), failed=failed))
            spans += detail.spans
            target = replace(target, service=run.service, environment=run.environment)
    return replace(target, runs=tuple(runs), measured=measure(spans))
