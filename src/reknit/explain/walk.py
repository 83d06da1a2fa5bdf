"""The one walk of a span tree, by ids alone, so that it serves records and the API's JSON alike."""

from collections import defaultdict
from collections.abc import Iterator, Mapping


def walk(parents: Mapping[str, str | None]) -> Iterator[tuple[str, str | None, int]]:
    """Each id once, with its parent's and its depth: parents before children, and siblings in the order given.

    One whose parent is missing, or whose ancestors form a cycle, starts a tree of its own.
    """
    children = defaultdict[str | None, list[str]](list)
    for span_id, parent_id in parents.items():
        children[parent_id if parent_id in parents else None].append(span_id)
    seen: set[str] = set()
    for top in (*children[None], *parents):
        stack: list[tuple[str, str | None, int]] = [] if top in seen else [(top, None, 0)]
        while stack:
            step = stack.pop()
            span_id, _, depth = step
            if span_id not in seen:
                seen.add(span_id)
                yield step
                if span_id in children:
                    stack += [(child, span_id, depth + 1) for child in reversed(children[span_id])]
