"""A measure over time, from the store."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import ceil
from typing import Any, Final

from sqlalchemy import Connection, Double, Select, func, literal, select

from reknit.evidence.embedded import shapes
from reknit.evidence.embedded.rows import read_log, read_span
from reknit.evidence.protocol import Point, check_steps
from reknit.measures.definitions import Measure
from reknit.measures.predicates import Predicate, Test, all_of, checker
from reknit.protocol import names
from reknit.protocol.records import Log, Scope, Span
from reknit.store.tables import telemetry as tables

_SHAPES_A_QUERY: Final = 500

_Counts = Iterator[tuple[int, int, int]]  # a step's number, its events and its bad events


def read_series(
    connection: Connection,
    measure: Measure,
    scope: Scope,
    target: str,
    *,
    start: float,
    end: float,
    step: float,
    where: Test | None,
) -> list[Point]:
    """A measure's events and bad events in each step of a time range."""
    check_steps(start, end, step)
    query = _Query(connection, measure, scope, target, all_of(measure.event, *filter(None, [where])), start, end, step)
    events: defaultdict[int, int] = defaultdict(int)
    bad: defaultdict[int, int] = defaultdict(int)
    for number, some_events, some_bad in query.logs() if measure.signal == "logs" else query.spans():
        events[number] += some_events
        bad[number] += some_bad
    return [Point(time=start + n * step, events=events[n], bad=bad[n]) for n in sorted(events) if events[n]]


class _Query:
    def __init__(
        self,
        connection: Connection,
        measure: Measure,
        scope: Scope,
        target: str,
        event: Predicate,
        start: float,
        end: float,
        step: float,
    ) -> None:
        self._connection = connection
        self._measure = measure
        self._scope = scope
        self._target = target
        self._event = event
        self._start = float(start)
        self._end = float(end)
        self._step = float(step)

    def logs(self) -> _Counts:
        columns = tables.logs.c
        query = select(columns.record).where(
            columns.service == self._scope.service, columns.time >= self._start, columns.time < self._end
        )
        return self._by_record(map(read_log, self._stream(query)))

    def spans(self) -> _Counts:
        """Shapes that leave the same question for the database share one query."""
        key = self._measure.target_key
        groups: dict[str, tuple[Any, Any, list[int]]] = {}
        unknown = []
        query = select(tables.shapes.c.id, tables.shapes.c.record).where(tables.shapes.c.service == self._scope.service)
        query = query.where(*shapes.mentions(self._event, key, self._target))
        for shape_id, record in self._connection.execute(query).all():
            shaped = shapes.example(record)
            if shaped.scope != self._scope or (key in shapes.KEYS and not self._on_target(shaped)):
                continue
            if (event := shapes.remainder(self._event, shaped)) is False:
                continue
            bad = shapes.remainder(self._measure.bad, shaped)
            if event is None or bad is None or (key and key not in shapes.KEYS):
                unknown.append(shape_id)
            else:
                question = f"{_sql_text(event)} {_sql_text(bad)}"
                groups.setdefault(question, (event, bad, []))[2].append(shape_id)
        for event, bad, ids in groups.values():
            for some in _in_parts(ids):
                yield from self._by_index(some, event, bad)
        for some in _in_parts(unknown):
            yield from self._by_record(map(read_span, self._stream(self._records(some))))

    def _by_index(self, ids: list[int], event: shapes.Condition | bool, bad: shapes.Condition | bool) -> _Counts:
        """One range of the index for each step, which is several times faster than grouping."""
        columns = tables.spans.c
        steps = select(literal(0).label("number")).cte("steps", recursive=True)
        last = ceil((self._end - self._start) / self._step) - 1
        steps = steps.union_all(select(steps.c.number + 1).where(steps.c.number < last))
        first = literal(self._start, Double)
        width = literal(self._step, Double)
        events = select(func.count()).where(
            columns.shape.in_(ids),
            columns.start >= first + steps.c.number * width,
            columns.start < first + (steps.c.number + 1) * width,
            columns.start + 0 < self._end,  # as an expression, so that the bound above is the one that the index uses
            shapes.as_sql(event),
        )
        bad_events = literal(0) if isinstance(bad, bool) else events.where(bad).scalar_subquery()
        for number, found, found_bad in self._connection.execute(
            select(steps.c.number, events.scalar_subquery(), bad_events)
        ).all():
            yield number, found, found if bad is True else found_bad

    def _records(self, ids: list[int]) -> Select[str]:
        columns = tables.spans.c
        query = select(columns.record).where(columns.start >= self._start, columns.start < self._end)
        if self._measure.target_key == names.SESSION:
            runs = select(tables.runs.c.id).where(tables.runs.c.session == self._target)
            return query.where(columns.run_id.in_(runs), (columns.shape + 0).in_(ids))
        return query.where(columns.shape.in_(ids))

    def _by_record(self, records: Iterable[Span | Log]) -> _Counts:
        is_event = checker(self._event)
        is_bad = checker(self._measure.bad)
        for record in records:
            if record.scope == self._scope and self._on_target(record) and is_event(record):
                time = record.start if isinstance(record, Span) else record.time
                yield int((time - self._start) // self._step), 1, is_bad(record)

    def _on_target(self, record: Span | Log) -> bool:
        key = self._measure.target_key
        if key is None:
            return True
        value = getattr(record, key[1:]) if key.startswith("@") else record.attributes.get(key)
        return ("" if value is None else str(value)) == self._target

    def _stream(self, query: Select[str]) -> Iterable[str]:
        return self._connection.scalars(query.execution_options(yield_per=1000))


def _sql_text(left: shapes.Condition | bool) -> str:
    return str(left if isinstance(left, bool) else left.compile(compile_kwargs={"literal_binds": True}))


def _in_parts(ids: list[int]) -> Iterator[list[int]]:
    return (ids[start : start + _SHAPES_A_QUERY] for start in range(0, len(ids), _SHAPES_A_QUERY))
