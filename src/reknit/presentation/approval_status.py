"""An approval's status and the words for its two answers, for the command and the console."""

from dataclasses import dataclass
from typing import Final, NamedTuple

from reknit.common.time import format_duration
from reknit.presentation.incident_status import Tone
from reknit.protocol.approvals import Approval, Kind

_SILENCE_SECONDS: Final = 15.0  # a guard that waits asks again every two seconds, which is recorded every five


class AnswerWords(NamedTuple):
    """What approving and rejecting are called for one kind of question."""

    approve: str
    reject: str


ANSWER_WORDS: Final[dict[Kind, AnswerWords]] = {
    "call": AnswerWords("Approve", "Reject"),
    "unknown_write": AnswerWords("It did not happen", "It happened"),
    "no_compensation": AnswerWords("Roll back without undoing it", "Stop the run"),
    "unknown_compensation": AnswerWords("It is undone", "Stop the run"),
}


@dataclass(frozen=True, slots=True)
class ApprovalStatus:
    """A few words on an approval, and whether they are good news."""

    tone: Tone
    text: str
    caveat: str = ""  # why an answer may have no effect


def is_unheard(approval: Approval, now: float) -> bool:
    """Whether its agent stopped asking before it had the outcome."""
    if approval.used_at is not None or not approval.timeout:
        return False
    awaits_agent = approval.state in ("pending", "approved")
    until = now if awaits_agent else approval.decided_at or now
    return until - (approval.heard_at or approval.asked_at) > _SILENCE_SECONDS


def approval_status(approval: Approval, now: float) -> ApprovalStatus:
    """The approval's status. It is good only once the agent has taken the approval."""
    caveat = _absence(approval, now) if is_unheard(approval, now) else ""
    is_write = approval.kind == "unknown_write"
    match approval.state:
        case "pending":
            return ApprovalStatus("warn", "Agent not waiting" if caveat else "Pending", caveat)
        case "approved":
            text = "Did not happen" if is_write else "Approved"
            if approval.used_at is not None:
                return ApprovalStatus("good", text)
            return ApprovalStatus("warn" if caveat else "busy", f"{text}, not used{'' if caveat else ' yet'}", caveat)
        case "rejected":
            return ApprovalStatus("plain", "Happened") if is_write else ApprovalStatus("bad", "Rejected")
        case _:
            return ApprovalStatus("plain", approval.state.capitalize())


def _absence(approval: Approval, now: float) -> str:
    silence = format_duration(now - (approval.heard_at or approval.asked_at))
    if approval.resumable:
        return (
            f"The run has not asked for {silence}: it is paused, or has died. It takes the answer when it is resumed."
        )
    return f"The agent has not asked for {silence}, so it may have died. An answer does nothing unless it asks again."
