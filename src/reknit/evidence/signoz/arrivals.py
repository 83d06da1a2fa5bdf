"""Finds what has arrived in SigNoz, which records only when a span began.

A long span arrives long after its timestamp, and so does one that an exporter had to retry. Rather than read a wide
window again and again, spans are counted in cells of start time and duration. Only a cell whose count has grown is
looked into: read again if most of it is new, and otherwise first for its ids, and then for the spans that are new.
Nearly all of the time goes in waiting for SigNoz, so a large read is shared among a few connections.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from math import inf
from typing import Final, NamedTuple

from reknit.evidence.protocol import EvidenceError
from reknit.evidence.signoz import rows
from reknit.evidence.signoz.client import Client
from reknit.evidence.signoz.filters import CONTEXTS, Filter, Signal, among, both, either
from reknit.evidence.signoz.queries import COUNT, Json, query
from reknit.evidence.signoz.selection import Selection
from reknit.protocol.records import Log, Span

LATEST: Final = 600  # seconds after its end, by the agent's clock, that a record may arrive and still be found
LONGEST: Final = 86_400  # of a span
AHEAD: Final = 60  # an agent's clock may be; later records wait until their time comes
SWEEP_EVERY: Final = 10.0  # seconds between looks for long spans and late records
STRIDE: Final = 600  # seconds that one poll makes up after an outage

_GROUP_ROWS: Final = 10_000  # cells are looked into together up to this size,
_GROUP_CELLS: Final = 40  # and this number
_IDS_A_QUERY: Final = 1000
_CONNECTIONS: Final = 5
_ROWS_A_CONNECTION: Final = 1000  # at the least, since a request has a cost of its own

Record = Span | Log


class Surge(Exception):
    """More has arrived than a poll was allowed to read. Nothing of it is lost."""


@dataclass(frozen=True, slots=True)
class _Grid:
    signal: Signal
    step: int  # SigNoz allows 5 s at the least, and 1,500 steps at the most
    edges: tuple[int, ...]  # of the bands of duration, in seconds

    def band(self, number: int) -> Filter:
        if self.signal == "logs":
            return True
        low, high = self.edges[number : number + 2]
        return f"span.duration_nano >= {low * 10**9} AND span.duration_nano < {high * 10**9}"

    def between(self, start: int, end: int) -> Filter:
        unit = 10**9 if self.signal == "logs" else 1
        timestamp = f"{CONTEXTS[self.signal]}.timestamp"
        return f"{timestamp} >= {start * unit} AND {timestamp} < {end * unit}"

    def ended_since(self, oldest: float, until: float) -> tuple[int, int, Filter]:
        """The window and the filter of every cell that can hold a record which ended since `oldest`."""
        end = (int(until) // self.step + 1) * self.step
        starts = [int(oldest - high) // self.step * self.step for high in self.edges[1:]]
        bands = (both(self.band(band), self.between(start, end)) for band, start in enumerate(starts))
        return min(starts), end, either(*bands)

    def place(self, row: Json) -> "_Place":
        band = bisect_right(self.edges, row.get("duration_nano", 0) // 10**9) - 1
        return _Place(rows.nanoseconds(row["timestamp"]) // 10**9 // self.step * self.step, band)


_SHORT: Final = _Grid("traces", 5, (0, 1, 4, 16, 64))
_LONG: Final = _Grid("traces", 60, (64, 256, 1024, 4096, 16_384, LONGEST))
_LOGS: Final = _Grid("logs", 5, (0, 1))


def spans_ended_since(oldest: float, until: float, *, with_long: bool) -> tuple[int, int, Filter]:
    """The window and the filter for at least those spans that ended since `oldest`: of under 64 s, or of any length."""
    grids = (_SHORT, _LONG) if with_long else (_SHORT,)
    starts, ends, filters = zip(*(grid.ended_since(oldest, until) for grid in grids), strict=True)
    return min(starts), max(ends), either(*filters)


class _Place(NamedTuple):
    start: int
    band: int


@dataclass(slots=True)
class _Cell:
    count: int = 0  # when it was last read in full
    seen: set[int] = field(default_factory=set)


class Arrivals:
    """The records that have reached SigNoz since a time, found poll by poll."""

    def __init__(self, client: Client, selection: Selection, since: float, lag: float) -> None:
        self._client = client
        self._selection = selection
        self._lag = lag
        self._oldest = since - lag  # whatever ended earlier had arrived before `since`
        self.read_until = since
        self._swept_at = float("-inf")
        self._cells: dict[_Grid, dict[_Place, _Cell]] = {
            grid: {} for grid in (_SHORT, _LOGS, _LONG) if self._selection.wanted(grid.signal)
        }
        self._sampled: dict[_Grid, Filter] = {}  # the sample that each grid's counts are of

    def wanted(self) -> Filter:
        """The filter for its spans, in a sample or not."""
        return self._selection.wanted("traces")

    def poll(self, now: float, sampled: Filter = True, most: float = inf) -> Iterator[list[Record]]:
        """Each new record once: of spans, those that are `sampled`.

        After an error, the next poll takes up what this one did not give. Raises `Surge` at over `most` new spans.
        """
        until = min(now, self.read_until + STRIDE)
        resampled = any(known != sampled for known in self._sampled.values())
        sweep = resampled or until >= self._swept_at + SWEEP_EVERY
        oldest = max(self._oldest, self.read_until - (LATEST if sweep else 2 * self._lag))
        missing = 0
        for grid, cells in self._cells.items():
            if grid is _LONG and not sweep:
                continue
            window = oldest, max(until, oldest) + AHEAD
            counts = self._count(grid, *window, sampled)
            if grid is not _LOGS and self._sampled.setdefault(grid, sampled) != sampled:
                self._resample(grid, counts, self._count(grid, *window, self._sampled[grid]), now)
                self._sampled[grid] = sampled
            grown = {place: count for place, count in counts.items() if count > cells.get(place, _Cell()).count}
            if grid is not _LOGS and sum(grown[place] - cells.get(place, _Cell()).count for place in grown) > most:
                raise Surge
            for group in _groups(grown):
                records, short = self._read(grid, group)
                missing += short
                yield [self._received(record, now) for record in records]
        if missing:
            raise EvidenceError(f"SigNoz at {self._client.url} counted {missing} records that it then did not give.")
        self.read_until = max(self.read_until, until)
        if sweep:
            self._swept_at = until
            self._forget(self.read_until - LATEST)

    def leave_out(self, where: Filter, now: float) -> None:
        """Take some records out of the cells' counts, before the selection loses them. Or they would hide new ones."""
        oldest = max(self._oldest, self.read_until - LATEST)
        until = max(oldest, min(now, self.read_until + STRIDE)) + AHEAD
        for grid, cells in self._cells.items():
            for place, count in self._count(grid, oldest, until, both(self._sampled.get(grid, True), where)).items():
                if place in cells:
                    cells[place].count = max(0, cells[place].count - count)

    def _resample(self, grid: _Grid, new: dict[_Place, int], old: dict[_Place, int], now: float) -> None:
        """Take the counts under a new sample as read, but for cells that may hold something which still counts.

        Those have grown under the old sample, which was counted later, or are of runs that began after the change.
        """
        cells = self._cells[grid]
        for place in {*cells, *new}:
            cell = cells.setdefault(place, _Cell())
            is_read = old.get(place, 0) <= cell.count and place.start + grid.step <= now - self._lag
            cell.count = new.get(place, 0) if is_read else 0

    def _wanted(self, grid: _Grid) -> Filter:
        return both(self._selection.wanted(grid.signal), self._sampled.get(grid, True))

    def _received(self, record: Record, now: float) -> Record:
        """A span came after its end, and after the last poll. Without this, a backlog would pass for new runs."""
        if isinstance(record, Log):
            return record
        return replace(record, received=min(now, max(_end(record), self.read_until)))

    def _count(self, grid: _Grid, oldest: float, until: float, sampled: Filter) -> dict[_Place, int]:
        """In every cell that can hold a record which ended since `oldest`."""
        start, end, where = grid.ended_since(oldest, until)
        where = both(where, self._selection.wanted(grid.signal), grid is _LOGS or sampled)
        bands = range(len(grid.edges) - 1)
        by_band = [f"countIf({grid.band(band)})" for band in bands] if len(bands) > 1 else [COUNT]
        (lines,) = self._client.lines(
            start, end, query("A", where, *by_band, signal=grid.signal, stepInterval=grid.step)
        )
        return {_Place(start, line.aggregation): int(count) for line in lines for start, count in line.values.items()}

    def _read(self, grid: _Grid, counts: dict[_Place, int]) -> tuple[list[Record], int]:
        """The new records of some cells, and how many that were counted are missing."""
        cells = self._cells[grid]
        signal = grid.signal
        window = min(counts).start, max(counts).start + grid.step
        known = {place: count for place, count in counts.items() if place in cells and count < 2 * cells[place].count}
        fresh = {place: count for place, count in counts.items() if place not in known}
        found: Counter[_Place] = Counter()
        wanted: dict[int, Json] = {}
        with self._client.reading():
            listings = [[rows.listing("A", both(part, self._wanted(grid)), signal)] for part in _shares(grid, known)]
            for row in self._rows(window, listings):
                place = grid.place(row)
                identity = _identity(row)
                found[place] += 1
                if identity not in cells[place].seen:
                    wanted[identity] = row
            ids = [row[rows.ID[signal]] for row in wanted.values()]
            parts = _shares(grid, fresh)
            for first in range(0, len(ids), _IDS_A_QUERY):
                chosen = among(f"{CONTEXTS[signal]}.{rows.ID[signal]}", ids[first : first + _IDS_A_QUERY])
                parts.append(both(_within(grid, known), chosen))
            read = self._selection.read_span if signal == "traces" else rows.read_log
            fetched = self._rows(window, [self._queries(grid, part) for part in parts])
            parsed: list[tuple[_Place, int, Record]] = [(grid.place(row), _identity(row), read(row)) for row in fetched]
            found.update(place for place, _, _ in parsed if place in fresh)
            found.subtract(grid.place(wanted[key]) for key in wanted.keys() - {identity for _, identity, _ in parsed})
        # Nothing is noted before here, so that an error loses nothing.
        records = []
        for place, identity, record in parsed:
            seen = (cells.get(place) or cells.setdefault(place, _Cell())).seen
            # SigNoz gives a log record a new id each time that it is sent.
            content = hash(repr(record)) if isinstance(record, Log) else identity
            if content not in seen and _end(record) >= self._oldest:
                records.append(record)
            seen.update((identity, content))
        for place, count in counts.items():
            cells.setdefault(place, _Cell()).count = min(count, found[place])
        return sorted(records, key=_end), sum(count - cells[place].count for place, count in counts.items())

    def _queries(self, grid: _Grid, where: Filter) -> list[Json]:
        where = both(where, self._wanted(grid))
        if grid is _LOGS:
            return [rows.whole("A", where, grid.signal)]
        return self._selection.span_queries(where)

    def _rows(self, window: tuple[int, int], requests: Sequence[list[Json]]) -> Iterator[Json]:
        if len(requests) == 1:
            yield from self._client.rows(*window, *requests[0])
            return
        with ThreadPoolExecutor(_CONNECTIONS, "reknit-signoz") as pool:
            for answer in pool.map(lambda queries: list(self._client.rows(*window, *queries)), requests):
                yield from answer

    def _forget(self, oldest: float) -> None:
        for grid, cells in self._cells.items():
            for place in [place for place in cells if place.start + grid.step + grid.edges[place.band + 1] < oldest]:
                del cells[place]


def _groups(counts: dict[_Place, int]) -> Iterator[dict[_Place, int]]:
    group: dict[_Place, int] = {}
    for place in sorted(counts):
        if group and (len(group) == _GROUP_CELLS or sum(group.values()) + counts[place] > _GROUP_ROWS):
            yield group
            group = {}
        group[place] = counts[place]
    if group:
        yield group


def _shares(grid: _Grid, counts: dict[_Place, int]) -> list[Filter]:
    """These cells, cut by start time into parts of about the same size."""
    parts = min(_CONNECTIONS, sum(counts.values()) // _ROWS_A_CONNECTION)
    if parts < 2:
        return [_within(grid, counts)] if counts else []
    weights = Counter[int]()
    for place, count in counts.items():
        weights.update(dict.fromkeys(range(place.start, place.start + grid.step), count))
    seconds = sorted(weights)
    reached = list(accumulate(weights[second] for second in seconds))
    cuts = {seconds[bisect_right(reached, reached[-1] * part // parts)] for part in range(parts)} | {seconds[-1] + 1}
    return [both(_within(grid, counts), grid.between(*pair)) for pair in pairwise(sorted(cuts))]


def _within(grid: _Grid, places: Collection[_Place]) -> Filter:
    """Neighbours in one band share a condition."""
    ordered = sorted(places, key=lambda place: (place.band, place.start))
    gaps = [pair for pair in pairwise(ordered) if pair[1] != (pair[0].start + grid.step, pair[0].band)]
    firsts = ordered[:1] + [after for _, after in gaps]
    lasts = [before for before, _ in gaps] + ordered[-1:]
    return either(
        *(
            both(grid.band(first.band), grid.between(first.start, last.start + grid.step))
            for first, last in zip(firsts, lasts, strict=True)
        )
    )


def _identity(row: Json) -> int:
    return hash(row.get("id") or (row["trace_id"], row["span_id"]))


def _end(record: Record) -> float:
    return record.time if isinstance(record, Log) else record.start + record.duration
