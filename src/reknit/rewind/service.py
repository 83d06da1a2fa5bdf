"""Rewinding for a server: a warm subprocess for reading each graph, and a fresh one for each fork or search."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, Final, Literal

from reknit.config.graphs import Graph
from reknit.guard.telemetry.spans import text
from reknit.rewind.api import Rewind
from reknit.rewind.errors import Busy, RewindError, not_found
from reknit.rewind.history.telemetry import Telemetry
from reknit.rewind.jobs import HEARTBEAT_SECONDS, Job, Jobs
from reknit.rewind.records import Fork, Search
from reknit.store.database import UNAVAILABLE, explain

MOST_RUNNING: Final = 2
_MARGIN: Final = 60.0  # seconds, for telemetry and for saving a result
_WARM_SECONDS: Final = 120.0  # from its start, so that new code is never long in being seen
_AWAY_SECONDS: Final = 600.0  # after which the console counts as newly opened
_log = logging.getLogger("reknit.rewind")


@dataclass(slots=True)
class _Reader:
    lock: threading.Lock = field(default_factory=threading.Lock)
    rewind: Rewind | None = None

    def close(self) -> None:
        with self.lock:
            if self.rewind is not None:
                self.rewind.close()
            self.rewind = None


class RewindService:
    """Rewinding for the configuration's graphs.

    Its subprocesses end by themselves when the server does.
    """

    def __init__(self, graphs: Callable[[], Mapping[str, Graph]], telemetry: Telemetry, jobs: Jobs) -> None:
        self.graphs = graphs
        self.jobs = jobs
        self._telemetry = telemetry
        self.variables: Mapping[str, str] = {}  # for each subprocess that starts from now on
        self._readers: dict[str, _Reader] = {}
        self._slots = threading.Semaphore(MOST_RUNNING)
        self._last_seen = -inf

    def _graph(self, name: str) -> Graph:
        graphs = self.graphs()
        if name not in graphs:
            raise not_found("graph", name, "The configuration has", graphs)
        return graphs[name]

    def _open(self, graph: Graph) -> Rewind:
        return Rewind.isolated(graph, telemetry=self._telemetry, variables=self.variables)

    @contextmanager
    def reader(self, name: str) -> Iterator[Rewind]:
        """Hold a graph's warm subprocess, starting one if need be."""
        graph = self._graph(name)
        reader = self._readers.setdefault(name, _Reader())
        with reader.lock:
            if reader.rewind is None:
                reader.rewind = self._open(graph)
                timer = threading.Timer(_WARM_SECONDS, reader.close)
                timer.daemon = True
                timer.start()
            yield reader.rewind

    def expect_visit(self) -> None:
        """Someone is at the console. If they have just come, warm the graph that the Rewind page opens with."""
        before = self._last_seen
        self._last_seen = time.monotonic()
        if self._last_seen - before > _AWAY_SECONDS and (name := next(iter(self.graphs()), None)):
            threading.Thread(target=self._warm, args=[name], name="rewind", daemon=True).start()

    def _warm(self, name: str) -> None:
        with suppress(RewindError), self.reader(name) as rewind:  # the page will say what is wrong
            rewind.threads(limit=1)

    def start(
        self,
        name: str,
        kind: Literal["fork", "search"],
        of: str,
        by: str,
        work: Callable[[Rewind], Fork | Search],
        **asked: Any,
    ) -> Job:
        """Start a fork or a search in the background, with `asked` in its record. Raises Busy if too many run."""
        graph = self._graph(name)
        now = self.jobs.clock()
        rewind = self._open(graph)
        ends_by = now + 2 * graph.time_limit + _MARGIN  # to find the run, and to replay it
        job = Job(
            id=secrets.token_hex(8), kind=kind, graph=name, of=text(of), started_by=by, started_at=now, ends_by=ends_by
        )
        job = replace(job, heard_at=now, **asked)
        if not self._slots.acquire(blocking=False):
            raise Busy(f"{MOST_RUNNING} forks or searches are running already. Try again when one has ended.")
        try:
            self.jobs.save(job)
            threading.Thread(target=self._run_job, args=(job, rewind, work), name="rewind", daemon=True).start()
        except BaseException:
            self._slots.release()
            raise
        _log.info("%s started a %s of %r in the graph %s", by, kind, of, name)
        return job

    @contextmanager
    def _heartbeat(self, job: Job) -> Iterator[None]:
        """Keep saying that a job runs, so that other replicas can tell when it has stopped."""
        over = threading.Event()

        def beat() -> None:
            while not over.wait(HEARTBEAT_SECONDS):
                with suppress(*UNAVAILABLE):
                    self.jobs.save(replace(job, heard_at=self.jobs.clock()))

        thread = threading.Thread(target=beat, name="rewind", daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()  # so that no beat overwrites the result

    def _run_job(self, job: Job, rewind: Rewind, work: Callable[[Rewind], Fork | Search]) -> None:
        try:
            with self._heartbeat(job), rewind:
                found = work(rewind)
            if isinstance(found, Fork):
                job = replace(job, state="done", fork=found, passed=found.verdict.passed)
            else:
                job = replace(job, state="done", search=found, outcome=found.outcome)
        except Exception as error:
            if not isinstance(error, RewindError):
                _log.exception("A %s failed", job.kind)
            job = replace(job, state="failed", error=text(error))
        finally:
            self._slots.release()
        try:
            self.jobs.save(job)
        except UNAVAILABLE as error:
            _log.error("The result of the %s %s is lost. %s", job.kind, job.id, explain(error))
