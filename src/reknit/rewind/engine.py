"""Everything that needs the graph itself. It runs in the caller's process, or in `worker`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.pregel import Pregel

from reknit.common.coroutines import LoopThread
from reknit.rewind.errors import GraphChanged, RewindError, not_found
from reknit.rewind.gates import Function, Gate
from reknit.rewind.history.checkpoints import History
from reknit.rewind.history.reliability import ReliabilityTable
from reknit.rewind.history.timeline import step_of, timeline_of
from reknit.rewind.history.usage import VisitUsages
from reknit.rewind.history.visits import CompiledGraph, Saver, ThreadTurn, saved_at
from reknit.rewind.names import FORK_OF
from reknit.rewind.records import Fork, Reliability, Search, Thread, Timeline, TimelineStep
from reknit.rewind.requests import ForkOptions, ForkSpec, SearchSpec, Target
from reknit.rewind.values import WHOLE

if TYPE_CHECKING:
    from reknit.rewind.fork.replay import Replayer


class Engine:
    """The work behind `Rewind`'s methods, on a graph that is loaded in this process."""

    def __init__(
        self,
        graph: Any,
        *,
        gate: Function | str | Sequence[str] | None,
        judge: Function | None,
        failed_if: Function | None,
        context: Any,
        run_async: bool | None,
        loop: LoopThread | None = None,
    ) -> None:
        if not isinstance(graph, Pregel):
            raise RewindError(f"Rewinding takes a compiled LangGraph graph, not a {type(graph).__name__}.")
        if not isinstance(graph.checkpointer, BaseCheckpointSaver):
            raise RewindError("The graph has no checkpointer. Compile it with one, or say where its checkpoints are.")
        self._graph: CompiledGraph = graph
        self._saver: Saver = graph.checkpointer
        self._loop = loop or LoopThread("rewind")
        self._gate = Gate(gate, judge, self._loop)
        self._failed_if = failed_if
        self._context = context
        self._async = _needs_async(graph) if run_async is None else run_async

    def close(self) -> None:
        """Stop the event loop of the graph's async parts."""
        self._loop.close(timeout=0)

    def threads(self, limit: int) -> list[Thread]:
        """The latest threads, newest first, without forks."""
        # A saver cannot list threads, but each begins with an input. One in memory lists in no order of time.
        asked = None if isinstance(self._saver, InMemorySaver) else 2 * limit
        while True:
            inputs = list(self._saver.list(None, filter={"source": "input"}, limit=asked))
            found: dict[str, float] = {}
            for saved in sorted(inputs, key=lambda saved: saved.checkpoint["id"], reverse=True):
                place = saved.config["configurable"]
                if not place.get("checkpoint_ns") and FORK_OF not in saved.metadata:
                    found.setdefault(str(place["thread_id"]), saved_at(saved))
            if asked is None or len(inputs) < asked or len(found) >= limit:
                return [Thread(id=id, started_at=time) for id, time in found.items()][:limit]
            asked *= 4

    def locate(self, thread: str) -> Target:
        """A thread by its id. Raises NotFound."""
        saved = self._saver.get_tuple({"configurable": {"thread_id": thread, "checkpoint_ns": ""}})
        if saved is None:
            raise not_found("run, thread or trace", thread, "The latest threads", (one.id for one in self.threads(20)))
        return Target(thread=thread, active_at=saved_at(saved))

    def timeline(self, target: Target) -> Timeline:
        """The target's steps, abridged."""
        history = History(self._graph, self._saver, target)
        return timeline_of(history, history.turns, VisitUsages(history))

    def step(self, target: Target, id: str) -> TimelineStep:
        """One step, unabridged."""
        history = History(self._graph, self._saver, target)
        turn, visit = history.find(id)
        return step_of(visit, turn, VisitUsages(history), WHOLE)

    def fork(self, request: ForkSpec) -> Fork:
        """Run one fork, and save it as a new thread."""
        from reknit.rewind.fork.forking import fork  # late, like all that only forks need: a timeline should open fast

        history = History(self._graph, self._saver, request.target, to_copy=True)
        turn, visit = history.find(request.before)
        return fork(self._replayer(history, turn, request.options), visit, request)

    def search(self, request: SearchSpec) -> Search:
        """Try the candidates until one is shown to fix the run."""
        from reknit.rewind.search.searcher import Searcher

        history = History(self._graph, self._saver, request.target, to_copy=True)
        return Searcher(self._replayer(history, history.turns[-1], request.options), request).run()

    def reliability(self, targets: Sequence[Target], gate: bool) -> Reliability:
        """Pass rates and costs by node. Threads of another graph are left out, with a note."""
        if gate and not self._gate.exists:
            raise RewindError("The graph has no gate. Give --gate or --gate-command, or set one in the configuration.")
        if gate:
            self._gate.check()
        table = ReliabilityTable(self._failed_if, self._gate if gate else None)
        others = 0
        for target in targets:
            try:
                table.add(History(self._graph, self._saver, target))
            except GraphChanged:
                others += 1
        notes = [f"Left out: {others} threads of another graph, or of another version of it."] if others else []
        if unmeasured := sum(not target.runs for target in targets):
            notes.append(f"Telemetry has nothing on {unmeasured} of {len(targets)} threads, so their cost is unknown.")
        if self._gate.exists and not gate:
            notes.append("The graph's gate was not asked. `reknit rewind --reliability --gated` puts each run to it.")
        return table.result(notes)

    def _replayer(self, history: History, turn: ThreadTurn, options: ForkOptions) -> "Replayer":
        from reknit.rewind.fork.replay import Replayer

        return Replayer(
            history,
            turn,
            options=options,
            gate=self._gate,
            loop=self._loop,
            context=self._context,
            run_async=self._async,
        )


def _needs_async(graph: CompiledGraph) -> bool:
    """Whether `invoke` cannot run it: some node, or some tool of one, has only a coroutine."""
    if type(graph.checkpointer).__name__.startswith("Async"):
        return True
    for node in graph.nodes.values():
        for part in (node.bound, *getattr(node.bound, "tools_by_name", {}).values()):
            if (getattr(part, "afunc", None) or getattr(part, "coroutine", None)) and not getattr(part, "func", None):
                return True
        if any(_needs_async(inner) for inner in node.subgraphs if isinstance(inner, Pregel)):
            return True
    return False
