"""Keeps what the loop reads of the store within a budget. The database counts the rest by shape, and skips it."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple

from sqlalchemy import Connection, and_, func, or_, select

from reknit.evidence.embedded import shapes
from reknit.evidence.embedded.rows import read_span
from reknit.evidence.sampler import CENSUS_EVERY, WINDOW, Census, Count, Sampler
from reknit.evidence.samples import WHOLE, Stream, Target
from reknit.evidence.target_runs import TargetRuns
from reknit.evidence.totals import SETTLE, under_its_run
from reknit.measures.definitions import Measure
from reknit.measures.predicates import checker
from reknit.protocol import names
from reknit.protocol.records import Scope, Span
from reknit.protocol.sampling import DIGITS, HEX, endings
from reknit.store.tables import telemetry as tables

SPANS_A_SECOND: Final = 2000.0
_MAX_SHAPES: Final = 20_000  # that are kept in memory
_COLUMNS: Final = tables.spans.c


class _Shape(NamedTuple):
    example: Span
    streams: dict[Stream, bool]  # those that its spans are in, and whether they are bad there


class StoreSampling:
    """The samples of one feed of the store."""

    def __init__(self, measures: Sequence[Measure], budget: float = SPANS_A_SECOND) -> None:
        self.sampler = Sampler()
        self._budget = budget
        of_spans = (one for one in measures if one.signal == "traces")
        self._checks = [(one.target_key, checker(one.event), checker(one.bad)) for one in of_spans]
        self._shapes = OrderedDict[int, _Shape]()
        self._target_runs = TargetRuns()
        self._given = deque[tuple[float, int]]()  # when spans were given out, and how many
        self._given_lately = 0
        self._given_since_census = 0
        self._counted = deque[tuple[float, Census]]()  # one for each second
        self._chosen_at = float("-inf")

    @property
    def is_counting(self) -> bool:
        """Whether pages are counted, which is only while the budget is in sight."""
        return bool(self.sampler.samples) or self._given_lately > self._budget * CENSUS_EVERY

    def count(self, connection: Connection, within: Iterable[shapes.Condition]) -> list[tuple[int, _Shape, int]]:
        """Each shape in a page, with its id and the number of its spans."""
        found = connection.execute(select(_COLUMNS.shape, func.count()).where(*within).group_by(_COLUMNS.shape)).all()
        if unknown := [shape_id for shape_id, _ in found if shape_id not in self._shapes]:
            stored = tables.shapes.c
            for shape_id, record in connection.execute(select(stored.id, stored.record).where(stored.id.in_(unknown))):
                self._shapes[shape_id] = self._shape(shapes.example(record))
        page = [(shape_id, self._shapes[shape_id], spans) for shape_id, spans in found if shape_id in self._shapes]
        while len(self._shapes) > _MAX_SHAPES:
            self._shapes.popitem(last=False)
        return page

    def condition(self, page: Iterable[tuple[int, _Shape, int]]) -> shapes.Condition:
        """The condition for the spans of a page that are read."""
        by_level = defaultdict(list)
        for shape_id, shape, _ in page:
            if level := self.sampler.samples.get(shape.example.scope, WHOLE).target_level(shape.example):
                by_level[level].append(shape_id)
        run_id = _COLUMNS.run_id
        length = func.length(run_id)

        def last(digits: int) -> shapes.Condition:
            return func.substr(run_id, length - (digits - 1))

        return or_(
            _COLUMNS.shape.not_in([shape_id for ids in by_level.values() for shape_id in ids]),
            *(
                and_(_COLUMNS.shape.in_(ids), last(len(endings(level)[0])).in_(endings(level)))
                for level, ids in by_level.items()
            ),
            run_id.in_([*self._target_runs.open, *self._target_runs.closed]),
            length < DIGITS,
            func.ltrim(last(DIGITS), HEX) != "",
        )

    def note(self, page: Iterable[tuple[int, _Shape, int]], now: float) -> None:
        """Add a page to the counts of the traffic."""
        if not self._counted or now >= self._counted[-1][0] + 1:
            self._counted.append((now, Census()))
        census = self._counted[-1][1]
        for _, shape, spans in page:
            counts = {stream: Count(spans, spans * bad) for stream, bad in shape.streams.items()}
            _add(census, counts, {shape.example.scope: spans} if shape.example.kind == names.RUN else {})

    def take(self, connection: Connection, spans: list[Span], now: float) -> list[Span]:
        """The spans to give out for a page: its own, and the rest so far of each run that it shows to have a target."""
        runs = self._target_runs
        samples = self.sampler.samples
        if samples or runs.open:
            known = {*runs.open, *runs.closed}
            spans = runs.take(spans, samples, now)
            if new := {*runs.open, *runs.closed} - known:
                spans += runs.take(_stored_spans(connection, new, now), samples, now)
            runs.unfetched.clear()
        if spans:
            self._given.append((now, len(spans)))
            self._given_lately += len(spans)
            self._given_since_census += len(spans)
        return spans

    def choose(self, now: float) -> None:
        """Choose new samples, if it is time or the budget has been overrun."""
        while self._given and self._given[0][0] < now - WINDOW:
            self._given_lately -= self._given.popleft()[1]
        while self._counted and self._counted[0][0] < now - WINDOW:
            self._counted.popleft()
        is_due = now >= self._chosen_at + CENSUS_EVERY or self._given_since_census > self._budget * CENSUS_EVERY
        if not is_due or not self.is_counting:
            return
        census = Census()
        for _, part in self._counted:
            _add(census, part.streams, part.runs)
        self.sampler.choose(census, self._budget, now)
        self._chosen_at = now
        self._given_since_census = 0

    def _shape(self, example: Span) -> _Shape:
        scope = example.scope
        bad = Counter[Stream]({(scope, None): 0})
        for key, is_event, is_bad in self._checks:
            if not is_event(example):
                continue
            bad[scope, None] += is_bad(example)
            if key and isinstance(value := example.attributes.get(key), str):
                bad[scope, Target(key, value)] += is_bad(example)
        return _Shape(example, {stream: count > 0 for stream, count in bad.items()})


def _add(census: Census, streams: Mapping[Stream, Count], runs: Mapping[Scope, float]) -> None:
    for stream, (spans, bad) in streams.items():
        known = census.streams.get(stream, Count(0))
        census.streams[stream] = Count(known.spans + spans, known.bad + bad)
    for scope, count in runs.items():
        census.runs[scope] = census.runs.get(scope, 0) + count


def _stored_spans(connection: Connection, run_ids: set[str], now: float) -> list[Span]:
    is_settled = ~_COLUMNS.settles | (_COLUMNS.received + 0 <= now - SETTLE)
    query = select(_COLUMNS.record, _COLUMNS.received, _COLUMNS.settles).where(_COLUMNS.run_id.in_(run_ids), is_settled)
    read = ((read_span(record, received), settles) for record, received, settles in connection.execute(query).all())
    return [under_its_run(span) if settles else span for span, settles in read]
