"""Put a run's question to a person, and keep the answer."""

from contextlib import suppress
from dataclasses import fields, replace
from typing import Final

import msgspec

from reknit.common.time import format_duration
from reknit.presentation.approval_status import ANSWER_WORDS
from reknit.protocol.approvals import MEANINGS, Approval, Question, State
from reknit.protocol.records import Scope
from reknit.store.approvals import ApprovalStore
from reknit.store.database import UNAVAILABLE
from reknit.store.incidents import Action
from reknit.supervisor.errors import Refused, UnknownTarget
from reknit.supervisor.outbox.unit_of_work import UnitOfWork
from reknit.supervisor.replica import Supervisor

_HEARD_EVERY: Final = 5.0  # seconds between records that an agent still waits
_SHORTEST_PREFIX: Final = 4


class Approvals:
    """The questions that runs put to people, and the pages that go with them."""

    def __init__(self, supervisor: Supervisor, store: ApprovalStore) -> None:
        self._supervisor = supervisor
        self._store = store

    def ask(self, question: Question) -> Approval:
        """Store a question and page for it. Asking again gives the answer so far."""
        if self._store.get(question.id) is None:
            now = self._supervisor.clock()
            (if_approved, if_rejected) = MEANINGS[question.kind]
            approval = Approval(
                **{one.name: getattr(question, one.name) for one in fields(Question)},
                state="pending" if question.timeout else "expired",
                if_approved=if_approved,
                if_rejected=if_rejected,
                asked_at=now,
                expires_at=now + question.timeout,
                heard_at=now,
            )
            with self._supervisor.outbox_transaction(self._store.transaction()) as work:
                self._store.add(approval)
                _page(work, approval)
        found = self.get(question.id)
        if _call(found) != _call(question):
            raise Refused(f"The approval {question.id} is for another call; each call needs an id of its own")
        now = self._supervisor.clock()
        if now >= (found.heard_at or 0.0) + _HEARD_EVERY:
            with suppress(*UNAVAILABLE):  # a full disk must not keep an answer from its agent
                return self._store.change(found.id, lambda approval: replace(approval, heard_at=now))
        return found

    def whole_id(self, typed: str) -> str:
        """The id that a person means by an id or its start. Raises Refused if it could be several."""
        if len(typed) < _SHORTEST_PREFIX or self._store.get(typed):
            return typed
        found = [approval.id for approval in self._store.beginning_with(typed, 5)]
        if len(found) > 1:
            raise Refused(f"Several approvals begin with {typed!r}: {', '.join(found)}. Give more of the id")
        return found[0] if found else typed

    def get(self, id: str) -> Approval:
        """An approval as it now stands. Raises UnknownTarget."""
        if (approval := self._store.get(id)) is None:
            raise UnknownTarget(f"There is no approval {id!r}. `reknit approvals` lists them")
        if approval.state == "pending" and approval.expires_at <= self._supervisor.clock():
            return self._close(id, "expired")[0]
        return approval

    def latest(self, limit: int, state: State | None = None) -> list[Approval]:
        """The newest approvals, in one state or in any."""
        self.expire()
        return self._store.latest(limit, state)

    def decide(self, id: str, state: State, by: str, note: str | None = None, result: str | None = None) -> Approval:
        """Record a person's answer. Raises Refused if it was already closed otherwise."""
        if self.get(id).kind != "unknown_write" and result is not None:
            raise Refused("Only a write of unknown outcome takes a result")
        approval, changed = self._close(id, state, by, note, result)
        if not changed and approval.state != state:
            how = f"{approval.state} by {approval.decided_by}" if approval.decided_by else approval.state
            raise Refused(f"The approval {id} is no longer open: it was {how}")
        return approval

    def withdraw(self, id: str, note: str | None = None) -> Approval:
        """Close a question whose run no longer waits for it."""
        self.get(id)
        return self._close(id, "withdrawn", note=note)[0]

    def use(self, id: str, claim: str) -> Approval:
        """Spend an approval on one call. Raises Refused unless it is approved, and unused under any other claim."""
        found = self.get(id)
        if (approval := self._store.claim(id, claim, self._supervisor.clock())) is None:
            raise Refused(f"The approval {id} is {'used up' if found.state == 'approved' else found.state}")
        return approval

    def expire(self) -> None:
        """Close the questions that nobody answered in time."""
        for approval in self._store.overdue(self._supervisor.clock()):
            self._close(approval.id, "expired")

    def _close(
        self, id: str, state: State, by: str | None = None, note: str | None = None, result: str | None = None
    ) -> tuple[Approval, bool]:
        now = self._supervisor.clock()
        changed = False

        def close(approval: Approval) -> Approval:
            nonlocal changed
            changed = approval.state == "pending"
            closed = replace(approval, state=state, decided_at=now, decided_by=by, note=note, result=result)
            return closed if changed else approval

        with self._supervisor.outbox_transaction(self._store.transaction()) as work:
            approval = self._store.change(id, close)
            if changed:
                outcome = _outcome(approval)
                text = f"The request about {approval.tool} was {outcome}" + (f" by {by}." if by else ".")
                work.outbox.add_notification(
                    "resolve", about=_about(id), key="end", title=_title(approval), text=text, severity="info"
                )
                if by is not None:
                    detail = f"{approval.tool} in {approval.service} (approval {id})"
                    if outcome != state:
                        detail = f"The request about {detail} was {outcome}."
                    verb = "approve" if state == "approved" else "reject"
                    work.record(Action(at=now, by=by, action=verb, detail=detail))
        return approval, changed


def _outcome(approval: Approval) -> str:
    """How a request ended. An answer to a question is given in its own words, since "rejected" would mislead."""
    if approval.kind == "call" or approval.state not in ("approved", "rejected"):
        return approval.state
    words = ANSWER_WORDS[approval.kind]
    return f'answered "{words.approve if approval.state == "approved" else words.reject}"'


def _page(work: UnitOfWork, approval: Approval) -> None:
    """Without the arguments, which stay behind the API's tokens."""
    waiting = (
        f"It waits {format_duration(approval.timeout)} for an answer." if approval.timeout else "The run has stopped."
    )
    text = f"{approval.explanation}\n{waiting} See: reknit approvals show {approval.id}"
    work.outbox.add_notification(
        "page", about=_about(approval.id), key="ask", title=_title(approval), text=text, severity="warning"
    )


def _about(id: str) -> str:
    return f"approval-{id}"


def _title(approval: Approval) -> str:
    return f"{Scope(approval.service, approval.environment)}: {approval.tool} needs a person"


def _call(question: Question) -> bytes:
    call = (question.kind, question.service, question.environment, question.tool, question.arguments)
    return msgspec.json.encode(call, order="sorted")
