"""The demo's switches."""

from typing import Annotated

from fastapi import Form, Request, Response

from reknit.server.api import faults, reports
from reknit.server.console.access import Actor, Reader
from reknit.server.console.rendering import go_to, page
from reknit.server.console.routing import page_router
from reknit.server.services import Running

router = page_router()


@router.get("/faults")
def show_faults(request: Request, services: Running, _: Reader) -> Response:
    """The page of the demo's faults."""
    latest = {incident.failure: incident for incident in reversed(reports.list_incidents(services))}
    return page(request, "faults.html", faults=faults.list_faults(), latest=latest)


@router.post("/faults/{name}")
def switch_fault(_: Actor, name: str, on: Annotated[bool, Form()]) -> Response:
    """Turn a fault on or off."""
    faults.switch_fault(name, faults.SwitchRequest(on=on))
    return go_to("faults")
