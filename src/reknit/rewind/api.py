"""`Rewind`: the one way in, for Python, the command and the server."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Final, Self, cast

from reknit.config.graphs import Graph, usd_cap
from reknit.evidence.protocol import EvidenceError
from reknit.rewind.errors import NotFound, RewindError
from reknit.rewind.history.telemetry import Target, Telemetry, target_of_run, with_telemetry
from reknit.rewind.records import Change, Fork, Reliability, Search, Thread, Timeline, TimelineStep
from reknit.rewind.requests import ForkTask, SearchTask, Terms
from reknit.rewind.worker.isolation import Isolated, require_extra
from reknit.rewind.worker.process import WorkerProcess

if TYPE_CHECKING:
    from reknit.rewind.engine import Engine

MOST_TRIALS: Final = 50
MOST_CANDIDATES: Final = 20
_SPARE: Final = 0.85  # of the time limit, after which work stops by itself and reports what it has


class Rewind:
    """The runs of one graph. Each `id` is a thread's, or with telemetry a run's or a trace's."""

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
        """For a compiled graph with a checkpointer, in this process and so with no time limit."""
        require_extra()
        from reknit.rewind.engine import Engine  # late: it needs the extra

        engine = Engine(graph, gate=gate, judge=judge, failed_if=failed_if, context=context, run_async=run_async)
        self._engine = engine
        self._telemetry = telemetry
        self._terms = Terms()

    @classmethod
    def isolated(
        cls,
        graph: Graph,
        *,
        telemetry: Telemetry | None = None,
        variables: Mapping[str, str] | None = None,
        started: WorkerProcess | None = None,
    ) -> Self:
        """For a graph given by name. It is loaded in a subprocess, which is ended if a call outlasts its limit.

        variables: added to its environment.
        started: a subprocess that has had a head start, with the same variables.
        """
        require_extra()
        self = cls.__new__(cls)
        self._engine = cast("Engine", Isolated(graph, variables or {}, started))
        self._telemetry = telemetry
        self._terms = Terms(
            allow=graph.allow,
            max_usd=graph.max_usd,
            max_tokens=graph.max_tokens,
            seconds=graph.time_limit * _SPARE,
            alone=True,
        )
        return self

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def threads(self, *, limit: int = 100) -> list[Thread]:
        """The newest first, without forks."""
        return self._engine.threads(limit)

    def timeline(self, id: str) -> Timeline:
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
        """Run again from before `node` or `node#visit`, in a new thread.

        only_node: keep the model, prompts and knobs to that node, rather than to all that runs from there on.
        allow: writing tools that really run.
        answers: for the approvals that it asks, in order; without one it pauses.
        """
        terms = self._with(allow, answers, max_usd, max_tokens)
        change = change or Change()
        return self._engine.fork(
            ForkTask(target=self._find(id), before=before, change=change, only_node=only_node, terms=terms)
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
        """Find the step to blame and the cheapest candidate that passes. The caps are for the whole search."""
        changes = tuple(candidates)
        if not 1 <= len(changes) <= MOST_CANDIDATES or Change() in changes:
            raise RewindError(
                f"A search takes from 1 to {MOST_CANDIDATES} candidates, each of which changes something."
            )
        if not 2 <= trials <= MOST_TRIALS:
            raise RewindError(f"A search takes from 2 to {MOST_TRIALS} trials, since one pass may be luck.")
        terms = self._with(allow, answers, max_usd, max_tokens)
        return self._engine.search(
            SearchTask(target=self._find(id), candidates=changes, trials=trials, nodes=tuple(nodes), terms=terms)
        )

    def reliability(self, *, limit: int = 100, gate: bool = False) -> Reliability:
        """Across the latest threads. With `gate`, each finished run is also put to the gate."""
        targets = [Target(thread=one.id, active_at=one.started_at) for one in self.threads(limit=limit)]
        return self._engine.reliability(self._measured(targets), gate)

    def _with(self, allow: Iterable[str], answers: Iterable[Any], usd: float | None, tokens: int | None) -> Terms:
        if not all(cap is None or cap >= 0 for cap in (usd, tokens)):
            raise RewindError("A cap must be a number, zero or more.")
        usd = self._terms.max_usd if usd is None else usd
        tokens = self._terms.max_tokens if tokens is None else tokens
        return replace(
            self._terms,
            allow=(*self._terms.allow, *([allow] if isinstance(allow, str) else allow)),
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
