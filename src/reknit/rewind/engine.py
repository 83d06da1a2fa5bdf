"""Everything that needs the graph itself. It runs in the caller's process, or in `worker`."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.pregel import Pregel

from reknit.guard.plans.files import recorded_writes
from reknit.integrations.langgraph_journal import thread_writes
from reknit.rewind.branching import write_thread
from reknit.rewind.compare import compare
from reknit.rewind.drift import undeclared_ends
from reknit.rewind.effects import UNSEEN, recorded_calls
from reknit.rewind.gates import Function, Gate
from reknit.rewind.history import FORK_OF, Graph, History, Saver, Turn, Visit
from reknit.rewind.loop import Loop
from reknit.rewind.orders import ForkOrder, SearchOrder, Terms
from reknit.rewind.records import Fork, GraphChanged, Reliability, RewindError, Search, Step, Thread, Timeline, unknown
from reknit.rewind.reliability import Table
from reknit.rewind.replay import Attempt, Replayer
from reknit.rewind.search import Searcher
from reknit.rewind.telemetry import Target, Traced
from reknit.rewind.timeline import Spending, step_of, timeline_of
from reknit.rewind.values import WHOLE


class Engine:
    def __init__(
        self,
        graph: Any,
        *,
        gate: Function | str | Sequence[str] | None,
        judge: Function | None,
        failed_if: Function | None,
        context: Any,
        run_async: bool | None,
        loop: Loop | None = None,
    ) -> None:
        if not isinstance(graph, Pregel):
            raise RewindError(f"Rewinding takes a compiled LangGraph graph, not a {type(graph).__name__}.")
        if not isinstance(graph.checkpointer, BaseCheckpointSaver):
            raise RewindError("The graph has no checkpointer. Compile it with one, or say where its checkpoints are.")
        self._graph: Graph = graph
        self._saver: Saver = graph.checkpointer
        self._loop = loop or Loop()
        self._gate, self._failed_if, self._context = Gate(gate, judge, self._loop), failed_if, context
        self._async = _needs_async(graph) if run_async is None else run_async

    def close(self) -> None:
        self._loop.close()

    def threads(self, limit: int) -> list[Thread]:
        # A saver cannot list threads, but each begins with an input. One in memory lists in no order of time.
        asked = None if isinstance(self._saver, InMemorySaver) else 2 * limit
        while True:
            inputs = list(self._saver.list(None, filter={"source": "input"}, limit=asked))
            found: dict[str, float] = {}
            for saved in sorted(inputs, key=lambda saved: saved.checkpoint["id"], reverse=True):
                place = saved.config["configurable"]
                if not place.get("checkpoint_ns") and FORK_OF not in saved.metadata:
                    found.setdefault(
                        str(place["thread_id"]), datetime.fromisoformat(saved.checkpoint["ts"]).timestamp()
                    )
            if asked is None or len(inputs) < asked or len(found) >= limit:
                return [Thread(id=id, started_at=time) for id, time in found.items()][:limit]
            asked *= 4

    def locate(self, thread: str) -> Target:
        saved = self._saver.get_tuple({"configurable": {"thread_id": thread, "checkpoint_ns": ""}})
        if saved is None:
            raise unknown("run, thread or trace", thread, "The latest threads", (one.id for one in self.threads(20)))
        return Target(thread=thread, active_at=datetime.fromisoformat(saved.checkpoint["ts"]).timestamp())

    def timeline(self, target: Target) -> Timeline:
        history = History(self._graph, self._saver, target)
        return timeline_of(history, history.turns, _spending(history))

    def step(self, target: Target, id: str) -> Step:
        history = History(self._graph, self._saver, target)
        turn, visit = history.find(id)
        return step_of(visit, turn, _spending(history), WHOLE)

    def fork(self, order: ForkOrder) -> Fork:
        history = History(self._graph, self._saver, order.target, to_copy=True)
        turn, visit = history.find(order.before)
        replayer = self._replayer(history, turn, order.terms)
        attempt = replayer.attempt(visit, order.change, only_node=order.only_node, compare=True)
        assert attempt.original_verdict is not None

        kept = {task: measured for task, measured in order.target.measured.items() if task in attempt.kept}
        run = Traced(id=attempt.run_id, trace_id=attempt.trace_id, first="", last="~", failed=False)
        target = Target(thread=attempt.thread, first=history.turns[0].points[0].id, runs=(run,))
        forked = History(self._graph, attempt.saver, replace(target, measured=kept | attempt.measured), to_copy=True)
        spent = _spending(history), _spending(forked)
        result = Fork(
            before=visit.id,
            change=order.change,
            status=attempt.status,
            reason=attempt.reason,
            verdict=attempt.verdict,
            original_verdict=attempt.original_verdict,
            original=timeline_of(history, [turn], spent[0]),
            fork=timeline_of(forked, forked.turns[-1:], spent[1]),
            comparison=compare(turn, forked.turns[-1], attempt.kept, spent),
            writes=attempt.writes,
            notes=(*attempt.notes, *_notes(attempt, visit), *_lost(turn, forked.turns[-1], attempt.kept), UNSEEN),
        )
        try:
            saved = [one for namespace in forked.saved.values() for one in namespace.values()]
            write_thread(self._saver, attempt.thread, saved, order.target.thread)
        except Exception as error:  # such as a read-only replica; what the fork showed still stands
            return replace(result, notes=(f"The fork's thread could not be saved whole: {error}", *result.notes))
        return result

    def search(self, order: SearchOrder) -> Search:
        history = History(self._graph, self._saver, order.target, to_copy=True)
        return Searcher(self._replayer(history, history.turns[-1], order.terms), order).run()

    def reliability(self, targets: Sequence[Target], gate: bool) -> Reliability:
        if gate:
            self._gate.check()
        table, others = Table(self._failed_if, self._gate if gate and self._gate.exists else None), 0
        for target in targets:
            try:
                table.add(History(self._graph, self._saver, target))
            except GraphChanged:
                others += 1
        notes = [f"Left out: {others} threads of another graph, or of another version of it."] if others else []
        if unmeasured := sum(not target.runs for target in targets):
            notes.append(f"Telemetry has nothing on {unmeasured} of {len(targets)} threads, so their cost is unknown.")
        return table.result(notes)

    def _replayer(self, history: History, turn: Turn, terms: Terms) -> Replayer:
        first, last = turn.points[0].id, turn.points[-1].id
        runs = [run.id for run in history.target.runs if run.first <= last and run.last >= first]
        journal = [write for run in runs for write in recorded_writes(run)]
        journal += thread_writes(self._saver, history.target.thread)
        return Replayer(
            history,
            turn,
            source=self._saver,
            recorded=recorded_calls(turn, journal),
            terms=terms,
            gate=self._gate,
            loop=self._loop,
            context=self._context,
            run_async=self._async,
        )


def _spending(history: History) -> Spending:
    return Spending([visit for turn in history.turns for visit in turn.visits], history.target.measured)


def _notes(attempt: Attempt, visit: Visit) -> list[str]:
    notes = [
        f"Changing {part} had no effect: nothing that ran used it, or it was already so, or the code cannot take it."
        for part in (attempt.idle if attempt.status in ("finished", "error") else ())
    ]
    for outer in visit.lineage()[:-1]:
        node = outer.point.graph.nodes[outer.name]
        if node.bound is not node.subgraphs[0]:
            notes.append(f"{outer.node} is a function that calls a graph: its own code ran again, around that call.")
    return notes


def _lost(original: Turn, fork: Turn, kept: set[str]) -> list[str]:
    """Routes that the run took, the graph does not declare, and the fork passed by."""

    def routes(turn: Turn) -> set[tuple[str, str]]:
        visits = (one for one in turn.visits if one.task not in kept)
        return {(one.node, end) for one in visits for end in undeclared_ends(one.point.graph, one.name, one.writes)}

    ran = {one.node for one in fork.visits if one.task not in kept and one.status == "ok"}
    return [
        f"In the run {node} led to {end}; in the fork it did not, and the graph has no such edge. "
        f"Unless {node} chooses with Command(goto=...), the graph has changed since the run."
        for node, end in sorted(routes(original) - routes(fork))
        if node in ran
    ]


def _needs_async(graph: Graph) -> bool:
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
