"""Spend by service, model, run name and session, kept by the hour and the minute so that no question reads a run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import ceil
from typing import Any, Final

from sqlalchemy import ColumnElement, Connection, Table, func, select, union_all

from reknit.evidence.protocol import HOUR, MINUTE, NO_SESSION, Dimension, Spend, judge_name
from reknit.evidence.totals import CallTotals, RunTotals
from reknit.store.bulk import insert_rows, merging
from reknit.store.tables.telemetry import spend, spend_by_minute

_ADD_TO_HOUR: Final = merging(spend, add=True)
_ADD_TO_MINUTE: Final = merging(spend_by_minute, add=True)
_SUMMED: Final = [column.name for column in spend.columns if not column.primary_key]
_NO_CALLS: Final = CallTotals()

_Key = tuple[Dimension, str, str, str, int]  # a dimension, a name, a service, an environment, and an hour or a minute


@dataclass(slots=True)
class _Change:
    usage: CallTotals = field(default_factory=CallTotals)  # judges' calls included
    runs: int = 0
    judge_calls: int = 0
    judge_nano_usd: int = 0

    def figures(self) -> tuple[float, ...]:
        """In the order of the tables' columns."""
        usage = self.usage
        return (
            *(self.runs, usage.calls, usage.unpriced),
            *(float(usage.input_tokens), float(usage.output_tokens), float(usage.nano_usd)),
            *(usage.estimated, self.judge_calls, float(self.judge_nano_usd)),
        )


class SpendChanges:
    """The difference that a batch makes. A run's name, service or start may change until its own span has come."""

    def __init__(self) -> None:
        self._minutes: dict[_Key, _Change] = {}

    def add(self, run_totals: Iterable[RunTotals], times: int) -> None:
        """Add runs to the spend, or with -1 take back what they added before."""
        for run in run_totals:
            if run.started_at is None:
                continue
            where = (run.service, run.environment, int(run.started_at // MINUTE))
            total = run.usage()
            judging = _NO_CALLS
            if run.judges:
                judging = CallTotals()
                for model, usage in run.judges.items():
                    judging.merge(usage)
                    self._add(("model", judge_name(model), *where), usage, usage, times)
                total.merge(judging)
            self._add(("service", run.service, *where), total, judging, times)
            if total.calls:
                self._add(("run_name", run.name, *where), total, judging, times)
                self._add(("session", run.session or NO_SESSION, *where), total, judging, times)
                for model, usage in run.models.items():
                    self._add(("model", model, *where), usage, _NO_CALLS, times)

    def write(self, connection: Connection) -> None:
        """Apply the difference to the stored spend."""
        minutes = {key: change.figures() for key, change in self._minutes.items()}
        hours: dict[_Key, tuple[float, ...]] = {}
        for (dimension, name, service, environment, minute), figures in minutes.items():
            key = (dimension, name, service, environment, minute * MINUTE // HOUR)
            hours[key] = tuple(map(sum, zip(figures, hours[key], strict=True))) if key in hours else figures
        insert_rows(connection, spend, list(_rows(hours)), _ADD_TO_HOUR)
        insert_rows(connection, spend_by_minute, list(_rows(minutes)), _ADD_TO_MINUTE)

    def _add(self, key: _Key, usage: CallTotals, judging: CallTotals, times: int) -> None:
        change = self._minutes.get(key) or self._minutes.setdefault(key, _Change())
        change.runs += times
        change.usage.merge(usage, times)
        if judging.calls:
            change.judge_calls += times * judging.calls
            change.judge_nano_usd += times * judging.nano_usd


def _rows(changes: dict[_Key, tuple[float, ...]]) -> Iterator[tuple[Any, ...]]:
    return ((*key, *figures) for key, figures in changes.items() if any(figures))


def exact_start(connection: Connection, since: float) -> float:
    """`since`, or the next hour if its own hour has spend that is no longer kept by the minute."""
    hour = int(since // HOUR)
    minute = spend_by_minute.c.minute
    in_the_hour = minute.between(hour * HOUR // MINUTE, (hour + 1) * HOUR // MINUTE - 1)
    minutes = select(minute).where(*_chosen(spend_by_minute, "service", None), in_the_hour)
    hours = select(spend.c.hour).where(*_chosen(spend, "service", None), spend.c.hour == hour)
    if connection.scalar(minutes.limit(1)) is not None or connection.scalar(hours.limit(1)) is None:
        return since
    return ceil(since / HOUR) * HOUR


def read_spend(connection: Connection, by: Dimension, since: float, service: str | None, limit: int) -> list[Spend]:
    """The stored spend by a dimension, costliest first, from the start of the minute of `since`.

    It is that of whole hours, less the first hour's earlier minutes. So an hour whose minutes are no longer kept counts
    whole, unless `since` is from `exact_start`.
    """
    hour = int(since // HOUR)
    minute = spend_by_minute.c.minute
    hours = [*_chosen(spend, by, service), spend.c.hour >= hour]
    too_early = [*_chosen(spend_by_minute, by, service), minute >= hour * HOUR // MINUTE, minute < int(since // MINUTE)]
    has_too_early = connection.scalar(select(minute).where(*too_early).limit(1)) is not None

    def sums(columns: list[str], among: list[str] | None) -> Any:
        def part(table: Table, sign: int, conditions: list[ColumnElement[bool]]) -> Any:
            query = select(table.c.name, *((sign * table.c[one]).label(one) for one in columns)).where(*conditions)
            return query if among is None else query.where(table.c.name.in_(among))

        whole = part(spend, 1, hours)
        rows = (union_all(whole, part(spend_by_minute, -1, too_early)) if has_too_early else whole).subquery()
        query = select(rows.c.name, *(func.sum(rows.c[one]).label(one) for one in columns)).group_by(rows.c.name)
        query = query.having(func.sum(rows.c.runs) > 0).order_by(func.sum(rows.c.nano_usd).desc(), rows.c.name)
        return connection.execute(query.limit(limit)).all()

    # Sessions are many, so the costliest are found first, and only those are added up in full.
    is_long_list = by == "session" and limit <= 1000
    costliest = [row.name for row in sums(["runs", "nano_usd"], None)] if is_long_list else None
    return [
        Spend(
            name=row.name,
            runs=int(row.runs),
            model_calls=int(row.model_calls),
            unpriced_calls=int(row.unpriced_calls),
            input_tokens=int(row.input_tokens),
            output_tokens=int(row.output_tokens),
            priced_usd=row.nano_usd / 1e9,
            estimated_calls=int(row.estimated_calls),
            judge_calls=int(row.judge_calls),
            judge_usd=row.judge_nano_usd / 1e9,
        )
        for row in sums(_SUMMED, costliest)
    ]


def _chosen(table: Table, by: Dimension, service: str | None) -> list[ColumnElement[bool]]:
    of_service = [] if service is None else [table.c.service == service]
    return [table.c.dimension == by, *of_service]
