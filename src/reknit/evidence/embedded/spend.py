"""Spend by service, model, run name and session, kept by the hour so that no question about it reads a run."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final

from sqlalchemy import Connection, Select, func, select

from reknit.evidence.protocol import HOUR, Dimension, Spend
from reknit.evidence.totals import CallTotals, RunTotals
from reknit.store.bulk import insert_rows, merging
from reknit.store.tables.telemetry import spend

_ADD: Final = merging(spend, add=True)


@dataclass(slots=True)
class _Change:
    usage: CallTotals
    runs: int = 0


class SpendChanges:
    """The difference that a batch makes. A run's name, service or start may change until its own span has come."""

    def __init__(self) -> None:
        self._rows: dict[tuple[Dimension, str, str, str, int], _Change] = {}

    def add(self, run_totals: Iterable[RunTotals], times: int) -> None:
        """Add runs to the spend, or with -1 take back what they added before."""
        for run in run_totals:
            if run.started_at is None:
                continue
            where = (run.service, run.environment, int(run.started_at // HOUR))
            total = run.usage()
            self._add(("service", run.service, *where), total, times)
            if total.calls:
                self._add(("run_name", run.name, *where), total, times)
                if run.session:
                    self._add(("session", run.session, *where), total, times)
                for model, usage in run.models.items():
                    self._add(("model", model, *where), usage, times)

    def write(self, connection: Connection) -> None:
        """Apply the difference to the stored spend."""
        rows = []
        for key, change in self._rows.items():
            usage = change.usage
            counts = (change.runs, usage.calls, usage.unpriced)
            sums = (float(usage.input_tokens), float(usage.output_tokens), float(usage.nano_usd))
            if any(counts) or any(sums):
                rows.append((*key, *counts, *sums))
        insert_rows(connection, spend, rows, _ADD)

    def _add(self, key: tuple[Dimension, str, str, str, int], usage: CallTotals, times: int) -> None:
        change = self._rows.get(key) or self._rows.setdefault(key, _Change(CallTotals()))
        change.runs += times
        change.usage.merge(usage, times)


def read_spend(connection: Connection, by: Dimension, since: float, service: str | None, limit: int) -> list[Spend]:
    """The stored spend by a dimension, costliest first."""
    columns = spend.c
    chosen = [columns.dimension == by, columns.hour >= int(since // HOUR), columns.runs > 0]
    if service is not None:
        chosen.append(columns.service == service)
    # The costliest are found first, and only those are added up in full.
    top = select(columns.name).where(*chosen).group_by(columns.name)
    top = top.order_by(func.sum(columns.nano_usd).desc(), columns.name).limit(limit)
    summed = (columns.runs, columns.model_calls, columns.unpriced_calls, columns.input_tokens, columns.output_tokens)
    sums: list[Any] = [func.sum(column) for column in (*summed, columns.nano_usd)]
    query: Select[*tuple[Any, ...]]
    query = select(columns.name, *sums)
    query = query.where(*chosen, columns.name.in_(top)).group_by(columns.name)
    return [
        Spend(
            name=name,
            runs=int(runs),
            model_calls=int(calls),
            unpriced_calls=int(unpriced),
            input_tokens=int(sent),
            output_tokens=int(received),
            priced_usd=cost / 1e9,
        )
        for name, runs, calls, unpriced, sent, received, cost in connection.execute(
            query.order_by(func.sum(columns.nano_usd).desc(), columns.name)
        )
    ]
