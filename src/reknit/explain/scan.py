"""Runs, spend, failing tools and loops in recorded telemetry, and what the guard would have done about them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, Self, cast

from reknit.evidence.attributes import (
    ARGUMENTS,
    DIALECT,
    FAILS_PARENT,
    INSTRUMENTOR,
    RESPONSE_ID,
    RESULT,
    UNENDED,
    UNSEEN_CALLS,
    UNTIMED,
)
from reknit.evidence.dialects import translate
from reknit.evidence.totals import CallTotals, assemble
from reknit.explain.calls import arguments_of, failure_of, loop_actions, result_of
from reknit.explain.facts import cost_text
from reknit.explain.run_faults import KEYS, RunFaults, faults_of
from reknit.guard.limits.loops import failure
from reknit.measures.modes import context_overload, model_errors, plan_drift, runaway_loop, tool_errors
from reknit.protocol import names
from reknit.protocol.records import Log, RunSummary, Span

LOOP: Final = runaway_loop.MODE.name

# All that totals and findings read. Prompts are let go as they are read, so a file need not fit in memory.
_KEPT: Final = frozenset(
    {
        *(names.KIND, names.RUN_ID, names.RUN_NAME, names.RUN_STOPPED, names.RUN_DRIFTED, names.SESSION, names.TOOL),
        *(names.MODEL, names.REQUEST_MODEL, names.INPUT_TOKENS, names.OUTPUT_TOKENS, names.COST, names.BLAMELESS),
        *(DIALECT, INSTRUMENTOR, RESPONSE_ID, UNTIMED, UNENDED, UNSEEN_CALLS, FAILS_PARENT, names.OPERATION),
        *KEYS,
    }
)
_MESSAGE: Final = 300


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """One failure found in a run."""

    failure: str
    step: int | None = None  # which of the run's tool calls, from 1
    action: str | None = None  # what the guard would have done
    target: str = ""
    detail: str = ""


@dataclass(slots=True, kw_only=True)
class ScanTotals:
    """The totals of some model and tool calls, as a scan reports them."""

    model_calls: int = 0
    tool_calls: int = 0
    failed_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    priced_usd: float = 0.0  # a lower bound, unless unpriced_calls is 0
    unpriced_calls: int = 0
    uncounted_calls: int = 0  # model calls whose tokens were not recorded, so that the tokens are a lower bound

    @property
    def cost(self) -> str:
        """The cost in words."""
        return cost_text(self.priced_usd, self.unpriced_calls)

    @classmethod
    def of(cls, calls: Sequence[Span], untraced: CallTotals | None = None) -> Self:
        """The totals of model and tool calls, with the usage of any agents whose calls have no spans."""
        usage = CallTotals.of(call for call in calls if call.kind == names.MODEL_CALL)
        tool_calls = len(calls) - usage.calls
        if untraced:
            usage.merge(untraced)
        return cls(
            model_calls=usage.calls,
            tool_calls=tool_calls,
            failed_calls=sum(call.error and call.attributes.get(names.BLAMELESS) is None for call in calls),
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            priced_usd=usage.priced_usd,
            unpriced_calls=usage.unpriced,
            uncounted_calls=sum(map(_is_uncounted, calls)) + (untraced.unpriced if untraced else 0),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class ScannedRun(RunSummary):
    """A run with the failures found in it."""

    timed: bool  # a transcript has no times
    findings: tuple[Finding, ...]
    faults: RunFaults


@dataclass(slots=True, kw_only=True)
class Scan:
    """All that a scan found."""

    runs: list[ScannedRun] = field(default_factory=list)  # in the order in which they first appear
    total: ScanTotals = field(default_factory=ScanTotals)
    # The calls that the guard would have blocked, or that follow its stop.
    saved: ScanTotals = field(default_factory=ScanTotals)
    models: dict[str, ScanTotals] = field(default_factory=dict)
    tools: dict[str, ScanTotals] = field(default_factory=dict)
    duplicate_spans: int = 0  # written more than once, and counted once
    unrecorded_tool_calls: int = 0  # without their arguments or result, so that no loop can be seen in them


def scan(records: Iterable[Span | Log]) -> Scan:
    """Assemble records into runs, add them up, and find their failures.

    It uses the records up: their attributes are not left whole.
    """
    spans = [_without_content(translate(record)) for record in records if isinstance(record, Span)]
    found = Scan()
    by_model: defaultdict[str, list[Span]] = defaultdict(list)
    by_tool: defaultdict[str, list[Span]] = defaultdict(list)
    avoided: list[Span] = []
    untraced = CallTotals()
    for run, own in assemble(spans):
        calls = [span for span in own if span.kind in (names.MODEL_CALL, names.TOOL_CALL)]
        tools = [span for span in calls if span.kind == names.TOOL_CALL]
        findings = tuple(_findings(own, calls, tools))
        faults = faults_of(own, calls, tools, looped=any(one.failure == LOOP for one in findings))
        fields = {name: getattr(run, name) for name in RunSummary.__slots__}
        found.runs.append(
            ScannedRun(**fields, timed=UNTIMED not in own[0].attributes, findings=findings, faults=faults)
        )
        for call in calls:
            by_target = by_tool if call.kind == names.TOOL_CALL else by_model
            by_target[_target(call)].append(call)
        if not run.model_calls and run.cost_usd is None:  # only its agent's span tells what it used
            by_model.setdefault("unknown", [])
            untraced.merge(CallTotals(unpriced=1, input_tokens=run.input_tokens, output_tokens=run.output_tokens))
        elif faults.has_unseen_calls:
            by_model.setdefault("unknown", [])
            untraced.merge(CallTotals(unpriced=1))
        avoided += _avoided(findings, calls, tools)
        found.unrecorded_tool_calls += sum(RESULT not in span.attributes for span in tools)
    for model, calls in by_model.items():
        found.models[model] = ScanTotals.of(calls, untraced if model == "unknown" else None)
    found.tools = {tool: ScanTotals.of(calls) for tool, calls in by_tool.items()}
    found.saved = ScanTotals.of(avoided)
    every = [*found.models.values(), *found.tools.values()]
    found.total = ScanTotals(**{name: sum(getattr(use, name) for use in every) for name in ScanTotals.__slots__})
    found.duplicate_spans = len(spans) - len({(span.run_id, span.span_id) for span in spans})
    return found


def _is_uncounted(call: Span) -> bool:
    has_count = call.attributes.get(names.INPUT_TOKENS) or call.attributes.get(names.COST) == 0
    return call.kind == names.MODEL_CALL and not (call.error or has_count)


def _without_content(span: Span) -> Span:
    given = cast(dict[str, Any], span.attributes)
    attributes: dict[str, Any] = {key: given[key] for key in _KEPT.intersection(given)}
    if attributes.get(names.KIND) == names.TOOL_CALL:
        arguments = arguments_of(span)
        result = result_of(span)
        if arguments is not None and result is not None:
            attributes[ARGUMENTS] = arguments
            attributes[RESULT] = failure(result) if span.error else hash(str(result))
    if span.events or span.error:
        events = tuple(event for event in span.events if event.name.startswith("reknit."))
        message = failure_of(span)[:_MESSAGE] if span.error else ""
        return replace(span, attributes=attributes, events=events, message=message)
    given.clear()  # copying the span would take longer than reading it
    given.update(attributes)
    return span


def _target(call: Span) -> str:
    get = call.attributes.get
    return str(get(names.TOOL) or get(names.REQUEST_MODEL) or get(names.MODEL) or "unknown")


def _findings(spans: Sequence[Span], calls: Sequence[Span], tools: Sequence[Span]) -> Iterator[Finding]:
    for step, action in loop_actions(tools):
        yield Finding(failure=LOOP, step=step, action=action, target=_target(tools[step - 1]))
    steps = {span.span_id: step for step, span in enumerate(tools, 1)}
    for call in (call for call in calls if call.error):
        blameless = call.attributes.get(names.BLAMELESS)
        if blameless == "overflow":
            yield Finding(failure=context_overload.MODE.name, action="trim", target=_target(call), detail=call.message)
        elif not blameless and call.kind == names.TOOL_CALL:
            yield Finding(
                failure=tool_errors.MODE.name, step=steps[call.span_id], target=_target(call), detail=call.message
            )
        elif not blameless:
            yield Finding(failure=model_errors.MODE.name, target=_target(call), detail=call.message)
    if any(span.attributes.get(names.RUN_DRIFTED) is True for span in spans):
        yield Finding(failure=plan_drift.MODE.name)


def _avoided(findings: Sequence[Finding], calls: Sequence[Span], tools: Sequence[Span]) -> list[Span]:
    """If the model had ignored the nudge and done just as it did. A call that a guard really refused saves no more."""
    refused = [(tools[one.step - 1], one.action) for one in findings if one.step and one.action in ("block", "stop")]
    stop = next((call.start for call, action in refused if action == "stop"), float("inf"))
    avoided = [*(call for call, _ in refused if call.start <= stop), *(call for call in calls if call.start > stop)]
    return [call for call in avoided if call.attributes.get(names.BLAMELESS) != "guard"]
