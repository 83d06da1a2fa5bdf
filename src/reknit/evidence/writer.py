"""Telemetry into the store. Each function works inside its caller's transaction, and a repeat changes nothing."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import Any, Final, TypeVar

from sqlalchemy import Column, Connection, or_, select

from reknit.core import names
from reknit.core.records import Log, Scope, Span
from reknit.evidence import shapes
from reknit.evidence.attributes import DIALECT
from reknit.evidence.otlp import Metrics
from reknit.evidence.repeats import call_kind
from reknit.evidence.rows import encode, read_span, read_tally
from reknit.evidence.spend import Changes
from reknit.evidence.totals import Tally, fold, needs_totals, run_of
from reknit.store import telemetry_tables as tables
from reknit.store.database import insert_rows, merging

_INSTALMENT: Final = 2048  # spans at a time, which keeps each query within the databases' limits on parameters
_SKEW: Final = 1.0  # seconds by which two reports of one call may fail to overlap
_KEEP_FIRST: Final = "ON CONFLICT DO NOTHING"
_REVISE: Final = "ON CONFLICT (run_id, span_id) DO UPDATE SET " + ", ".join(
    f"{column} = excluded.{column}" for column in ("shape", "run_cost", "largest_prompt", "record")
)
_MERGE_RUN: Final = merging(tables.runs)
_MERGE_SHAPE: Final = merging(tables.shapes)
_MERGE_SIGNAL: Final = merging(tables.signals)

_T = TypeVar("_T")


def write_spans(connection: Connection, spans: Sequence[Span], now: float) -> None:
    """Store translated spans, and bring their runs and the spend up to date."""
    for instalment in _instalments(spans):
        _write_instalment(connection, instalment, now)
    _note_arrival(connection, "traces", {(span.service, span.environment) for span in spans}, now)


def write_own_spans(connection: Connection, spans: Sequence[Span], now: float) -> None:
    """The supervisor's spans are no run, and no sign that a service is alive."""
    _insert_spans(connection, spans, now, _KEEP_FIRST)


def write_logs(connection: Connection, logs: Sequence[Log], now: float) -> None:
    seen: Counter[str] = Counter()  # the same line twice in one request, within the clock's resolution, is two lines
    rows = []
    for log in logs:
        record = encode(log)
        seen[record] += 1
        rows.append((now, _digest(f"{seen[record]}{record}".encode()), log.service, log.time, log.trace_id, record))
    insert_rows(connection, tables.logs, rows, _KEEP_FIRST)
    _note_arrival(connection, "logs", {log.scope for log in logs}, now)


def write_metrics(connection: Connection, metrics: Sequence[Metrics], now: float) -> None:
    rows = [(now, _digest(item.protobuf), item.scope.service, item.protobuf) for item in metrics]
    insert_rows(connection, tables.metrics, rows, _KEEP_FIRST)
    _note_arrival(connection, "metrics", {item.scope for item in metrics}, now)


def _write_instalment(connection: Connection, spans: Sequence[Span], now: float) -> None:
    unseen = {(run_of(span), span.span_id): span for span in spans}
    run_ids = {run_id for run_id, _ in unseen}
    tallies = _tallies(connection, tables.runs.c.id, run_ids | {span.trace_id for span in spans})
    for key in _already_stored(connection, [key for key in unseen if key[0] in tallies]):
        unseen.pop(key, None)
    if not (new := list(unseen.values())):
        return
    earlier = _affected(connection, new, tallies)
    touched = {run_id for run_id, _ in unseen} | {run_of(span) for span in earlier}
    tallies = {run_id: tally for run_id, tally in tallies.items() if run_id in touched}

    spend = Changes()
    spend.add(tallies.values(), -1)
    _insert_spans(connection, fold(tallies, new, earlier), now, _REVISE)
    spend.add(tallies.values(), 1)
    spend.write(connection)
    rows = [
        (run.id, now, run.trace_id, run.service, run.name, run.session, run.status, run.started_at, encode(run))
        for run in tallies.values()
    ]
    insert_rows(connection, tables.runs, rows, _MERGE_RUN)


def _tallies(connection: Connection, column: Column[str], values: Collection[str]) -> dict[str, Tally]:
    if not values:
        return {}
    records = connection.scalars(select(tables.runs.c.record).where(column.in_(values))).all()
    return {tally.id: tally for tally in map(read_tally, records)}


def _already_stored(connection: Connection, keys: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    if not keys:
        return []
    columns = tables.spans.c
    # As an expression, span_id filters each run's part of the index; bare, it would be sought once for every run.
    query = select(columns.run_id, columns.span_id).where(
        columns.run_id.in_({run_id for run_id, _ in keys}), (columns.span_id + "").in_([span for _, span in keys])
    )
    return [(run_id, span_id) for run_id, span_id in connection.execute(query)]


def _affected(connection: Connection, new: Sequence[Span], tallies: dict[str, Tally]) -> list[Span]:
    """The stored spans that the new ones may change, where another instrumentor is involved. Adds their tallies."""
    traces = {span.trace_id for span in new if DIALECT in span.attributes}
    traces.update(tally.trace_id for tally in tallies.values() if tally.translated)
    for run_id, tally in _tallies(connection, tables.runs.c.trace_id, traces).items():
        tallies.setdefault(run_id, tally)
    since = min((span.start for span in new if span.trace_id in traces and call_kind(span)), default=float("inf"))
    runs = [run for run in tallies.values() if run.trace_id in traces]
    runs = [run for run in runs if run.end >= since - _SKEW or (run.closer and run.id == run.trace_id)]
    columns, found = tables.spans.c, []
    for some in _instalments(runs):
        closers = [run.closer for run in some if run.closer]
        query = select(columns.record).where(
            columns.run_id.in_([run.id for run in some]),
            or_(columns.start + columns.duration >= since - _SKEW, (columns.span_id + "").in_(closers)),
        )
        found += [read_span(record) for record in connection.scalars(query).all()]
    return [span for span in found if call_kind(span) or needs_totals(span)]


def _insert_spans(connection: Connection, spans: Iterable[Span], now: float, on_conflict: str) -> None:
    shape_ids: dict[bytes, int] = {}
    shape_rows: list[tuple[Any, ...]] = []
    rows = []
    for span in spans:
        shape = shapes.shape(span)
        if (shape_id := shape_ids.get(shape)) is None:
            shape_id = shape_ids[shape] = shapes.shape_id(shape)
            shape_rows.append((shape_id, now, span.service, shape.decode()))
        settles = names.RUN_ID not in span.attributes and (DIALECT in span.attributes or needs_totals(span))
        record = encode(span)
        identity = (now, run_of(span), span.span_id, settles, shape_id)
        rows.append((*identity, span.start, span.duration, *shapes.sizes(span), record))
    insert_rows(connection, tables.spans, rows, on_conflict)
    insert_rows(connection, tables.shapes, shape_rows, _MERGE_SHAPE)


def _note_arrival(connection: Connection, signal: str, scopes: Iterable[Scope | tuple[str, str]], now: float) -> None:
    insert_rows(connection, tables.signals, [(*scope, signal, now) for scope in scopes], _MERGE_SIGNAL)


def _instalments(items: Sequence[_T]) -> Iterator[Sequence[_T]]:
    return (items[start : start + _INSTALMENT] for start in range(0, len(items), _INSTALMENT))


def _digest(record: bytes) -> bytes:
    return blake2b(record, digest_size=16).digest()
