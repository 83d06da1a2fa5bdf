"""Deleting old telemetry, a little at a time so that no writer waits long."""

from collections.abc import Collection
from typing import Final

from sqlalchemy import delete, select

from reknit.store import telemetry_tables as tables
from reknit.store.database import Database

_RUNS_A_TURN: Final = 200
_ROWS_A_TURN: Final = 2000


def prune(database: Database, before: float, keep: Collection[str] = ()) -> bool:
    """Delete some of what was last added to before this time, and say whether more remains.

    A run goes whole, or stays whole. `keep` holds the ids of runs that stay, with their logs, whatever their age.
    The hourly spend and the supervisor's own spans, which are small, always stay.
    """
    runs, spans, logs, metrics = tables.runs.c, tables.spans.c, tables.logs.c, tables.metrics.c
    kept = frozenset(keep)
    with database.write() as connection:
        oldest = select(runs.id, runs.trace_id).where(runs.received < before).order_by(runs.received)
        found = connection.execute(oldest.limit(len(kept) + _RUNS_A_TURN)).all()
        doomed = [run.id for run in found if run.id not in kept]
        if doomed:
            connection.execute(delete(tables.spans).where(spans.run_id.in_(doomed[:_RUNS_A_TURN])))
            connection.execute(delete(tables.runs).where(runs.id.in_(doomed[:_RUNS_A_TURN])))
            return True

        # Only runs that stay are left, and a log goes once its trace has none.
        in_a_run = select(runs.id).where(runs.trace_id == logs.trace_id).exists()
        old_logs = select(logs.seq).where(logs.received < before, ~in_a_run).limit(_ROWS_A_TURN)
        old_metrics = select(metrics.seq).where(metrics.received < before).limit(_ROWS_A_TURN)
        deleted = connection.execute(delete(tables.logs).where(logs.seq.in_(old_logs))).rowcount
        deleted += connection.execute(delete(tables.metrics).where(metrics.seq.in_(old_metrics))).rowcount
        if deleted:
            return True

        shapes, signals = tables.shapes.c, tables.signals.c
        in_use = select(spans.seq).where(spans.shape == shapes.id).exists()
        connection.execute(delete(tables.shapes).where(shapes.received < before, ~in_use))
        connection.execute(delete(tables.signals).where(signals.received < before))
        return False
