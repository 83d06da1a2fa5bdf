"""Beside a supervisor whose evidence is SigNoz: sends its heartbeat, logs and metrics there, and checks on SigNoz."""

import logging
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Final

from google.protobuf.message import Message
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTracePartialSuccess,
    ExportTraceServiceResponse,
)
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource

from reknit.common.background import Backoff, Worker
from reknit.common.figures import number
from reknit.evidence.otlp import decoding
from reknit.evidence.protocol import EvidenceError, Visible
from reknit.evidence.signoz.health import Access, Sampling, check_access
from reknit.evidence.signoz.source import SigNozEvidence
from reknit.evidence.signoz.unguarded import MAX_UNGUARDED
from reknit.guard.telemetry import logs, sdk
from reknit.measures import own_telemetry
from reknit.protocol import names
from reknit.protocol.records import Scope, Span
from reknit.replies import SigNozStatus
from reknit.server.ingest.intake import Intake, Signal
from reknit.server.runtime.gauges import behind, gauges
from reknit.supervisor import Supervisor
from reknit.supervisor.outbox.writer import SUPERVISOR

BEAT: Final = 5.0  # seconds
_CHECK_EVERY: Final = 60.0
_STUCK: Final = 60.0  # a loop that has not read for this long sends no heartbeat
_LOGS_KEPT: Final = 1000  # while the collector is away
# The three signals' replies are alike on the wire.
_NOT_KEPT: Final = ExportTraceServiceResponse(
    partial_success=ExportTracePartialSuccess(error_message="This supervisor keeps no telemetry; send it to SigNoz.")
)

_log = logging.getLogger("reknit.signoz")


class DiscardingIntake(Intake):
    """Guards also send their telemetry to the supervisor. It is in SigNoz, so this copy is acknowledged and dropped."""

    async def store(self, signal: Signal, body: bytes, encoding: decoding.Encoding, compression: str) -> Message:
        """Acknowledge a request, with a note that it was not kept."""
        return _NOT_KEPT


class SigNozReporter(logging.Handler):
    """Sends the supervisor's heartbeat, logs and metrics to SigNoz, and checks on it."""

    def __init__(self, evidence: SigNozEvidence, supervisor: Supervisor) -> None:
        super().__init__(logging.INFO)
        self._evidence = evidence
        self._supervisor = supervisor
        self._sampling = Sampling(evidence)
        self._scopes = set[Scope]()
        self._access: Access | None = None
        self._visible: list[Visible] = []
        self._checked_at = float("-inf")
        self._export_error: str | None = None
        self._logs: deque[logs.LogEntry] = deque(maxlen=_LOGS_KEPT)
        self._resource = Resource({names.SERVICE: SUPERVISOR, own_telemetry.SUPERVISOR_NAME: evidence.settings.name})
        self._metrics = self._gauges()
        # Apart, so that a slow query never delays a heartbeat.
        self._heartbeats = self._repeating("heartbeat", self.send_heartbeat)
        self._checks = self._repeating("signoz-check", self.check)

    def start(self) -> None:
        """Start collecting the log, sending and checking."""
        logging.getLogger("reknit").addHandler(self)
        _log.info("The supervisor is reading SigNoz at %s", self._evidence.client.url)
        self._heartbeats.start()
        self._checks.start()

    def stop(self) -> None:
        """Stop, waiting briefly for a heartbeat that is under way."""
        self._heartbeats.stop()
        self._checks.stop()
        logging.getLogger("reknit").removeHandler(self)
        self._heartbeats.join(1.0)

    def emit(self, record: logging.LogRecord) -> None:
        """Keep a log record for the next heartbeat."""
        with suppress(Exception):  # a record that cannot be formatted is for the terminal's handler to report
            self._logs.append(logs.of_application(record))

    def send_heartbeat(self) -> None:
        """Send a heartbeat with the logs and metrics, if this replica leads and its loop is reading."""
        evidence = self._evidence
        now = self._evidence.clock()
        if not self._supervisor.leading or any(feed.read_at < now - _STUCK for feed in evidence.feeds):
            return
        heartbeat = Span(
            service=SUPERVISOR,
            trace_id=secrets.token_hex(16),
            span_id=secrets.token_hex(8),
            name=own_telemetry.HEARTBEAT,
            start=now,
            duration=0.0,
            attributes={names.KIND: names.HEAL, own_telemetry.SUPERVISOR_NAME: evidence.settings.name},
        )
        waiting = [self._logs.popleft() for _ in range(len(self._logs))]
        try:
            evidence.record([heartbeat])
            if waiting:
                evidence.collector.send("logs", [sdk.readable_log(entry, self._resource) for entry in waiting])
                waiting = []
            evidence.collector.send("metrics", self._metrics.get_metrics_data())
            self._export_error = None
        except EvidenceError as error:
            self._export_error = f"{error} Check signoz.otlp."
            self._logs.extendleft(reversed(waiting))

    def check(self) -> None:
        """Check SigNoz's key and version, and whether it shows every run."""
        evidence = self._evidence
        fleet = self._supervisor.fleet
        now = self._evidence.clock()
        self._scopes.update(Scope(agent.service, agent.environment) for agent in self._supervisor.agents())
        self._sampling.note({scope: fleet.presence(scope).runs_started for scope in self._scopes}, now)
        if now >= self._checked_at + _CHECK_EVERY or not self._access or self._access.problems:
            self._checked_at = now
            self._access = check_access(evidence.client, evidence.public_url)
            with suppress(EvidenceError):  # the loop reports it
                self._visible = self._sampling.check(now)

    def report(self) -> tuple[SigNozStatus, list[str], list[str]]:
        """As last checked, with the problems and the warnings."""
        access = self._access or check_access(self._evidence.client, self._evidence.public_url)
        status = SigNozStatus(
            url=access.url,
            version=access.version,
            account=access.account,
            roles=access.roles,
            behind=round(behind(self._evidence), 1),
            runs=self._visible,
        )
        skewed = [
            f"SigNoz shows {one.found} of the last {one.started} runs of {Scope(one.service, one.environment)}, so "
            f"its shares may be skewed. Keep traces with the attribute {names.KIND} out of any sampler, and check "
            "that every one of its agents sets OTEL_EXPORTER_OTLP_ENDPOINT."
            for one in self._visible
            if one.skewed
        ]
        crowded = [
            f"Over {MAX_UNGUARDED} services with no guard report to SigNoz. Only the busiest are watched, and "
            f"{number(feed.unread_services)} are not. Keep ids out of their names."
            for feed in self._evidence.feeds
            if feed.unread_services
        ]
        return status, [*access.problems, *filter(None, [self._export_error]), *skewed], [*access.warnings, *crowded]

    def _gauges(self) -> InMemoryMetricReader:
        def visible(_: CallbackOptions) -> Iterator[Observation]:
            for one in self._visible:
                yield Observation(
                    100 * one.found / one.started, {names.PATIENT: str(Scope(one.service, one.environment))}
                )

        def observing(read: Callable[[], float]) -> Callable[[Any], list[Observation]]:
            return lambda _: [Observation(read())]

        reader = InMemoryMetricReader()
        meter = MeterProvider([reader], self._resource, shutdown_on_exit=False).get_meter("reknit")
        for gauge in gauges(self._supervisor, self._evidence):
            meter.create_observable_gauge(gauge.name, [observing(gauge.read)])
        meter.create_observable_gauge(own_telemetry.RUNS_VISIBLE, [visible])
        return reader

    def _repeating(self, name: str, step: Callable[[], None]) -> Worker:
        backoff = Backoff(BEAT, BEAT)  # a longer pause would look like a supervisor that has gone
        return Worker(name, step, BEAT, backoff=backoff, last_step=False, on_failure=self._log_failure)

    def _log_failure(self, error: Exception) -> None:
        if not self._heartbeats.stopping:
            _log.error("Reporting to SigNoz failed, and will be tried again", exc_info=error)
