"""Telemetry in any order, put in the order in which a supervisor would have received it.

It is sorted in a private SQLite database on disk, so memory does not grow with its size.
"""

import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, Final

import msgspec

from reknit.backtest.slimming import Slimmer, pack, unpack_log, unpack_span
from reknit.backtest.traces import RecordedRun, TraceAssembler
from reknit.evidence.attributes import STAND_IN, UNENDED
from reknit.evidence.dialects import translate
from reknit.measures.definitions import Measure
from reknit.measures.predicates import keys
from reknit.protocol import names
from reknit.protocol.records import Log, Scope, Span

Progress = Callable[[int, int], None]  # how many records are done, and of how many

_SCHEMA: Final = """
PRAGMA journal_mode = OFF;
PRAGMA temp_store = FILE;
PRAGMA cache_size = -32000;
CREATE TABLE unsorted (trace TEXT, start REAL, span TEXT, unended INTEGER, record BLOB);
CREATE TABLE timeline (time REAL, kind INTEGER, record BLOB);
CREATE TABLE runs (record BLOB);
"""
_LOG, _CALL, _CLOSING, _UNTIMED = range(4)  # a row's kind, by which records of the same moment are ordered
_PROGRESS_EVERY: Final = 5000
_unpack_run: Final = msgspec.msgpack.Decoder(RecordedRun).decode


class RecordingError(Exception):
    """The temporary files could not be written."""


class Recording:
    """Spans and logs, assembled into runs. It may be read any number of times, and must be closed.

    Args:
        records: The telemetry, in any order. Of a span that comes twice, the last with an end counts.
        measures: Those that it will be replayed through. What only other measures would read is dropped.
        has_totals: Whether a supervisor has already translated the spans and added their runs up.
        keeps_runs: Whether `runs` is wanted. A replay does not read it.
        progress: Told how far the assembly has got, once the records are read.
    """

    def __init__(
        self,
        records: Iterable[Span | Log],
        measures: Sequence[Measure],
        *,
        has_totals: bool = False,
        keeps_runs: bool = True,
        progress: Progress = lambda done, total: None,
    ) -> None:
        self.spans = 0  # that have times
        self.logs = 0
        self.runs_by_scope = Counter[Scope]()  # likewise
        self.untimed_runs = 0
        self.unreported_loops = 0
        self._has_totals = has_totals
        self._keeps_runs = keeps_runs
        self._database = sqlite3.connect("")  # on disk, with no name, so that nothing is left however this ends
        try:
            self._database.executescript(_SCHEMA)
            total = self._database.executemany(
                "INSERT INTO unsorted VALUES (?, ?, ?, ?, ?)", self._span_rows(records, measures)
            ).rowcount
            self._database.executemany("INSERT INTO timeline VALUES (?, ?, ?)", self._assembled(total, progress))
        except sqlite3.OperationalError as error:
            self.close()
            raise RecordingError(f"Cannot sort the telemetry: {error}. Set TMPDIR to a folder with room.") from None
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Delete the temporary files."""
        self._database.close()

    def timeline(self) -> Iterator[tuple[float, Span | Log]]:
        """Each record that has a time, with the time of its arrival, earliest first."""
        query = f"SELECT time, kind, record FROM timeline WHERE kind != {_UNTIMED} ORDER BY time, kind, rowid"
        for time, kind, packed in self._database.execute(query):
            yield time, unpack_log(packed) if kind == _LOG else unpack_span(packed)

    def unordered_spans(self) -> Iterator[tuple[Span, bool]]:
        """Every span, and whether it has a time. A transcript's have none."""
        rows = self._database.execute(f"SELECT kind, record FROM timeline WHERE kind != {_LOG}")
        return ((unpack_span(packed), kind != _UNTIMED) for kind, packed in rows)

    def runs(self) -> Iterator[RecordedRun]:
        """Every run, with times or without."""
        return (_unpack_run(packed) for (packed,) in self._database.execute("SELECT record FROM runs"))

    def _span_rows(self, records: Iterable[Span | Log], measures: Sequence[Measure]) -> Iterator[tuple[Any, ...]]:
        slimmed = Slimmer({key for measure in measures for key in _keys_of(measure)}).pack
        with_logs = any(measure.signal == "logs" for measure in measures)
        for record in records:
            if isinstance(record, Span):
                if record.attributes.get(names.KIND) != names.HEAL:
                    span = record if self._has_totals else translate(record)
                    yield span.trace_id, span.start, span.span_id, UNENDED in span.attributes, slimmed(span)
            elif with_logs:
                self.logs += 1
                self._database.execute("INSERT INTO timeline VALUES (?, ?, ?)", (record.time, _LOG, pack(record)))

    def _assembled(self, total: int, progress: Progress) -> Iterator[tuple[float, int, bytes]]:
        rows = self._database.execute(
            "SELECT trace, span, record FROM unsorted ORDER BY trace, start, span, unended, rowid DESC"
        )
        done = 0
        for _, of_trace in groupby(rows, itemgetter(0)):
            trace = TraceAssembler(has_totals=self._has_totals, keeps_runs=self._keeps_runs)
            for time, span in trace.spans(_distinct(of_trace)):
                done += 1
                if done % _PROGRESS_EVERY == 0:
                    progress(done, total)
                if trace.timed:
                    self.spans += STAND_IN not in span.attributes
                    yield time, _CLOSING if span.closes_run else _CALL, pack(span)
                else:
                    yield time, _UNTIMED, pack(span)
            self._add_runs(trace)

    def _add_runs(self, trace: TraceAssembler) -> None:
        for run in trace.runs() if self._keeps_runs else ():
            self._database.execute("INSERT INTO runs VALUES (?)", (msgspec.msgpack.encode(run),))
        for totals in trace.totals():
            if trace.timed:
                self.runs_by_scope[Scope(totals.service, totals.environment)] += 1
            else:
                self.untimed_runs += 1
        self.unreported_loops += trace.unreported_loops if trace.timed else 0


def _distinct(rows: Iterable[tuple[str, str, bytes]]) -> Iterator[Span]:
    seen = set()
    for _, span_id, packed in rows:
        if span_id not in seen:
            seen.add(span_id)
            yield unpack_span(packed)


def _keys_of(measure: Measure) -> list[str]:
    return [*keys(measure.event), *keys(measure.bad), *keys(measure.stopped), measure.target_key or names.KIND]
