"""Telemetry into the store. Each function works inside its caller's transaction, and a repeat changes nothing."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import Any, Final, TypeVar

from sqlalchemy import Column, Connection, and_, or_, select

from reknit.evidence.attributes import DIALECT
from reknit.evidence.embedded import shapes
from reknit.evidence.embedded.rows import encode, encode_to_bytes, read_span, read_totals
from reknit.evidence.embedded.spend import SpendChanges
from reknit.evidence.otlp.decoding import ResourceMetrics
from reknit.evidence.repeats import MAX_OVERLAP, call_kind
from reknit.evidence.totals import RunTotals, fold, needs_totals, run_of
from reknit.protocol import names
from reknit.protocol.records import Log, Scope, Span
from reknit.store.bulk import insert_rows, merging
from reknit.store.tables import telemetry as tables

_CHUNK_SIZE: Final = 2048  # spans at a time, which keeps each query within the databases' limits on parameters
_SKEW: Final = 1.0  # seconds by which two reports of one call may fail to overlap
_MAX_CLOCK_AHEAD_SECONDS: Final = 3600.0
_KEEP_FIRST: Final = "ON CONFLICT DO NOTHING"
_REVISE: Final = "ON CONFLICT (run_id, span_id) DO UPDATE SET " + ", ".join(
    f"{column} = excluded.{column}" for column in ("shape", "run_cost", "largest_prompt", "record")
)
_MERGE_RUN: Final = merging(tables.runs)
_MERGE_SHAPE: Final = merging(tables.shapes)
_MERGE_SIGNAL: Final = merging(tables.signals)

_T = TypeVar("_T")


_Key = tuple[str, str]  # a span's run and its own id
_Row = tuple[Span, bytes, tuple[Any, ...]]  # a span, its shape, and its columns after `received`
Prepared = list[dict[_Key, _Row]]


def prepare(spans: Sequence[Span]) -> Prepared:
    """The work on translated spans that needs no transaction, so that it is done while another writer has its turn."""
    return [_rows(chunk) for chunk in _chunks(spans)]


def write_spans(connection: Connection, prepared: Prepared, now: float) -> None:
    """Store spans, and bring their runs and the spend up to date."""
    for chunk in prepared:
        _write_chunk(connection, chunk, now)
    _note_arrival(connection, "traces", {row[0].scope for rows in prepared for row in rows.values()}, now)


def write_own_spans(connection: Connection, spans: Sequence[Span], now: float) -> None:
    """Store the supervisor's spans, which are no run, and no sign that a service is alive."""
    _insert_spans(connection, _rows(spans).values(), now, _KEEP_FIRST)


def write_logs(connection: Connection, logs: Sequence[Log], now: float) -> None:
    """Store log records."""
    seen: Counter[bytes] = Counter()  # the same line twice in one request, within the clock's resolution, is two lines
    rows = []
    for log in logs:
        record = encode_to_bytes(log)
        seen[record] += 1
        rows.append((now, _digest(b"%d%b" % (seen[record], record)), log.service, log.time, log.trace_id, record))
    insert_rows(connection, tables.logs, rows, _KEEP_FIRST, encoded="record")
    _note_arrival(connection, "logs", {log.scope for log in logs}, now)


def write_metrics(connection: Connection, metrics: Sequence[ResourceMetrics], now: float) -> None:
    """Store metrics as they came."""
    rows = [(now, _digest(item.protobuf), item.scope.service, item.protobuf) for item in metrics]
    insert_rows(connection, tables.metrics, rows, _KEEP_FIRST)
    _note_arrival(connection, "metrics", {item.scope for item in metrics}, now)


def _write_chunk(connection: Connection, arrived: dict[_Key, _Row], now: float) -> None:
    unseen = dict(arrived)
    ids = {run_id for run_id, _ in unseen} | {row[0].trace_id for row in unseen.values()}
    by_run_id = _stored_totals(connection, tables.runs.c.id, ids)
    for key in _already_stored(connection, [key for key in unseen if key[0] in by_run_id]):
        unseen.pop(key, None)
    new = [row[0] for row in unseen.values()]
    if not new:
        return
    earlier = _affected(connection, new, by_run_id)
    touched = {run_id for run_id, _ in unseen} | {run_of(span) for span in earlier}
    by_run_id = {run_id: totals for run_id, totals in by_run_id.items() if run_id in touched}

    spend = SpendChanges()
    spend.add(by_run_id.values(), -1)
    unseen |= _rows(fold(by_run_id, new, earlier))
    _insert_spans(connection, unseen.values(), now, _REVISE)
    spend.add(by_run_id.values(), 1)
    spend.write(connection)
    rows = [
        (run.id, now, run.trace_id, run.service, run.name, run.session, run.status, _listed_at(run, now), encode(run))
        for run in by_run_id.values()
    ]
    insert_rows(connection, tables.runs, rows, _MERGE_RUN)


def _stored_totals(connection: Connection, column: Column[str], values: Collection[str]) -> dict[str, RunTotals]:
    if not values:
        return {}
    records = connection.scalars(select(tables.runs.c.record).where(column.in_(values))).all()
    return {totals.id: totals for totals in map(read_totals, records)}


def _already_stored(connection: Connection, keys: Sequence[_Key]) -> list[_Key]:
    if not keys:
        return []
    columns = tables.spans.c
    # As an expression, span_id filters each run's part of the index; bare, it would be sought once for every run.
    query = select(columns.run_id, columns.span_id).where(
        columns.run_id.in_({run_id for run_id, _ in keys}), (columns.span_id + "").in_([span for _, span in keys])
    )
    return [(run_id, span_id) for run_id, span_id in connection.execute(query)]


def _affected(connection: Connection, new: Sequence[Span], by_run_id: dict[str, RunTotals]) -> list[Span]:
    """The stored spans that the new ones may change, where another instrumentor is involved. Adds their totals."""
    traces = {span.trace_id for span in new if DIALECT in span.attributes}
    traces.update(totals.trace_id for totals in by_run_id.values() if totals.translated)
    for run_id, totals in _stored_totals(connection, tables.runs.c.trace_id, traces).items():
        by_run_id.setdefault(run_id, totals)
    since = min((span.start for span in new if span.trace_id in traces and call_kind(span)), default=float("inf"))
    runs = [run for run in by_run_id.values() if run.trace_id in traces]
    runs = [run for run in runs if run.end >= since - _SKEW or (run.closer and run.id == run.trace_id)]
    found = []
    for some in _chunks([run for run in runs if run.spans <= MAX_OVERLAP]):
        found += _overlapping(connection, some, since - _SKEW)
    for run in runs:
        if run.spans > MAX_OVERLAP:
            found += _overlapping(connection, [run], since - _SKEW, limit=MAX_OVERLAP)
    return [span for span in found if call_kind(span) or needs_totals(span)]


def _overlapping(
    connection: Connection, runs: Sequence[RunTotals], since: float, limit: int | None = None
) -> list[Span]:
    """The runs' own spans, and their others that ended since then. With a limit, those that began last."""
    columns = tables.spans.c
    closes = (columns.span_id + "").in_([run.closer for run in runs if run.closer])
    chosen = and_(columns.run_id.in_([run.id for run in runs]), or_(columns.start + columns.duration >= since, closes))
    if limit:
        latest = select(columns.seq).where(chosen).order_by(closes.desc(), columns.start.desc()).limit(limit)
        chosen = columns.seq.in_(latest)
    return [read_span(record) for record in connection.scalars(select(columns.record).where(chosen)).all()]


def _rows(spans: Iterable[Span]) -> dict[_Key, _Row]:
    rows = {}
    for span in spans:
        run_id = run_of(span)
        shape = shapes.shape(span)
        attributes = span.attributes
        settles = names.RUN_ID not in attributes and (DIALECT in attributes or needs_totals(span))
        identity = (run_id, span.span_id, settles, shapes.shape_id(shape), span.start, span.duration)
        rows[run_id, span.span_id] = span, shape, (*identity, *shapes.sizes(span), encode_to_bytes(span))
    return rows


def _insert_spans(connection: Connection, rows: Collection[_Row], now: float, on_conflict: str) -> None:
    insert_rows(connection, tables.spans, [(now, *columns) for _, _, columns in rows], on_conflict, encoded="record")
    services = {shape: span.service for span, shape, _ in rows}
    shape_rows = [(shapes.shape_id(shape), now, service, shape.decode()) for shape, service in services.items()]
    insert_rows(connection, tables.shapes, shape_rows, _MERGE_SHAPE)


def _note_arrival(connection: Connection, signal: str, scopes: Iterable[Scope], now: float) -> None:
    insert_rows(connection, tables.signals, [(*scope, signal, now) for scope in scopes], _MERGE_SIGNAL)


def _chunks(items: Sequence[_T]) -> Iterator[Sequence[_T]]:
    return (items[start : start + _CHUNK_SIZE] for start in range(0, len(items), _CHUNK_SIZE))


def _digest(record: bytes) -> bytes:
    return blake2b(record, digest_size=16).digest()


def _listed_at(run: RunTotals, now: float) -> float | None:
    """Where a run stands in lists. One from a clock that is far ahead would otherwise head them until that time."""
    if run.started_at is not None and run.started_at > now + _MAX_CLOCK_AHEAD_SECONDS:
        return now + min((run.started_at - now) / 1e6, 60)  # which keeps the order of those that came together
    return run.started_at
