"""`Rewind`: the one way in, for Python, the command and the server."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Final, Self, cast

from reknit.config.graphs import Graph, usd_cap
from reknit.evidence.protocol import EvidenceError
from reknit.rewind.errors import NotFound, RewindError
from reknit.rewind.history.telemetry import Telemetry, target_of_run, with_telemetry
from reknit.rewind.records import Change, Fork, Reliability, Search, Thread, Timeline, TimelineStep
from reknit.rewind.requests import ForkOptions, ForkSpec, SearchSpec, Target
from reknit.rewind.worker.isolation import IsolatedEngine, require_extra
from reknit.rewind.worker.process import WorkerProcess

if TYPE_CHECKING:
    from reknit.rewind.engine import Engine

MOST_TRIALS: Final = 50
MOST_CANDIDATES: Final = 20
_WORKING_SHARE: Final = 0.85  # of the time limit, after which work stops by itself and reports what it has


class Rewind:
    """The recorded runs of one LangGraph graph, to read, fork and search for a fix.

    It works in this process, and so has no time limit; `Rewind.isolated` uses a subprocess. Each method's `id` is a
    thread's, or with telemetry a run's or a trace's. Bad input raises `RewindError`.

    Args:
        graph: A compiled graph with a checkpointer.
        gate: Decides whether a final state is right. A function returns True, or `(passed, output)`. A command passes
            by exiting with 0, and finds the state as JSON in the file that `REKNIT_STATE` names.
        judge: Scores a final state from 0 to 1. The score decides nothing.
        failed_if: Says whether a node's output reports a failure, for `reliability`.
        context: The graph's run-time context, which checkpoints do not keep.
        run_async: Whether to run the graph with `ainvoke`. By default, only if it needs that.
        telemetry: Where the runs' spans are, such as `OverHttp()`. Without it, the runs' costs are unknown.

    Example:
        rewind = Rewind(graph, gate=lambda state: state["passed"])
        fork = rewind.fork("thread-7", "coder", Change(model="gpt-4o"))
        print(fork.verdict.passed, fork.comparison.diverges_at)
    """

    def __init__(
        self,
        graph: Any,
        *,
        gate: Callable[[Any], object] | str | Sequence[str] | None = None,
        judge: Callable[[Any], object] | None = None,
        failed_if: Callable[[Any], object] | None = None,
        context: Any = None,
        run_async: bool | None = None,
        telemetry: Telemetry | None = None,
    ) -> None:

        require_extra()
        from reknit.rewind.engine import Engine  # late: it needs the extra

        engine = Engine(graph, gate=gate, judge=judge, failed_if=failed_if, context=context, run_async=run_async)
        self._engine = engine
        self._telemetry = telemetry
        self._options = ForkOptions()

    @classmethod
    def isolated(
        cls,
        graph: Graph,
        *,
        telemetry: Telemetry | None = None,
        variables: Mapping[str, str] | None = None,
        started: WorkerProcess | None = None,
    ) -> Self:
        """A `Rewind` whose graph is loaded in a subprocess, which is ended if a call outlasts its time limit.

        Args:
            graph: Where the graph, its checkpoints and its gate are.
            telemetry: Where the runs' spans are.
            variables: Added to the subprocess's environment.
            started: A subprocess that was started early, with the same variables.

        Example:
            with Rewind.isolated(Graph(graph="app.py:graph")) as rewind:
                print(rewind.timeline("thread-7").status)
        """
        require_extra()
        self = cls.__new__(cls)
        self._engine = cast("Engine", IsolatedEngine(graph, variables or {}, started))
        self._telemetry = telemetry
        self._options = ForkOptions(
            allow=graph.allow,
            max_usd=graph.max_usd,
            max_tokens=graph.max_tokens,
            seconds=graph.time_limit * _WORKING_SHARE,
            alone=True,
        )
        return self

    def close(self) -> None:
        """Release the event loop or the subprocess."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def threads(self, *, limit: int = 100) -> list[Thread]:
        """The latest threads, newest first, without forks."""
        return self._engine.threads(limit)

    def timeline(self, id: str) -> Timeline:
        """A thread's steps, with what each read, wrote and spent. Long values are abridged."""
        return self._engine.timeline(self._find(id))

    def step(self, id: str, step: str) -> TimelineStep:
        """One step, unabridged."""
        return self._engine.step(self._find(id), step)

    def fork(
        self,
        id: str,
        before: str,
        change: Change | None = None,
        *,
        only_node: bool = False,
        allow: Iterable[str] = (),
        answers: Iterable[Any] = (),
        max_usd: float | None = None,
        max_tokens: int | None = None,
    ) -> Fork:
        """Run a thread again from before one step, in a new thread, and compare the two.

        Args:
            id: The thread, run or trace.
            before: The step, as `node` or `node#visit`.
            change: What to do otherwise. Without one, it is an unchanged replay.
            only_node: Keep the model, prompts and knobs to that node, rather than to all that runs from there on.
            allow: Writing tools that really run.
            answers: For the approvals that it asks, in order; without one it pauses.
            max_usd: The most that it may spend.
            max_tokens: The most tokens that it may use.
        """
        options = self._options_with(allow, answers, max_usd, max_tokens)
        change = change or Change()
        return self._engine.fork(
            ForkSpec(target=self._find(id), before=before, change=change, only_node=only_node, options=options)
        )

    def search(
        self,
        id: str,
        candidates: Iterable[Change],
        *,
        trials: int = 5,
        nodes: Iterable[str] = (),
        allow: Iterable[str] = (),
        answers: Iterable[Any] = (),
        max_usd: float | None = None,
        max_tokens: int | None = None,
    ) -> Search:
        """Find the step to blame, and the cheapest candidate that passes.

        Args:
            id: The thread, run or trace, which must have failed.
            candidates: The changes to try before each step.
            trials: How many times to try each, at first.
            nodes: The nodes to try them before; by default, all.
            allow: Writing tools that really run.
            answers: For the approvals that each trial asks, in order.
            max_usd: The most that the whole search may spend.
            max_tokens: The most tokens that the whole search may use.
        """
        changes = tuple(candidates)
        if not 1 <= len(changes) <= MOST_CANDIDATES or Change() in changes:
            raise RewindError(
                f"A search takes from 1 to {MOST_CANDIDATES} candidates, each of which changes something."
            )
        if not 2 <= trials <= MOST_TRIALS:
            raise RewindError(f"A search takes from 2 to {MOST_TRIALS} trials, since one pass may be luck.")
        options = self._options_with(allow, answers, max_usd, max_tokens)
        return self._engine.search(
            SearchSpec(target=self._find(id), candidates=changes, trials=trials, nodes=tuple(nodes), options=options)
        )

    def reliability(self, *, limit: int = 100, gate: bool = False) -> Reliability:
        """Pass rates and costs by node, over the latest threads. With `gate`, finished runs are put to it."""
        targets = [Target(thread=one.id, active_at=one.started_at) for one in self.threads(limit=limit)]
        return self._engine.reliability(self._measured(targets), gate)

    def _options_with(
        self, allow: Iterable[str], answers: Iterable[Any], usd: float | None, tokens: int | None
    ) -> ForkOptions:
        if not all(cap is None or cap >= 0 for cap in (usd, tokens)):
            raise RewindError("A cap must be a number, zero or more.")
        usd = self._options.max_usd if usd is None else usd
        tokens = self._options.max_tokens if tokens is None else tokens
        return replace(
            self._options,
            allow=(*self._options.allow, *([allow] if isinstance(allow, str) else allow)),
            answers=(answers,) if isinstance(answers, str) else tuple(answers),
            max_usd=usd_cap(usd, tokens),
            max_tokens=tokens,
        )

    def _find(self, id: str) -> Target:
        id = str(id).strip()
        try:
            return self._measured([self._engine.locate(id)])[0]
        except NotFound as error:
            if not re.fullmatch(r"[0-9a-fA-F]{16}([0-9a-fA-F]{16})?", id):
                raise
            try:
                found = self._telemetry and target_of_run(self._telemetry, id)
            except EvidenceError as why:
                raise NotFound(f"{error} A run's or a trace's id is looked up in telemetry: {why}") from None
            if not found:
                raise
            return found

    def _measured(self, targets: list[Target]) -> list[Target]:
        if self._telemetry is not None:
            with suppress(EvidenceError):  # the result says that it has no telemetry
                return with_telemetry(self._telemetry, targets)
        return targets
