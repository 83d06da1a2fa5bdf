"""Timelines, forks, searches and the reliability table, for the graphs in the configuration and no others."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Annotated, Any, Final

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Query, Request
from pydantic import BaseModel, ConfigDict, Field, field_validator

from reknit.config.graphs import usd_cap
from reknit.protocol.roles import token_variable
from reknit.rewind import Rewind
from reknit.rewind.api import MOST_CANDIDATES, MOST_TRIALS
from reknit.rewind.errors import Busy, NotFound, RewindError, TimeLimit
from reknit.rewind.jobs import Job, Jobs
from reknit.rewind.records import Change, Fork, Reliability, Search, Thread, Timeline, TimelineStep
from reknit.rewind.service import RewindService
from reknit.server.auth import VIEWER, Operator
from reknit.server.runtime.process import ThisProcess
from reknit.server.services import Running

_REFUSALS: Final[dict[int | str, dict[str, Any]]] = {
    404: {"description": "What it names is not known; the reply lists what is"},
    409: {"description": "Refused, with the reason, such as a graph that has changed since the run"},
    429: {"description": "Too many forks and searches are running"},
    504: {"description": "The graph outlasted its time limit"},
}
_STATUSES: Final[dict[type, int]] = {NotFound: 404, Busy: 429, TimeLimit: 504}
router = APIRouter(prefix="/api/v1/rewind", tags=["Rewind"], responses=_REFUSALS, dependencies=[VIEWER])

Id = Annotated[str, Query(min_length=1, max_length=1000, description="A thread's, a run's or a trace's.")]
Limit = Annotated[int, Query(ge=1, le=1000)]


@dataclass(frozen=True, slots=True, kw_only=True)
class GraphSummary:
    """A configured graph, with its limits."""

    name: str
    has_gate: bool
    has_judge: bool
    allow: tuple[str, ...]
    max_usd: float | None
    max_tokens: int | None
    time_limit: float  # seconds


class _JobRequest(BaseModel):
    """It names no code and no cap: the graph, the gate and the limits come from the configuration alone."""

    model_config = ConfigDict(extra="forbid")

    id: str = Field(min_length=1, max_length=1000)  # a thread's, a run's or a trace's
    allow: tuple[str, ...] = ()  # writing tools that really run
    answers: tuple[Any, ...] = ()  # for the approvals that it asks, in order

    @field_validator("change", "candidates", mode="before", check_fields=False)
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        known = [field.name for field in fields(Change)]
        for change in given if isinstance(given, list) else [given]:
            if isinstance(change, dict) and (others := change.keys() - known):
                raise ValueError(f"a change has no {min(others)!r}; it takes {', '.join(known)}")
        return given


class ForkRequest(_JobRequest):
    """A fork to make: where, and with what change."""

    before: str  # `node` or `node#visit`
    change: Change = Change()
    only_node: bool = False


class SearchRequest(_JobRequest):
    """A search for a fix among some changes."""

    candidates: tuple[Change, ...] = Field(min_length=1, max_length=MOST_CANDIDATES)
    trials: int = Field(default=5, ge=2, le=MOST_TRIALS)
    nodes: tuple[str, ...] = ()


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except RewindError as error:
        raise HTTPException(_STATUSES.get(type(error), 409), str(error)) from None


async def _rewind_service(request: Request, services: Running, process: ThisProcess) -> RewindService:
    state = request.app.state
    if not hasattr(state, "rewind"):
        jobs = Jobs(services.database, lambda: services.supervisor.clock())
        state.rewind = RewindService(lambda: services.supervisor.config.graphs, services.evidence, jobs)
    service: RewindService = state.rewind
    if service.graphs():
        # A fork reports to the socket that this request came in on, never to an address that a header names.
        url = await process.plain_url(request.scope["server"])
        service.variables = {"REKNIT_URL": url, token_variable("agent"): services.tokens["agent"]}  # tokens rotate
    return service


Rewinding = Annotated[RewindService, Depends(_rewind_service)]


@router.get("/graphs")
def list_graphs(service: Rewinding) -> list[GraphSummary]:
    """The graphs in the configuration."""
    return [
        GraphSummary(
            name=name,
            has_gate=bool(graph.gate or graph.gate_command),
            has_judge=bool(graph.judge),
            allow=graph.allow,
            max_usd=usd_cap(graph.max_usd, graph.max_tokens),
            max_tokens=graph.max_tokens,
            time_limit=graph.time_limit,
        )
        for name, graph in service.graphs().items()
    ]


@router.get("/graphs/{graph}/threads")
def list_threads(service: Rewinding, graph: str, limit: Limit = 100) -> list[Thread]:
    """A graph's threads, the newest first, without forks."""
    with _refusals(), service.reader(graph) as rewind:
        return rewind.threads(limit=limit)


@router.get("/graphs/{graph}/timeline")
def get_timeline(service: Rewinding, graph: str, id: Id) -> Timeline:
    """A thread's steps."""
    with _refusals(), service.reader(graph) as rewind:
        return rewind.timeline(id)


@router.get("/graphs/{graph}/step")
def get_step(
    service: Rewinding, graph: str, id: Id, step: Annotated[str, Query(description="`node#visit`")]
) -> TimelineStep:
    """One step, unabridged."""
    with _refusals(), service.reader(graph) as rewind:
        return rewind.step(id, step)


@router.get("/graphs/{graph}/reliability")
def get_reliability(service: Rewinding, graph: str, limit: Limit = 100) -> Reliability:
    """The reliability table of the latest threads. It runs no gate, since a viewer may ask."""
    with _refusals(), service.reader(graph) as rewind:
        return rewind.reliability(limit=limit)


@router.post("/graphs/{graph}/forks", status_code=202)
def start_fork(service: Rewinding, caller: Operator, graph: str, body: ForkRequest) -> Job:
    """Start a fork. Follow it at `/jobs/{id}`, where bad input shows as the state `failed`."""

    def fork(rewind: Rewind) -> Fork:
        terms: dict[str, Any] = {"only_node": body.only_node, "allow": body.allow, "answers": body.answers}
        return rewind.fork(body.id, body.before, body.change, **terms)

    asked = {"before": body.before, "change": body.change, "only_node": body.only_node, "answers": body.answers}
    try:
        msgspec.json.encode(asked)
    except (ValueError, OverflowError, RecursionError):
        raise HTTPException(422, "The fork holds text or nesting that cannot be stored.") from None
    with _refusals():
        return service.start(graph, "fork", body.id, caller.name, fork, **asked)


@router.post("/graphs/{graph}/searches", status_code=202)
def start_search(service: Rewinding, caller: Operator, graph: str, body: SearchRequest) -> Job:
    """Start a search. Follow it at `/jobs/{id}`."""

    def search(rewind: Rewind) -> Search:
        terms: dict[str, Any] = {"nodes": body.nodes, "allow": body.allow, "answers": body.answers}
        return rewind.search(body.id, body.candidates, trials=body.trials, **terms)

    with _refusals():
        return service.start(graph, "search", body.id, caller.name, search)


@router.get("/jobs")
def list_jobs(service: Rewinding) -> list[Job]:
    """The latest forks and searches, without their results."""
    return service.jobs.latest()


@router.get("/jobs/{id}")
def get_job(service: Rewinding, id: str) -> Job:
    """A fork or a search, with its result once it has one."""
    with _refusals():
        return service.jobs.get(id)
