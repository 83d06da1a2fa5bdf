"""Why one run failed, or was slow, costly or repetitive."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Final

from reknit.common.figures import counted, elapsed, percent
from reknit.evidence.attributes import REPEAT, UNTIMED, label
from reknit.evidence.protocol import RunDetail
from reknit.evidence.totals import CallTotals
from reknit.explain.calls import arguments_of, failure_of, loop_actions
from reknit.explain.facts import Explanation, Fact, cost_text
from reknit.explain.tree import Tree, covered
from reknit.presentation.runs import run_cost, run_status
from reknit.protocol import names
from reknit.protocol.records import Log, RunSummary, Scope, Span

_MOST: Final = 8  # facts of one sort
_WARNING: Final = 13
_ENDINGS: Final = {
    "ok": "succeeded",
    "failed": "failed",
    "stopped": "was stopped",
    "running": "has no ending yet",
    "lost": "has no ending",
    "paused": "paused at an interrupt",
}


def explain_run(detail: RunDetail) -> Explanation:
    """A run's outcome, errors, repeats, time and cost."""
    run = detail.run
    tree = Tree([span for span in detail.spans if span.kind != names.SCORE and not _only_listens(span)])
    timed = not any(UNTIMED in span.attributes for span in tree.under(None))
    facts = (
        *_summary(run, detail.spans, timed),
        *_errors(tree, detail.logs),
        *_repeats([span for span in tree.spans if span.kind == names.TOOL_CALL]),
        *(_time(_with_whole_model_calls(tree)) if timed else ()),
        *_cost(tree),
    )
    return Explanation(kind="run", id=run.id, trace_ids=(run.trace_id,), facts=facts)


def _only_listens(span: Span) -> bool:
    """While it streams a reply, an ASGI server waits for the client to hang up. That holds nothing up."""
    return span.attributes.get("asgi.event.type") == "http.disconnect" and not span.error


def title(span: Span) -> str:
    """A span's name as an explanation gives it."""
    get = span.attributes.get
    if span.kind == names.TOOL_CALL:
        return label(f"tool {get(names.TOOL)}")
    if span.kind == names.MODEL_CALL:
        return label(f"model {get(names.REQUEST_MODEL) or get(names.MODEL)}")
    return label(span.name)


def _summary(run: RunSummary, spans: Sequence[Span], timed: bool) -> Iterator[Fact]:
    took = f", after {elapsed(run.duration)}" if timed else ""
    where = Scope(run.service, run.environment)
    yield Fact("summary", 100, f"Run {run.id} ({run.name} in {where}) {_ENDINGS[run_status(run)]}{took}.")
    calls = f"{counted(run.model_calls, 'model call')} and {counted(run.tool_calls, 'tool call')}"
    usage = f"{run.input_tokens:,} tokens in, {run.output_tokens:,} out, cost {run_cost(run)}"
    yield Fact("summary", 75, f"It made {calls}: {usage}." if run.input_tokens else f"It made {calls}.")
    notes: dict[str, Fact] = {}
    for span in spans:
        get = span.attributes.get
        if reason := get(names.RUN_STOPPED):
            yield Fact("summary", 92, f"The guard stopped it: {label(reason)}.")
        if span.kind == names.SCORE:
            notes[span.span_id] = Fact("summary", 55, f"Score {get(names.SCORE_NAME)}: {get(names.SCORE_VALUE)}.")
        for event in span.events:
            if event.name == names.CURED_EVENT:
                told = f"A cure changed it: {event.attributes.get(names.CHANGE)}."
                notes[told] = Fact("cure", 78, told, span.span_id)
    yield from list(notes.values())[:_MOST]


def _errors(tree: Tree, logs: Sequence[Log]) -> Iterator[Fact]:
    failed = [span for span in tree.spans if span.error]
    surfaced = next((span for span in tree.under(None) if span.error), None)
    chain = tree.error_chain(surfaced) if surfaced else []
    if chain:
        origin = chain[-1]
        yield Fact("error", 95, f"The error began in {title(origin)} (span {origin.span_id}).", origin.span_id)
        if message := failure_of(origin):
            yield Fact("error", 90, f"Its error: {message}", origin.span_id)
        if len(chain) > 1:
            between = f", through {counted(len(chain) - 2, 'more span')}" if len(chain) > 2 else ""
            told = f" as: {failure_of(chain[0])}" if failure_of(chain[0]) not in ("", message) else "."
            yield Fact("error", 62, f"It surfaced in {title(chain[0])}{between}{told}", chain[0].span_id)
    # The other errors, each where it began.
    relayed = {span.span_id for span in chain}
    relayed |= {parent.span_id for span in failed if (parent := tree.parent[span.span_id])}
    others = _grouped([span for span in failed if span.span_id not in relayed], title)
    for rank, (name, spans) in enumerate(heapq.nlargest(_MOST, others.items(), key=lambda item: len(item[1]))):
        last = spans[-1]
        verb = "also failed" if chain else "failed"
        told = f"{name} {verb} {counted(len(spans), 'time')} (last in span {last.span_id})."
        yield Fact("error", 82 - 4 * rank, told, last.span_id)
        if message := failure_of(last):
            yield Fact("error", 72 - 4 * rank, f"The last error of {name}: {message}", last.span_id)
    at_fault = {chain[-1].span_id} if chain else {spans[-1].span_id for spans in others.values()}
    relevant = [log for log in logs if log.body and (log.span_id in at_fault or log.severity >= _WARNING)]
    chosen = heapq.nlargest(_MOST, relevant, key=lambda log: (log.span_id in at_fault, log.severity, log.time))
    for rank, log in enumerate(chosen):
        own = log.span_id in at_fault
        yield Fact(
            "log",
            (80 if own else 45) - 4 * rank,
            f"{'It logged' if own else 'Logged elsewhere'}: {log.body}",
            log.span_id,
        )


def _repeats(tools: Sequence[Span]) -> Iterator[Fact]:
    actions = loop_actions(tools)
    if actions:
        first = {action: step for step, action in reversed(actions)}
        acts = ", ".join(f"{action} at call {step}" for action, step in sorted(first.items(), key=lambda one: one[1]))
        span = tools[actions[0][0] - 1]
        yield Fact(
            "repeat", 91, f"It looped on {title(span)}, learning nothing new. The loop rule: {acts}.", span.span_id
        )
    most_called = heapq.nlargest(3, _grouped(tools, title).items(), key=lambda one: len(one[1]))
    for rank, (name, spans) in enumerate(most_called):
        if len(spans) >= 3:
            given = Counter(str(found) for span in spans if (found := arguments_of(span)) is not None)
            same = max(given.values(), default=0)
            how = ", never twice alike" if same else ""
            if same > 1:
                how = f", {same:,} of them with the same arguments"
            yield Fact("repeat", (68 if same > 2 else 35) - rank, f"{name} was called {len(spans):,} times{how}.")


def _with_whole_model_calls(tree: Tree) -> Tree:
    """The spans of a model's client and of its HTTP request are only parts of the call, and say less than it does."""
    parts: set[str] = set()
    for model_call in (span for span in tree.spans if span.kind == names.MODEL_CALL):
        inside = [model_call]
        while inside:
            found = [span for span in tree.under(inside.pop()) if span.kind is None]
            parts.update(span.span_id for span in found)
            inside += found
    parts -= {
        parent.span_id for span in tree.spans if span.span_id not in parts and (parent := tree.parent[span.span_id])
    }
    return Tree([span for span in tree.spans if span.span_id not in parts]) if parts else tree


def _time(tree: Tree) -> Iterator[Fact]:
    path = tree.critical_path()
    whole = sum(seconds for _, seconds in path)
    if not whole or len(tree.spans) == 1:
        return
    shares: defaultdict[str, float] = defaultdict(float)
    for span, seconds in path:
        shares[title(span)] += seconds
    models = covered(span for span in tree.spans if span.kind == names.MODEL_CALL)
    tools = covered(span for span in tree.spans if span.kind == names.TOOL_CALL)
    if models or tools:
        yield Fact(
            "time", 50, f"Model calls were under way for {elapsed(models)}, and tool calls for {elapsed(tools)}."
        )
    # A step that is too small to matter is left out of the path, so that the rest can be read.
    steps = [title(span) for span, seconds in path if seconds >= whole / 50]
    runs = []
    for name, same in groupby(steps):
        times = len(list(same))
        runs.append(f"{name} x{times}" if times > 1 else name)
    if 1 < len(runs) <= 2 * _MOST:
        yield Fact("time", 48, f"The critical path: {' > '.join(runs)}.")
    alike = _grouped(tree.spans, title)
    for rank, (name, seconds) in enumerate(heapq.nlargest(_MOST, shares.items(), key=lambda item: item[1])):
        if rank and seconds < whole / 50:
            break
        spans = alike[name]
        own = sum(map(tree.own_time, spans))
        lasted = sum(span.duration for span in spans)
        told = f"{name} held the run up for {elapsed(seconds)} ({percent(seconds / whole)})"
        if len(spans) > 1:
            told += f", in {len(spans):,} spans"
        if lasted - own > whole / 100:
            told += f"; it spent {elapsed(own)} on its own and {elapsed(lasted - own)} waiting on children"
        yield Fact("time", 40 + 30 * seconds / whole, f"{told}.", max(spans, key=lambda span: span.duration).span_id)


def _cost(tree: Tree) -> Iterator[Fact]:
    steps: defaultdict[str, CallTotals] = defaultdict(CallTotals)
    for span in tree.spans:
        if span.kind == names.MODEL_CALL:
            parent = tree.parent[span.span_id]
            while parent and REPEAT in parent.attributes:  # another report of this same call
                parent = tree.parent[parent.span_id]
            inside = f" in {title(parent)}" if parent and tree.parent[parent.span_id] else ""
            steps[title(span) + inside].add(span)
    whole = sum(use.priced_usd for use in steps.values())
    costliest = heapq.nlargest(_MOST, steps.items(), key=lambda item: (item[1].priced_usd, item[1].input_tokens))
    for rank, (name, use) in enumerate(costliest):
        if use.input_tokens or use.priced_usd:
            share = f" ({percent(use.priced_usd / whole)})" if use.priced_usd and len(steps) > 1 else ""
            usage = f"{counted(use.calls, 'call')}, {use.input_tokens + use.output_tokens:,} tokens"
            cost = cost_text(use.priced_usd, use.unpriced)
            yield Fact("cost", 58 - 5 * rank, f"{name}: {usage}, cost {cost}{share}.")


def _grouped(spans: Sequence[Span], key: Callable[[Span], str]) -> dict[str, list[Span]]:
    groups = defaultdict(list)
    for span in spans:
        groups[key(span)].append(span)
    return groups
