"""Whether a graph still has the shape that a run's checkpoints show. New code inside a node is no change."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.constants import END

from reknit.rewind.errors import GraphChanged
from reknit.rewind.internals import RESERVED, START, GraphTask, state_keys

EDGE: Final = "branch:to:"


def check_shape(graph: Any, before: CheckpointTuple | None, last: CheckpointTuple, tasks: Iterable[GraphTask]) -> None:
    """Raise GraphChanged if the graph lacks something that the run used, or has a new edge.

    Only what came after `before` counts, since a long thread may have outlived several shapes.
    """
    if changes := list(dict.fromkeys((*_missing(graph, before, last), *_new_edges(graph, tasks)))):
        raise changed(graph, changes)


def changed(graph: Any, changes: Sequence[str], advice: str = "") -> GraphChanged:
    """The error for a graph that has changed, with its present shape."""
    edges = [f"{start} -> {end}" for start, end in sorted(getattr(getattr(graph, "builder", None), "edges", ()))]
    return GraphChanged(
        f"The graph has changed since the run: {'; '.join(changes[:10])}. "
        f"Its nodes are now: {', '.join(name for name in graph.nodes if name != START)}. "
        f"Its fixed edges: {', '.join(edges) or 'none'}. Its state keys: {', '.join(state_keys(graph))}. "
        f"Name the version of the graph that made the run.{advice}"
    )


def _missing(graph: Any, before: CheckpointTuple | None, last: CheckpointTuple) -> Iterator[str]:
    old: Any = before.checkpoint if before else {"versions_seen": {}, "channel_versions": {}}
    for node, seen in last.checkpoint["versions_seen"].items():
        if node not in graph.nodes and node not in RESERVED and seen != old["versions_seen"].get(node, {}):
            yield f"it has no node {node!r}"
    for key, version in last.checkpoint["channel_versions"].items():
        if key not in graph.channels and key not in RESERVED and version != old["channel_versions"].get(key):
            if key.startswith(EDGE):
                yield f"it has no node {key.removeprefix(EDGE)!r}"
            else:
                yield f"it has no {'edge' if key.startswith('join:') else 'state key'} {key!r}"


def _new_edges(graph: Any, tasks: Iterable[GraphTask]) -> Iterator[str]:
    builder = getattr(graph, "builder", None)
    edges = defaultdict(list)
    for start, end in getattr(builder, "edges", ()):
        edges[start].append((end, EDGE + end))
    for starts, end in getattr(builder, "waiting_edges", ()):
        for start in starts:
            edges[start].append((end, f"join:{'+'.join(starts)}:{end}"))
    for task in tasks:
        if task.writes and not task.error:
            written = {key for key, _ in task.writes}
            for end, channel in edges[task.name]:
                if end != END and channel not in written:
                    yield f"{task.name} now leads to {end}"
