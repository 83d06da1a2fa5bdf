"""What telemetry adds to checkpoints: which thread a run used, and what each node spent."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Final, Protocol

from reknit.evidence.totals import CallTotals
from reknit.protocol import graph_names, names
from reknit.protocol.records import RunSummary, Span
from reknit.rewind.records import NodeUsage
from reknit.rewind.requests import NodeSpan, Target, TracedRun

if TYPE_CHECKING:
    from reknit.evidence.protocol import RunDetail

_RECENT: Final = 2000  # runs among which a thread's are looked for
_MOST_RUNS: Final = 50  # of one thread
_MOST_GUESSES: Final = 10
_SLACK: Final = 0.01  # seconds, as the API rounds its times


class Telemetry(Protocol):
    """The part of `Evidence` that is needed here."""

    def runs(self, *, limit: int) -> list[RunSummary]:
        """The latest runs, newest first."""

    def run(self, run_id: str) -> "RunDetail | None":
        """A run by its id or its trace's, or None."""


def measure(spans: Sequence[Span]) -> dict[str, NodeSpan]:
    """Each node's span and usage, by task. A node that paused and ran again has both spans' time and calls."""
    by_id = {span.span_id: span for span in spans}

    def task_around(span: Span) -> str | None:
        for _ in spans:  # bounded, as parents from outside could form a cycle
            if (parent := by_id.get(span.parent_id or "")) is None:
                break
            span = parent
            if graph_names.TASK in span.attributes:
                return str(span.attributes[graph_names.TASK])
        return None

    nodes: defaultdict[str, list[Span]] = defaultdict(list)
    calls: defaultdict[str | None, list[Span]] = defaultdict(list)
    for span in spans:
        if graph_names.TASK in span.attributes:
            nodes[span.attributes[graph_names.TASK]].append(span)
        elif span.kind == names.MODEL_CALL and span.attributes.get(names.BLAMELESS) != "guard":
            calls[task_around(span)].append(span)
    found = {}
    for task, own in nodes.items():
        totals = CallTotals.of(calls[task])
        usage = NodeUsage(
            model_calls=totals.calls,
            input_tokens=totals.input_tokens,
            output_tokens=totals.output_tokens,
            cost_usd=totals.cost_usd,
            seconds=sum(span.duration for span in own),
        )
        asked = (call.attributes.get(names.REQUEST_MODEL) for call in calls[task])
        models = tuple(dict.fromkeys(str(model) for model in asked if model is not None))
        found[task] = NodeSpan(span_id=own[-1].span_id, within=task_around(own[-1]), models=models, usage=usage)
    return found


def target_of_run(telemetry: Telemetry, id: str) -> Target | None:
    """The part of a thread that a run made, by the run's id or its trace's."""
    detail = telemetry.run(id.lower())
    if detail is None:
        return None
    for span in detail.spans:
        if thread := span.attributes.get(graph_names.THREAD):
            target = _with_runs(Target(thread=str(thread)), [detail])
            if target.runs:
                return replace(target, first=target.runs[0].first, last=target.runs[0].last)
    return None


def with_telemetry(telemetry: Telemetry, targets: Sequence[Target]) -> list[Target]:
    """The targets, each with its runs and its nodes' usage.

    A thread's runs are those whose session it is, or else one that was under way while it was.
    """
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
                known = _with_runs(target, [telemetry.run(run.id)])
                if known.runs:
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
            runs.append(TracedRun(id=run.id, trace_id=run.trace_id, first=min(ends), last=max(ends), failed=failed))
            spans += detail.spans
            target = replace(target, service=run.service, environment=run.environment)
    return replace(target, runs=tuple(runs), measured=measure(spans))
