"""Approvals: calls that wait for a person."""

from contextlib import suppress
from typing import Annotated, Any, Final, Literal

from fastapi import Form, HTTPException, Request, Response

from reknit.evidence.protocol import EvidenceError
from reknit.protocol import plan_names
from reknit.protocol.approvals import Approval
from reknit.protocol.records import Span
from reknit.server.api import approvals, reports
from reknit.server.console import forms
from reknit.server.console.access import Actor, Reader
from reknit.server.console.rendering import go_to, page
from reknit.server.console.routing import page_router
from reknit.server.services import Running

router = page_router()

_MOST_PENDING: Final = 500


@router.get("/approvals")
def list_approvals(request: Request, services: Running, _: Reader) -> Response:
    """The page of pending and recent requests."""
    service = approvals.approvals_of(services)
    pending = approvals.list_approvals(service, "pending", _MOST_PENDING)
    settled = [one for one in approvals.list_approvals(service, None, 50 + len(pending)) if one.state != "pending"]
    return page(request, "approvals.html", pending=pending, settled=settled)


@router.get("/approvals/{id}")
def show_approval(request: Request, services: Running, _: Reader, id: str) -> Response:
    """The page of one request."""
    approval = approvals.get_approval(approvals.approvals_of(services), id)
    return page(request, "approval.html", approval=approval, checks=_checks(services, approval)[-20:], names=plan_names)


def _checks(services: Running, approval: Approval) -> list[Span]:
    """How the run's calls have scored against its plan so far. A person can decide without them."""
    with suppress(HTTPException, EvidenceError):
        spans = reports.get_run(services, approval.run_id).spans if approval.run_id else ()
        return [span for span in spans if span.name == plan_names.EVALUATION]
    return []


@router.post("/approvals/{id}")
def decide(
    caller: Actor,
    services: Running,
    id: str,
    answer: Annotated[Literal["approve", "reject"], Form()],
    note: Annotated[str, Form(max_length=2000)] = "",
    result: Annotated[str, Form(max_length=100_000)] = "",
) -> Response:
    """Approve or reject a request."""
    service = approvals.approvals_of(services)
    remark: dict[str, Any] = {"note": note.strip() or None}
    if answer == "approve":
        if result.strip():
            raise HTTPException(
                422, "You gave a result, which says that the write happened. Clear it, or answer that it did."
            )
        return go_to("approvals", approvals.approve(service, caller, id, approvals.NoteRequest(**remark)).id)
    if result.strip():
        remark["result"] = forms.value(result.strip())
    return go_to("approvals", approvals.reject(service, caller, id, forms.checked(approvals.RejectRequest, remark)).id)
