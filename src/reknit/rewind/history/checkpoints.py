"""A thread's checkpoints, read once and laid out as visits to nodes."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from itertools import pairwise
from typing import Any

from langgraph.channels.base import BaseChannel
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.pregel import Pregel

from reknit.rewind import internals
from reknit.rewind.errors import GraphChanged, RewindError, unknown
from reknit.rewind.history.drift import check_shape
from reknit.rewind.history.telemetry import Target, Traced
from reknit.rewind.internals import INTERRUPT, MISSING, START, TASKS, GraphTask, state_keys
from reknit.rewind.names import FORKED_AT
from reknit.rewind.records import RunStatus, StepStatus

Graph = Pregel[Any, Any, Any, Any]
Saver = BaseCheckpointSaver[Any]


@dataclass(slots=True, eq=False)
class Checkpoint:
    """A checkpoint, and the nodes that ran from it."""

    saved: CheckpointTuple
    graph: Graph
    channels: Mapping[str, BaseChannel[Any, Any, Any]]
    state: dict[str, Any]
    next: "Checkpoint | None" = None
    tasks: Sequence[GraphTask] = ()  # those of its visits, and the one that takes the input
    visits: list["Visit"] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.saved.checkpoint["id"]

    @property
    def namespace(self) -> str:
        return str(self.saved.config["configurable"].get("checkpoint_ns", ""))

    @property
    def metadata(self) -> Mapping[str, Any]:
        return self.saved.metadata

    @property
    def time(self) -> float:
        return saved_at(self.saved)

    @property
    def waited(self) -> bool:
        """Whether the run stood here for an approval that no node asked for: a breakpoint, however it was set."""
        breaks = self.graph.interrupt_before_nodes
        if any(breaks == "*" or visit.name in breaks for visit in self.visits):
            return True
        if self.next is None or FORKED_AT in self.metadata:
            return False
        if any(visit.asks or visit.error or self.graph.nodes[visit.name].subgraphs for visit in self.visits):
            return False
        seen = [point.saved.checkpoint["versions_seen"].get(INTERRUPT) for point in (self, self.next)]
        return seen[0] != seen[1]  # only resuming changes it


@dataclass(slots=True, eq=False, kw_only=True)
class Visit:
    name: str
    node: str  # with the subgraphs around it
    task: str
    path: tuple[Any, ...]
    point: Checkpoint
    within: "Visit | None"
    writes: Sequence[tuple[str, Any]]
    error: str | None
    asks: tuple[Any, ...]
    number: int = 0
    inner: list[Checkpoint] = field(default_factory=list)

    @property
    def id(self) -> str:
        return f"{self.node}#{self.number}"

    @property
    def status(self) -> StepStatus:
        if self.writes or self.point.next is not None:
            return "error" if self.error and not self.writes else "ok"
        if self.error:
            return "error"
        if self.asks or self.point.waited or any(one.status == "paused" for one in visits_of(self.inner[-1:])):
            return "paused"
        return "ok" if self.within and self.within.writes else "pending"  # it handed over to the graph around it

    @property
    def sent(self) -> int | None:
        """Its place among the `Send`s, if one started it."""
        return self.path[1] if self.path[0] == internals.PUSH else None

    @property
    def input(self) -> Any:
        if self.sent is not None:
            return self.point.channels[TASKS].get()[self.sent].arg
        read = self.point.graph.nodes[self.name].channels
        state = self.point.state
        return state.get(read) if isinstance(read, str) else {key: state[key] for key in read if key in state}

    @property
    def output(self) -> dict[str, Any]:
        keys = state_keys(self.point.graph)
        return {key: value for key, value in self.writes if key in keys}

    def lineage(self) -> list["Visit"]:
        """From the top graph's visit down to this one."""
        return [*(self.within.lineage() if self.within else ()), self]


@dataclass(frozen=True, slots=True, eq=False)
class ThreadTurn:
    """From one input to the next."""

    number: int
    points: list[Checkpoint]

    @property
    def state(self) -> dict[str, Any]:
        return self.points[-1].state

    @property
    def status(self) -> RunStatus:
        statuses = {visit.status for visit in self.points[-1].visits}
        if not statuses and len(self.points) + (self.points[0].metadata.get("source") != "input") > 1:
            return "finished"
        return "error" if "error" in statuses else "paused" if "paused" in statuses else "unfinished"

    @property
    def visits(self) -> list[Visit]:
        return list(visits_of(self.points))


def saved_at(saved: CheckpointTuple) -> float:
    return datetime.fromisoformat(saved.checkpoint["ts"]).timestamp()


def visits_of(points: Sequence[Checkpoint]) -> Iterator[Visit]:
    for point in points:
        for visit in point.visits:
            yield visit
            yield from visits_of(visit.inner)


class History:
    """Its values are shared between checkpoints: copy one before handing it to code that might change it."""

    def __init__(self, graph: Graph, saver: Saver, target: Target, *, to_copy: bool = False) -> None:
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
        if not (node.subgraphs and isinstance(graph := node.subgraphs[0], Pregel)):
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

    def runs_of(self, turn: ThreadTurn) -> list[Traced]:
        """The oldest first. There are several if the turn was resumed."""
        first = turn.points[0].id
        last = turn.points[-1].id
        return [run for run in self.target.runs if run.first <= last and run.last >= first]

    def run_of(self, turn: ThreadTurn) -> Traced | None:
        return next(reversed(self.runs_of(turn)), None)

    def find(self, wanted: str) -> tuple[ThreadTurn, Visit]:
        """`node#visit`, or a node: its first visit in the latest turn that has one. A subgraph may be left out."""
        pairs = [(turn, visit) for turn in reversed(self.turns) for visit in turn.visits]
        name, mark, number = wanted.strip().rpartition("#")
        if not (mark and number.isdecimal()):
            name = wanted.strip()
            number = ""
        found = [(turn, visit) for turn, visit in pairs if visit.node == name]
        found = found or [(turn, visit) for turn, visit in pairs if visit.node.endswith(f"/{name}")]
        if len({visit.node for _, visit in found}) != 1:
            raise unknown("node", name, "The run's nodes are", (visit.node for _, visit in found or pairs))
        for turn, visit in found:
            if not number or visit.number == int(number):
                return turn, visit
        raise unknown("visit", wanted, "That node has", (visit.id for _, visit in found))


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
        chain.append(one := saved[id])
        id = one.parent_config["configurable"]["checkpoint_id"] if one.parent_config else None
    return chain[::-1]


def _points(graph: Graph, chain: Sequence[CheckpointTuple]) -> list[Checkpoint]:
    specs = {key: spec for key, spec in graph.channels.items() if isinstance(spec, BaseChannel)}
    empty = {key: spec.from_checkpoint(MISSING) for key, spec in specs.items()}
    deltas = [key for key, spec in specs.items() if isinstance(spec, DeltaChannel)]
    keys = state_keys(graph)
    points: list[Checkpoint] = []
    for saved in chain:
        values = saved.checkpoint["channel_values"]
        if points and saved.metadata.get("source") == "loop":
            internals.mend_joins(saved, points[-1].saved, points[-1].channels)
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
