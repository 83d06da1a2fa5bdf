"""Writes that would go round a fork's checkpointer, its store or the guard's gate.

A graph that a node invokes with a thread of its own uses its own checkpointer and store, and a LangChain tool that
overrides `run` need never come to the gate.
"""

from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import aclosing
from functools import cache, wraps
from typing import Any

from langchain_core.tools import BaseTool
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore, GetOp, Op, PutOp, Result
from langgraph.store.memory import InMemoryStore

from reknit.guard import state
from reknit.guard.runs import RunState, current
from reknit.guard.state import declared
from reknit.guard.tool_calls.gate import Interceptor
from reknit.rewind.fork.effects import WriteRefused
from reknit.rewind.history.visits import CompiledGraph
from reknit.rewind.internals import CONFIG_KEY_CHECKPOINTER, ensure_config


class StoreOverlay(BaseStore):
    """A store that reads the graph's own, and keeps writes to itself. A search sees the real store alone."""

    def __init__(self, real: BaseStore) -> None:
        self._real = real
        self._own = InMemoryStore()
        self._written: set[tuple[tuple[str, ...], str]] = set()

    def _store_for(self, op: Op) -> BaseStore:
        if isinstance(op, PutOp):
            self._written.add((op.namespace, op.key))
        mine = isinstance(op, PutOp | GetOp) and (op.namespace, op.key) in self._written
        return self._own if mine else self._real

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Send each operation to the store that holds its key."""
        return [self._store_for(op).batch([op])[0] for op in ops]

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """Send each operation to the store that holds its key, from async code."""
        return [(await self._store_for(op).abatch([op]))[0] for op in ops]


class GraphPatches(Interceptor):
    """One fork's state for the patches on graphs and tools.

    An interceptor only so that it travels with the fork's run. `threads` are those that forks began.
    """

    def __init__(self, threads: set[str], allow: Collection[str]) -> None:
        self.threads = threads
        self.allow = allow
        self._overlays: dict[int, StoreOverlay] = {}
        _install()

    def overlaid(self, store: BaseStore | None) -> BaseStore | None:
        """The fork's overlay of a store."""
        if store is None or isinstance(store, StoreOverlay):
            return store
        return self._overlays.setdefault(id(store), StoreOverlay(store))


class _Call:
    """Of a graph, in a fork."""

    def __init__(self, run: RunState, patches: GraphPatches, graph: CompiledGraph, config: Any) -> None:
        self._run = run
        self._patches = patches
        self.graph = graph
        store = patches.overlaid(graph.store)
        if store is not graph.store:
            self.graph = graph.copy({"store": store})
        given = ensure_config(graph.config, config)["configurable"]
        self._thread = str(given.get("thread_id"))
        self.place: Any = {"configurable": {"thread_id": self._thread, "checkpoint_ns": ""}}
        free = CONFIG_KEY_CHECKPOINTER in given or self._thread in patches.threads or graph.name in patches.allow
        self.saver = graph.checkpointer if isinstance(graph.checkpointer, BaseCheckpointSaver) and not free else None

    def admit(self, saved: object) -> None:
        if saved is not None:
            raise self._run.latch(
                WriteRefused(
                    f"the graph {self.graph.name} would have changed the thread {self._thread}, which is not the "
                    f"fork's. Allow it by name (--allow {self.graph.name}) to let it, or invoke it as a subgraph, with "
                    "no thread of its own"
                )
            )
        self._patches.threads.add(self._thread)


def _fork() -> tuple[RunState, GraphPatches] | None:
    if (frame := current.get() or state.guard.default_frame) is None:
        return None
    return next(((frame.run, one) for one in frame.run.interceptors if isinstance(one, GraphPatches)), None)


@cache
def _install() -> None:
    for owner, name, wrap in (
        (Pregel, "stream", _streaming),
        (Pregel, "astream", _streaming_async),
        (Pregel, "bulk_update_state", _updating),
        (Pregel, "abulk_update_state", _updating_async),
        (BaseTool, "invoke", _invoking),
        (BaseTool, "ainvoke", _invoking),
    ):
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(wrap(original)))


def _admitted(graph: CompiledGraph, config: Any) -> CompiledGraph:
    if (fork := _fork()) is None:
        return graph
    call = _Call(*fork, graph, config)
    if call.saver is not None:
        call.admit(call.saver.get_tuple(call.place))
    return call.graph


async def _admitted_async(graph: CompiledGraph, config: Any) -> CompiledGraph:
    if (fork := _fork()) is None:
        return graph
    call = _Call(*fork, graph, config)
    if call.saver is not None:
        call.admit(await call.saver.aget_tuple(call.place))
    return call.graph


def _streaming(original: Callable[..., Any]) -> Callable[..., Any]:
    def stream(graph: CompiledGraph, input: Any, config: Any = None, **options: Any) -> Any:
        return original(_admitted(graph, config), input, config, **options)

    return stream


def _streaming_async(original: Callable[..., Any]) -> Callable[..., Any]:
    async def in_fork(graph: CompiledGraph, input: Any, config: Any = None, **options: Any) -> AsyncIterator[Any]:
        async with aclosing(original(await _admitted_async(graph, config), input, config, **options)) as chunks:
            async for chunk in chunks:
                yield chunk

    return lambda *args, **kwargs: (in_fork if _fork() else original)(*args, **kwargs)


def _updating(original: Callable[..., Any]) -> Callable[..., Any]:
    def update(graph: CompiledGraph, config: Any, *args: Any, **kwargs: Any) -> Any:
        return original(_admitted(graph, config), config, *args, **kwargs)

    return update


def _updating_async(original: Callable[..., Any]) -> Callable[..., Any]:
    async def update(graph: CompiledGraph, config: Any, *args: Any, **kwargs: Any) -> Any:
        return await original(await _admitted_async(graph, config), config, *args, **kwargs)

    return update


def _invoking(original: Callable[..., Any]) -> Callable[..., Any]:
    def check(tool: BaseTool) -> None:
        if (type(tool).run, type(tool).arun) == (BaseTool.run, BaseTool.arun) or (fork := _fork()) is None:
            return
        run, patches = fork
        options = run.guard.settings.tools.get(tool.name) or declared.get(tool.name)
        if tool.name not in patches.allow and not (options and options.read_only):
            raise run.latch(
                WriteRefused(
                    f"the writing tool {tool.name} was not run: it overrides `run` or `arun`, so it cannot be given a "
                    f"recorded result. Allow it by name (--allow {tool.name}) to let it run, or mark it read_only"
                )
            )

    def invoke(tool: BaseTool, *args: Any, **kwargs: Any) -> Any:
        check(tool)
        return original(tool, *args, **kwargs)

    async def ainvoke(tool: BaseTool, *args: Any, **kwargs: Any) -> Any:
        check(tool)
        return await original(tool, *args, **kwargs)

    return ainvoke if original.__name__ == "ainvoke" else invoke
