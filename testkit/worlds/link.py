"""What passes between one guard and the supervisor, moved by the world in place of the guard's threads."""

from collections import deque
from dataclasses import replace

from opentelemetry.sdk.resources import Resource

from reknit.cures import cures_applied_by
from reknit.evidence.otlp.decoding import decode_traces
from reknit.guard.client.poller import LeasePoller
from reknit.guard.state import GuardState
from reknit.guard.telemetry import otlp_json
from reknit.guard.telemetry.spans import LiveSpan
from reknit.protocol import names
from reknit.protocol.leases import Pull, PullReply
from reknit.protocol.records import Event, Link, Span
from reknit.supervisor import Supervisor

SERVICE = "support"
_EXPORT_SECONDS = 0.1  # the least; with the wait for the next turn, a span takes about as long as a real one


class GuardLink:
    """Exports a guard's spans, and makes its pulls when the supervisor would have answered the one before."""

    def __init__(self, guard: GuardState, version: int, *, full: bool) -> None:
        self.guard = guard
        self._version = str(version)
        self._full = full
        self._finished: deque[LiveSpan] = deque()
        guard.emit = self._finished.append
        self._last_pull = Pull(
            agent=f"process-{version}",
            service=SERVICE,
            environment=names.DEFAULT_ENVIRONMENT,
            version=self._version,
            cures=cures_applied_by("guard"),
        )
        self._poller = LeasePoller(guard, self._last_pull, self._send)
        self._supervisor: Supervisor | None = None
        self._revision = ""
        self._held_until = 0.0
        self._is_leaving = False

    @property
    def is_idle(self) -> bool:
        """Whether it has no run under way, and no span to send."""
        return not (self.guard.open_runs or self._finished)

    def export(self, now: float) -> list[Span]:
        """The spans that reach the supervisor now. With `full`, they go through OTLP."""
        spans = []
        while self._finished and self._finished[0].ended <= (now - _EXPORT_SECONDS) * 1e9:
            spans.append(self._finished.popleft())
        if not (self._full and spans):
            return [self._as_record(span, now) for span in spans]
        resource = Resource({names.SERVICE: SERVICE, names.VERSION: self._version})
        decoded = decode_traces(otlp_json.encode("traces", resource, spans), "json")
        return [replace(span, received=now) for span in decoded.records]

    def pull(self, supervisor: Supervisor, *, leaving: bool = False) -> None:
        """Pull, unless the supervisor would still be holding the last pull."""
        is_held = supervisor is self._supervisor and supervisor.clock() < self._held_until and not leaving
        if is_held and supervisor.reply_to(self._last_pull).revision == self._revision:
            return
        self._supervisor = supervisor
        self._is_leaving = leaving
        revision = self._revision
        self._poller._pull()
        if self._revision != revision:  # a guard asks again at once, and so says which leases it now holds
            self._poller._pull()

    def _send(self, pull: Pull) -> PullReply:
        supervisor = self._supervisor
        assert supervisor is not None
        now = supervisor.clock()
        self._last_pull = replace(pull, sent_at=now, leaving=self._is_leaving)
        supervisor.report(self._last_pull)
        reply = supervisor.reply_to(self._last_pull)
        self._revision = reply.revision
        self._held_until = now + supervisor.hold_seconds(self._last_pull)
        return reply

    def _as_record(self, span: LiveSpan, now: float) -> Span:
        return Span(
            service=SERVICE,
            version=self._version,
            trace_id=f"{span.trace_id:032x}",
            span_id=span.id,
            parent_id=f"{span.parent_id:016x}" if span.parent_id else None,
            name=span.name,
            start=span.started / 10**9,
            duration=(span.ended - span.started) / 10**9,
            error=span.error is not None,
            message=span.error or "",
            attributes=span.attributes,
            events=tuple(Event(name, time / 10**9, details) for name, time, details in span.events),
            links=tuple(Link(f"{link.trace_id:032x}", f"{link.span_id:016x}") for link in span.links),
            received=now,
        )
