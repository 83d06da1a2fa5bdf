"""From a graph's configuration to the graph, its checkpointer and its gate. This runs the user's code."""

import os
import sys
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from reknit.common.coroutines import LoopThread
from reknit.config.graphs import Graph
from reknit.rewind.engine import Engine
from reknit.rewind.errors import RewindError, not_found
from reknit.rewind.worker.checkpointers import checkpoints_address, open_postgres, open_sqlite


def load(settings: Graph, stack: ExitStack) -> Engine:
    """Import a graph with its gate and its checkpointer. What must be closed goes on `stack`."""
    if not settings.folder.is_dir():
        raise RewindError(f"The graph's folder, {settings.folder}, does not exist.")
    os.chdir(settings.folder)
    sys.path.insert(0, os.getcwd())
    loop = LoopThread("rewind")
    graph = import_named(settings.graph)
    if callable(graph) and not isinstance(graph, Pregel):
        graph = loop.result(graph())
    if isinstance(graph, AbstractAsyncContextManager):
        manager = graph
        graph = loop.result(graph.__aenter__())
        stack.callback(lambda: loop.result(manager.__aexit__(None, None, None)))
    elif isinstance(graph, AbstractContextManager):
        graph = stack.enter_context(graph)
    if isinstance(graph, StateGraph):
        graph = graph.compile()
    if isinstance(graph, Pregel) and (address := checkpoints_address(settings)):
        serde = getattr(graph.checkpointer, "serde", None)
        saver = open_postgres(address, serde) if "://" in address else open_sqlite(address, serde)
        graph = graph.copy({"checkpointer": saver})
    return Engine(
        graph,
        gate=_function(settings.gate) or settings.gate_command,
        judge=_function(settings.judge),
        failed_if=_function(settings.failed_if),
        context=settings.context,
        run_async=settings.run_async,
        loop=loop,
    )


def import_named(reference: str) -> Any:
    """The object that `module:name` or `file.py:name` refers to."""
    where, _, name = reference.rpartition(":")
    if where.endswith(".py"):
        file = Path(where).expanduser().resolve()
        if not file.is_file():
            raise not_found("file", where, f"{file.parent} has", sorted(one.name for one in file.parent.glob("*.py")))
        # By the name that the application imports it by, which is the one that checkpoints give for its classes.
        root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
        sys.path.insert(0, str(root))
        where = ".".join(file.relative_to(root).with_suffix("").parts)
    try:
        module = import_module(where)
    except ModuleNotFoundError as error:
        raise RewindError(f"{reference} cannot be imported from {os.getcwd()}: {error}.") from None
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [
            key
            for key, value in vars(module).items()
            if isinstance(value, Pregel | StateGraph) or getattr(value, "__module__", None) == module.__name__
        ]
        raise not_found("name", name, f"{where} has", own) from None


def _function(reference: str | None) -> Any:
    if reference is None:
        return None
    function = import_named(reference)
    if not callable(function):
        raise RewindError(f"{reference} is not a function.")
    return function
