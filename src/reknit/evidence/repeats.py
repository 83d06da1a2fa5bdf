"""One call that several spans report: two instrumentors on one client, or a framework's span around the client's.

Whether a span repeats another depends on those two alone, so the order of arrival cannot change the outcome.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Final

from reknit.evidence.attributes import DIALECT, INSTRUMENTOR, REPEAT, RESPONSE_ID, count
from reknit.protocol import names
from reknit.protocol.records import Span

CALLS: Final = (names.MODEL_CALL, names.TOOL_CALL)
MAX_OVERLAP: Final = 1000  # earlier spans of a trace that are read back, to seek repeats of new ones
_MAX_INSTRUMENTORS: Final = 8  # whose reports a call is compared with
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
        for repeat in (*_nested_repeats(calls), *_sibling_repeats(calls))
    }
    return [span for span in found.values() if span.kind and DIALECT in span.attributes]


def _nested_repeats(calls: Sequence[Span]) -> list[Span]:
    """The repeats among calls that are parent and child."""
    by_id = {call.span_id: call for call in calls}
    repeats = []
    for call in calls:
        parent = by_id.get(call.parent_id or "")
        if parent and parent is not call and _nested_report(parent, call):
            repeats.append(_redundant(parent, call))
    spared = set(_one_of_each_cycle(by_id)) if repeats else set()
    return [call for call in repeats if call.span_id not in spared]


def _sibling_repeats(calls: Sequence[Span]) -> Iterator[Span]:
    """The repeats that only their times give away. Callback instrumentors do not make their span current."""
    if len({_source(call) for call in calls}) < 2:
        return
    preferred: defaultdict[Hashable, list[_Reports]] = defaultdict(list)
    for _, equals in groupby(sorted(calls, key=_rank), key=_rank):
        by_key: defaultdict[Hashable, list[Span]] = defaultdict(list)
        for call in equals:
            candidates = (reports for key in _keys_sought(call) for reports in preferred.get(key, ()))
            if any(reports.include(call) for reports in candidates):
                yield call
            for key in _keys(call):
                by_key[key].append(call)
        for key, alike in by_key.items():
            if len(preferred[key]) < _MAX_INSTRUMENTORS:
                preferred[key].append(_Reports(alike))


class _Reports:
    """One instrumentor's spans of calls that look alike, indexed by time so that thousands may overlap."""

    def __init__(self, calls: Sequence[Span]) -> None:
        calls = sorted(calls, key=lambda call: call.start)
        self._source = _source(calls[0])
        self._starts = [call.start for call in calls]
        # Two of each, since one may be the parent of the call that is sought.
        self._last_to_end_until = list(_leading_two(calls, latest=True))
        self._first_to_end_from = list(_leading_two(reversed(calls), latest=False))[::-1]

    def include(self, call: Span) -> bool:
        """Whether one of them lasts throughout another instrumentor's call, or lies within it."""
        if _source(call) == self._source:
            return False
        candidates: list[Span] = []
        if begun := bisect_right(self._starts, call.start + _JITTER):
            candidates += self._last_to_end_until[begun - 1]
        if (later := bisect_left(self._starts, call.start - _JITTER)) < len(self._starts):
            candidates += self._first_to_end_from[later]
        unrelated = (one for one in candidates if one.span_id != call.parent_id and one.parent_id != call.span_id)
        return any(_within(call, one) or _within(one, call) for one in unrelated)


def _leading_two(calls: Iterable[Span], *, latest: bool) -> Iterator[list[Span]]:
    """After each call, the two so far that end last, or without `latest` first."""
    leading: list[Span] = []
    for call in calls:
        leading = sorted((*leading, call), key=_end, reverse=latest)[:2]
        yield leading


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


def _keys(call: Span) -> Iterator[Hashable]:
    """What another report of this call may have in common with it."""
    attributes = call.attributes
    if call_kind(call) == names.TOOL_CALL:
        yield "tool", str(attributes.get(names.TOOL))
        return
    tokens = tokens_of(call)
    if attributes.get(RESPONSE_ID):
        yield "response", str(attributes[RESPONSE_ID])
    if any(tokens):
        yield "tokens", tokens
    yield _model_key(call, has_tokens=any(tokens))


def _keys_sought(call: Span) -> set[Hashable]:
    """The keys of the reports that may be of this call. The model alone will do, unless both have tokens."""
    keys = set(_keys(call))
    if call_kind(call) == names.TOOL_CALL:
        return keys
    counted = _model_key(call, has_tokens=True)
    if any(tokens_of(call)):
        return keys - {counted} | {_model_key(call, has_tokens=False)}
    return keys | {counted}


def _model_key(call: Span, *, has_tokens: bool) -> Hashable:
    return "model", str(call.attributes.get(names.MODEL)), call.error, has_tokens


def _redundant(parent: Span, child: Span) -> Span:
    """Which of two nested reports of one call to leave out."""
    equally_good = _rank(parent)[:2] == _rank(child)[:2]
    if equally_good and (tokens_of(parent) != tokens_of(child) or _source(parent) == _source(child)):
        return parent  # it may add up several calls
    return max(parent, child, key=_rank)


def _rank(call: Span) -> tuple[bool, bool, str]:
    """Lowest for the report to keep: the guard's, then one with tokens.

    The name makes the order fixed, so that of identical calls made in parallel one instrumentor keeps all.
    """
    translated, instrumentor = _source(call)
    return translated, not any(tokens_of(call)), instrumentor


def _within(inner: Span, outer: Span) -> bool:
    return inner.start >= outer.start - _JITTER and _end(inner) <= _end(outer) + _JITTER


def _end(span: Span) -> float:
    return span.start + span.duration


def _source(span: Span) -> tuple[bool, str]:
    return DIALECT in span.attributes, str(span.attributes.get(INSTRUMENTOR, ""))


def tokens_of(span: Span) -> tuple[int, int]:
    """The tokens that a span reports, in and out."""
    return count(span.attributes.get(names.INPUT_TOKENS)), count(span.attributes.get(names.OUTPUT_TOKENS))
