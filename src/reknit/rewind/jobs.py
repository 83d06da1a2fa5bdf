"""The forks and searches that were started through the API. They are in the store, so any replica can show them."""

from collections import deque
from dataclasses import dataclass, replace
from typing import Any, Final, Literal

import msgspec
from sqlalchemy import delete, select

from reknit.common.time import Clock, Time
from reknit.rewind.errors import not_found
from reknit.rewind.records import Change, Fork, Search
from reknit.store.bulk import insert_rows, merging
from reknit.store.database import Database
from reknit.store.tables.replicas import jobs

MOST_KEPT: Final = 100
HEARTBEAT_SECONDS: Final = 3.0
_SILENCE_SECONDS: Final = 15.0  # after which a job that another replica ran has stopped
_NEWEST: Final = jobs.c.started_at.desc()


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """A fork or a search that was started through the API, with its result once it has one."""

    id: str
    kind: Literal["fork", "search"]
    graph: str
    of: str  # the id that was given
    started_by: str
    started_at: Time
    ends_by: Time  # its time limit makes sure of that
    state: Literal["running", "done", "failed"] = "running"  # failed: it gave no result; a gate's verdict is in that
    error: str | None = None
    stopped: bool = False  # it failed because its supervisor stopped
    heard_at: Time | None = None  # when its supervisor last said that it was running
    # What a fork was asked to do
    before: str | None = None
    change: Change | None = None
    only_node: bool = False
    answers: tuple[Any, ...] = ()
    # What came of it, for lists
    passed: bool | None = None  # a fork's verdict
    outcome: str | None = None  # a search's
    fork: Fork | None = None
    search: Search | None = None


class Jobs:
    """The latest jobs, in the store."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self.clock = clock
        self._own: deque[str] = deque(maxlen=MOST_KEPT)  # the ids of the jobs that this process began

    def save(self, job: Job) -> None:
        """Store a job, and delete the oldest past `MOST_KEPT`."""
        if job.id not in self._own:
            self._own.append(job.id)
        outline = msgspec.json.encode(replace(job, fork=None, search=None)).decode()
        record = msgspec.json.encode(job).decode()
        with self._database.write() as connection:
            insert_rows(connection, jobs, [(job.id, job.started_at, outline, record)], merging(jobs))
            connection.execute(delete(jobs).where(jobs.c.id.in_(select(jobs.c.id).order_by(_NEWEST).offset(MOST_KEPT))))

    def latest(self) -> list[Job]:
        """The jobs, newest first, without their results."""
        with self._database.read() as connection:
            return [self._read(outline) for outline in connection.scalars(select(jobs.c.outline).order_by(_NEWEST))]

    def get(self, id: str) -> Job:
        """A job with its result. Raises NotFound."""
        if id.isalnum():  # as every id is, and as no text is that a database refuses
            with self._database.read() as connection:
                if record := connection.scalar(select(jobs.c.record).where(jobs.c.id == id)):
                    return self._read(record)
        raise not_found("job", id, "The latest are", (job.id for job in self.latest()))

    def _read(self, record: str) -> Job:
        job = msgspec.json.decode(record, type=Job)
        if job.state == "running" and self._has_stopped(job):
            return replace(job, state="failed", stopped=True, error="Its supervisor stopped before it had a result.")
        return job

    def _has_stopped(self, job: Job) -> bool:
        now = self.clock()
        if job.id in self._own:
            return now > job.ends_by
        # A SQLite file has one supervisor at a time.
        return not self._database.shared or now > (job.heard_at + _SILENCE_SECONDS if job.heard_at else job.ends_by)
