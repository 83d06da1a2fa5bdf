"""Rewind: a thread's steps, a fork of it, and the two side by side."""

from typing import Annotated

from fastapi import Form, HTTPException, Request, Response

from reknit.rewind.records import Timeline
from reknit.server.api import rewind
from reknit.server.console import forms
from reknit.server.console.access import Actor, Reader
from reknit.server.console.rendering import go_to, page
from reknit.server.console.routing import page_router

router = page_router()

Text = Annotated[str, Form()]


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
def show_timeline(request: Request, _: Reader, service: rewind.Rewinding, id: rewind.Id, graph: str = "") -> Response:
    """The page of a thread's steps."""
    summary, timeline = _find(service, graph, id.strip())
    failed = [step for step in timeline.steps if step.status == "error"]
    suggested = next(iter(failed or timeline.steps[-1:]), None)
    return page(request, "timeline.html", graph=summary, timeline=timeline, suggested=suggested)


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
    graph: Text,
    id: Text,
    before: Text,
    model: Text = "",
    prompts: Text = "",
    knobs: Text = "",
    state: Text = "",
    only_node: Annotated[bool, Form()] = False,
) -> Response:
    """Start the fork that the form describes."""
    change = {
        "model": model.strip() or None,
        "prompts": forms.settings("Prompts", prompts),
        "knobs": {name: forms.value(text) for name, text in forms.settings("Knobs", knobs).items()},
        "state": {name: forms.value(text) for name, text in forms.settings("State", state).items()},
    }
    body = forms.checked(rewind.ForkRequest, {"id": id, "before": before, "change": change, "only_node": only_node})
    return go_to("rewind", "jobs", rewind.start_fork(service, caller, graph, body).id)


@router.get("/rewind/jobs/{id}")
def show_job(request: Request, _: Reader, service: rewind.Rewinding, id: str) -> Response:
    """The page of a fork or a search."""
    return page(request, "fork.html", job=rewind.get_job(service, id))
