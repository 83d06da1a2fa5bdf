"""Approvals: calls that wait for a person."""

from contextlib import suppress
from typing import Annotated, Literal

from fastapi import Form, HTTPException, Request, Response

from reknit.core import plan_names
from reknit.core.approvals import Approval
from reknit.core.records import Span
from reknit.evidence.protocol import EvidenceError
from reknit.server import approvals, reports
from reknit.server.console.access import Actor, Reader
from reknit.server.console.pages import go_to, page, page_router
from reknit.server.services import Running

router = page_router()


@router.get("/approvals")
def list_approvals(request: Request, _: Reader, desk: approvals.Desk) -> Response:
    pending = approvals.list_approvals(desk, "pending")
    settled = [one for one in approvals.list_approvals(desk, None, 50 + len(pending)) if one.state != "pending"]
    return page(request, "approvals.html", pending=pending, settled=settled)


@router.get("/approvals/{id}")
def show_approval(request: Request, services: Running, _: Reader, desk: approvals.Desk, id: str) -> Response:
    approval = approvals.get_approval(desk, id)
    spans = _spans(services, approval)
    goal = next((span.attributes[plan_names.GOAL] for span in spans if plan_names.GOAL in span.attributes), None)
    checks = [span for span in spans if span.name == plan_names.EVALUATION]
    return page(request, "approval.html", approval=approval, goal=goal, checks=checks[-20:], names=plan_names)


def _spans(services: Running, approval: Approval) -> tuple[Span, ...]:
    """The run's spans so far. A person can decide without them."""
    with suppress(HTTPException, EvidenceError):
        return reports.get_run(services, approval.run_id).spans if approval.run_id else ()
    return ()


@router.post("/approvals/{id}")
def decide(
    caller: Actor,
    desk: approvals.Desk,
    id: str,
    answer: Annotated[Literal["approve", "reject"], Form()],
    note: Annotated[str, Form(max_length=2000)] = "",
) -> Response:
    act = approvals.approve if answer == "approve" else approvals.reject
    return go_to("approvals", act(desk, caller, id, approvals.Remark(note=note.strip() or None)).id)
