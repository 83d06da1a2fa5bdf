"""A thread as turns, checkpoints and visits to nodes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from langgraph.channels.base import BaseChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.pregel import Pregel

from reknit.rewind import internals
from reknit.rewind.internals import INTERRUPT, TASKS, GraphTask, state_keys
from reknit.rewind.names import FORKED_AT
from reknit.rewind.records import RunStatus, StepStatus

CompiledGraph = Pregel[Any, Any, Any, Any]
Saver = BaseCheckpointSaver[Any]


@dataclass(slots=True, eq=False)
class Checkpoint:
    """A checkpoint, and the nodes that ran from it."""

    saved: CheckpointTuple
    graph: CompiledGraph
    channels: Mapping[str, BaseChannel[Any, Any, Any]]
    state: dict[str, Any]
    next: "Checkpoint | None" = None
    tasks: Sequence[GraphTask] = ()  # those of its visits, and the one that takes the input
    visits: list["Visit"] = field(default_factory=list)

    @property
    def id(self) -> str:
        """Its id, which sorts in the order of time."""
        return self.saved.checkpoint["id"]

    @property
    def namespace(self) -> str:
        """The subgraph that it belongs to; empty for the top graph."""
        return str(self.saved.config["configurable"].get("checkpoint_ns", ""))

    @property
    def metadata(self) -> Mapping[str, Any]:
        """What LangGraph saved beside it."""
        return self.saved.metadata

    @property
    def time(self) -> float:
        """When it was saved."""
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
    """One execution of a node, with the checkpoints of any subgraph that it ran."""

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
        """Its step's id, `node#visit`."""
        return f"{self.node}#{self.number}"

    @property
    def status(self) -> StepStatus:
        """How it ended, or what it waits for."""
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
        """What the node was given."""
        if self.sent is not None:
            return self.point.channels[TASKS].get()[self.sent].arg
        read = self.point.graph.nodes[self.name].channels
        state = self.point.state
        return state.get(read) if isinstance(read, str) else {key: state[key] for key in read if key in state}

    @property
    def output(self) -> dict[str, Any]:
        """What it wrote to the state."""
        keys = state_keys(self.point.graph)
        return {key: value for key, value in self.writes if key in keys}

    def lineage(self) -> list["Visit"]:
        """The visits from the top graph's down to this one."""
        return [*(self.within.lineage() if self.within else ()), self]


@dataclass(frozen=True, slots=True, eq=False)
class ThreadTurn:
    """A thread's checkpoints from one input to the next."""

    number: int
    points: list[Checkpoint]

    @property
    def state(self) -> dict[str, Any]:
        """The state at its end."""
        return self.points[-1].state

    @property
    def status(self) -> RunStatus:
        """How it ended, or what it waits for."""
        statuses = {visit.status for visit in self.points[-1].visits}
        only_input = len(self.points) == 1 and self.points[0].metadata.get("source") == "input"
        if not statuses and not only_input:
            return "finished"
        if "error" in statuses:
            return "error"
        return "paused" if "paused" in statuses else "unfinished"

    @property
    def visits(self) -> list[Visit]:
        """Its visits in order, those of subgraphs included."""
        return list(visits_of(self.points))


def saved_at(saved: CheckpointTuple) -> float:
    """When a checkpoint was saved."""
    return datetime.fromisoformat(saved.checkpoint["ts"]).timestamp()


def visits_of(points: Sequence[Checkpoint]) -> Iterator[Visit]:
    """The visits that began at these checkpoints, each followed by those of its subgraph."""
    for point in points:
        for visit in point.visits:
            yield visit
            yield from visits_of(visit.inner)
