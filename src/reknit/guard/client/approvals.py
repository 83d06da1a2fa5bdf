"""The guard's questions for people and for the supervisor."""

from typing import Any, Final, NamedTuple

import msgspec

from reknit.common.background import Unreachable
from reknit.guard.client.connection import Connection
from reknit.protocol.approvals import Question, State, ViolationContext
from reknit.protocol.records import Scope

_SHORT_TIMEOUT_SECONDS: Final = 0.5  # seconds, for what a run can do without
_TIMEOUT_SECONDS: Final = 10.0


class ApprovalReply(NamedTuple):
    """How a question stands, with the person's note and the result that they found."""

    state: State
    note: str | None
    result: str | None


class _Reply(msgspec.Struct):
    state: State
    note: str | None = None
    result: str | None = None


class ApprovalsClient:
    """The supervisor's routes for approvals and plans. Each method raises Unreachable."""

    def __init__(self, connection: Connection, scope: Scope) -> None:
        self._connection = connection
        self.scope = scope

    def ask(self, question: Question, wait: float = 0.0) -> ApprovalReply:
        """Put a question, or put it again, and wait up to `wait` seconds for its answer."""
        reply = self._post(f"approvals?wait={wait:.2f}", question, _Reply, wait + _TIMEOUT_SECONDS)
        return ApprovalReply(reply.state, reply.note, reply.result)

    def use(self, id: str, claim: str) -> None:
        """Mark an approval as used."""
        self._post(f"approvals/{id}/use", {"claim": claim}, _Reply, _TIMEOUT_SECONDS)

    def withdraw(self, id: str, note: str) -> None:
        """Take back a question, saying why."""
        self._post(f"approvals/{id}/withdraw", {"note": note}, _Reply, 2 * _SHORT_TIMEOUT_SECONDS)

    def background(self, run_id: str, trace_id: str, spans_services: bool) -> ViolationContext:
        """What the supervisor knows that bears on a violation."""
        body = {"run_id": run_id, "trace_id": trace_id, "spans_services": spans_services}
        found: ViolationContext = self._post("plans/background", body, ViolationContext, _SHORT_TIMEOUT_SECONDS)
        return found

    def insight(self, run_id: str, trace_id: str, explanation: str) -> str | None:
        """What the supervisor's investigator makes of a violation."""
        body = {"run_id": run_id, "trace_id": trace_id, "explanation": explanation}
        found: str | None = self._post("plans/insight", body, str | None, _TIMEOUT_SECONDS)
        return found

    def _post(self, path: str, body: object, kind: Any, timeout: float) -> Any:
        reply = self._connection.post(f"/api/v1/{path}", msgspec.json.encode(body), "application/json", timeout=timeout)
        try:
            return msgspec.json.decode(reply or b"", type=kind)
        except msgspec.DecodeError:
            raise Unreachable("the supervisor refused the request") from None
