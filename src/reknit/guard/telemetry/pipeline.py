"""From a finished span to each destination, under one resource."""

# `describe` uses a thread pool, also after a fork. The pool must register its fork handler before ours, which needs it.
import concurrent.futures.thread  # noqa: F401
import logging
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Final

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource

from reknit.common.background import Worker
from reknit.guard.telemetry import application, destinations, logs, otlp_json
from reknit.guard.telemetry.collector import CollectorClient
from reknit.guard.telemetry.destinations import SIGNALS, Destination, Post, Send
from reknit.guard.telemetry.flushing import FlushRequests
from reknit.guard.telemetry.metrics import Metrics
from reknit.guard.telemetry.spans import LiveSpan, application_provider, attribute, text
from reknit.protocol import names

_METRICS_EVERY: Final = 5.0  # seconds


def describe(service: str | None, version: str | None, environment: str | None, instance: str) -> Resource:
    """The resource of a guard's telemetry.

    Arguments win over OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES, and those over the application's provider.
    """
    given = {names.SERVICE: service, names.VERSION: version, names.ENVIRONMENT: environment, names.INSTANCE: instance}
    found = dict(Resource.create({key: value for key, value in given.items() if value}).attributes)
    theirs = getattr(trace.get_tracer_provider(), "resource", Resource.get_empty()).attributes
    if str(found[names.SERVICE]).startswith("unknown_service"):
        found[names.SERVICE] = theirs.get(names.SERVICE, found[names.SERVICE])
    found = {**theirs, **found}
    found.setdefault(names.ENVIRONMENT, found.get("deployment.environment", names.DEFAULT_ENVIRONMENT))
    return Resource({text(key): attribute(value) for key, value in found.items()})


class Pipeline:
    """One guard's export: it sorts finished spans into traces, logs and metrics, and queues them for each receiver.

    Args:
        resource: Whose telemetry it is.
        post: Sends a request to the supervisor.
        log_level: The level from which the application's records are exported; None for none.
        content: Whether spans carry prompts and results, and so are large.
        owns_logs: Says whether a record that is being logged in this context is this guard's.
    """

    def __init__(
        self,
        resource: Resource,
        post: Post,
        *,
        log_level: int | None,
        content: bool,
        owns_logs: Callable[[], bool] = lambda: True,
    ) -> None:
        self._owns_logs = owns_logs
        self._flushes = FlushRequests()
        self._resource = resource
        self._log_level = log_level
        self._finished: deque[LiveSpan] = deque(maxlen=2 * destinations.BACKLOG)
        self._metrics = Metrics(resource)
        self._metrics_due = 0.0
        batch = 32 if content else 512  # receivers refuse a request of more than a few megabytes
        to_supervisor = {signal: partial(self._request, post, signal) for signal in SIGNALS}
        self._destinations = [Destination("supervisor", to_supervisor, batch)]
        collector = CollectorClient(resource)
        if collector.signals:
            self._destinations.append(Destination("collector", collector.signals, batch))
        self._served = (collector.traces_endpoint or "none",)
        self._content = content
        self.sorter = Worker("telemetry", self._sort, destinations.INTERVAL / 5)
        self.senders = [destination.worker for destination in self._destinations]

    def start(self) -> None:
        """Start its threads, and listen to the application's log if that was asked for."""
        if self._log_level is not None:
            logs.add_listener(self._export_record)
        self.log(logging.INFO, "Reknit's guard started")
        for worker in (self.sorter, *self.senders):
            worker.start()

    def stop_listening(self) -> None:
        """Take no more of the application's log."""
        logs.remove_listener(self._export_record)

    def flush(self, deadline: float) -> bool:
        """Send all that has finished. False if a receiver has not taken it in time."""
        taken = [self._flushes.wait(self.sorter, deadline)]
        taken += [destination.flush(deadline) for destination in self._destinations]
        return all(taken)

    def emit(self, span: LiveSpan) -> None:
        """Queue a finished span, and give it to the application's own exporters."""
        if span.attributes.get(names.KIND) == names.MODEL_CALL:
            span.reported_elsewhere = application.is_reported_elsewhere(span)
        self._finished.append(application.annotated(span) if self._content else span)
        processors = getattr(application_provider(), "_active_span_processor", None)
        if processors is not None and span.flags.sampled:
            application.share(span, processors, self._resource, self._served)
        span.annotations = ()
        span.application_span = None

    def log(self, level: int, message: str) -> None:
        """Queue one of the guard's own log records."""
        self._offer("logs", [logs.record(level, message, {})])

    def backlog(self) -> int:
        """How many spans wait to be sent."""
        return len(self._finished) + max(len(one.queues.get("traces", ())) for one in self._destinations)

    def _export_record(self, record: logging.LogRecord) -> None:
        if record.levelno >= (self._log_level or 0) and record.name != "reknit" and self._owns_logs():
            self._offer("logs", [logs.of_application(record)])

    def _sort(self) -> None:
        last = self.sorter.stopping
        with self._flushes.serving() as flushing:
            spans = [self._finished.popleft() for _ in range(len(self._finished))]
            for span in spans:
                _complete(span)
            self._offer("traces", spans)
            self._offer("logs", [record for span in spans if (record := logs.of_span(span))])
            for span in spans:
                self._metrics.add(span)
            if last or flushing or time.monotonic() >= self._metrics_due:
                self._metrics_due = time.monotonic() + _METRICS_EVERY
                self._offer("metrics", [self._metrics.collect()])

    def _offer(self, signal: str, records: list[Any]) -> None:
        for destination in self._destinations:
            destination.offer(signal, records)

    def _request(self, post: Post, signal: str, batch: Any) -> Send:
        bodies = deque(otlp_json.encode_in_parts(signal, self._resource, batch))

        def send() -> None:
            while bodies:
                post(f"/v1/{signal}", bodies[0], otlp_json.CONTENT_TYPE)
                bodies.popleft()  # only now, so that a retry begins with the part that failed

        return send


def _complete(span: LiveSpan) -> None:
    try:
        span.add_later_attributes()
    except Exception:  # a prompt of a shape that no provider would take
        logging.getLogger("reknit").debug("A prompt could not be fingerprinted", exc_info=True)
