"""What a gate can measure of a run, and what one check of it found."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

from reknit.explain.run_faults import RunFaults

# Only a comparison is ever skipped: for want of a baseline that shows the figure.
CheckResult = Literal["passed", "failed", "unknown", "skipped"]


@dataclass(frozen=True, slots=True, kw_only=True)
class GatedRun:
    """A run as a gate reads it, from a scan or from a scan's JSON."""

    id: str
    session: str | None
    status: str
    model_calls: int
    tool_calls: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    priced_usd: float
    faults: RunFaults

    @property
    def has_calls(self) -> bool:
        """Whether it called a model or a tool, or has usage whose calls were not traced."""
        return bool(self.model_calls or self.tool_calls or self.cost_usd is None)

    @property
    def is_counted(self) -> bool:
        """Whether it may be an agent's, unlike a health check. One that failed may have done so before any call."""
        return self.has_calls or self.faults.is_agent_run or self.status in ("failed", "stopped")


class Tally(NamedTuple):
    """Some events, of which some are bad, and of which for some that is not known."""

    events: int
    bad: int
    unknown: int


class FaultMetric(NamedTuple):
    """A kind of fault that is counted."""

    noun: str  # completes "3 of 40 ..."
    why_unknown: str  # completes "12 more ..."
    of: Callable[[GatedRun], Tally]


@dataclass(frozen=True, slots=True, kw_only=True)
class GateCheck:
    """One limit, or one comparison with the baseline."""

    name: str
    kind: Literal["limit", "regression"]
    result: CheckResult
    detail: str
    value: float | None = None  # as far as it is known
    limit: float | None = None
    baseline: float | None = None
    p_value: float | None = None


def _tool_errors(run: GatedRun) -> Tally:
    return Tally(run.tool_calls, run.faults.failed_tool_calls, run.faults.unended_tool_calls)


def _model_errors(run: GatedRun) -> Tally:
    return Tally(run.model_calls, run.faults.failed_model_calls, run.faults.unended_model_calls)


def _run_failures(run: GatedRun) -> Tally:
    if not run.is_counted:
        return Tally(0, 0, 0)
    return Tally(1, run.status in ("failed", "stopped"), run.status == "running")


def _loops(run: GatedRun) -> Tally:
    return Tally(run.has_calls, run.faults.looped is True, run.faults.looped is None)


def _bad_answers(run: GatedRun) -> Tally:
    return Tally(run.faults.answers, run.faults.bad_answers, run.faults.unread_answers)


FAULTS: Final = {
    "tool_errors": FaultMetric("tool calls failed", "have no recorded end", _tool_errors),
    "model_errors": FaultMetric("model calls failed", "have no recorded end", _model_errors),
    "run_failures": FaultMetric("runs failed", "have no recorded end", _run_failures),
    "loops": FaultMetric("runs looped", "may have, in tool calls without recorded content", _loops),
    "bad_answers": FaultMetric("answers were bad", "have neither their text nor a finish reason", _bad_answers),
}
