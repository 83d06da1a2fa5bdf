"""From a graph's configuration to the graph, its checkpointer and its gate. This runs the user's code."""

import os
import sqlite3
import sys
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Any

from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from reknit.config.graphs import Graph
from reknit.rewind.engine import Engine
from reknit.rewind.errors import RewindError, unknown
from reknit.rewind.event_loop import EventLoopThread
from reknit.rewind.history.checkpoints import Saver
from reknit.rewind.worker.isolation import require_extra


def load(settings: Graph, stack: ExitStack) -> Engine:
    if not settings.folder.is_dir():
        raise RewindError(f"The graph's folder, {settings.folder}, does not exist.")
    os.chdir(settings.folder)
    sys.path.insert(0, os.getcwd())
    loop = EventLoopThread()
    graph = named(settings.graph)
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
    if isinstance(graph, Pregel) and (address := _address(settings)):
        serde = getattr(graph.checkpointer, "serde", None)
        graph = graph.copy({"checkpointer": _postgres(address, serde) if "://" in address else _sqlite(address, serde)})
    return Engine(
        graph,
        gate=_function(settings.gate) or settings.gate_command,
        judge=_function(settings.judge),
        failed_if=_function(settings.failed_if),
        context=settings.context,
        run_async=settings.run_async,
        loop=loop,
    )


def named(reference: str) -> Any:
    where, _, name = reference.rpartition(":")
    if where.endswith(".py"):
        if not (file := Path(where).expanduser().resolve()).is_file():
            raise unknown("file", where, f"{file.parent} has", sorted(one.name for one in file.parent.glob("*.py")))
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
        raise unknown("name", name, f"{where} has", own) from None


def _function(reference: str | None) -> Any:
    if reference is not None and not callable(function := named(reference)):
        raise RewindError(f"{reference} is not a function.")
    return reference and function


def _address(settings: Graph) -> str | None:
    if settings.checkpoints_env and not os.environ.get(settings.checkpoints_env, "").strip():
        raise RewindError(f"Set {settings.checkpoints_env} to where the graph's checkpoints are.")
    address = os.environ[settings.checkpoints_env] if settings.checkpoints_env else settings.checkpoints
    return address and address.strip().removeprefix("sqlite:///")


def _sqlite(address: str, serde: Any) -> Saver:
    require_extra("langgraph-checkpoint-sqlite")
    from langgraph.checkpoint.sqlite import SqliteSaver

    if not (file := Path(address).expanduser().resolve()).is_file():
        raise RewindError(f"There is no file of checkpoints at {file}.")
    connection = sqlite3.connect(file, check_same_thread=False, timeout=30)
    try:
        connection.execute("SELECT checkpoint_id FROM checkpoints LIMIT 1")  # or the saver would add its tables
    except sqlite3.DatabaseError as error:
        raise RewindError(f"{file} holds no LangGraph checkpoints ({error}).") from None
    return SqliteSaver(connection, serde=serde)


def _postgres(address: str, serde: Any) -> Saver:
    scheme, _, rest = address.partition("://")
    if not scheme.startswith("postgres"):
        raise RewindError(f"Checkpoints are in a SQLite file or at a postgresql:// address, not {scheme}://.")
    try:
        import psycopg
        from langgraph.checkpoint.postgres import PostgresSaver
        from psycopg.rows import dict_row
    except ImportError:
        raise RewindError('PostgreSQL needs its extra. Add it with: pip install ".[postgres]"') from None
    try:
        connection = psycopg.connect(
            f"postgresql://{rest}", autocommit=True, prepare_threshold=None, row_factory=dict_row
        )
        connection.execute("SELECT checkpoint_id FROM checkpoints LIMIT 1")
    except psycopg.errors.UndefinedTable:
        raise RewindError("That PostgreSQL database holds no LangGraph checkpoints.") from None
    except psycopg.ProgrammingError:  # its message would repeat the address, and so the password
        raise RewindError("The checkpoints' address is not one that PostgreSQL can read.") from None
    except psycopg.Error as error:
        raise RewindError(f"The checkpoints' database cannot be read: {str(error).splitlines()[0]}") from None
    return PostgresSaver(connection, serde=serde)
