"""Follows the store's tables in the order of arrival."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Final

from sqlalchemy import Connection, Row, Table, bindparam, func, select

from reknit.core.records import Span
from reknit.core.time import Clock
from reknit.evidence.protocol import Batch
from reknit.evidence.repeats import call_kind
from reknit.evidence.rows import read_log, read_span
from reknit.evidence.totals import needs_totals, stand_in_id
from reknit.store.telemetry_tables import logs, spans

# How long another instrumentor's spans are held back, so that a root which came first is read with its run's totals.
# It outlasts the five seconds for which OpenTelemetry's SDKs batch.
SETTLE: Final = 6.0
PAGE: Final = 4096  # rows a read
_PAGE_BYTES: Final = 8 * 2**20  # where spans carry whole prompts, a page ends sooner

_Row = Row[int, float, str]
Reading = Callable[[], AbstractContextManager[Connection]]


class _Cursor:
    """A place in one table."""

    def __init__(self, table: Table, *conditions: Any) -> None:
        self._table = table
        self._page = (
            select(table.c.seq, table.c.received, table.c.record)
            .where(table.c.seq > bindparam("after"), table.c.seq <= bindparam("until"), *conditions)
            .order_by(table.c.seq)
        )

    def place_before(self, connection: Connection, since: float) -> int | None:
        """The place before the first row received from `since` on; None if there is none yet."""
        columns = self._table.c
        query = select(columns.seq).where(columns.received >= since).order_by(columns.received, columns.seq).limit(1)
        first = connection.scalar(query)
        return None if first is None else int(first) - 1

    def read(self, connection: Connection, after: int, newest: int) -> tuple[list[_Row], int]:
        until = min(newest, after + PAGE)
        if until <= after:
            return [], after
        rows: list[_Row] = []
        size = 0
        with connection.execute(self._page, {"after": after, "until": until}) as result:
            for some in result.partitions(128):
                rows += some
                size += sum(len(row[2]) for row in some)
                if size > _PAGE_BYTES:
                    return rows, rows[-1][0]
        return rows, until


_AT_ONCE: Final = _Cursor(spans, ~spans.c.settles)
_SETTLED: Final = _Cursor(spans, spans.c.settles)
_LOGS: Final = _Cursor(logs)
_NEWEST: Final = select(
    select(func.max(spans.c.seq)).scalar_subquery(),
    select(spans.c.seq)
    .where(spans.c.received <= bindparam("settled"))
    .order_by(spans.c.received.desc(), spans.c.seq.desc())
    .limit(1)
    .scalar_subquery(),
    select(func.max(logs.c.seq)).scalar_subquery(),
)


class StoreFeed:
    def __init__(self, reading: Reading, clock: Clock, since: float, *, with_logs: bool) -> None:
        self._reading, self._clock, self._since = reading, clock, since
        self._cursors = (_AT_ONCE, _SETTLED, _LOGS) if with_logs else (_AT_ONCE, _SETTLED)
        self._places: dict[_Cursor, int] = {}

    def read(self) -> Batch:
        places, rows, more = dict(self._places), {}, False
        with self._reading() as connection:
            ends = connection.execute(_NEWEST, {"settled": self._clock() - SETTLE}).one()
            for cursor, newest in zip(self._cursors, ends, strict=False):
                after = places[cursor] if cursor in places else cursor.place_before(connection, self._since)
                if after is not None:
                    rows[cursor], places[cursor] = cursor.read(connection, after, newest or 0)
                    more = more or places[cursor] < (newest or 0)
        found = [read_span(record, received) for _, received, record in rows.get(_AT_ONCE, ())]
        found += [_under_its_run(read_span(record, received)) for _, received, record in rows.get(_SETTLED, ())]
        batch = Batch(spans=found, logs=[read_log(row.record) for row in rows.get(_LOGS, ())], more=more)
        self._places = places  # last, so that an error loses nothing
        return batch


def _under_its_run(span: Span) -> Span:
    """A root that is itself a call must not close the run as well as its stand-in does."""
    return replace(span, parent_id=stand_in_id(span)) if needs_totals(span) and call_kind(span) else span
