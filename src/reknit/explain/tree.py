"""One run's spans as a tree: where its time went, and where its error began. Nothing here recurses."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Final

from reknit.explain.calls import failure_of
from reknit.explain.walk import walk
from reknit.protocol import names
from reknit.protocol.records import Span

_JITTER: Final = 0.001  # seconds; some SDKs round times to the millisecond


def end(span: Span) -> float:
    """When a span ended."""
    return span.start + span.duration


def covered(spans: Iterable[Span], since: float = 0.0, until: float = float("inf")) -> float:
    """The seconds in which any of these was running. They come by start."""
    seconds = 0.0
    for span in spans:
        first = max(span.start, since)
        last = min(end(span), until)
        if first < last:
            seconds = seconds + last - first
            since = last
    return seconds


class Tree:
    """A run's spans by parent. Those whose parent is missing, or in a cycle, hang from the top, which is None."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = sorted({span.span_id: span for span in spans}.values(), key=lambda span: span.start)
        self.parent: dict[str, Span | None] = {}
        self.children: defaultdict[str | None, list[Span]] = defaultdict(list)  # by start
        self.outline: list[tuple[int, Span]] = []  # each with its depth, parents before their children
        by_id = {span.span_id: span for span in self.spans}
        for span_id, parent_id, depth in walk({span.span_id: span.parent_id for span in self.spans}):
            self.parent[span_id] = by_id[parent_id] if parent_id else None
            span = by_id[span_id]
            self.children[parent_id].append(span)
            self.outline.append((depth, span))
        # A tool's span begins once the call is allowed, so a wait for its approval is a child that comes before it.
        self._before: defaultdict[str | None, list[Span]] = defaultdict(list)  # by the grandparent that waited
        for span in self.spans:
            parent = self.parent[span.span_id]
            if parent is None or span.start >= parent.start or end(span) > parent.start + _JITTER:
                continue
            if grandparent := self.parent[parent.span_id]:
                self._before[grandparent.span_id].append(span)

    def under(self, span: Span | None) -> Sequence[Span]:
        """A span's children, by start."""
        return self.children.get(span.span_id if span else None, ())

    def _waited_for(self, span: Span | None) -> Sequence[Span]:
        """A span's children, and those of theirs that were over before their parents began, by start."""
        before = self._before.get(span.span_id if span else None)
        return sorted([*self.under(span), *before], key=lambda one: one.start) if before else self.under(span)

    def own_time(self, span: Span) -> float:
        """The time for which no child was running. Children that overlap are waited for once."""
        return max(0.0, span.duration - covered(self._waited_for(span), span.start, end(span)))

    def critical_path(self) -> list[tuple[Span, float]]:
        """The spans that the run's end waited for, by start, each with the seconds that were its alone."""
        path = []
        stack: list[tuple[Span | None, float, float]] = [(None, float("-inf"), float("inf"))]
        while stack:
            span, since, until = stack.pop()
            own = until - since
            for child in sorted(self._waited_for(span), key=end, reverse=True):
                first = max(child.start, since)
                last = min(end(child), until)
                if first < last:
                    stack.append((child, first, last))
                    own -= last - first
                    until = first
            if span:
                path.append((span, max(0.0, own)))
        return sorted(path, key=lambda step: (step[0].start, -step[0].duration))

    def error_chain(self, surfaced: Span) -> list[Span]:
        """The spans from a failed one down to the one in which its error began."""
        chain = [surfaced]
        while cause := self._passed_up(chain[-1]):
            chain.append(cause)
        return chain

    def _passed_up(self, span: Span) -> Span | None:
        """An error after which the work went on, and that the parent's does not mention, was handled."""
        failed = list(self._nearest_failures(span))
        told = failure_of(span)
        blamed = [one for one in failed if one.attributes.get(names.BLAMELESS) != "cancelled"] or failed
        if quoted := [one for one in blamed if _tells_of(told, one)]:
            return max(quoted, key=end)  # the last of several tries
        last_start = max((child.start for child in self.under(span)), default=span.start)
        return min((one for one in blamed if end(one) + _JITTER / 2 >= last_start), key=end, default=None)

    def _nearest_failures(self, span: Span) -> Iterator[Span]:
        stack = list(self.under(span))
        while stack:
            one = stack.pop()
            if one.error:
                yield one
            else:
                stack += self.under(one)


def _tells_of(told: str, cause: Span) -> bool:
    message = cause.message or failure_of(cause)
    return bool(message) and message in told
