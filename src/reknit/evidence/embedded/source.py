"""The evidence source that lives in Reknit's own database."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Final

from sqlalchemy import Connection, select
from sqlalchemy.exc import SQLAlchemyError

from reknit.common.time import Clock
from reknit.evidence.attributes import STAND_IN, label
from reknit.evidence.dialects import translate
from reknit.evidence.embedded import writer
from reknit.evidence.embedded.feed import Backpressure, StoreFeed, stored_since
from reknit.evidence.embedded.rows import read_log, read_span, read_totals
from reknit.evidence.embedded.sampled import SPANS_A_SECOND, StoreSampling
from reknit.evidence.embedded.series import read_series
from reknit.evidence.embedded.spend import read_spend
from reknit.evidence.otlp.decoding import ResourceMetrics
from reknit.evidence.protocol import Batch, Dimension, EvidenceError, Feed, Point, RunDetail, Signals, Spend
from reknit.measures.definitions import Measure
from reknit.measures.predicates import Test
from reknit.protocol.records import Log, RunSummary, Scope, Span
from reknit.store.database import Database, explain
from reknit.store.tables import telemetry as tables

_LAG: Final = 1.0  # the guard exports four times a second


class EmbeddedEvidence:
    """The `Evidence` in Reknit's own database. When `add` returns, what it was given is on disk."""

    def __init__(self, database: Database, clock: Clock = time.time) -> None:
        self._database = database
        self._clock = clock
        self.backpressure = Backpressure()
        self.budget = SPANS_A_SECOND  # that a feed gives; beyond it, busy services are sampled

    def add(
        self, spans: Sequence[Span] = (), logs: Sequence[Log] = (), metrics: Sequence[ResourceMetrics] = ()
    ) -> None:
        """Store telemetry in one transaction, and so with one wait for the disk."""
        prepared = writer.prepare([translate(span) for span in spans])
        with self._writing() as connection:
            now = self._clock()
            writer.write_spans(connection, prepared, now)
            writer.write_logs(connection, logs, now)
            writer.write_metrics(connection, metrics, now)

    def record(self, spans: Sequence[Span]) -> None:
        """Store the supervisor's own spans."""
        with self._writing() as connection:
            writer.write_own_spans(connection, spans, self._clock())

    @property
    def lag(self) -> float:
        """The seconds that a span may take from its end to a feed."""
        return _LAG

    def follow(self, since: float, measures: Sequence[Measure]) -> Feed:
        """A feed of all that arrives from `since` on, with logs only if a measure reads them."""
        with_logs = any(measure.signal == "logs" for measure in measures)
        sampling = StoreSampling(measures, self.budget)
        return StoreFeed(self._reading, self._clock, since, self.backpressure, sampling, with_logs=with_logs)

    def history(self, since: float, measures: Sequence[Measure]) -> Iterator[Batch]:
        """All that has arrived from `since` up to now, with logs only if a measure reads them."""
        return stored_since(self._reading, since, with_logs=any(measure.signal == "logs" for measure in measures))

    def series(
        self, measure: Measure, scope: Scope, target: str, *, start: float, end: float, step: float, where: Test | None
    ) -> list[Point]:
        """The measure over time, by each event's start."""
        with self._reading() as connection:
            return read_series(connection, measure, scope, target, start=start, end=end, step=step, where=where)

    def runs(self, *, limit: int, service: str | None = None) -> list[RunSummary]:
        """The latest runs, newest first."""
        columns = tables.runs.c
        query = select(columns.record).where(columns.started_at.is_not(None))
        if service is not None:
            query = query.where(columns.service == label(service))
        with self._reading() as connection:
            records = connection.scalars(query.order_by(columns.started_at.desc()).limit(limit)).all()
        return [read_totals(record).summary() for record in records]

    def run(self, run_id: str) -> RunDetail | None:
        """A run by its id or its trace's. Of a trace that holds several runs, the earliest."""
        runs = tables.runs.c
        spans = tables.spans.c
        logs = tables.logs.c
        started = select(runs.record).where(runs.started_at.is_not(None))
        with self._reading() as connection:
            record = connection.scalar(started.where(runs.id == label(run_id))) or connection.scalar(
                started.where(runs.trace_id == label(run_id)).order_by(runs.started_at + 0).limit(1)
            )
            if record is None:
                return None
            run = read_totals(record).summary()
            rows = connection.execute(select(spans.record, spans.received).where(spans.run_id == run.id)).all()
            log_records = connection.scalars(select(logs.record).where(logs.trace_id == run.trace_id)).all()
            shared = connection.scalar(started.where(runs.trace_id == run.trace_id, runs.id != run.id).limit(1))
        stored = (read_span(*row) for row in rows)
        own = [span for span in stored if STAND_IN not in span.attributes]
        ids = {span.span_id for span in own}
        own_logs = [log for log in map(read_log, log_records) if not shared or log.span_id in ids]
        return RunDetail(
            run=run,
            spans=tuple(sorted(own, key=lambda span: (span.start, -span.duration))),
            logs=tuple(sorted(own_logs, key=lambda log: log.time)),
        )

    def trace_url(self, trace_id: str) -> str | None:
        """None: the store has no pages of its own."""
        return None

    def own_spans(self, trace_id: str) -> list[Span]:
        """What the supervisor recorded in an incident's trace, by start time."""
        spans = tables.spans.c
        with self._reading() as connection:
            rows = connection.execute(select(spans.record, spans.received).where(spans.run_id == label(trace_id))).all()
        return sorted((read_span(*row) for row in rows), key=lambda span: span.start)

    def spend(self, by: Dimension, *, since: float = 0.0, service: str | None = None, limit: int = 100) -> list[Spend]:
        """Spend by a dimension, costliest first, over the runs that began in the minute of `since` or later."""
        with self._reading() as connection:
            return read_spend(connection, by, since, service and label(service), limit)

    def signals(self) -> list[Signals]:
        """When each signal last arrived from each service."""
        found: dict[tuple[str, str], dict[str, float]] = {}
        with self._reading() as connection:
            for service, environment, signal, received in connection.execute(select(tables.signals)):
                found.setdefault((service, environment), {})[signal] = received
        return [Signals(service=scope[0], environment=scope[1], **found[scope]) for scope in sorted(found)]

    @contextmanager
    def _reading(self) -> Iterator[Connection]:
        with _as_evidence_error(), self._database.read() as connection:
            yield connection

    @contextmanager
    def _writing(self) -> Iterator[Connection]:
        with _as_evidence_error(), self._database.write() as connection:
            yield connection


@contextmanager
def _as_evidence_error() -> Iterator[None]:
    try:
        yield
    except SQLAlchemyError as error:
        raise EvidenceError(explain(error)) from error
