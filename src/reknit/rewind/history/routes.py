"""Edges that a graph has lost since a run.

A checkpoint shows where a node led, but not whether by an edge or by `Command(goto=...)`, which a graph need not
declare. So the node's code is asked: if nothing in it chooses a route, the route was an edge.
"""

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Final, NamedTuple

from reknit.rewind.history.drift import EDGE, changed
from reknit.rewind.history.visits import Checkpoint, CompiledGraph, ThreadTurn
from reknit.rewind.internals import START, TASKS

_ROUTING_WORDS: Final = frozenset({"goto", "Send"})
# Their code passes routes on, and chooses none.
_FRAMEWORKS: Final = ("langgraph", "langchain", "langchain_core", "pydantic", "reknit")
_MOST_OBJECTS: Final = 20_000


class Route(NamedTuple):
    """A step from one node to another that the graph does not declare."""

    graph: CompiledGraph
    name: str
    node: str  # with the subgraphs around it
    end: str


def check_routes(turn: ThreadTurn) -> None:
    """Raise GraphChanged if the turn took an edge that the graph has lost."""
    for graph, name, node, end in dict.fromkeys(_undeclared(turn)):
        if name == START:
            raise changed(graph, [f"it no longer starts at {end}"])
        if not _chooses_routes(graph.nodes[name].bound):
            advice = f" Or, if {name} chooses with Command(goto=...), say so: add_node(..., destinations=({end!r},))."
            raise changed(graph, [f"{node} no longer leads to {end}"], advice)


def lost_route_notes(original: ThreadTurn, fork: ThreadTurn, kept: Collection[str]) -> list[str]:
    """Notes on what `check_routes` cannot settle: a node that chooses its routes may have had an edge as well."""
    ran = {one.node for one in fork.visits if one.task not in kept and one.status == "ok"}
    before = {(one.node, one.end) for one in _undeclared(original, kept)}
    now = {(one.node, one.end) for one in _undeclared(fork, kept)}
    return [
        f"In the run {node} led to {end}; this time it did not, and the graph has no such edge. "
        f"Unless {node} chose that with Command(goto=...), the graph has changed since the run."
        for node, end in sorted(before - now)
        if node in ran
    ]


def _undeclared(turn: ThreadTurn, without: Collection[str] = ()) -> Iterator[Route]:
    for point, within in _levels(turn.points, ""):
        builder: Any = getattr(point.graph, "builder", None)
        for task in point.tasks if builder else ():
            if task.task in without or task.error:
                continue
            branches = builder.branches.get(task.name, {}).values()
            ends = {key.removeprefix(EDGE) for key, _ in task.writes if key.startswith(EDGE)}
            if not branches:  # any conditional edge can send anywhere
                ends |= {send.node for key, send in task.writes if key == TASKS}
            ends -= {end for start, end in builder.edges if start == task.name}
            ends -= set(getattr(builder.nodes.get(task.name), "ends", None) or ())
            for branch in branches:
                ends -= set(branch.ends.values() if branch.ends else ends)  # without a map, it may lead anywhere
            yield from (Route(point.graph, task.name, within + task.name, end) for end in sorted(ends))


def _levels(points: list[Checkpoint], within: str) -> Iterator[tuple[Checkpoint, str]]:
    for point in points:
        yield point, within
        for visit in point.visits:
            yield from _levels(visit.inner, f"{visit.node}/")


def _chooses_routes(node: object) -> bool:
    """Whether any code within the node's reach names `goto` or `Send`."""
    seen = {id(node): node}
    waiting = deque([node])
    while waiting and len(seen) < _MOST_OBJECTS:
        one = waiting.popleft()
        if isinstance(one, FunctionType) and not _is_framework_code(one) and _ROUTING_WORDS & set(_words(one.__code__)):
            return True
        for other in _reached(one):
            if id(other) not in seen:
                seen[id(other)] = other
                waiting.append(other)
    return False


def _is_framework_code(function: FunctionType) -> bool:
    module = str(function.__globals__.get("__name__"))  # a wrapper's own, whatever it has copied
    return module.partition(".")[0] in _FRAMEWORKS


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        else:
            words = constant if isinstance(constant, tuple) else [constant]  # a call's keywords are in a tuple
            yield from (word for word in words if isinstance(word, str))


def _reached(one: Any) -> Iterator[object]:
    kind = type(one)  # rather than isinstance, which a proxy answers by running code
    if kind is FunctionType:
        for cell in one.__closure__ or ():
            with suppress(ValueError):  # not yet filled
                yield cell.cell_contents
        if not _is_framework_code(one):
            words = set(_words(one.__code__))
            for value in (one.__globals__[word] for word in words & one.__globals__.keys()):
                yield from (vars(value).get(word) for word in words) if type(value) is ModuleType else [value]
    elif kind is MethodType:
        yield from (one.__func__, one.__self__)
    elif issubclass(kind, staticmethod | classmethod):
        yield one.__func__
    elif issubclass(kind, partial):
        yield from (one.func, one.args, one.keywords)
    elif issubclass(kind, dict):
        yield from list(dict.values(one))
    elif kind in (list, tuple):
        yield from one[:100]
    elif issubclass(kind, type):
        yield from (*vars(one).values(), *one.__bases__)
    elif not issubclass(kind, ModuleType):
        yield kind
        with suppress(AttributeError, TypeError):
            yield object.__getattribute__(one, "__dict__")
