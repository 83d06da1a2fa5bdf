"""Each failure mode, defined once: a share of bad events against a limit."""

from dataclasses import dataclass, replace
from typing import Final, Literal

from reknit.measures.predicates import DURATION, ERROR, NEVER, Not, Predicate, Test, all_of, any_of
from reknit.protocol import names
from reknit.protocol.leases import TargetKind

SILENCE: Final = "telemetry_silence"  # the one mode that is an absence, and so no share


@dataclass(frozen=True, slots=True, kw_only=True)
class Size:
    """A number whose excess makes an event bad."""

    key: str
    setting: str  # the configuration key that fixes the threshold; without it, it is learned
    slack: float = 0.0  # a learned threshold is at least this far above the healthy 99th percentile


@dataclass(frozen=True, slots=True, kw_only=True)
class Measure:
    failure: str
    target_kind: TargetKind
    target_key: str | None  # the attribute that names the target; None is the whole service
    signal: Literal["traces", "logs"] = "traces"
    event: Predicate  # the denominator
    always_bad: Predicate = NEVER
    size: Size | None = None
    threshold: float | None = None  # of the size, once configured or learned
    stopped: Predicate = NEVER  # the guard ended the waste, but nobody was served
    limit: float
    noun: str  # completes "40% of ..."
    usual_cures: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return f"{self.failure}/{self.target_kind}"

    @property
    def bad(self) -> Predicate:
        """The numerator, among events."""
        if self.size is None or self.threshold is None:
            return self.always_bad
        return any_of(Test(self.size.key, ">", self.threshold), self.always_bad)

    def at(self, threshold: float | None) -> "Measure":
        return replace(self, threshold=threshold)


def live(*conditions: Predicate) -> Predicate:
    """Production's events only: a rewind's fork counts in no measure."""
    return all_of(*conditions, Not(Test(names.FORK_OF, "exists")))


def _kind(kind: str, *conditions: Predicate) -> Predicate:
    return live(Test(names.KIND, "=", kind), *conditions)


def low_score(under: float) -> Predicate:
    return Test(names.SCORE_VALUE, "<", under)


def session_over(usd: float) -> Predicate:
    return Test(names.SESSION_COST, ">", usd)


_FAILED = Test(ERROR, "=", True)
_BLAMED = Not(Test(names.BLAMELESS, "exists"))
_REFUSED = Test(names.SHORT_CIRCUIT, "=", names.REFUSED)
_CUT_SHORT = Test(names.RUN_STOPPED, "exists")
_SECONDS = Size(key=DURATION, setting="over_seconds", slack=0.25)  # a scheduler's jitter is not slowness
_COST = Measure(
    failure="cost_spike",
    target_kind="run",
    target_key=names.RUN_NAME,
    event=_kind(names.RUN, Test(names.RUN_COST, "exists")),
    size=Size(key=names.RUN_COST, setting="over_usd"),
    stopped=_CUT_SHORT,
    limit=0.2,
    noun="runs cost too much",
    usual_cures=("switch_model", "limit_runs"),
)

# Causes come before the symptoms that they can produce.
BUILT_IN: Final = (
    Measure(
        failure="tool_errors",
        target_kind="tool",
        target_key=names.TOOL,
        event=_kind(names.TOOL_CALL, _BLAMED),
        always_bad=_FAILED,
        stopped=_REFUSED,
        limit=0.3,
        noun="calls failed",
        usual_cures=("break_circuit", "roll_back_prompt"),
    ),
    Measure(
        failure="model_errors",
        target_kind="model",
        target_key=names.MODEL,
        event=_kind(names.MODEL_CALL, _BLAMED),
        always_bad=_FAILED,
        limit=0.3,
        noun="calls failed",
        usual_cures=("switch_model",),
    ),
    Measure(
        failure="runaway_loop",
        target_kind="run",
        target_key=names.RUN_NAME,
        event=_kind(names.RUN),
        always_bad=Test(names.RUN_LOOPED, "=", True),
        stopped=_CUT_SHORT,
        limit=0.05,
        noun="runs looped",
        usual_cures=("limit_runs", "roll_back_prompt"),
    ),
    Measure(
        failure="context_overload",
        target_kind="model",
        target_key=names.RUN_MODEL,
        event=_kind(names.RUN),
        always_bad=Test(names.RUN_OVERFLOWED, "=", True),
        size=Size(key=names.RUN_LARGEST_PROMPT, setting="over_tokens"),
        stopped=_CUT_SHORT,
        limit=0.1,
        noun="runs had too large a prompt",
        usual_cures=("trim_context", "set_knob"),
    ),
    Measure(
        failure="plan_drift",
        target_kind="run",
        target_key=names.RUN_NAME,
        event=_kind(names.RUN, Test(names.RUN_DRIFTED, "exists")),
        always_bad=Test(names.RUN_DRIFTED, "=", True),
        stopped=_CUT_SHORT,
        limit=0.1,
        noun="runs left their plan",
        usual_cures=("require_approval",),
    ),
    _COST,
    replace(_COST, target_kind="session", target_key=names.SESSION),
    Measure(
        failure="slow_calls",
        target_kind="model",
        target_key=names.MODEL,
        event=_kind(names.MODEL_CALL, _BLAMED),
        size=_SECONDS,
        limit=0.3,
        noun="calls were too slow",
        usual_cures=("switch_model",),
    ),
    Measure(
        failure="slow_calls",
        target_kind="tool",
        target_key=names.TOOL,
        event=_kind(names.TOOL_CALL, _BLAMED),
        # Failing fast is no cure for slowness.
        always_bad=all_of(Test(names.SHORT_CIRCUIT, "exists"), _FAILED),
        size=_SECONDS,
        stopped=_REFUSED,
        limit=0.3,
        noun="calls were too slow",
        usual_cures=("break_circuit",),
    ),
    Measure(
        failure="run_failures",
        target_kind="run",
        target_key=names.RUN_NAME,
        event=_kind(names.RUN, _BLAMED),
        always_bad=_FAILED,
        limit=0.3,
        noun="runs failed",
        usual_cures=("roll_back_prompt",),
    ),
    Measure(
        failure="quality_drop",
        target_kind="score",
        target_key=names.SCORE_NAME,
        event=_kind(names.SCORE),
        always_bad=low_score(0.5),
        limit=0.3,
        noun="scores were too low",
        usual_cures=("roll_back_prompt", "switch_model"),
    ),
)

FAILURES: Final = (*dict.fromkeys(measure.failure for measure in BUILT_IN), SILENCE)
