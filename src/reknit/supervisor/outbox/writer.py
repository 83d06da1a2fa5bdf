"""Report: the pages, notices, outside calls and spans that an incident gives rise to."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from reknit.config.model import Channel
from reknit.protocol import names
from reknit.protocol.records import Link, Span
from reknit.store.incidents import AppliedCure, Incident, Message

Severity = Literal["critical", "warning", "info"]
NotificationKind = Literal["page", "notice", "resolve"]

SUPERVISOR = "reknit"  # the service name on its own spans
LOG = "log"  # the channel that is always there


def channel_id(channel: Channel) -> str:
    """A channel's id, which stays the same when the list is reordered, and reveals no secret."""
    return _digest(channel.url or channel.url_env or "")


def apply_id(applied: AppliedCure) -> str:
    """The id of the message that applies a cure outside the agent."""
    return f"{applied.id}-apply"


class OutboxWriter:
    """Writes the messages that a `UnitOfWork` stores along with the changes that they tell of."""

    def __init__(self, channels: Sequence[Channel]) -> None:
        self.channels = channels
        self.messages: list[Message] = []
        self.withdrawn: list[str] = []  # ids of messages that must no longer be sent

    def add_notification(
        self, kind: NotificationKind, *, about: str, key: str, title: str, text: str, severity: Severity, **body: Any
    ) -> None:
        """Add a page, notice or resolve for the log and for each channel that wants it.

        `about` is the same for all messages of one episode, and `key` tells them apart.
        """
        body = {"about": about, "title": title, "text": text, "severity": severity, **body}
        follows_page = bool(body.get("paged"))
        wanted = [channel for channel in self.channels if kind != "notice" or channel.notices or follows_page]
        for channel in (LOG, *map(channel_id, wanted)):
            message = Message(id=f"{about}-{key}-{channel}", kind=kind, body={**body, "channel": channel})
            self.messages.append(message)

    def add_incident_notification(
        self, incident: Incident, kind: NotificationKind, text: str, severity: Severity = "info"
    ) -> None:
        """Add a page, notice or resolve about an incident's latest stage."""
        link = f" or {incident.trace_url}" if incident.trace_url else ""
        # A page gives the diagnosis, and so does a notice to those whom no page has told.
        is_first = kind == "page" or incident.paged_at is None
        diagnosis = f" {incident.diagnosis.text}" if incident.diagnosis and is_first else ""
        self.add_notification(
            kind,
            about=incident.id,
            key=f"{_stage_id(incident, -1)}-{kind}",
            title=f"{incident.scope}: {incident.failure}" + (f" on {incident.target}" if incident.target else ""),
            text=f"{incident.summary}{diagnosis} {text}\nSee: reknit incidents {incident.id}{link}",
            severity=severity,
            paged=incident.paged_at is not None,
            incident=_outline(incident),
        )

    def add_cure_call(self, action: Literal["apply", "undo"], incident: Incident, applied: AppliedCure) -> None:
        """Add the call that applies or undoes a cure outside the agent."""
        if action == "undo":
            self.withdrawn.append(apply_id(applied))
        body = {
            "about": applied.id,
            "cure": applied.cure,
            "params": applied.params,
            "incident": _outline(incident),
        }
        message = Message(id=f"{applied.id}-{action}", kind=action, incident_id=incident.id, body=body)
        self.messages.append(message)

    def add_span(
        self, incident: Incident, name: str, now: float, more: Mapping[str, Any], links: Sequence[Link] = ()
    ) -> None:
        """Add a span for an incident's latest stage. An incident is one trace, whose root is its first stage."""
        root = _stage_id(incident, 0)
        span_id = _stage_id(incident, -1)
        span = Span(
            service=SUPERVISOR,
            environment=incident.environment,
            trace_id=incident.trace_id,
            span_id=span_id,
            parent_id=None if span_id == root else root,
            name=name,
            start=now,
            duration=0.0,
            attributes={
                names.KIND: names.HEAL,
                names.INCIDENT: incident.id,
                names.PATIENT: incident.service,
                names.FAILURE: incident.failure,
                names.TARGET: incident.target,
                **more,
            },
            links=tuple(links),
        )
        body = {"about": span_id, "span": msgspec.to_builtins(span)}
        self.messages.append(Message(id=span_id, kind="span", incident_id=incident.id, body=body))


def _outline(incident: Incident) -> dict[str, Any]:
    fields = ("id", "service", "environment", "failure", "target", "state", "summary", "cure", "verdict")
    diagnosis = incident.diagnosis.text if incident.diagnosis else None
    return {**{name: getattr(incident, name) for name in fields}, "diagnosis": diagnosis}


def _stage_id(incident: Incident, index: int) -> str:
    stage = incident.stages[index]
    return _digest(f"{incident.id} {stage.at} {stage.summary} {stage.evidence.get('lease')}")


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
