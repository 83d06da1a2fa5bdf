"""A thread's checkpoints, read once and laid out as visits to nodes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cache
from itertools import pairwise
from typing import Any

from langgraph.channels.base import BaseChannel
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.pregel import Pregel

from reknit.rewind import internals
from reknit.rewind.errors import GraphChanged, RewindError, not_found
from reknit.rewind.history.drift import check_shape
from reknit.rewind.history.visits import Checkpoint, CompiledGraph, Saver, ThreadTurn, Visit, visits_of
from reknit.rewind.internals import MISSING, START, state_keys
from reknit.rewind.requests import Target, TracedRun


class History:
    """A thread's checkpoints as turns and visits.

    Its values are shared between checkpoints: copy one before handing it to code that might change it.
    """

    def __init__(self, graph: CompiledGraph, saver: Saver, target: Target, *, to_copy: bool = False) -> None:
        """`to_copy` reads even namespaces that hold no steps, such as those of graphs that tools call."""
        self.graph = graph
        self.saver = saver
        self.target = target
        place = {"thread_id": target.thread}
        if not (to_copy or any(node.subgraphs for node in graph.nodes.values())):
            place["checkpoint_ns"] = ""  # which spares the database a sort
        self.saved: defaultdict[str, dict[str, CheckpointTuple]] = defaultdict(dict)  # by namespace, then id
        for saved in _decoding_once(saver).list({"configurable": place}):
            self.saved[saved.config["configurable"].get("checkpoint_ns", "")][saved.checkpoint["id"]] = saved
        top = self.saved[""]
        if not top or (target.last is not None and target.last not in top):
            raise RewindError(f"The checkpointer does not hold the run's checkpoints, of thread {target.thread!r}.")
        chain = _ancestry(top, max(top))
        if target.last is not None and all(saved.checkpoint["id"] != target.last for saved in chain):
            chain = _ancestry(top, target.last)  # time travel has since left this run on a side branch
        self.points = _points(graph, chain)
        self.turns = self._turns()
        self._visit(self.points[self.points.index(self.turns[0].points[0]) - 1], self.turns)

    def _turns(self) -> list[ThreadTurn]:
        turns: list[ThreadTurn] = []
        for point in self.points:
            if not turns or point.metadata.get("source") == "input":
                turns.append(ThreadTurn(len(turns) + 1, []))
            else:
                turns[-1].points[-1].next = point
            turns[-1].points.append(point)
        first = self.target.first or ""
        last = self.target.last or self.points[-1].id
        return [turn for turn in turns if turn.points[-1].id >= first and turn.points[0].id <= last]

    def _visit(self, before: Checkpoint, turns: Sequence[ThreadTurn]) -> None:
        points = [point for turn in turns for point in turn.points]
        self._lay_out(points, before.saved if before.id < points[0].id else None, None)
        counts: Counter[str] = Counter()
        for visit in visits_of(points):
            counts[visit.node] += 1
            visit.number = counts[visit.node]

    def _lay_out(self, points: Sequence[Checkpoint], before: CheckpointTuple | None, within: Visit | None) -> None:
        graph = points[0].graph
        tasks = [internals.tasks_at(graph, point.saved, point.channels) for point in points]
        check_shape(graph, before, points[-1].saved, (task for some in tasks for task in some))
        for point, its_tasks in zip(points, tasks, strict=True):
            # After an edit or time travel, these tasks ran from the next checkpoint, if at all.
            if point.next is not None and point.next.metadata.get("source") in ("update", "fork"):
                continue
            point.tasks = its_tasks
            for task in its_tasks:
                if task.name != START or task.error:
                    node = f"{within.node}/{task.name}" if within else task.name
                    visit = Visit(node=node, point=point, within=within, **task._asdict())
                    point.visits.append(visit)
                    self._descend(visit)

    def _descend(self, visit: Visit) -> None:
        node = visit.point.graph.nodes[visit.name]
        graph = node.subgraphs[0] if node.subgraphs else None
        if not isinstance(graph, Pregel):
            return
        outer = visit.point.namespace
        namespace = f"{outer}|{visit.name}:{visit.task}".lstrip("|")
        if graph.checkpointer is True:  # it keeps one history across all visits
            namespace = "|".join(part.partition(":")[0] for part in namespace.split("|"))
        saved = self.saved.get(namespace, {})
        own = {id for id, one in saved.items() if one.metadata.get("parents", {}).get(outer) == visit.point.id}
        if not own:
            return
        chain = _points(graph, _ancestry(saved, max(own)))
        points = [point for point in chain if point.id in own]
        for point, following in pairwise(points):
            point.next = following
        try:
            self._lay_out(points, chain[-len(points) - 1].saved if len(chain) > len(points) else None, visit)
            visit.inner = points
        except GraphChanged:
            if node.bound is graph:  # a function may have called some other graph than the one that it names
                raise

    def runs_of(self, turn: ThreadTurn) -> list[TracedRun]:
        """A turn's runs in telemetry, oldest first. There are several if it was resumed."""
        first = turn.points[0].id
        last = turn.points[-1].id
        return [run for run in self.target.runs if run.first <= last and run.last >= first]

    def run_of(self, turn: ThreadTurn) -> TracedRun | None:
        """A turn's latest run, if telemetry has any."""
        return next(reversed(self.runs_of(turn)), None)

    def find(self, wanted: str) -> tuple[ThreadTurn, Visit]:
        """A step and its turn, by name.

        `node#visit`, or a node: its first visit in the latest turn that has one. A subgraph may be left out.
        """
        pairs = [(turn, visit) for turn in reversed(self.turns) for visit in turn.visits]
        name, mark, number = wanted.strip().rpartition("#")
        if not (mark and number.isdecimal()):
            name = wanted.strip()
            number = ""
        found = [(turn, visit) for turn, visit in pairs if visit.node == name]
        found = found or [(turn, visit) for turn, visit in pairs if visit.node.endswith(f"/{name}")]
        if len({visit.node for _, visit in found}) != 1:
            raise not_found("node", name, "The run's nodes are", (visit.node for _, visit in found or pairs))
        for turn, visit in found:
            if not number or visit.number == int(number):
                return turn, visit
        raise not_found("visit", wanted, "That node has", (visit.id for _, visit in found))


def _decoding_once(saver: Saver) -> Saver:
    """Each checkpoint repeats the whole conversation, and building a message is what takes the time."""
    serde: Any = copy(saver.serde)
    if not hasattr(serde, "_unpack_ext_hook"):
        return saver
    serde._unpack_ext_hook = cache(serde._unpack_ext_hook)
    saver = copy(saver)
    saver.serde = serde
    return saver


def _ancestry(saved: Mapping[str, CheckpointTuple], id: str | None) -> list[CheckpointTuple]:
    chain = []
    while id is not None and id in saved:
        one = saved[id]
        chain.append(one)
        id = one.parent_config["configurable"]["checkpoint_id"] if one.parent_config else None
    return chain[::-1]


def _points(graph: CompiledGraph, chain: Sequence[CheckpointTuple]) -> list[Checkpoint]:
    specs = {key: spec for key, spec in graph.channels.items() if isinstance(spec, BaseChannel)}
    empty = {key: spec.from_checkpoint(MISSING) for key, spec in specs.items()}
    deltas = [key for key, spec in specs.items() if isinstance(spec, DeltaChannel)]
    keys = state_keys(graph)
    points: list[Checkpoint] = []
    for saved in chain:
        values = saved.checkpoint["channel_values"]
        if points and saved.metadata.get("source") == "loop":
            internals.repair_joins(saved, points[-1].saved, points[-1].channels)
        channels = empty | {key: specs[key].from_checkpoint(value) for key, value in values.items() if key in specs}
        for key in deltas:
            # A delta channel is its parent's with the parent's writes. Asking the saver would walk the chain each time.
            if points and key not in values:
                channel: Any = points[-1].channels[key].copy()
                channel.replay_writes([write for write in points[-1].saved.pending_writes or () if write[1] == key])
                channels[key] = channel
        state = {key: channels[key].get() for key in keys if channels[key].is_available()}
        points.append(Checkpoint(saved, graph, channels, state))
    return points
