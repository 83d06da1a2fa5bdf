"""Rollouts: changes on trial, and what each has shown."""

from typing import Annotated, Any

from fastapi import Form, HTTPException, Request, Response

from reknit.presentation import rollout_status
from reknit.presentation.formats import sentence
from reknit.server.api import rollouts
from reknit.server.auth import Caller
from reknit.server.console import forms
from reknit.server.console.access import Actor, Reader
from reknit.server.console.rendering import go_to, page
from reknit.server.console.rollout_chart import draw_sides
from reknit.server.console.routing import page_router
from reknit.server.services import Running, Services
from reknit.store.rollouts import ChangeKind
from reknit.supervisor.rollouts.controls import RolloutControls

router = page_router()

Field = Annotated[str, Form(max_length=2000)]


@router.get("/rollouts")
def list_rollouts(request: Request, services: Running, _: Reader) -> Response:
    """The page of rollouts, with the form that starts one."""
    names = sorted({one.service for one in services.evidence.signals()})
    return page(request, "rollouts.html", rollouts=rollouts.list_rollouts(services), names=names, text=rollout_status)


@router.get("/rollouts/{id}")
def show_rollout(request: Request, services: Running, _: Reader, id: str, outcome: str = "") -> Response:
    """The page of one rollout, with a chart of the chosen outcome: by default the one that did harm, or the first."""
    rollout = rollouts.get_rollout(services, id)
    drawn = min(rollout.outcomes, key=lambda one: (one.name != outcome, one.finding != "worse"))
    chart = draw_sides(rollout, drawn)
    tabs = [(one.name, sentence(one.name)) for one in rollout.outcomes]
    return page(request, "rollout.html", rollout=rollout, drawn=drawn, chart=chart, tabs=tabs, text=rollout_status)


@router.post("/rollouts")
def start(
    caller: Actor,
    services: Running,
    kind: Annotated[ChangeKind, Form()],
    service: Field = "",
    environment: Field = "",
    name: Field = "",
    value: Field = "",
    points: Field = "5",
    goal: Field = "",
    judged: Field = "",
) -> Response:
    """Start a rollout."""
    fields: dict[str, Any] = {
        "service": service.strip(),
        "environment": environment.strip() or None,
        "change": {"kind": kind, "name": name.strip(), "value": value.strip()},
        "margin": _share(points, 50, "The margin is a number of points"),
        "goal": goal.strip() or None,
        "judge": _share(judged, 100, "The judge's share is a percent of runs") if judged.strip() else None,
    }
    body = forms.checked(rollouts.StartRolloutRequest, fields)
    return go_to("rollouts", rollouts.start_rollout(_controls(services, caller), body).id)


@router.post("/rollouts/{id}/stop")
def stop(caller: Actor, services: Running, id: str) -> Response:
    """End a rollout."""
    return go_to("rollouts", rollouts.stop_rollout(_controls(services, caller), id).id)


@router.post("/rollouts/{id}/extend")
def extend(caller: Actor, services: Running, id: str) -> Response:
    """Keep a proved change from lapsing."""
    body = rollouts.ExtendRolloutRequest()
    return go_to("rollouts", rollouts.extend_rollout(_controls(services, caller), id, body).id)


def _share(typed: str, most: int, meaning: str) -> float:
    """The share that a field gives in hundredths."""
    number = forms.value(typed.strip().removesuffix("%").strip())
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0.1 <= number <= most:
        raise HTTPException(422, f"{meaning}, from 0.1 to {most}.")
    return number / 100


def _controls(services: Services, caller: Caller) -> RolloutControls:
    return RolloutControls(services.supervisor, caller.name)
