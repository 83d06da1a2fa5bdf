"""The engine in a subprocess, so that a graph's code can neither hang nor bring down whoever asked."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Final

import msgspec

from reknit.config.graphs import Graph
from reknit.rewind.errors import GraphChanged, NotFound, RewindError
from reknit.rewind.records import Fork, Reliability, Search, Thread, Timeline, TimelineStep
from reknit.rewind.requests import ForkSpec, SearchSpec, Target
from reknit.rewind.worker.process import WorkerProcess

# The engine's methods: the types of their arguments, and of their result.
CALLS: Final[dict[str, tuple[Any, Any]]] = {
    "threads": (tuple[int], list[Thread]),
    "locate": (tuple[str], Target),
    "timeline": (tuple[Target], Timeline),
    "step": (tuple[Target, str], TimelineStep),
    "fork": (tuple[ForkSpec], Fork),
    "search": (tuple[SearchSpec], Search),
    "reliability": (tuple[list[Target], bool], Reliability),
}
_ERRORS: Final = {kind.__name__: kind for kind in (NotFound, GraphChanged)}
_ADD: Final = 'Add it with: pip install ".[rewind]"'


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerReply:
    """The subprocess's reply: a result, or an error and the name of its class."""

    result: msgspec.Raw
    error: str | None = None
    kind: str = ""


def require_extra(*packages: str) -> None:
    """Raise RewindError unless LangGraph and these packages are installed.

    By package, not by module: any checkpointer alone makes `langgraph` importable.
    """
    for package in ("langgraph", *packages):
        try:
            found = version(package)
        except PackageNotFoundError:
            raise RewindError(f"Rewinding needs {package}. {_ADD}") from None
        if package == "langgraph" and [int(part) for part in found.split(".")[:2]] < [1, 3]:
            raise RewindError(f"Rewinding needs langgraph 1.3 or later, not {found}. {_ADD}")


class IsolatedEngine:
    """An `Engine` in a subprocess.

    Has the methods in CALLS. The subprocess starts with the first call, and again after one that ended it.
    """

    def __init__(self, graph: Graph, variables: Mapping[str, str], started: WorkerProcess | None) -> None:
        self._graph = graph
        self._variables = variables
        self._process = started
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in CALLS:
            raise AttributeError(name)
        return partial(self._call, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        try:
            request = name.encode() + b" " + msgspec.json.encode(arguments) + b"\n"
        except (TypeError, UnicodeError) as error:
            raise RewindError(f"Only what JSON can hold goes to a graph in a subprocess: {error}.") from None
        with self._lock:
            reply = msgspec.json.decode(self._exchange(request), type=WorkerReply)
        if reply.error is not None:
            raise _ERRORS.get(reply.kind, RewindError)(reply.error)
        return msgspec.json.decode(reply.result, type=CALLS[name][1])

    def _exchange(self, request: bytes) -> bytes:
        if self._process is None or self._process.closed:
            self._process = WorkerProcess(self._variables)
        if not self._process.asked:
            graph = self._graph.model_copy(update={"folder": self._graph.folder.expanduser().absolute()})
            request = graph.model_dump_json(exclude={"time_limit"}).encode() + b"\n" + request
        return self._process.exchange(request, self._graph.time_limit)

    def close(self) -> None:
        """End the subprocess."""
        if self._process is not None:
            self._process.close()
