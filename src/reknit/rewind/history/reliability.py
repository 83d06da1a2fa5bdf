"""Many runs of one graph, by node."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from math import ceil
from statistics import fmean, median

from reknit.measures.stats import wilson
from reknit.rewind.errors import RewindError
from reknit.rewind.gates import Function, Gate
from reknit.rewind.history.checkpoints import History
from reknit.rewind.history.usage import VisitUsages
from reknit.rewind.history.visits import ThreadTurn, Visit
from reknit.rewind.records import NodeRecord, NodeUsage, Reliability, RunRecord


class ReliabilityTable:
    """Collects runs and their visits, to give pass rates and costs by node."""

    def __init__(self, failed_if: Function | None, gate: Gate | None) -> None:
        self._failed_if = failed_if
        self._gate = gate
        self._visits: defaultdict[str, list[tuple[bool, NodeUsage]]] = defaultdict(list)
        self._runs: list[RunRecord] = []

    def add(self, history: History) -> None:
        """Add each turn of a thread as a run."""
        usages = VisitUsages(history)
        for turn in history.turns:
            ran = [visit for visit in turn.visits if visit.status in ("ok", "error")]
            failing = [visit for visit in ran if self._fails(visit)]
            for visit in ran:
                self._visits[visit.node].append((visit not in failing, usages.usage[visit]))
            # A node that failed and passed at a later visit has recovered.
            latest = {visit.node: visit.point for visit in ran}
            lasting = [visit for visit in failing if visit.point is latest[visit.node]]
            run = history.run_of(turn)
            passed = self._passed(turn, bool(lasting), bool(run and run.failed))
            surfaced = min(lasting, key=lambda visit: bool(visit.inner), default=None)
            self._runs.append(
                RunRecord(
                    thread_id=history.target.thread,
                    run_id=run.id if run else None,
                    started_at=turn.points[0].time,
                    passed=passed,
                    surfaced_at=surfaced.node if surfaced and passed is False else None,
                    usage=usages.total(turn.points),
                )
            )

    def _fails(self, visit: Visit) -> bool:
        try:
            return visit.status == "error" or bool(self._failed_if and self._failed_if(deepcopy(visit.output)))
        except Exception as error:
            raise RewindError(
                f"failed_if raised {error!r} on the output of {visit.node}; it sees every node's."
            ) from None

    def _passed(self, turn: ThreadTurn, node_failed: bool, run_failed: bool) -> bool | None:
        if run_failed or turn.status == "error":
            return False
        if turn.status != "finished":
            return None
        return self._gate.decide(turn.state).passed if self._gate else not node_failed

    def result(self, notes: Sequence[str]) -> Reliability:
        """The figures of all that was added."""
        verdicts = Counter(run.passed for run in self._runs)
        surfaced = Counter(run.surfaced_at for run in self._runs if run.passed is False)
        judged = verdicts[True] + verdicts[False]
        if self._gate is None and self._failed_if is None:
            notes = [*notes, "A run counts as passed here if it finished without an error."]
        return Reliability(
            passed=verdicts[True],
            failed=verdicts[False],
            pass_rate=verdicts[True] / judged if judged else None,
            interval=wilson(verdicts[True], judged),
            surfaced_at_end=surfaced[None],
            nodes=tuple(_record(node, visits, surfaced[node]) for node, visits in self._visits.items()),
            runs=tuple(sorted(self._runs, key=lambda run: -run.started_at)),
            notes=tuple(notes),
        )


def _record(node: str, visits: Sequence[tuple[bool, NodeUsage]], surfaced: int) -> NodeRecord:
    def over(name: str, summary: Callable[[list[float]], float]) -> float | None:
        known = sorted(value for _, usage in visits if (value := getattr(usage, name)) is not None)
        return summary(known) if known else None

    return NodeRecord(
        node=node,
        visits=len(visits),
        pass_rate=fmean(passed for passed, _ in visits),
        surfaced=surfaced,
        mean_cost_usd=over("cost_usd", fmean),
        mean_tokens=over("tokens", fmean),
        median_seconds=over("seconds", median),
        p95_seconds=over("seconds", lambda known: known[ceil(0.95 * len(known)) - 1]),
    )
