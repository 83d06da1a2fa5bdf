"""Turns one service's spans and logs into runs, applying each measure as they arrive."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count
from math import inf
from typing import Final, NamedTuple
from weakref import WeakValueDictionary

from reknit.evidence.attributes import label
from reknit.measures.definitions import Measure
from reknit.measures.predicates import All, Check, Test, checker, reader
from reknit.protocol import names
from reknit.protocol.records import Log, Span
from reknit.supervisor.detection.baseline import (
    SCORE_DELAYS,
    Baseline,
    duration_series,
    loss_series,
    size_series,
    version_series,
)
from reknit.supervisor.detection.runs import SUCCESS, EventCount, Key, ObservedRun, fixed_sessions, without_content
from reknit.supervisor.detection.served import LOW_SCORE, learn_service, low_score_sign, sign_series

_MAX_RUNS: Final = 10_000  # open, and finished, that are kept for late spans and scores
_MAX_STREAMS: Final = 1000  # that one run's calls count in; each tool or model takes two
_MAX_TALLIES: Final = 300_000  # of the runs that are kept, since a service may make up a name for every call
_MAX_MODELS: Final = 20  # of one run
_RECENT: Final = 400
_SETTLE: Final = 5.0  # how long a run's span waits for calls that have not arrived
_FIRST_LOOK: Final = 10.0  # a long run is looked at before it ends,
_NEXT_LOOK: Final = 60.0  # and then again
_CALLS: Final = (names.MODEL_CALL, names.TOOL_CALL)
_SKEW: Final = 30.0  # a span that claims to have ended further from its arrival has a wrong clock, or is late


class Observation(NamedTuple):
    """The share of bad events that one run has newly shown in one stream."""

    key: Key
    run: ObservedRun
    share: float


class _Compiled:
    def __init__(self, measure: Measure) -> None:
        self.measure = measure
        self.event = checker(measure.event)
        self.bad = checker(measure.bad)
        self.stopped = checker(measure.stopped)
        self.stream = lru_cache(maxsize=1024)(self._stream)
        self.target = reader(measure.target_key) if measure.target_key else lambda record: ""
        self.size = reader(measure.size.key) if measure.size and measure.threshold is None else None
        self.bad_over = lru_cache(maxsize=1024)(self._bad_over)
        parts = measure.event.parts if isinstance(measure.event, All) else ()
        kinds = [part.value for part in parts if isinstance(part, Test) and (part.key, part.op) == (names.KIND, "=")]
        self.kind = kinds[0] if kinds else None

    def _stream(self, target: str) -> tuple[Key, str]:
        return Key(self.measure.id, label(target)), size_series(self.measure, label(target))

    def _bad_over(self, threshold: float | None) -> Check:
        return checker(self.measure.at(threshold).bad)


class RunAggregator:
    """Gathers one service's records into runs, and counts each measure's events in them."""

    def __init__(self, measures: Sequence[Measure], baseline: Baseline) -> None:
        self.measures = {measure.id: measure for measure in measures}
        self.baseline = baseline
        self.recent = deque[ObservedRun](maxlen=_RECENT)  # finished
        self.last_seen = 0.0
        self.read_from = 0.0  # of a run that began before this, the first spans may not have been read
        self.fixed_sessions = False  # the same few sessions carry the traffic, so runs must stand in as the units
        self._endings = 0
        self._tallies = 0
        compiled = [_Compiled(measure) for measure in measures]
        self._for_logs = [one for one in compiled if one.measure.signal == "logs"]
        for_spans = [one for one in compiled if one.measure.signal == "traces"]
        self._by_kind = {
            kind: [one for one in for_spans if one.kind in (None, kind)]
            for kind in {None, *(one.kind for one in for_spans)}
        }
        self._runs = WeakValueDictionary[str, ObservedRun]()  # those below, and those that a trial still waits on
        self._open = OrderedDict[str, ObservedRun]()
        self._finished = deque[ObservedRun](maxlen=_MAX_RUNS)
        self._early_scores = deque[tuple[float, ObservedRun]](maxlen=1000)  # nothing else of their runs has arrived
        self._score_delays = deque[float](maxlen=200)
        self._run_of_trace = OrderedDict[str, ObservedRun]()
        self._touched: dict[ObservedRun, None] = {}
        self._due: list[tuple[float, int, ObservedRun]] = []
        self._serial = count()
        self._new: list[ObservedRun] = []

    def knows(self, run_id: str) -> bool:
        """Whether a run is still kept."""
        return run_id in self._runs

    def run(self, run_id: str) -> ObservedRun:
        """The record for a run, whether or not any of it has arrived."""
        run = self._open.get(run_id) or self._runs.get(run_id)  # the first is only the quicker
        if run is None:
            run = ObservedRun(label(run_id))
            self._runs[run_id] = run
            _keep(self._open, run.id, run)
        return run

    def threshold(self, key: Key) -> float | None:
        """The size above which a stream's event is bad: configured, learned, or as yet unknown."""
        measure = self.measures[key.measure]
        return measure.threshold or self.baseline.threshold(size_series(measure, key.target), measure)

    def run_timeout(self, run_name: str) -> float:
        """How long a run may take before it is overdue."""
        healthy = self.baseline.get(duration_series(run_name))
        durations = sorted(run.closing.duration for run in self.recent if run.closing and run.name == run_name)
        lately = durations[int(0.99 * len(durations))] if durations else 0.0
        return max(10.0, 3 * max(lately, healthy.p99), min(1.2 * healthy.most, 1800.0))

    def score_timeout(self) -> float:
        """How long after a run's end its scores may still be expected."""
        lately = sorted(self._score_delays)
        usual = max(self.baseline.get(SCORE_DELAYS).p99, lately[int(0.95 * len(lately))] if lately else 0.0)
        return min(3600.0, max(1.0, 1.5 * usual))

    def add_span(self, span: Span, now: float) -> None:
        """Count a span towards its run."""
        attributes = span.attributes
        kind = attributes.get(names.KIND)
        if names.FORK_OF in attributes:
            return
        run = self.run(span.run_id)
        if kind == names.SCORE:
            self._add_score(run, span, now)
        else:
            self.last_seen = now
            arrived = span.received or now
            end = span.start + span.duration
            run.arrived = span.received or end
            if run.began == inf:
                self._new.append(run)
                if self._for_logs:
                    _keep(self._run_of_trace, span.trace_id, run)
            began = span.start if -_SKEW < arrived - end < _SKEW else arrived - span.duration
            if began < run.began:
                run.began = began
            if kind in _CALLS:
                run.calls += 1
                run.note_call(span, kind)
            if kind == names.MODEL_CALL and len(run.models) < _MAX_MODELS:
                model = attributes.get(names.REQUEST_MODEL) or attributes.get(names.MODEL)
                if model and model not in run.models:
                    run.models += (label(model),)
            if span.error and run.models_at_error is None:
                run.models_at_error = run.models
            if span.closes_run and run.closing is None:
                run.closing = without_content(span)
                run.name = label(attributes.get(names.RUN_NAME, span.name))
        if run.session is None and (session := attributes.get(names.SESSION)) is not None:
            run.session = label(session)
        self._count(run, span, self._by_kind.get(kind if isinstance(kind, str) else None, self._by_kind[None]), now)

    def add_log(self, log: Log, now: float) -> None:
        """Count a log record towards its run, or as a unit of its own if it has none."""
        if not any(one.event(log) for one in self._for_logs):
            return
        if run_id := log.attributes.get(names.RUN_ID):
            run = self.run(str(run_id))
        elif (known := self._run_of_trace.get(log.trace_id or "")) is not None:
            run = known
        else:  # a unit of its own
            run = ObservedRun(f"log-{now}-{next(self._serial)}", began=now, arrived=log.time, finished_at=now)
            self.recent.append(run)
            self._new.append(run)
        self._count(run, log, self._for_logs, now)

    def advance(self, now: float) -> tuple[list[ObservedRun], list[ObservedRun], list[Observation]]:
        """The runs that appeared and those that finished since the last call, and the events not yet observed."""
        ready = []
        finished = []
        while self._early_scores and self._early_scores[0][0] < now - _NEXT_LOOK:
            run = self._early_scores.popleft()[1]
            if run.began != inf:
                continue
            for name in run.scores:  # not early, but later than its run was kept
                self.baseline.count_scoring("", name)
        for run in self._touched:
            if run.finished_at is not None or _complete(run):
                ready.append(run)
                continue
            due = now + _wait_to_look(run)
            if run.due is None or due < run.due:
                run.due = due
                heapq.heappush(self._due, (due, next(self._serial), run))
        while self._due and self._due[0][0] <= now:
            due, _, run = heapq.heappop(self._due)
            if run.due == due:
                ready.append(run)
        for run in ready:
            run.due = None
            if run.closing and run.finished_at is None:
                self._finish(run, run.closing, now)
                finished.append(run)
        if self._tallies > _MAX_TALLIES:
            self._shed()
        new = self._new
        self._new = []
        self._touched = {}
        return new, finished, _unshown(ready)

    def _shed(self) -> None:
        """Let the oldest runs go, the finished ones first, until there is room for more."""
        self._tallies = sum(len(run.tallies) for run in (*self._finished, *self._open.values()))
        while self._tallies > _MAX_TALLIES * 3 // 4:
            oldest = self._finished.popleft() if self._finished else self._open.popitem(last=False)[1]
            self._tallies -= len(oldest.tallies)

    def _count(self, run: ObservedRun, record: Span | Log, measures: list[_Compiled], now: float) -> None:
        self._touched[run] = None
        if not run.span_id:
            run.trace_id = record.trace_id or ""
            run.span_id = record.span_id or ""
        tallies = run.tallies
        baseline = self.baseline
        for one in measures:
            if not one.event(record) or (target := one.target(record)) is None:
                continue
            key, series = one.stream(str(target))
            tally = tallies.get(key)
            if tally is None:
                if len(tallies) >= _MAX_STREAMS and one.kind != names.RUN:
                    continue
                tally = EventCount()
                tallies[key] = tally
                self._tallies += 1
            if one.size:
                bad = one.bad_over(baseline.threshold(series, one.measure))(record)
                size = one.size(record)
                if isinstance(size, (int, float)):
                    baseline.add(series, size, now, one.measure)
            else:
                bad = one.bad(record)
            if bad and record.span_id and record.trace_id == run.trace_id and not _any_bad(run):
                run.span_id = record.span_id
            tally.add(bad, one.stopped(record))

    def _add_score(self, run: ObservedRun, span: Span, now: float) -> None:
        name = span.attributes.get(names.SCORE_NAME)
        value = span.attributes.get(names.SCORE_VALUE)
        if not isinstance(name, str) or not name or not isinstance(value, int | float) or not 0 <= value <= 1:
            return
        name = label(name)
        run.scores[name] = value
        run.arrived = span.received or span.start
        if run.finished_at is None and run.began == inf:
            self._early_scores.append((now, run))
        elif run.finished_at is not None:
            self._score_delays.append(now - run.finished_at)
            self.baseline.count_scoring(run.name, name)
            self.baseline.add(SCORE_DELAYS, now - run.finished_at, now)
            self.baseline.add(loss_series(name, run.name), 1 - value, now)
            self.baseline.add(sign_series(low_score_sign(name)), value < LOW_SCORE, now)

    def _finish(self, run: ObservedRun, closing: Span, now: float) -> None:
        run.finished_at = now
        self._open.pop(run.id, None)
        self._finished.append(run)
        self.recent.append(run)
        self._endings += 1
        if self._endings % 20 == 0:
            self.fixed_sessions = fixed_sessions(self.recent)
        learn = self.baseline.add
        learn(duration_series(run.name), closing.duration, now)
        for score in (None, *run.scores):
            self.baseline.count_scoring(run.name, score)
        if run.failed is not None:
            learn(loss_series(SUCCESS, run.name), run.failed, now)
        for name, value in run.scores.items():
            learn(loss_series(name, run.name), 1 - value, now)
        learn_service(run, self.baseline, now)
        for prompt, version in prompt_versions(run):
            learn(version_series(prompt, version), 0.0, now)


def prompt_versions(run: ObservedRun) -> Iterator[tuple[str, str]]:
    """The name and version of each prompt that a run used."""
    for key, version in run.attributes.items():
        if key.startswith(names.PROMPT_PREFIX):
            yield label(key.removeprefix(names.PROMPT_PREFIX)), label(version)


def _keep(runs: OrderedDict[str, ObservedRun], key: str, run: ObservedRun) -> None:
    runs[key] = run
    if len(runs) > _MAX_RUNS:
        runs.popitem(last=False)


def _any_bad(run: ObservedRun) -> bool:
    return any(tally.bad for tally in run.tallies.values())


def _wait_to_look(run: ObservedRun) -> float:
    if run.closing:
        return _SETTLE
    return _NEXT_LOOK if run.shown else _FIRST_LOOK


def _complete(run: ObservedRun) -> bool:
    if run.closing is None:
        return False
    models = run.closing.attributes.get(names.RUN_MODEL_CALLS)
    tools = run.closing.attributes.get(names.RUN_TOOL_CALLS)
    return run.calls >= (models if isinstance(models, int) else 0) + (tools if isinstance(tools, int) else 0)


def _unshown(runs: list[ObservedRun]) -> list[Observation]:
    found = []
    for run in runs:
        for key, tally in run.tallies.items():
            if events := tally.events - tally.events_shown:
                found.append(Observation(key, run, (tally.bad - tally.bad_shown) / events))
                run.shown = True
                tally.events_shown = tally.events
                tally.bad_shown = tally.bad
    return found
