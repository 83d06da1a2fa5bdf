"""One call that several spans report: two instrumentors on one client, or a framework's span around the client's.

Whether a span repeats another depends on those two alone, so the order of arrival cannot change the outcome.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Final

from reknit.evidence.attributes import DIALECT, INSTRUMENTOR, REPEAT, RESPONSE_ID, count
from reknit.protocol import names
from reknit.protocol.records import Span

CALLS: Final = (names.MODEL_CALL, names.TOOL_CALL)
MAX_OVERLAP: Final = 1000  # spans of one trace under way at once, among which repeats are sought
_JITTER: Final = 0.005  # seconds; some SDKs round a span's start to the millisecond


def call_kind(span: Span) -> str | None:
    """Which kind of call a span reports, whether or not it counts."""
    kind = span.attributes.get(names.KIND) or span.attributes.get(REPEAT)
    return kind if kind in CALLS else None


def as_repeat(span: Span) -> Span:
    """The span marked as a repeat. Without a kind it counts in no measure and no total."""
    attributes = dict(span.attributes)
    attributes[REPEAT] = attributes.pop(names.KIND)
    return replace(span, attributes=attributes)


def find_repeats(spans: Iterable[Span]) -> list[Span]:
    """The spans that still count but should not. The guard's own always count."""
    groups: defaultdict[tuple[str, str], list[Span]] = defaultdict(list)
    for span in spans:
        if kind := call_kind(span):
            groups[span.trace_id, kind].append(span)
    found = {
        id(repeat): repeat
        for calls in groups.values()
        if len(calls) > 1 and any(DIALECT in call.attributes for call in calls)
        for repeat in _repeats(calls)
    }
    return [span for span in found.values() if span.kind and DIALECT in span.attributes]


def _repeats(calls: Sequence[Span]) -> Iterator[Span]:
    by_id = {call.span_id: call for call in calls}
    by_source: defaultdict[tuple[bool, str], list[Span]] = defaultdict(list)
    nested = []
    for call in calls:
        by_source[_source(call)].append(call)
        parent = by_id.get(call.parent_id or "")
        if parent and parent is not call and _nested_report(parent, call):
            nested.append(_redundant(parent, call, nested=True))
    if nested:
        spared = set(_one_of_each_cycle(by_id))
        yield from (call for call in nested if call.span_id not in spared)
    if len(by_source) < 2:
        return
    # Callback instrumentors do not make their span current, so the same call may show as a sibling.
    running: dict[tuple[bool, str], list[Span]] = {source: [] for source in by_source}
    for call in sorted(calls, key=lambda call: call.start):
        own = _source(call)
        for source, earlier in running.items():
            if source != own:
                earlier[:] = [other for other in earlier if other.start + other.duration + _JITTER >= call.start]
                for other in earlier:
                    related = other.span_id == call.parent_id or call.span_id == other.parent_id
                    if not related and _same_call(other, call):
                        yield _redundant(other, call, nested=False)
        running[own].append(call)
        del running[own][:-MAX_OVERLAP]


def _one_of_each_cycle(calls: dict[str, Span]) -> Iterator[str]:
    """Where parents form a cycle each call is inside another, and none would be left to count."""
    seen: set[str] = set()
    for at in calls:
        path = []
        while at in calls and at not in seen:
            seen.add(at)
            path.append(at)
            at = calls[at].parent_id or ""
        if at in path[:-1]:
            yield min(path[path.index(at) :], key=lambda member: (calls[member].kind is None, member))


def _nested_report(parent: Span, child: Span) -> bool:
    """A model call makes no model calls of its own; a tool may well use other tools, or itself."""
    if call_kind(child) == names.MODEL_CALL:
        return True
    same_tool = parent.attributes.get(names.TOOL) == child.attributes.get(names.TOOL)
    return same_tool and (_source(parent), parent.service) != (_source(child), child.service)


def _same_call(one: Span, other: Span) -> bool:
    if not (_within(one, other) or _within(other, one)):
        return False
    ours = one.attributes
    theirs = other.attributes
    if call_kind(one) == names.TOOL_CALL:
        return ours.get(names.TOOL) == theirs.get(names.TOOL)
    if ours.get(RESPONSE_ID) and ours.get(RESPONSE_ID) == theirs.get(RESPONSE_ID):
        return True
    if any(tokens_of(one)) and any(tokens_of(other)):
        return tokens_of(one) == tokens_of(other)
    return one.error == other.error and ours.get(names.MODEL) == theirs.get(names.MODEL)


def _redundant(outer: Span, inner: Span, *, nested: bool) -> Span:
    """Which of two reports of one call to leave out."""
    if (DIALECT in outer.attributes) != (DIALECT in inner.attributes):
        return outer if DIALECT in outer.attributes else inner
    if any(tokens_of(outer)) != any(tokens_of(inner)):
        return inner if any(tokens_of(outer)) else outer
    if nested and (tokens_of(outer) != tokens_of(inner) or _source(outer) == _source(inner)):
        return outer  # it may add up several calls
    # A fixed order, so that of identical calls made in parallel one instrumentor keeps all.
    return max(outer, inner, key=_source)


def _within(inner: Span, outer: Span) -> bool:
    ends_inside = inner.start + inner.duration <= outer.start + outer.duration + _JITTER
    return inner.start >= outer.start - _JITTER and ends_inside


def _source(span: Span) -> tuple[bool, str]:
    return DIALECT in span.attributes, str(span.attributes.get(INSTRUMENTOR, ""))


def tokens_of(span: Span) -> tuple[int, int]:
    """The tokens that a span reports, in and out."""
    return count(span.attributes.get(names.INPUT_TOKENS)), count(span.attributes.get(names.OUTPUT_TOKENS))
