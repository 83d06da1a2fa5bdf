"""Run a branch once, under the guard. It runs on a checkpointer in memory, so an attempt by itself saves nothing."""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Final

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from opentelemetry.trace import SpanContext

from reknit.common.coroutines import LoopThread
from reknit.guard.blocks import Block
from reknit.guard.errors import ReknitError
from reknit.guard.limits.budgets import Budget
from reknit.guard.runs import RunState
from reknit.protocol import names
from reknit.protocol.leases import Lease
from reknit.rewind.errors import RewindError
from reknit.rewind.fork import recording, thread_patches
from reknit.rewind.fork.branching import Branch
from reknit.rewind.fork.changes import ChangeLeases, fitted_state
from reknit.rewind.fork.effects import RunlessWriteBlocker, WriteInterceptor, recorded_calls
from reknit.rewind.fork.graph_patches import GraphPatches
from reknit.rewind.gates import Gate
from reknit.rewind.history.checkpoints import History
from reknit.rewind.history.routes import check_routes
from reknit.rewind.history.telemetry import measure
from reknit.rewind.history.visits import CompiledGraph, Saver, ThreadTurn, Visit
from reknit.rewind.names import FORK_BEFORE, FORK_OF
from reknit.rewind.records import Change, ForkStatus, ForkWrite, NodeUsage, Verdict
from reknit.rewind.requests import ForkOptions, NodeSpan, Target, TracedRun

_NOT_CONFIGURATION: Final = ("source", "step", "parents", "run_id", "thread_id")


@dataclass(frozen=True, slots=True, kw_only=True)
class Replay:
    """The outcome of one attempt, with the checkpointer in memory that holds its thread."""

    thread: str
    saver: Saver
    kept: set[str]
    run_id: str
    trace_id: str
    status: ForkStatus
    reason: str | None
    verdict: Verdict
    original_verdict: Verdict | None
    usage: NodeUsage  # the graph's alone
    measured: dict[str, NodeSpan]
    writes: tuple[ForkWrite, ...]
    idle: tuple[str, ...]  # the parts of the change that nothing used
    notes: tuple[str, ...]


class Replayer:
    """Makes attempts on one turn of a thread. Its caps are shared by all of them."""

    def __init__(
        self,
        history: History,
        turn: ThreadTurn,
        *,
        options: ForkOptions,
        gate: Gate,
        loop: LoopThread,
        context: Any,
        run_async: bool,
    ) -> None:
        check_routes(turn)
        gate.check()
        self.history = history
        self.turn = turn
        self.gate = gate
        self.traced = history.run_of(turn)
        self.exhausted: str | None = None  # why no more can be tried
        self._recorded = recorded_calls(history, turn)
        self._options = options
        self._loop = loop
        self._context = context
        self._async = run_async
        self._usd = 0.0
        self._tokens = 0
        self._began = time.monotonic()
        self._threads: set[str] = set()  # that attempts began
        self._breaks = {visit.name for point in turn.points if point.waited for visit in point.visits}

    def attempt(
        self, visit: Visit, change: Change, *, only_node: bool, whole: bool = False, compare: bool = False
    ) -> Replay:
        """Run the graph once from before a visit, with a change.

        With `compare`, the judge is asked too, and the original gets a verdict as well.
        """
        state = fitted_state(visit, change.state)
        thread = f"fork-{secrets.token_hex(6)}"
        persistent = _keeps_history(visit)
        branch = Branch(self.history, visit, whole=whole or persistent)
        saver = InMemorySaver(serde=self.history.saver.serde)
        branch.copy_to(saver, thread, state)
        own = self.history.graph
        patches = GraphPatches(self._threads, self._options.allow)
        graph = own.copy({"checkpointer": saver, "cache": None, "store": patches.overlaid(own.store)})
        self._threads.add(thread)
        kept = branch.kept()
        leases = ChangeLeases(change, visit.node if only_node else None)
        writes = WriteInterceptor(self._recorded, kept, self._options.allow)
        original = None
        notes = list[str]()
        with recording.capturing_spans() as ended, self._guarded(visit, writes, patches, leases) as run:
            if self.traced:
                run.span.add_link(SpanContext(int(self.traced.trace_id, 16), int(self.traced.id[-16:], 16), True))
            began = time.perf_counter()
            status, reason, final = self._run(graph, thread, visit, run, addressed=persistent)
            leases.running = False
            usage = NodeUsage(
                model_calls=sum(recording.was_sent(span) for span in ended if span.trace_id == run.span.trace_id),
                input_tokens=run.input_tokens,
                output_tokens=run.output_tokens,
                cost_usd=run.tally.usd if run.tally.priced else None,
                seconds=time.perf_counter() - began,
            )
            verdict = self._verdict(status, reason or run.failure, final, notes if compare else None)
            if verdict.passed is False:
                run.fail("the fork did not pass")
            if verdict.score is not None:
                run.score("judge", verdict.score)
            if compare:
                original = self._original(notes)
        notes += recording.other_work_notes(ended)
        return Replay(
            thread=thread,
            saver=saver,
            kept=kept,
            run_id=run.id,
            trace_id=f"{run.span.trace_id:032x}",
            status=status,
            reason=reason,
            verdict=verdict,
            original_verdict=original,
            usage=usage,
            measured=measure([recording.as_record(span) for span in ended if span.trace_id == run.span.trace_id]),
            writes=tuple(writes.seen),
            idle=tuple(lease.id for lease in leases.all if lease.id not in run.acted),
            notes=tuple(dict.fromkeys(notes)),
        )

    def history_of(self, attempt: Replay) -> History:
        """An attempt's thread, read as a run's is."""
        kept = {task: measured for task, measured in self.history.target.measured.items() if task in attempt.kept}
        run = TracedRun(id=attempt.run_id, trace_id=attempt.trace_id, first="", last="~", failed=False)
        first = self.history.turns[0].points[0].id
        target = Target(thread=attempt.thread, first=first, runs=(run,), measured=kept | attempt.measured)
        return History(self.history.graph, attempt.saver, target, to_copy=True)

    def original_verdict(self, visit: Visit) -> Verdict:
        """The gate's verdict on the run itself, under a fork's rules, since a gate may call tools."""
        writes = WriteInterceptor(self._recorded, (), self._options.allow)
        patches = GraphPatches(self._threads, self._options.allow)
        with recording.capturing_spans(), self._guarded(visit, writes, patches, ()):
            return self._original(None)

    @contextmanager
    def _guarded(
        self, visit: Visit, writes: WriteInterceptor, patches: GraphPatches, leases: Sequence[Lease]
    ) -> Iterator[RunState]:
        marks = {names.FORK_OF: self.traced.id if self.traced else self.history.target.thread, FORK_BEFORE: visit.id}
        name = f"fork of {self.history.graph.get_name()}"
        block = Block(name, budget=self._budget(), interceptors=[writes, patches], leases=leases, attributes=marks)
        with recording.own_trace(block) as run:
            if self._options.alone:
                run.guard.default_frame = block.frame
            else:
                thread_patches.install()
                run.guard.runless_interceptors = [RunlessWriteBlocker(run, writes)]
            try:
                yield run
            finally:
                run.guard.runless_interceptors = ()
                self._usd += run.tally.usd
                self._tokens += run.tally.tokens

    def _original(self, notes: list[str] | None) -> Verdict:
        turn = self.turn
        errors = [f"{visit.node} raised {visit.error}" for visit in turn.points[-1].visits if visit.error]
        if turn.status == "paused":
            return self._verdict("paused", "It is waiting for an approval.", {}, None)
        if turn.status != "finished":
            return self._verdict("error", "\n".join(errors) or "It did not finish.", {}, None)
        failed = self.traced and self.traced.failed and not self.gate.exists
        return self._verdict("finished", "Telemetry has it as failed." if failed else None, turn.state, notes)

    def _verdict(
        self, status: ForkStatus, failure: str | None, state: Mapping[str, Any], notes: list[str] | None
    ) -> Verdict:
        if failure is not None:
            return Verdict(passed=None if status in ("paused", "stopped") else False, output=failure)
        verdict = self.gate.decide(state, self._seconds_left())
        if notes is None:
            return verdict
        score, trouble = self.gate.score(state)
        if trouble:
            notes.append(trouble)
        return replace(verdict, score=score)

    def _seconds_left(self) -> float | None:
        limit = self._options.seconds
        return None if limit is None else max(0.0, limit - (time.monotonic() - self._began))

    def _budget(self) -> Budget:
        usd = self._options.max_usd
        tokens = self._options.max_tokens
        seconds = self._seconds_left()
        if seconds == 0:
            self.exhausted = "it reached its time limit"
        return Budget(
            usd=None if usd is None else max(0.0, usd - self._usd),
            tokens=None if tokens is None else max(0, tokens - self._tokens),
            seconds=seconds,
        )

    def _run(
        self, graph: CompiledGraph, thread: str, visit: Visit, run: RunState, *, addressed: bool
    ) -> tuple[ForkStatus, str | None, Mapping[str, Any]]:
        config = self._config(thread, visit)
        answers = list(self._options.answers)
        first = {**config, "configurable": {**config["configurable"], "checkpoint_id": visit.point.id}}
        breaks = graph.interrupt_before_nodes
        invoke_options = {
            "context": self._context,
            "interrupt_before": "*" if breaks == "*" else [*breaks, *self._breaks],
        }
        invoke: Any = graph.ainvoke if self._async else graph.invoke
        given: Command[Any] | None = None
        waiting = f"It waits for an approval before {visit.node}" if visit.point.waited else None
        try:
            while True:
                if waiting and not answers:
                    return "paused", f"{waiting}. Fork again with an answer (--answer).", {}
                if waiting:
                    answer = answers.pop(0)
                    asked = graph.get_state(config).interrupts
                    given = Command(resume={asked[0].id: answer}) if asked else None
                self._loop.result(invoke(given, first if addressed else config, durability="sync", **invoke_options))
                addressed = False
                now = graph.get_state(config)
                if run.stop is not None:
                    raise run.stop
                if not now.tasks:
                    keys = graph.stream_channels_asis
                    return "finished", None, {keys: now.values} if isinstance(keys, str) else now.values
                waiting = f"It waits for an approval before {now.tasks[0].name}"
                if now.interrupts:
                    waiting = f"It asks for an approval again: {str(now.interrupts[0].value)[:300]}"
        except Exception as error:
            stop = run.stop
            if not isinstance(stop, ReknitError) or stop.reason in ("loop", "plan"):
                return "error", f"It raised {stop or error!r}", {}
            if stop.reason != "budget":
                return "stopped", f"It was stopped: {stop}.", {}
            self.exhausted = f"it reached its cap: {stop}"
            caps = "--max-usd, or --max-tokens for a model of unknown price, and --time-limit"
            return "stopped", f"It was stopped at its cap: {stop}. The caps are {caps}.", {}

    def _config(self, thread: str, visit: Visit) -> Any:
        """LangGraph saves the plain values of a run's `configurable` among each checkpoint's metadata."""
        saved = {
            key: value
            for key, value in visit.lineage()[0].point.metadata.items()
            if isinstance(value, str | int | float)
            and key not in _NOT_CONFIGURATION
            and not key.startswith(("reknit_", "langgraph_", "ls_", "checkpoint_"))
        }
        steps = (self.history.graph.config or {}).get("recursion_limit") or max(100, 4 * len(self.turn.points))
        return {
            "configurable": {**saved, "thread_id": thread},
            "metadata": {FORK_OF: self.history.target.thread},
            "recursion_limit": steps,
        }


def _keeps_history(visit: Visit) -> bool:
    """Resuming would take up such a subgraph where its last visit ended, unless the checkpoint is named."""
    found = any(getattr(one, "checkpointer", None) is True for one in visit.point.graph.nodes[visit.name].subgraphs)
    if found and visit.within is not None:
        raise RewindError(f"{visit.node} keeps its own history, so fork before {visit.lineage()[0].id} instead.")
    return found
