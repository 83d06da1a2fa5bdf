"""What /metrics shows. No label's value comes from telemetry or from a request, so the series are few and fixed."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from sqlalchemy import func, select
from sqlalchemy.exc import SQLAlchemyError

from reknit.server.api.status import VERSION
from reknit.server.ingest.intake import Signal
from reknit.server.runtime.gauges import gauges
from reknit.server.runtime.process import ServerProcess
from reknit.server.services import Services
from reknit.store import space
from reknit.store.tables.approvals import approvals
from reknit.store.tables.state import outbox


def exposition(services: Services, process: ServerProcess, database_up: bool) -> bytes:
    """Every metric, in Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_Collector(services, process, database_up))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


@dataclass(frozen=True, slots=True, eq=False)
class _Collector:
    services: Services
    process: ServerProcess
    database_up: bool

    def collect(self) -> Iterator[Metric]:
        supervisor = self.services.supervisor
        intake = self.services.intake
        yield InfoMetricFamily("reknit_build", "The version that is running.", {"version": VERSION})
        yield _gauge("database_up", "1 if the database answers.", self.database_up)
        yield _gauge("leader", "1 on the replica that runs the loop.", supervisor.leading)
        yield _gauge("detecting", "0 while nothing can be detected or verified.", not supervisor.evidence_error)
        yield _gauge("config_reload_ok", "0 if the last reload was refused.", not self.process.reloader.refusal)
        yield _gauge("intake_waiting_bytes", "Telemetry that has arrived and is not yet stored.", intake.waiting)
        yield CounterMetricFamily("reknit_intake_refusals", "Exports refused, in whole or part.", intake.refusals)

        stored = CounterMetricFamily("reknit_intake_records", "Records acknowledged as stored.", labels=["signal"])
        for signal in get_args(Signal):
            stored.add_metric([signal], intake.stored[signal])
        yield stored

        responses = CounterMetricFamily("reknit_http_responses", "Responses over HTTP.", labels=["route", "status"])
        for (route, status), count in sorted(self.process.responses.copy().items()):
            responses.add_metric([route, str(status)], count)
        yield responses

        if self.database_up:
            with suppress(SQLAlchemyError):  # absent, rather than zero
                yield from self._stored()

    def _stored(self) -> Iterator[Metric]:
        supervisor = self.services.supervisor
        database = self.services.database
        for name, meaning, read in gauges(supervisor, self.services.evidence):
            yield GaugeMetricFamily(name.replace(".", "_"), meaning, read())
        pending = (approvals.c.state == "pending") & (approvals.c.expires_at > supervisor.clock())
        with database.read() as connection:
            asked = connection.execute(select(func.count()).where(pending)).scalar_one()
            unsent = connection.execute(select(func.count()).select_from(outbox)).scalar_one()
        yield _gauge("approvals_pending", "Questions that wait for a person.", asked)
        yield _gauge("messages_undelivered", "Pages, webhooks and spans that are yet to be delivered.", unsent)
        yield _gauge("store_bytes", "The size of the database on disk.", space.on_disk(database))
        yield _gauge("store_used_bytes", "The same, less the room that deletions have freed.", space.in_use(database))
        limit = space.allowed(database, supervisor.config.max_store_size)
        yield _gauge("store_limit_bytes", "The size that the database is kept under.", limit)


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"reknit_{name}", meaning, float(value))
