"""What each visit to a node spent, and how long it took."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any

from langchain_core.messages import AIMessage

from reknit.rewind.history.checkpoints import History
from reknit.rewind.history.visits import Checkpoint, Visit, visits_of
from reknit.rewind.names import FORKED_AT
from reknit.rewind.records import NodeUsage
from reknit.rewind.requests import NodeSpan


class VisitUsages:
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
                usage = sum_usages(one.usage for one in spans[visit.task])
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
        """The usage of the visits that began at these checkpoints, leaving out the tasks in `without`."""
        usage = sum_usages(self.usage[visit] for visit in visits_of(points) if visit.task not in without)
        return replace(usage, seconds=self._seconds(points, without))

    def _seconds(self, points: Sequence[Checkpoint], without: Container[str]) -> float:
        def of(visit: Visit) -> float:
            if visit.task in without:
                return 0.0
            if any(one.task in without for one in visits_of(visit.inner)):
                return self._seconds(visit.inner, without)
            return self.usage[visit].seconds or 0.0

        return sum(max(map(of, point.visits), default=0.0) for point in points)  # parallel steps overlap


def sum_usages(usages: Iterable[NodeUsage]) -> NodeUsage:
    """The sum of some usages. Counts are those that are known; a cost is known only if all are."""
    usages = list(usages)

    def known(name: str) -> Any:
        found = [value for usage in usages if (value := getattr(usage, name)) is not None]
        return sum(found) if found else None

    counts = {name: known(name) for name in ("model_calls", "input_tokens", "output_tokens", "seconds")}
    return NodeUsage(**counts, cost_usd=None if any(one.cost_usd is None for one in usages) else known("cost_usd"))


def started(point: Checkpoint) -> float:
    """When the steps of a checkpoint began, which in a fork is when it was forked."""
    return float(point.metadata.get(FORKED_AT) or point.time)
