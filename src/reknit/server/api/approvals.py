"""Agents ask, and operators answer."""

import asyncio
import re
from collections.abc import Iterator
from typing import Annotated, Any, Final

import msgspec
import pydantic_core
from fastapi import APIRouter, Depends, HTTPException, Query
from pydantic import BaseModel, ConfigDict, Field, JsonValue
from starlette.concurrency import run_in_threadpool

from reknit.evidence.attributes import label
from reknit.guard.plans.spec import LONGEST_WAIT
from reknit.protocol.approvals import Approval, Question, State
from reknit.server.api.cures import refusals
from reknit.server.api.reports import Limit
from reknit.server.auth import AGENT, VIEWER, Operator
from reknit.server.runtime.wakeup import Wakeup
from reknit.server.services import Running, Services
from reknit.store.approvals import ApprovalStore
from reknit.supervisor.approvals import Approvals

MAX_QUESTION: Final = 256 * 1024  # bytes

_ERRORS: Final[dict[int | str, dict[str, Any]]] = {
    404: {"description": "There is none with this id"},
    409: {"description": "Refused, with the reason"},
}
router = APIRouter(prefix="/api/v1/approvals", tags=["Approvals"], responses=_ERRORS)


class NoteRequest(BaseModel):
    """A note to keep with an answer."""

    model_config = ConfigDict(extra="forbid")
    note: Annotated[str | None, Field(max_length=2000)] = None  # a rejection's goes to the agent when it replans


class RejectRequest(NoteRequest):
    """A rejection's note, and the result of a write that did happen."""

    # For a write of unknown outcome that did happen: what the tool would have returned. With it, the run can go on.
    result: JsonValue = None


class ClaimRequest(BaseModel):
    """An agent's claim to make an approved call."""

    model_config = ConfigDict(extra="forbid")
    claim: Annotated[str, Field(pattern=r"^[\w-]{1,64}$")]  # new for each call, and the same when a request is retried


def approvals_of(services: Services) -> Approvals:
    """The supervisor's approvals."""
    return Approvals(services.supervisor, ApprovalStore(services.database))


def _approval_service(services: Running) -> Iterator[Approvals]:
    with refusals():
        yield approvals_of(services)


ApprovalService = Annotated[Approvals, Depends(_approval_service, scope="function")]
_waiting: dict[str, set[Wakeup]] = {}  # by approval


def _announce(approval: Approval) -> Approval:
    for wakeup in list(_waiting.get(approval.id, ())):
        wakeup.close()
    return approval


@router.get("", dependencies=[VIEWER])
def list_approvals(service: ApprovalService, state: State | None = None, limit: Limit = 100) -> list[Approval]:
    """Requests for approval, the newest first."""
    return service.latest(limit, state)


@router.get("/{id}", dependencies=[VIEWER])
def get_approval(service: ApprovalService, id: str) -> Approval:
    """One request for approval. Here and in an answer, the first four or more characters of an id will do."""
    return service.get(service.whole_id(label(id)))


@router.post("/{id}/approve")
def approve(service: ApprovalService, caller: Operator, id: str, body: NoteRequest | None = None) -> Approval:
    """Allow the call, once."""
    return _announce(service.decide(service.whole_id(label(id)), "approved", caller.name, body.note if body else None))


@router.post("/{id}/reject")
def reject(service: ApprovalService, caller: Operator, id: str, body: RejectRequest | None = None) -> Approval:
    """Refuse the call."""
    body = body or RejectRequest()
    result = msgspec.json.encode(body.result).decode() if "result" in body.model_fields_set else None
    return _announce(service.decide(service.whole_id(label(id)), "rejected", caller.name, body.note, result))


@router.post("", dependencies=[AGENT])
async def ask(
    services: Running, service: ApprovalService, question: Question, wait: Annotated[float, Query(ge=0, le=30)] = 0
) -> Approval:
    """Send the same question again until it is no longer pending; the reply is held up to `wait` seconds for that."""
    _check(question)
    wakeup = Wakeup()
    waiting = _waiting.setdefault(question.id, set())
    wakeup.attach()
    waiting.add(wakeup)
    try:
        approval = await run_in_threadpool(service.ask, question)
        if approval.state != "pending" or not wait:
            return approval
        clock = asyncio.get_running_loop().time
        deadline = clock() + wait
        # It looks again each second too, for a timeout or for an answer that another replica took.
        while approval.state == "pending" and not services.leases_changed.closed:
            left = deadline - clock()
            if left <= 0:
                break
            if not wakeup.closed:
                await wakeup.wait(min(left, 1.0))
            approval = await run_in_threadpool(service.ask, question)
        return approval
    finally:
        waiting.discard(wakeup)
        if not waiting:
            _waiting.pop(question.id, None)


@router.post("/{id}/use", dependencies=[AGENT])
def use(service: ApprovalService, id: str, body: ClaimRequest) -> Approval:
    """Claim an approved call, just before making it. Only the first claim succeeds."""
    return service.use(label(id), body.claim)


@router.post("/{id}/withdraw", dependencies=[AGENT])
def withdraw(service: ApprovalService, id: str, body: NoteRequest | None = None) -> Approval:
    """Withdraw a request, because its run no longer waits."""
    return _announce(service.withdraw(label(id), body.note if body else None))


def _check(question: Question) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", question.id):
        raise HTTPException(422, "An id has up to 64 letters, digits, hyphens and underscores.")
    if not 0 <= question.timeout <= LONGEST_WAIT:
        raise HTTPException(422, "The timeout is in seconds, up to 30 days.")
    try:
        encoded = msgspec.json.encode(question)
        pydantic_core.from_json(encoded)  # refuses nesting past 200, a little short of what a reply can hold
    except (ValueError, RecursionError, OverflowError):
        raise HTTPException(422, "The question holds text or nesting that cannot be stored.") from None
    if len(encoded) > MAX_QUESTION:
        raise HTTPException(413, f"A question may take {MAX_QUESTION // 1024} KiB: no person could review more.")
