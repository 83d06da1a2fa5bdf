"""A run's spans as the rows of a waterfall."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from reknit.common.figures import counted
from reknit.evidence.attributes import REPEAT, amount
from reknit.evidence.protocol import RunDetail
from reknit.evidence.totals import CallTotals
from reknit.explain.tree import Tree, end
from reknit.protocol import graph_names, names, plan_names
from reknit.protocol.records import Span

_CHECKPOINTS: Final = {plan_names.CHECKPOINT_CREATED: "checkpoint", plan_names.CHECKPOINT_RESTORED: "restored"}
_GUARD: Final = "reknit."  # begins the name of each of its events


@dataclass(frozen=True, slots=True, kw_only=True)
class WaterfallRow:
    """One span, placed on the run's time."""

    span: Span
    depth: int
    children: int
    left: float  # both as percentages of the run's time
    width: float
    own: float  # seconds that no child covers
    used: CallTotals | None  # None unless it is a model's or a judge's call that counts
    notes: tuple[tuple[str, str], ...]  # a tone, and its words


@dataclass(frozen=True, slots=True, kw_only=True)
class Waterfall:
    """A run's tree of spans, and the time that it covers."""

    start: float
    seconds: float
    tree: Tree
    logs: Counter[str | None]

    def row(self, depth: int, span: Span) -> WaterfallRow:
        """The row of a span."""
        found = span.attributes
        counts = span.kind == names.MODEL_CALL and REPEAT not in found and names.INPUT_TOKENS in found
        used = CallTotals.of([span] if counts else [])
        if names.JUDGE_INPUT_TOKENS in found:
            used.add_judging(span)
        return WaterfallRow(
            span=span,
            depth=depth,
            children=len(self.tree.under(span)),
            left=min(100.0, 100 * (span.start - self.start) / self.seconds),
            width=min(100.0, 100 * span.duration / self.seconds),
            own=self.tree.own_time(span),
            used=used if used.calls else None,
            notes=tuple(_notes(span, self.logs[span.span_id])),
        )


def lay_out(detail: RunDetail) -> Waterfall:
    """A run's waterfall."""
    timed = [span for span in detail.spans if span.kind != names.SCORE] or detail.spans  # a score may come days later
    start = min((span.start for span in timed), default=detail.run.started_at)
    seconds = max(map(end, timed), default=start) - start
    logs = Counter(log.span_id for log in detail.logs)
    return Waterfall(start=start, seconds=max(seconds, 1e-6), tree=Tree(detail.spans), logs=logs)


def failure_origin(detail: RunDetail, tree: Tree) -> Span | None:
    """The span in which a failed or stopped run's error began."""
    failed = [span for _, span in tree.outline if span.error]
    if detail.run.status not in ("failed", "stopped") or not failed:
        return None
    surfaced = next((span for span in failed if span.closes_run), None) or max(failed, key=end)
    origin = tree.error_chain(surfaced)[-1]
    # A run may fail in its own code, in words of its own, after a call has failed.
    calls = [span for span in failed if span.kind in (names.MODEL_CALL, names.TOOL_CALL)]
    return max(calls, key=end) if origin.closes_run and calls else origin


def judging(detail: RunDetail) -> CallTotals:
    """What judges used on a run."""
    used = CallTotals()
    for span in detail.spans:
        if names.JUDGE_MODEL in span.attributes:
            used.add_judging(span)
    return used


def is_notable(span: Span) -> bool:
    """Whether a span failed, or the guard did something in it."""
    return any(tone in ("bad", "warn", "accent") for tone, _ in _notes(span, 0))


def _notes(span: Span, logs: int) -> Iterator[tuple[str, str]]:
    found = span.attributes
    if span.error:
        yield "bad", "failed"
    if names.RUN_STOPPED in found:
        yield "warn", f"stopped: {found[names.RUN_STOPPED]}"
    if names.SHORT_CIRCUIT in found:
        yield "accent", f"circuit open: {found[names.SHORT_CIRCUIT]}"
    for name in dict.fromkeys(event.name for event in span.events if event.name.startswith(_GUARD)):
        yield "accent" if name == names.CURED_EVENT else "warn", name.removeprefix(_GUARD).replace("_", " ")
    if (score := amount(found.get(plan_names.SCORE))) is not None:
        yield "warn" if found.get(plan_names.RULES) else "plain", f"plan {score:.2f}"
    if span.name in _CHECKPOINTS:
        yield "accent", f"{_CHECKPOINTS[span.name]} {found.get(plan_names.CHECKPOINT_LABEL, '')}".strip()
    elif graph_names.CHECKPOINT in found:
        yield "plain", f"checkpoint {found.get(graph_names.STEP, '')}".strip()
    if span.kind == names.SCORE and (score := amount(found.get(names.SCORE_VALUE))) is not None:
        yield "plain", f"{score:g}"
    if names.JUDGE_MODEL in found:
        yield "plain", f"judge {found[names.JUDGE_MODEL]}"
    if plan_names.APPROVAL_STATE in found:
        yield "warn", str(found[plan_names.APPROVAL_STATE])
    if REPEAT in found:
        yield "plain", "counted elsewhere"
    if logs:
        yield "plain", counted(logs, "log")
