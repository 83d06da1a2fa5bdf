"""Spend by service, model, run name and session, kept by the hour so that no question about it reads a run."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Final, Literal

from sqlalchemy import Connection, Select, func, select

from reknit.evidence.totals import CallTotals, RunTotals
from reknit.store.database import insert_rows, merging
from reknit.store.tables.telemetry import spend

Dimension = Literal["service", "model", "run_name", "session"]

HOUR: Final = 3600
_ADD: Final = merging(spend, add=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class Spend:
    name: str
    runs: int
    model_calls: int
    unpriced_calls: int
    input_tokens: int
    output_tokens: int
    priced_usd: float  # a lower bound, unless unpriced_calls is 0


class SpendChanges:
    """The difference that a batch makes. A run's name, service or start may change until its own span has come."""

    def __init__(self) -> None:
        self._rows: dict[tuple[Dimension, str, str, str, int], list[int]] = {}

    def add(self, tallies: Iterable[RunTotals], times: int) -> None:
        for run in tallies:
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
        rows = [(*key, *row[:3], *map(float, row[3:])) for key, row in self._rows.items() if any(row)]
        insert_rows(connection, spend, rows, _ADD)

    def _add(self, key: tuple[Dimension, str, str, str, int], usage: CallTotals, times: int) -> None:
        row = self._rows.get(key) or self._rows.setdefault(key, [0] * 6)
        row[0] += times
        row[1] += times * usage.calls
        row[2] += times * usage.unpriced
        row[3] += times * usage.input_tokens
        row[4] += times * usage.output_tokens
        row[5] += times * usage.nano_usd


def read_spend(connection: Connection, by: Dimension, since: float, service: str | None, limit: int) -> list[Spend]:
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
