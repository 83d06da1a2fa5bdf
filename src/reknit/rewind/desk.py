"""Rewinding for a server: a warm subprocess for reading each graph, and a fresh one for each fork or search."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from math import inf
from typing import Final, Literal

from reknit.config.graphs import Graph
from reknit.core.time import Time
from reknit.rewind.api import Rewind
from reknit.rewind.errors import RewindError, unknown
from reknit.rewind.records import Fork, Search
from reknit.rewind.telemetry import Telemetry

MOST_RUNNING: Final = 2
_MOST_KEPT: Final = 100
_WARM_SECONDS: Final = 120.0  # from its start, so that new code is never long in being seen
_AWAY_SECONDS: Final = 600.0  # after which the console counts as newly opened
_log = logging.getLogger("reknit.rewind")


class Busy(RewindError):
    pass


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    id: str
    kind: Literal["fork", "search"]
    graph: str
    of: str  # the id that was given
    started_by: str
    started_at: Time
    state: Literal["running", "done", "failed"] = "running"  # failed: it gave no result; a gate's verdict is in that
    error: str | None = None
    fork: Fork | None = None
    search: Search | None = None


@dataclass(slots=True)
class _Reader:
    lock: threading.Lock = field(default_factory=threading.Lock)
    rewind: Rewind | None = None

    def cool(self) -> None:
        with self.lock:
            if self.rewind is not None:
                self.rewind.close()
            self.rewind = None


class Desk:
    """Its subprocesses end by themselves when the server does."""

    def __init__(self, graphs: Callable[[], Mapping[str, Graph]], telemetry: Telemetry) -> None:
        self.graphs, self._telemetry = graphs, telemetry
        self.variables: Mapping[str, str] = {}  # for each subprocess that starts from now on
        self._readers: dict[str, _Reader] = {}
        self._jobs: dict[str, Job] = {}
        self._lock, self._last_seen = threading.Lock(), -inf

    def _graph(self, name: str) -> Graph:
        if name not in (graphs := self.graphs()):
            raise unknown("graph", name, "The configuration has", graphs)
        return graphs[name]

    def _open(self, graph: Graph) -> Rewind:
        return Rewind.isolated(graph, telemetry=self._telemetry, variables=self.variables)

    @contextmanager
    def reader(self, name: str) -> Iterator[Rewind]:
        graph, reader = self._graph(name), self._readers.setdefault(name, _Reader())
        with reader.lock:
            if reader.rewind is None:
                reader.rewind = self._open(graph)
                timer = threading.Timer(_WARM_SECONDS, reader.cool)
                timer.daemon = True
                timer.start()
            yield reader.rewind

    def expect_visit(self) -> None:
        """Someone is at the console. If they have just come, warm the graph that the Rewind page opens with."""
        before, self._last_seen = self._last_seen, time.monotonic()
        if self._last_seen - before > _AWAY_SECONDS and (name := next(iter(self.graphs()), None)):
            threading.Thread(target=self._warm, args=[name], name="rewind", daemon=True).start()

    def _warm(self, name: str) -> None:
        with suppress(RewindError), self.reader(name) as rewind:  # the page will say what is wrong
            rewind.threads(limit=1)

    def start(
        self, name: str, kind: Literal["fork", "search"], of: str, by: str, work: Callable[[Rewind], Fork | Search]
    ) -> Job:
        rewind = self._open(self._graph(name))
        job = Job(id=secrets.token_hex(8), kind=kind, graph=name, of=of, started_by=by, started_at=time.time())
        with self._lock:
            ended = [one.id for one in self._jobs.values() if one.state != "running"]
            if len(self._jobs) - len(ended) >= MOST_RUNNING:
                raise Busy(f"{MOST_RUNNING} forks or searches are running already. Try again when one has ended.")
            if len(self._jobs) >= _MOST_KEPT:
                del self._jobs[ended[0]]
            self._jobs[job.id] = job
        _log.info("%s started a %s of %r in the graph %s", by, kind, of, name)
        threading.Thread(target=self._do, args=(job, rewind, work), name="rewind", daemon=True).start()
        return job

    def _do(self, job: Job, rewind: Rewind, work: Callable[[Rewind], Fork | Search]) -> None:
        try:
            with rewind:
                found = work(rewind)
            job = replace(job, fork=found) if isinstance(found, Fork) else replace(job, search=found)
            job = replace(job, state="done")
        except Exception as error:
            if not isinstance(error, RewindError):
                _log.exception("A %s failed", job.kind)
            job = replace(job, state="failed", error=str(error))
        with self._lock:
            self._jobs[job.id] = job

    def jobs(self) -> list[Job]:
        with self._lock:
            return [replace(job, fork=None, search=None) for job in reversed(self._jobs.values())]

    def job(self, id: str) -> Job:
        with self._lock:
            if id not in self._jobs:
                raise unknown("job", id, "Since the server started there are", reversed(self._jobs))
            return self._jobs[id]
