"""Follows the store's tables in the order of arrival."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import Any, Final, NamedTuple

import msgspec
from sqlalchemy import Connection, LargeBinary, Table, Text, bindparam, cast, func, select

from reknit.common.time import Clock
from reknit.evidence.embedded.rows import with_arrival
from reknit.evidence.embedded.sampled import StoreSampling
from reknit.evidence.protocol import Batch
from reknit.evidence.samples import Stream
from reknit.evidence.totals import SETTLE, under_its_run
from reknit.protocol.records import Log, Span
from reknit.store.tables.telemetry import logs, spans

PAGE: Final = 4096  # rows a read
_PAGE_SIZE: Final = 4 * 2**20  # where spans carry whole prompts, a page ends sooner
_FAR_BEHIND: Final = 8  # pages
_MAX_WAIT_SECONDS: Final = 0.25  # seconds that a writer waits for a feed, at the most
_ABANDONED: Final = 2.0  # seconds after which a feed that nobody reads is no longer waited for

_Row = tuple[int, float, Any]  # its seq, when it was received, and its record
Reading = Callable[[], AbstractContextManager[Connection]]


class Backpressure:
    """Holds this process's writers back while a feed is behind, so that overload never outruns detection."""

    def __init__(self) -> None:
        self._caught_up = threading.Event()
        self._caught_up.set()
        self._read_at = float("-inf")

    def note(self, pages_left: float) -> None:
        """Record how far behind the feed is.

        Once far behind, it is waited for until it has caught up, since only then can it tell what is missing.
        """
        self._read_at = time.monotonic()
        if pages_left > _FAR_BEHIND:
            self._caught_up.clear()
        elif not pages_left:
            self._caught_up.set()

    def wait(self) -> None:
        """Wait briefly if a feed that is still being read is far behind."""
        if time.monotonic() < self._read_at + _ABANDONED:
            self._caught_up.wait(_MAX_WAIT_SECONDS)


class _Position(NamedTuple):
    after: int  # the last seq that was read
    reach: int = PAGE  # how many more are likely to fit a page


class _Cursor:
    """Reads one table, a page at a time.

    A page comes as one text. The driver gives up the interpreter's lock for each row, and has to wait for it again
    whenever another thread is busy, which would starve detection just when most is arriving.
    """

    def __init__(self, table: Table, row: Any, *conditions: Any) -> None:
        self._table = table
        self._decode = msgspec.json.Decoder(row).decode_lines
        seq = table.c.seq
        received = table.c.received
        record = table.c.record
        within = (seq > bindparam("after"), seq <= bindparam("until"), *conditions)
        self._conditions = conditions
        line = "[" + cast(seq, Text) + "," + cast(received, Text) + "," + record + "]"
        # SQLite knows the length of bytes, but would count the characters of a text. Bytes also take less memory.
        as_stored = Text().with_variant(LargeBinary(), "sqlite")
        self._size = select(func.sum(func.length(cast(record, as_stored)))).where(*within)
        self._page = select(cast(func.aggregate_strings(line, "\n"), as_stored)).where(*within)

    def position_before(self, connection: Connection, since: float) -> _Position | None:
        """The place before the first row received from `since` on; None if there is none yet."""
        columns = self._table.c
        query = select(columns.seq).where(columns.received >= since).order_by(columns.received, columns.seq).limit(1)
        first = connection.scalar(query)
        return None if first is None else _Position(first - 1)

    def read(
        self, connection: Connection, position: _Position, newest: int, sampling: StoreSampling | None, now: float
    ) -> tuple[list[_Row], _Position]:
        """The next page, and the place after it. With `sampling` it is counted, and only its sample is read."""
        after = position.after
        count = min(position.reach, newest - position.after)
        if count <= 0:
            return [], position
        while True:
            page = {"after": after, "until": after + count}
            size_query = self._size
            page_query = self._page
            if sampling:
                within = self._table.c.seq.between(after + 1, after + count)
                counted = sampling.count(connection, (within, *self._conditions))
                sampled = sampling.condition(counted)
                size_query = size_query.where(sampled)
                page_query = page_query.where(sampled)
            size = connection.scalar(size_query, page) or 0
            reach = max(1, min(PAGE, count * (_PAGE_SIZE * 3 // 4) // (size or 1)))
            if size <= _PAGE_SIZE or count == 1:
                break
            count = reach
        if sampling:
            sampling.note(counted, now)
        rows = self._decode(connection.execute(page_query, page).scalar_one()) if size else []
        return sorted(rows, key=itemgetter(0)), _Position(after + count, reach)


_AT_ONCE: Final = _Cursor(spans, tuple[int, float, Span], ~spans.c.settles)
_SETTLED: Final = _Cursor(spans, tuple[int, float, Span], spans.c.settles)
_EVERY_SPAN: Final = _Cursor(spans, tuple[int, float, Span])
_LOGS: Final = _Cursor(logs, tuple[int, float, Log])
_NEWEST: Final = select(
    select(func.max(spans.c.seq)).scalar_subquery(),
    select(spans.c.seq)
    .where(spans.c.received <= bindparam("settled"))
    .order_by(spans.c.received.desc(), spans.c.seq.desc())
    .limit(1)
    .scalar_subquery(),
    select(func.max(logs.c.seq)).scalar_subquery(),
)


def stored_since(reading: Reading, since: float, *, with_logs: bool) -> Iterator[Batch]:
    """All that the store now holds from `since` on. No transaction stays open while a slow reader takes a page."""
    with reading() as connection:
        last_span, _, last_log = connection.execute(_NEWEST, {"settled": since}).one()
    yield from (Batch(spans=page) for page in _pages(reading, _EVERY_SPAN, since, last_span or 0))
    if with_logs:
        yield from (Batch(logs=page) for page in _pages(reading, _LOGS, since, last_log or 0))


def _pages(reading: Reading, cursor: _Cursor, since: float, newest: int) -> Iterator[list[Any]]:
    with reading() as connection:
        position = cursor.position_before(connection, since)
    while position and position.after < newest:
        with reading() as connection:
            rows, position = cursor.read(connection, position, newest, None, since)
        yield [record for _, _, record in rows]


class StoreFeed:
    """The `Feed` of the embedded store."""

    def __init__(
        self,
        reading: Reading,
        clock: Clock,
        since: float,
        backpressure: Backpressure,
        sampling: StoreSampling,
        *,
        with_logs: bool,
    ) -> None:
        self._reading = reading
        self._clock = clock
        self._since = since
        self._backpressure = backpressure
        self._sampling = sampling
        self._cursors = (_AT_ONCE, _SETTLED, _LOGS) if with_logs else (_AT_ONCE, _SETTLED)
        self._positions: dict[_Cursor, _Position] = {}
        self._read_to: object = None  # the tables' ends, when last it had caught up

    def read(self) -> Batch:
        """The next page of what has arrived."""
        positions = dict(self._positions)
        rows = {}
        pages_left = 0.0
        now = self._clock()
        sampling = self._sampling
        sampling.choose(now)
        with self._reading() as connection:
            ends = connection.execute(_NEWEST, {"settled": now - SETTLE}).one()
            if ends == self._read_to:
                return Batch(samples=sampling.sampler.samples)
            for cursor, newest in zip(self._cursors, ends, strict=False):
                if position := positions.get(cursor) or cursor.position_before(connection, self._since):
                    counting = sampling if sampling.is_counting and cursor is not _LOGS else None
                    rows[cursor], positions[cursor] = cursor.read(connection, position, newest or 0, counting, now)
                    pages_left += max(0, (newest or 0) - positions[cursor].after) / positions[cursor].reach
            found = [with_arrival(span, received) for _, received, span in rows.get(_AT_ONCE, ())]
            found += [under_its_run(with_arrival(span, received)) for _, received, span in rows.get(_SETTLED, ())]
            found = sampling.take(connection, found, now)
        records = [log for _, _, log in rows.get(_LOGS, ())]
        batch = Batch(spans=found, logs=records, more=pages_left > 0, samples=sampling.sampler.samples)
        self._positions = positions
        self._read_to = None if batch.more else ends  # last, so that an error loses nothing
        self._backpressure.note(pages_left)
        return batch

    def attend(self, streams: Collection[Stream]) -> None:
        """Favour these streams in the next samples."""
        self._sampling.sampler.attended = streams

    def close(self) -> None:
        """Stop holding writers back."""
        self._backpressure.note(0)
