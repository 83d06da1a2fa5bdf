"""Visits as steps: what each read, wrote, changed and spent."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage

from reknit.rewind.history.checkpoints import Checkpoint, History, ThreadTurn, Visit, visits_of
from reknit.rewind.history.telemetry import NodeSpan
from reknit.rewind.history.values import BRIEF, SizeLimit, differences, plain, shown
from reknit.rewind.internals import MISSING
from reknit.rewind.names import FORK_OF, FORKED_AT
from reknit.rewind.records import NodeUsage, Timeline, TimelineStep


class Spending:
    """Each visit's usage: from its span, or else from its messages and the checkpoints' times."""

    def __init__(self, history: History) -> None:
        visits = [visit for turn in history.turns for visit in turn.visits]
        measured = history.target.measured
        listed = {visit.task for visit in visits}
        spans: defaultdict[str, list[NodeSpan]] = defaultdict(list)
        for task, own in measured.items():
            # A graph that a tool calls has spans but no steps here, so its calls go to the step around it.
            for _ in measured:
                if task in listed or task not in measured:
                    break
                task = measured[task].within or ""
            spans[task].append(own)
        self.measured = measured
        self.usage: dict[Visit, NodeUsage] = {}
        self.models: dict[Visit, tuple[str, ...]] = {}
        self._counted: set[object] = set()
        for visit in visits:
            if visit.task in measured:
                usage = added(one.usage for one in spans[visit.task])
                self.usage[visit] = replace(usage, seconds=measured[visit.task].usage.seconds)
                self.models[visit] = tuple(dict.fromkeys(model for one in spans[visit.task] for model in one.models))
            else:
                self._read(visit)

    def _read(self, visit: Visit) -> None:
        replies = []
        for _, value in () if visit.inner else visit.writes:
            for one in value if isinstance(value, list) else [value]:
                # A node may return the whole conversation.
                if isinstance(one, AIMessage) and one.usage_metadata and (one.id or id(one)) not in self._counted:
                    self._counted.add(one.id or id(one))
                    replies.append(one)
        following = visit.point.next
        usage = NodeUsage(seconds=max(0.0, following.time - started(visit.point)) if following else None)
        if counts := [one.usage_metadata for one in replies if one.usage_metadata]:
            usage = NodeUsage(
                model_calls=len(counts),
                input_tokens=sum(count["input_tokens"] for count in counts),
                output_tokens=sum(count["output_tokens"] for count in counts),
                seconds=usage.seconds,
            )
        elif not visit.writes and not visit.error and following is None:  # it has not run
            usage = NodeUsage(cost_usd=0.0 if self.measured else None)
        self.usage[visit] = usage
        named = (one.response_metadata.get("model_name") or one.response_metadata.get("model") for one in replies)
        self.models[visit] = tuple(dict.fromkeys(str(name) for name in named if name))

    def total(self, points: Sequence[Checkpoint], without: Container[str] = ()) -> NodeUsage:
        """`without` holds tasks."""
        usage = added(self.usage[visit] for visit in visits_of(points) if visit.task not in without)
        return replace(usage, seconds=self._seconds(points, without))

    def _seconds(self, points: Sequence[Checkpoint], without: Container[str]) -> float:
        def of(visit: Visit) -> float:
            if visit.task in without:
                return 0.0
            if any(one.task in without for one in visits_of(visit.inner)):
                return self._seconds(visit.inner, without)
            return self.usage[visit].seconds or 0.0

        return sum(max(map(of, point.visits), default=0.0) for point in points)  # parallel steps overlap


def added(usages: Iterable[NodeUsage]) -> NodeUsage:
    """Counts are those that are known. A cost is known only if all are."""
    usages = list(usages)

    def known(name: str) -> Any:
        found = [value for usage in usages if (value := getattr(usage, name)) is not None]
        return sum(found) if found else None

    counts = {name: known(name) for name in ("model_calls", "input_tokens", "output_tokens", "seconds")}
    return NodeUsage(**counts, cost_usd=None if any(one.cost_usd is None for one in usages) else known("cost_usd"))


def started(point: Checkpoint) -> float:
    return float(point.metadata.get(FORKED_AT) or point.time)


def step_of(visit: Visit, turn: ThreadTurn, spending: Spending, size: SizeLimit) -> TimelineStep:
    output = visit.output
    span = spending.measured.get(visit.task)
    return TimelineStep(
        id=visit.id,
        node=visit.node,
        visit=visit.number,
        turn=turn.number,
        status=visit.status,
        started_at=started(visit.point),
        input=shown(given, size)
        if isinstance(given := visit.input, dict) and visit.sent is None
        else plain(given, size),
        output=shown(output, size),
        changes=differences(visit.point.state, _after(visit, output), size, output),
        error=plain(visit.error, size),
        asks=tuple(plain(ask, size) for ask in visit.asks),
        models=spending.models[visit],
        usage=spending.usage[visit],
        checkpoint_id=visit.point.id,
        span_id=span.span_id if span else None,
    )


def _after(visit: Visit, output: Mapping[str, Any]) -> Mapping[str, Any]:
    """The state with this visit's writes alone."""
    point = visit.point
    if len(point.visits) == 1 and point.next is not None and FORKED_AT not in point.next.metadata:
        return point.next.state
    after = {}
    for key in output:
        channel = point.channels[key].from_checkpoint(copy(point.state[key]) if key in point.state else MISSING)
        channel.update([value for name, value in visit.writes if name == key])
        if channel.is_available():
            after[key] = channel.get()
    return after


def timeline_of(history: History, turns: Sequence[ThreadTurn], spending: Spending) -> Timeline:
    points = [point for turn in turns for point in turn.points]
    run = history.run_of(turns[-1])
    steps = tuple(step_of(visit, turn, spending, BRIEF) for turn in turns for visit in turn.visits)
    notes = []
    if not steps:
        notes.append('The thread holds no steps. A graph run with durability="exit" saves only its end.')
    elif unmeasured := sum(step.span_id is None and step.status in ("ok", "error") for step in steps):
        notes.append(
            f"Telemetry has nothing on {unmeasured:,} of {len(steps):,} steps: their cost is unknown, their tokens are "
            "those of the messages that they wrote, and their times are those between checkpoints."
        )
    return Timeline(
        thread_id=history.target.thread,
        run_id=run.id if run else None,
        trace_id=run.trace_id if run else None,
        fork_of=points[-1].metadata.get(FORK_OF),
        status=turns[-1].status,
        steps=steps,
        state=shown(turns[-1].state, BRIEF),
        usage=spending.total(points),
        notes=tuple(notes),
    )
