"""A run's totals, added up from its spans in any order and any number of instalments. No I/O."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any, Final, Literal, Self

from msgspec import Struct

from reknit.evidence.attributes import DIALECT, FAILS_PARENT, STAND_IN, UNENDED, UNSEEN_CALLS, amount, count, label
from reknit.evidence.dialects import builds_an_agent
from reknit.evidence.recorded_signs import asked_for_label
from reknit.evidence.repeats import CALLS, as_repeat, call_kind, find_repeats, tokens_of
from reknit.guard.signs.outcome import RunOutcome
from reknit.protocol import graph_names, names, plan_names, signs
from reknit.protocol.records import RunSummary, Span

# How long another instrumentor's spans are held back, so that a root which came first is read with its run's totals.
# It outlasts the five seconds for which OpenTelemetry's SDKs batch.
SETTLE: Final = 6.0
_MESSAGE: Final = 300  # characters
_PAUSES: Final = (graph_names.INTERRUPTED, plan_names.PAUSED)


class CallTotals(Struct, array_like=True, gc=False):
    """The count, tokens and cost of some model calls.

    Runs, spend, scans, explanations and rewind all add calls up here. It is stored as an array, in this order.
    """

    calls: int = 0
    unpriced: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    nano_usd: int = 0  # whole, so that no order of addition changes the sum
    estimated: int = 0  # calls whose provider gave no count of tokens

    @classmethod
    def of(cls, calls: Iterable[Span]) -> Self:
        """The totals of these model calls' spans."""
        totals = cls()
        for call in calls:
            totals.add(call)
        return totals

    @property
    def priced_usd(self) -> float:
        """The cost of the calls that have a price: a lower bound, unless `unpriced` is 0."""
        return self.nano_usd / 1e9

    @property
    def cost_usd(self) -> float | None:
        """The whole cost, or None if any call has no price."""
        return None if self.unpriced else self.priced_usd

    def add(self, call: Span, times: int = 1) -> None:
        """Add a model call's span, or with -1 take it back."""
        self._count(tokens_of(call), amount(call.attributes.get(names.COST)), call.error, times)
        if call.attributes.get(names.ESTIMATED):
            self.estimated += times

    def add_judging(self, span: Span) -> None:
        """Add the call that a judge made, from the span of its score."""
        found = span.attributes
        tokens = count(found.get(names.JUDGE_INPUT_TOKENS)), count(found.get(names.JUDGE_OUTPUT_TOKENS))
        self._count(tokens, amount(found.get(names.JUDGE_COST)), span.error, 1)

    def _count(self, tokens: tuple[int, int], cost: float | None, failed: bool, times: int) -> None:
        sent, received = tokens
        self.calls += times
        self.input_tokens += times * sent
        self.output_tokens += times * received
        if cost is not None:
            self.nano_usd += times * round(cost * 1e9)
        elif sent or received or not failed:  # a call that failed before using anything costs nothing
            self.unpriced += times

    def merge(self, other: "CallTotals", times: int = 1) -> None:
        """Add other totals to these, or with -1 take them back."""
        self.calls += times * other.calls
        self.unpriced += times * other.unpriced
        self.input_tokens += times * other.input_tokens
        self.output_tokens += times * other.output_tokens
        self.nano_usd += times * other.nano_usd
        self.estimated += times * other.estimated


class RunTotals(Struct, omit_defaults=True):
    """What is known of one run so far."""

    id: str
    trace_id: str
    # Of the span that names the run: its own, or until that comes its earliest.
    head: tuple[bool, float, str] | None = None  # (it is not the run's own, its start, its id)
    service: str = ""
    environment: str = ""
    name: str = ""
    status: Literal["ok", "failed", "stopped", "running"] = "running"
    paused: bool = False
    duration: float = 0.0
    session: str | None = None
    end: float = 0.0
    spans: int = 0
    repeats: int = 0  # of its spans
    tool_calls: int = 0
    models: dict[str, CallTotals] = {}
    judges: dict[str, CallTotals] = {}  # by model; they are spend, but no part of the run's own cost
    largest: tuple[bool, int, str] | None = None  # (refused for its length, tokens, model), of the worst prompt
    largest_prompt: int = 0
    claimed: tuple[int, int] = (0, 0)  # the most tokens, in and out, that an agent's own span reports
    has_unseen_calls: bool = False  # its log tells of calls that it does not hold
    translated: bool = False  # some span came from another instrumentor's conventions
    outcome: RunOutcome | None = None  # of the calls among those spans

    @property
    def closer(self) -> str | None:
        """The id of the run's own span."""
        return self.head[2] if self.head and not self.head[0] else None

    @property
    def started_at(self) -> float | None:
        """When the run began.

        None if it is no run yet: it has only scores, or only repeats of calls that the guard's runs count.
        """
        return self.head[1] if self.head and self.spans > self.repeats else None

    def usage(self) -> CallTotals:
        """The totals of its model calls, over all models."""
        if any(self.claimed) and not self.models and not self.repeats:  # a hosted agent, whose calls are not traced
            return CallTotals(unpriced=1, input_tokens=self.claimed[0], output_tokens=self.claimed[1])
        total = CallTotals(unpriced=int(self.has_unseen_calls))
        for usage in self.models.values():
            total.merge(usage)
        return total

    def summary(self) -> RunSummary:
        """The run as lists show it."""
        usage = self.usage()
        start = self.started_at or 0.0
        return RunSummary(
            id=self.id,
            trace_id=self.trace_id,
            service=self.service,
            environment=self.environment,
            name=self.name,
            session=self.session,
            status=self.status,
            paused=self.paused,
            started_at=start,
            duration=self.duration if self.closer else max(self.duration, self.end - start),
            spans=self.spans,
            model_calls=usage.calls,
            tool_calls=self.tool_calls,
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cost_usd=usage.cost_usd,
            priced_usd=usage.priced_usd,
            estimated_calls=usage.estimated,
        )

    def add(self, span: Span) -> None:
        """Add a translated span, for the first time."""
        attributes = span.attributes
        kind = attributes.get(names.KIND)
        self.spans += 1
        if names.JUDGE_MODEL in attributes:
            self.judges.setdefault(label(attributes[names.JUDGE_MODEL]), CallTotals()).add_judging(span)
        # A score may come days later, from another service. Building an agent is no run.
        if kind == names.SCORE or (kind is None and builds_an_agent(attributes)):
            return
        closes = span.closes_run and UNENDED not in attributes
        self.has_unseen_calls |= UNSEEN_CALLS in attributes
        head = (not closes, span.start, span.span_id)
        if self.head is None or head < self.head:
            self.head = head
            self.trace_id = span.trace_id
            self.duration = span.duration
            self.service = span.service
            self.environment = span.environment
            self.name = label(attributes.get(names.RUN_NAME) or span.name)
            if closes:
                self.status = _status_of(span)
                self.paused = self.status == "ok" and any(map(attributes.get, _PAUSES))
        self.end = max(self.end, span.start + span.duration)
        if (session := attributes.get(names.SESSION)) and session != self.session:
            self.session = min(label(session), self.session or label(session))
        if DIALECT in attributes:
            self.translated = True
            if kind == names.STEP:
                self.claimed = max(self.claimed, tokens_of(span))
            elif kind in CALLS:
                self.outcome = self.outcome or RunOutcome()
                end = span.start + span.duration
                self.outcome.add(attributes, span.start, end, failed=span.error, is_label=asked_for_label(attributes))
        if kind in CALLS:
            self.count_call(span, 1)

    def count_call(self, span: Span, times: int) -> None:
        """Add a call, or with -1 take back one that has turned out to be a repeat."""
        attributes = span.attributes
        if attributes[names.KIND] == names.TOOL_CALL:
            self.tool_calls += times
            if times < 0 and self.outcome is not None:
                self.outcome.results -= signs.RESULT in attributes
            return
        model = label(attributes.get(names.REQUEST_MODEL) or attributes.get(names.MODEL) or "unknown")
        usage = self.models.get(model) or self.models.setdefault(model, CallTotals())
        usage.add(span, times)
        if not usage.calls:
            del self.models[model]
        sent = count(attributes.get(names.INPUT_TOKENS))
        prompt = (attributes.get(names.BLAMELESS) == "overflow", sent, model)
        self.largest = max(prompt, self.largest or prompt)
        self.largest_prompt = max(sent, self.largest_prompt)


def _status_of(closing: Span) -> Literal["ok", "failed", "stopped"]:
    if names.RUN_STOPPED in closing.attributes:
        return "stopped"
    return "failed" if closing.error else "ok"


def run_of(span: Span) -> str:
    """The span's run id, as a key."""
    given = span.attributes.get(names.RUN_ID)
    return label(given) if given else span.trace_id


def fold(by_run_id: dict[str, RunTotals], new: Sequence[Span], earlier: Sequence[Span] = ()) -> list[Span]:
    """Add translated spans, each for the first time, to their runs' totals.

    `earlier` are spans already added that the new ones may affect: calls that overlap them, and runs' own spans.
    Gives the spans, new or earlier, that this has changed, and any that it has made up.
    """
    translated = bool(earlier)
    spans = _failed_by_a_part(new)
    if spans:
        new = [spans.get((run_of(span), span.span_id), span) for span in new]
    for span in new:
        run_id = run_of(span)
        totals = by_run_id.get(run_id) or by_run_id.setdefault(run_id, RunTotals(run_id, span.trace_id))
        totals.add(span)
        translated = translated or totals.translated
    if not translated:
        return []
    for span in find_repeats((*earlier, *new)):
        totals = by_run_id[run_of(span)]
        totals.count_call(span, -1)
        totals.repeats += 1
        spans[run_of(span), span.span_id] = as_repeat(span)
    for span in (*earlier, *new):
        if needs_totals(span) and (totals := by_run_id[run_of(span)]).translated:
            closing = _closing(span, totals)
            spans[totals.id, closing.span_id] = closing
    return list(spans.values())


def _failed_by_a_part(spans: Sequence[Span]) -> dict[tuple[str, str], Span]:
    """The tool calls among these whose failure only their child reports, marked as failed. The two end together."""
    failures = {
        (run_of(span), span.parent_id): str(span.attributes[FAILS_PARENT])[:_MESSAGE]
        for span in spans
        if FAILS_PARENT in span.attributes
    }
    keyed = (((run_of(span), span.span_id), span) for span in spans) if failures else ()
    return {key: replace(span, error=True, message=failures[key]) for key, span in keyed if key in failures}


def assemble(spans: Iterable[Span]) -> list[tuple[RunSummary, list[Span]]]:
    """Translated spans as runs, in order of first appearance, each with its spans by start time."""
    by_run_id: dict[str, RunTotals] = {}
    by_run: dict[str, list[Span]] = {}
    distinct: dict[tuple[str, str], Span] = {}
    for span in spans:
        key = (run_of(span), span.span_id)
        if UNENDED not in span.attributes or key not in distinct:  # some exporters write a span at its start too
            distinct[key] = span
    distinct |= {(run_of(span), span.span_id): span for span in fold(by_run_id, list(distinct.values()))}
    for span in distinct.values():
        if STAND_IN not in span.attributes:
            by_run.setdefault(run_of(span), []).append(span)
    return [
        (totals.summary(), sorted(by_run[run_id], key=lambda span: span.start))
        for run_id, totals in by_run_id.items()
        if totals.started_at is not None
    ]


def needs_totals(span: Span) -> bool:
    """Whether it is the root of a trace that no guard has added up."""
    if span.parent_id is not None or names.RUN_ID in span.attributes or STAND_IN in span.attributes:
        return False
    return DIALECT in span.attributes or names.KIND not in span.attributes


def stand_in_id(span: Span) -> str:
    """The id of the run's span that is made up for a root which is itself a call."""
    return blake2b(span.trace_id.encode(), digest_size=8).hexdigest()


def under_its_run(span: Span) -> Span:
    """The span as a feed gives it. A root that is itself a call must not close the run as well as its stand-in does."""
    return replace(span, parent_id=stand_in_id(span)) if needs_totals(span) and call_kind(span) else span


def _closing(span: Span, totals: RunTotals) -> Span:
    """The root, with what the guard would have stamped on a run's span."""
    usage = totals.usage()
    stamps: dict[str, Any] = {
        names.KIND: names.RUN if span.span_id == totals.closer else names.STEP,  # a trace may have several roots
        DIALECT: span.attributes.get(DIALECT, "none"),
        names.RUN_NAME: totals.name,
        names.SESSION: totals.session,
        names.RUN_COST: usage.cost_usd,
        names.RUN_INPUT_TOKENS: usage.input_tokens,
        names.RUN_OUTPUT_TOKENS: usage.output_tokens,
        names.RUN_MODEL_CALLS: usage.calls,
        names.RUN_TOOL_CALLS: totals.tool_calls,
    }
    if totals.largest:
        stamps[names.RUN_OVERFLOWED], _, stamps[names.RUN_MODEL] = totals.largest
        stamps[names.RUN_LARGEST_PROMPT] = totals.largest_prompt
    stamps |= dict.fromkeys((signs.RUN_UNSERVED, signs.RUN_ANSWER, signs.RUN_EMPTY_TOOLS))  # a late span may undo them
    stamps |= (totals.outcome or RunOutcome()).stamps(span.attributes, failed=span.error)
    if call_kind(span):  # it must go on counting as a call, and a span has one kind
        kept = {STAND_IN: True, names.BLAMELESS: span.attributes.get(names.BLAMELESS)}
        span = replace(span, span_id=stand_in_id(span), attributes=kept, events=(), links=())
    attributes = {**span.attributes, **stamps}
    return replace(span, attributes={key: value for key, value in attributes.items() if value is not None})
