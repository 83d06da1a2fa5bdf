"""The supervisor's API as methods, which give the same records that its routes declare."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, TypeVar
from urllib.parse import quote

import msgspec

from reknit.client.codec import from_json
from reknit.client.connection import ApiConnection, ApiError
from reknit.evidence.protocol import RunDetail
from reknit.explain.facts import DEFAULT_TOKENS, Explanation
from reknit.protocol.approvals import Approval, State
from reknit.protocol.records import Log, RunSummary, Span
from reknit.replies import (
    Answer,
    CureOverview,
    HistoryPage,
    IncidentReport,
    Reloaded,
    SignInLink,
    SupervisorStatus,
    ToolDescription,
    ToolResult,
)
from reknit.store.changes import Change
from reknit.store.incidents import Incident
from reknit.store.rollouts import DEFAULT_MARGIN, Rollout, RolloutChange

__all__ = ["Api", "ApiError"]

T = TypeVar("T")

_ANSWER_TIMEOUT_SECONDS: Final = 900.0  # the supervisor keeps to its own deadline
_HISTORY_TIMEOUT_SECONDS: Final = 300.0  # for each page


class Api(ApiConnection):
    """A client of one supervisor. Each method raises `ApiError`, whose message says what to do.

    Example:
        with closing(Api("http://127.0.0.1:7318")) as api:
            for incident in api.incidents(limit=10):
                print(incident.id, incident.state)
    """

    def status(self) -> SupervisorStatus:
        """Whether the supervisor has what it needs, and which agents are connected."""
        return self._record(SupervisorStatus, self.get(_route("status")))

    def reload(self) -> Reloaded:
        """Have every replica read its configuration and certificate again."""
        return self._record(Reloaded, self.post(_route("reload")))

    def sign_in_link(self, *, as_viewer: bool = False) -> SignInLink:
        """A link that signs one browser in to the console."""
        return self._record(SignInLink, self.post(_route("console", "links") + f"?as_viewer={as_viewer}"))

    def incidents(self, *, limit: int = 100) -> list[Incident]:
        """The latest incidents, the newest first."""
        return self._record(list[Incident], self.get(_route("incidents"), limit=limit))

    def incident(self, id: str) -> Incident:
        """One incident."""
        return self._record(Incident, self.get(_route("incidents", id)))

    def incident_report(self, id: str) -> IncidentReport:
        """An incident as a Markdown document."""
        return self._record(IncidentReport, self.get(_route("incidents", id, "report")))

    def changes(self, *, limit: int = 100, service: str | None = None) -> list[Change]:
        """The latest changes to services, the newest first."""
        return self._record(list[Change], self.get(_route("changes"), limit=limit, service=service))

    def runs(self, *, limit: int = 100, service: str | None = None) -> list[RunSummary]:
        """The latest runs, the newest first."""
        return self._record(list[RunSummary], self.get(_route("runs"), limit=limit, service=service))

    def run(self, id: str) -> RunDetail:
        """A run with its spans and logs, by its id or its trace's."""
        return self._record(RunDetail, self.get(_route("runs", id)))

    def history(self, seconds: float, modes: Sequence[Mapping[str, object]] = ()) -> Iterator[Span | Log]:
        """The telemetry of the last so many seconds, in no set order.

        `modes` are failure modes of your own, as in reknit.yaml, whose records are wanted too.
        """
        wanted = {"seconds": seconds, "modes": modes}
        for line in self.query_lines(_route("history"), wanted, timeout=_HISTORY_TIMEOUT_SECONDS):
            try:
                page = msgspec.json.decode(line, type=HistoryPage)
            except msgspec.DecodeError as error:
                raise self._unreadable(error) from None
            if page.error:
                raise ApiError(page.error)
            if page.end:
                return
            yield from page.spans
            yield from page.logs
        raise ApiError(f"The telemetry from {self.url} was cut short. Try again.")

    def cures(self) -> CureOverview:
        """The cures in force, with proposals, silences and the latest actions."""
        return self._record(CureOverview, self.get(_route("cures")))

    def apply_cure(
        self, cure: object, *, service: str, failure: str, environment: str | None = None, target: str | None = None
    ) -> Incident:
        """Apply a cure by hand. `cure` is as in reknit.yaml: a name, or a name with its options."""
        body = {"cure": cure, "service": service, "environment": environment, "failure": failure, "target": target}
        return self._record(Incident, self.post(_route("cures"), body))

    def approve_proposal(self, id: str) -> Incident:
        """Apply the cure that a dry run proposed for an incident."""
        return self._record(Incident, self.post(_route("incidents", id, "approve")))

    def extend_cure(self, id: str, by: str) -> Incident:
        """Lengthen a lease, named by its id or its incident's, by a duration such as `30m`."""
        return self._record(Incident, self.post(_route("cures", id, "extend"), {"by": by}))

    def revert_cure(self, id: str) -> Incident:
        """End a cure, named by its lease's id or its incident's, and take the incident over."""
        return self._record(Incident, self.post(_route("cures", id, "revert")))

    def silence(
        self, failure: str, lasting: str | None, *, service: str | None = None, environment: str | None = None
    ) -> None:
        """Open no incident for a failure mode, for a duration such as `2h`. None ends the silence."""
        body = {"failure": failure, "service": service, "environment": environment, "lasting": lasting}
        self.post(_route("silences"), body)

    def pause(self) -> None:
        """Apply no new cure until `resume`."""
        self.post(_route("pause"))

    def resume(self) -> None:
        """End a pause."""
        self.post(_route("resume"))

    def send_test_page(self) -> list[str | None]:
        """Page every channel, and give each one's error or None."""
        return self._record(list[str | None], self.post(_route("test-page")))

    def rollouts(self, *, limit: int = 100) -> list[Rollout]:
        """The rollouts under way, and then the latest that have ended."""
        return self._record(list[Rollout], self.get(_route("rollouts"), limit=limit))

    def rollout(self, id: str) -> Rollout:
        """One rollout."""
        return self._record(Rollout, self.get(_route("rollouts", id)))

    def start_rollout(
        self,
        change: RolloutChange,
        *,
        service: str,
        environment: str | None = None,
        margin: float = DEFAULT_MARGIN,
        goal: str | None = None,
        judge: float | None = None,
        lasting: str | None = None,
        dry_run: bool = False,
    ) -> Rollout:
        """Start a rollout, or give the same one if it is under way. A dry run only estimates its time."""
        where = {"service": service, "environment": environment}
        terms = {"margin": margin, "goal": goal, "judge": judge, "lasting": lasting, "dry_run": dry_run}
        return self._record(Rollout, self.post(_route("rollouts"), {"change": change, **where, **terms}))

    def stop_rollout(self, id: str) -> Rollout:
        """End a rollout."""
        return self._record(Rollout, self.post(_route("rollouts", id, "stop")))

    def extend_rollout(self, id: str, lasting: str | None = None) -> Rollout:
        """Give a rollout this long from now, such as `7d`: for its verdict, or before it lapses."""
        return self._record(Rollout, self.post(_route("rollouts", id, "extend"), {"lasting": lasting}))

    def approvals(self, *, state: State | None = None, limit: int = 100) -> list[Approval]:
        """The latest requests for approval, the newest first."""
        return self._record(list[Approval], self.get(_route("approvals"), state=state, limit=limit))

    def approval(self, id: str) -> Approval:
        """One request for approval."""
        return self._record(Approval, self.get(_route("approvals", id)))

    def approve(self, id: str, *, note: str | None = None) -> Approval:
        """Allow the call that a run asked about."""
        return self._record(Approval, self.post(_route("approvals", id, "approve"), {"note": note}))

    def reject(self, id: str, *, note: str | None = None, result: object = msgspec.UNSET) -> Approval:
        """Refuse the call. For a write that did happen, `result` is what it returned, which may be None."""
        body: dict[str, object] = {"note": note}
        if result is not msgspec.UNSET:
            body["result"] = result
        return self._record(Approval, self.post(_route("approvals", id, "reject"), body))

    def explain(self, id: str, *, tokens: int = DEFAULT_TOKENS) -> Explanation:
        """The explanation of an incident, a run or a trace, within a budget of tokens."""
        return self._record(Explanation, self.get(_route("explain", id), tokens=tokens))

    def ask(self, question: str, history: list[tuple[str, str]] | None = None) -> Answer:
        """The chat's answer. `history` holds earlier questions with their answers, the oldest first."""
        turns = [{"question": asked, "answer": answer} for asked, answer in history or ()]
        body = {"question": question, "history": turns}
        return self._record(Answer, self.query(_route("ask"), body, timeout=_ANSWER_TIMEOUT_SECONDS))

    def tools(self) -> list[ToolDescription]:
        """The read-only tools of the chat and of MCP."""
        return self._record(list[ToolDescription], self.get(_route("tools")))

    def call_tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Call one of those tools."""
        return self._record(ToolResult, self.query(_route("tools", name), arguments))

    def _record(self, shape: type[T], document: Any) -> T:
        try:
            return from_json(document, shape)
        except ValueError as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> ApiError:
        advice = "Is it a Reknit supervisor, of this version?"
        return ApiError(f"The reply from {self.url} cannot be read: {error}. {advice}")


def _route(*parts: str) -> str:
    """A route's path. Each part stays one segment, even an id such as `..` or `a/b`."""
    segments = [quote(part.strip(), safe="", errors="replace").replace(".", "%2E") for part in parts]
    return "/api/v1/" + "/".join(segments)
