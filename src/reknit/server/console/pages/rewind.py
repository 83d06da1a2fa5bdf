"""Rewind: a thread's steps, a fork of it, and the two side by side."""

from typing import Annotated

from fastapi import Form, HTTPException, Request, Response

from reknit.rewind.records import Timeline
from reknit.server.api import rewind
from reknit.server.console import fork_form
from reknit.server.console.access import Actor, Reader
from reknit.server.console.rendering import go_to, page
from reknit.server.console.routing import page_router

router = page_router()


@router.get("/rewind")
def show_graph(request: Request, _: Reader, service: rewind.Rewinding, graph: str = "") -> Response:
    """The page of a graph's reliability and jobs."""
    graphs = [one.name for one in rewind.list_graphs(service)]
    graph = graph or next(iter(graphs), "")
    reliability = None
    problem = None
    try:
        reliability = rewind.get_reliability(service, graph) if graph else None
    except HTTPException as error:  # one broken graph must not bar the way to the others
        problem = error.detail
    jobs = [job for job in rewind.list_jobs(service) if job.graph == graph]
    return page(request, "rewind.html", graphs=graphs, graph=graph, reliability=reliability, problem=problem, jobs=jobs)


@router.get("/rewind/timeline")
def show_timeline(
    request: Request, _: Reader, service: rewind.Rewinding, id: rewind.Id, graph: str = "", like: str = ""
) -> Response:
    """The page of a thread's steps. Its form begins as that of the fork which it is to be `like`."""
    summary, timeline = _find(service, graph, id.strip())
    failed = [step for step in timeline.steps if step.status == "error"]
    suggested = next(iter(failed or timeline.steps[-1:]), None)
    fields = fork_form.fields_of(rewind.get_job(service, like)) if like else {}
    return page(request, "timeline.html", graph=summary, timeline=timeline, suggested=suggested, fields=fields)


def _find(service: rewind.Rewinding, graph: str, id: str) -> tuple[rewind.GraphSummary, Timeline]:
    """A run's page does not know which graph the run was of."""
    refusal = HTTPException(404, "No such graph is configured. List it under `graphs` in reknit.yaml.")
    for summary in rewind.list_graphs(service):
        if graph in ("", summary.name):
            try:
                return summary, rewind.get_timeline(service, summary.name, id)
            except HTTPException as error:
                refusal = error
    raise refusal


@router.post("/rewind/forks")
def start_fork(
    caller: Actor,
    service: rewind.Rewinding,
    form: Annotated[fork_form.ForkForm, Form()],
) -> Response:
    """Start the fork that the form describes."""
    return go_to("rewind", "jobs", rewind.start_fork(service, caller, form.graph, form.request()).id)


@router.get("/rewind/jobs/{id}")
def show_job(request: Request, _: Reader, service: rewind.Rewinding, id: str) -> Response:
    """The page of a fork or a search."""
    return page(request, "fork.html", job=rewind.get_job(service, id))
