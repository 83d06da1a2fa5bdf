"""Deleting old telemetry, a little at a time so that no writer waits long."""

from collections.abc import Container
from typing import Final, get_args

from sqlalchemy import delete, func, select, tuple_

from reknit.evidence.embedded.rows import read_totals
from reknit.evidence.protocol import HOUR, MINUTE, Dimension
from reknit.store.database import Database
from reknit.store.tables import telemetry as tables

_RUNS_PER_BATCH: Final = 500
_ROWS_PER_BATCH: Final = 2000
_SPANS_PER_BATCH: Final = 10_000
_ENDLESS: Final = 3600.0  # seconds for which a run has gone on past what is being deleted
_BATCH_SIZES: Final = {
    tables.runs: _RUNS_PER_BATCH,
    tables.spans: _SPANS_PER_BATCH,
    tables.logs: _ROWS_PER_BATCH,
    tables.metrics: _ROWS_PER_BATCH,
}


def next_stretch(database: Database, after: float, until: float) -> float | None:
    """The end of about one batch of what arrived after this time. None if nothing did by `until`."""
    ends = [until]
    anything = False
    with database.read() as connection:
        for table, rows in _BATCH_SIZES.items():
            received = table.c.received
            some = select(received).where(received > after, received <= until).order_by(received).limit(rows).subquery()
            found, last = connection.execute(select(func.count(), func.max(some.c.received))).one()
            anything = anything or found > 0
            if found == rows:
                ends.append(last)
    return min(ends) if anything else None


def prune(database: Database, after: float, until: float, keep: Container[str] = ()) -> bool:
    """Delete some of what was last added to in this stretch of time, and say whether more may remain.

    A run goes whole or stays whole, unless it is endless. `keep` holds the ids of runs and traces that stay, with
    their logs. The supervisor's own spans, which belong to no run, always stay.
    """
    runs = tables.runs.c
    spans = tables.spans.c
    logs = tables.logs.c
    metrics = tables.metrics.c

    def deletable(run_id: str, trace_id: str) -> bool:
        return run_id not in keep and trace_id not in keep

    with database.write() as connection:
        found = connection.execute(select(runs.id, runs.trace_id).where(runs.received > after, runs.received <= until))
        expired = [run_id for run_id, trace_id in found if deletable(run_id, trace_id)]
        if expired:
            connection.execute(delete(tables.spans).where(spans.run_id.in_(expired[:_RUNS_PER_BATCH])))
            connection.execute(delete(tables.runs).where(runs.id.in_(expired[:_RUNS_PER_BATCH])))
        more = len(expired) > _RUNS_PER_BATCH

        # A worker's loop may be one trace that never ends. A late score also adds to a run, but leaves its end alone.
        arrived = (spans.received > after) & (spans.received <= until)
        begun = select(runs.record).where(runs.id.in_(select(spans.run_id).where(arrived)))
        run_totals = map(read_totals, connection.scalars(begun.where(runs.received + 0 > until + _ENDLESS)).all())
        endless = [run.id for run in run_totals if run.end > until + _ENDLESS and deletable(run.id, run.trace_id)]
        if endless:
            connection.execute(delete(tables.spans).where(arrived, (spans.run_id + "").in_(endless)))

        in_a_run = select(runs.id).where(runs.trace_id == logs.trace_id, runs.id.not_in(endless)).exists()
        old_logs = select(logs.seq).where(logs.received > after, logs.received <= until, ~in_a_run)
        old_metrics = select(metrics.seq).where(metrics.received > after, metrics.received <= until)
        for table, old in ((tables.logs, old_logs), (tables.metrics, old_metrics)):
            deleted = connection.execute(delete(table).where(table.c.seq.in_(old.limit(_ROWS_PER_BATCH))))
            more = more or deleted.rowcount == _ROWS_PER_BATCH
    return more


def prune_summaries(database: Database, before: float, dimension: Dimension) -> bool:
    """Delete some unused shapes, old minutes of spend and a dimension's old hours, and say whether more may remain."""
    shapes = tables.shapes.c
    spend = tables.spend.c
    minutes = tables.spend_by_minute.c
    hour = int(before // HOUR)
    in_use = select(tables.spans.c.seq).where(tables.spans.c.shape == shapes.id).exists()
    old = {
        tables.shapes: (shapes.received < before, ~in_use),
        tables.spend: (spend.dimension == dimension, spend.hour < hour),
        tables.spend_by_minute: (minutes.dimension.in_(get_args(Dimension)), minutes.minute < hour * HOUR // MINUTE),
    }
    more = False
    with database.write() as connection:
        for table, conditions in old.items():
            some = select(*table.primary_key).where(*conditions).limit(_ROWS_PER_BATCH)
            deleted = connection.execute(delete(table).where(tuple_(*table.primary_key).in_(some)))
            more = more or deleted.rowcount == _ROWS_PER_BATCH
    return more


def forget_services(database: Database, before: float) -> None:
    """Forget each service's signals that last arrived before this time."""
    with database.write() as connection:
        connection.execute(delete(tables.signals).where(tables.signals.c.received < before))
