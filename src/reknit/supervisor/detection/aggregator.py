"""Gathers one service's spans and logs into runs."""

import heapq
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, takewhile
from math import inf
from typing import Final, NamedTuple
from weakref import WeakValueDictionary

from reknit.evidence.attributes import label
from reknit.evidence.samples import WHOLE, Target
from reknit.measures.definitions import Measure
from reknit.protocol import names, signs
from reknit.protocol.leases import OpenCall
from reknit.protocol.records import Log, Span
from reknit.protocol.run_names import without_ids
from reknit.supervisor.detection.baseline import (
    SCORE_DELAYS,
    Baseline,
    duration_series,
    loss_series,
    size_series,
    version_series,
)
from reknit.supervisor.detection.compiled import CompiledMeasure, compile_measure
from reknit.supervisor.detection.healthy_values import FEWEST
from reknit.supervisor.detection.runs import SUCCESS, Key, ObservedRun, fixed_sessions, without_content
from reknit.supervisor.detection.served import LOW_SCORE, learn_service, low_score_sign, sign_series
from reknit.supervisor.detection.tallies import MAX_HELD, Tallies, sampled_target

MAX_RUNS: Final = 10_000  # open, and finished, that are kept for late spans and scores
_TALLIES_A_RUN: Final = 30  # of the runs that are kept, on average, since a service may make up a name for every call
_MAX_TALLIES: Final = 120_000  # in all of them, which with the rest of their runs take about 70 MB
_MAX_MODELS: Final = 20  # of one run
RECENT: Final = 400
_HEAVY: Final = 40  # of the recent runs, in one session
_FEWEST_OPEN: Final = 100  # runs that may be under way, however few may be kept
_SETTLE: Final = 5.0  # how long a run's span waits for calls that have not arrived
_FIRST_LOOK: Final = 10.0  # a long run is looked at before it ends,
_NEXT_LOOK: Final = 60.0  # and then again
_LONGEST_CALL: Final = 86400.0
_CALLS: Final = (names.MODEL_CALL, names.TOOL_CALL)
_SKEW: Final = 30.0  # a span that claims to have ended further from its arrival has a wrong clock, or is late
HISTORY: Final = 3600.0  # a record that arrives this long after its time says nothing of the present


class Observation(NamedTuple):
    """The share of bad events that one run has newly shown in one stream."""

    key: Key
    run: ObservedRun
    share: float


class RunAggregator:
    """Gathers one service's records into runs, and has each measure's events in them counted."""

    def __init__(self, measures: Sequence[Measure], baseline: Baseline) -> None:
        self.measures = {measure.id: measure for measure in measures}
        self.baseline = baseline
        self.recent = deque[ObservedRun](maxlen=RECENT)  # finished
        self.sample = WHOLE  # which of the service's runs are read
        self.last_seen = 0.0
        self.read_from = 0.0  # of a run that began before this, the first spans may not have been read
        self.fixed_sessions = False  # the same few sessions carry the traffic, so runs must stand in as the units
        self.allowed_runs = MAX_RUNS  # fewer when many services share the memory
        self.clock_behind = 0.0  # the seconds by which the clock of one of its agents is known to be
        self.runs_open = 0  # as its guards last said,
        self.runs_open_at = 0.0  # and when
        self.history_at = 0.0  # when a record last arrived too late to count
        self._sessions = Counter[str]()  # of the recent runs
        self._endings = 0
        compiled = [compile_measure(measure) for measure in measures]
        self.tallies = Tallies(compiled, baseline)
        self._relative = {measure.id for measure in measures if measure.is_relative}
        self._for_logs = [one for one in compiled if one.measure.signal == "logs"]
        for_spans = [one for one in compiled if one.measure.signal == "traces"]
        self._by_kind = {
            kind: [one for one in for_spans if one.kind in (None, kind)]
            for kind in {None, *(one.kind for one in for_spans)}
        }
        self._runs = WeakValueDictionary[str, ObservedRun]()  # those below, and those that a trial still waits on
        self._open = OrderedDict[str, ObservedRun]()
        self._finished = deque[ObservedRun]()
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
            self._keep(self._open, run.id, run)
        return run

    @property
    def kept_runs(self) -> int:
        """How many runs it holds, open and finished."""
        return len(self._open) + len(self._finished)

    def allow(self, runs: int) -> None:
        """Keep no more than this many finished runs from now on, and as many open ones."""
        self.allowed_runs = runs
        while len(self._finished) > runs:
            self._drop_finished()
        while len(self.recent) > runs:
            self._drop_recent()
        for table in (self._open, self._run_of_trace):
            while len(table) > max(runs, _FEWEST_OPEN):
                table.popitem(last=False)

    def target_of(self, key: Key) -> Target | None:
        """A stream's target, as a sample names it."""
        measure = self.measures.get(key.measure)
        return sampled_target(measure, key) if measure else None

    def is_sampled(self, run: ObservedRun, key: Key | None = None) -> bool:
        """Whether a run counts: towards the whole service, or in a stream in which it has events."""
        if self.sample is WHOLE or (key and self.measures[key.measure].signal == "logs"):  # every log record is read
            return True
        return self.sample.has(run.id, run.began, self.target_of(key) if key and key in run.tallies else None)

    def open_runs(self) -> Iterable[ObservedRun]:
        """The kept runs that have not finished."""
        return self._open.values()

    def finished_since(self, time: float) -> Iterator[ObservedRun]:
        """The kept runs that finished at this time or later, the latest first."""
        return takewhile(lambda run: (run.finished_at or 0) >= time, reversed(self._finished))

    def threshold(self, key: Key, run_name: str) -> float | None:
        """The size above which a stream's event is bad in such runs: configured, learned, or as yet unknown."""
        measure = self.measures[key.measure]
        return measure.threshold or self.baseline.threshold(size_series(measure, key.target, run_name), measure)

    def run_timeout(self, run_name: str) -> float:
        """How long a run may take before it is overdue."""
        healthy = self.baseline.get(duration_series(run_name))
        alike = (run for run in self.recent if without_ids(run.name) == without_ids(run_name))
        durations = sorted(run.closing.duration for run in alike if run.closing)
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
        if names.FORK_OF in attributes or self._is_history(span.start + span.duration, span.received or now, now):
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
                    self._keep(self._run_of_trace, span.trace_id, run)
            run.version = span.version
            began = span.start if -_SKEW < arrived - end < _SKEW else arrived - span.duration
            if began < run.began:
                run.began = began
            if kind in _CALLS:
                run.calls += 1
                run.note_call(span, kind)
            if kind == names.MODEL_CALL and len(run.models) < _MAX_MODELS:
                # A backup is an effect of its model's fault, and must not look like the cause.
                sent = None if names.FAILOVER in attributes else attributes.get(names.REQUEST_MODEL)
                model = sent or attributes.get(names.MODEL)
                if model and model not in run.models:
                    run.models += (label(model),)
            if span.error and run.models_at_error is None:
                run.models_at_error = run.models
            if span.closes_run and run.closing is None:
                run.closing = without_content(span)
                run.name = label(attributes.get(names.RUN_NAME, span.name))
            elif not run.name and names.RUN_NAME in attributes:
                run.name = label(attributes[names.RUN_NAME])
        if run.session is None and (session := attributes.get(names.SESSION)) is not None:
            run.session = label(session)
        self._count(run, span, self._by_kind.get(kind if isinstance(kind, str) else None, self._by_kind[None]), now)

    def add_open_call(self, call: OpenCall, reported_at: float, now: float) -> None:
        """Count a call that has not ended as slow, once it has outlasted its threshold. Its span may never come."""
        one = next((one for one in self._by_kind.get(call.kind, ()) if one.size and one.kind == call.kind), None)
        if one is None or not 0 <= call.seconds < _LONGEST_CALL:
            return
        run_name = label(call.run_name or "")
        key, _ = one.stream(call.target, run_name)
        if call.seconds <= (self.threshold(key, run_name) or inf):
            return
        if not self.sample.has(call.run_id, reported_at - call.seconds, self.target_of(key)):
            return  # guards report the slow calls of every run, and the quick calls of this one are not read
        run = self.run(call.run_id)
        if run.finished_at is not None or call.span_id in run.counted_open or len(run.counted_open) >= MAX_HELD:
            return
        if run.began == inf:
            self._new.append(run)
        run.began = min(run.began, reported_at - call.seconds)
        run.name = run.name or run_name
        if run.session is None and call.session is not None:
            run.session = label(call.session)
        run.counted_open += (label(call.span_id),)
        if tally := self.tallies.of(run, key, one, now):
            tally.add(bad=True, stopped=False)
        run.due = now
        heapq.heappush(self._due, (now, next(self._serial), run))

    def add_log(self, log: Log, now: float) -> None:
        """Count a log record towards its run, or as a unit of its own if it has none."""
        if not any(one.event(log) for one in self._for_logs) or self._is_history(log.time, now, now):
            return
        if run_id := log.attributes.get(names.RUN_ID):
            run = self.run(str(run_id))
        elif (known := self._run_of_trace.get(log.trace_id or "")) is not None:
            run = known
        else:  # a unit of its own
            run = ObservedRun(f"log-{now}-{next(self._serial)}", began=now, arrived=log.time, finished_at=now)
            self._add_recent(run)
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
            for name in run.own_scores:  # not early, but later than its run was kept
                self.baseline.count_scoring("", name, now)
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
            if run.unjudged:
                self.tallies.count_held(run, self.sample, now)
            if run.closing and run.finished_at is None:
                self._finish(run, run.closing, now)
                finished.append(run)
        if self.tallies.kept > self._allowed_tallies():
            self._shed()
        new = self._new
        self._new = []
        self._touched = {}
        return new, finished, self._unshown(ready)

    def _is_history(self, time: float, arrived: float, now: float) -> bool:
        if arrived - time < HISTORY + self.clock_behind:
            return False
        self.history_at = now
        return True

    def _keep(self, runs: OrderedDict[str, ObservedRun], key: str, run: ObservedRun) -> None:
        runs[key] = run
        if len(runs) > max(self.allowed_runs, _FEWEST_OPEN):
            runs.popitem(last=False)

    def _drop_finished(self) -> None:
        self.tallies.kept -= len(self._finished.popleft().tallies)

    def _add_recent(self, run: ObservedRun) -> None:
        room = min(RECENT, self.allowed_runs)
        if len(self.recent) >= room:
            self._drop_recent()
        self.recent.append(run)
        if run.session:
            run.turn = self._sessions[run.session]
            run.heavy = run.turn >= min(_HEAVY, room // 3)
            self._sessions[run.session] += 1

    def _drop_recent(self) -> None:
        if session := self.recent.popleft().session:
            self._sessions[session] -= 1
            if self._sessions[session] <= 0:
                del self._sessions[session]

    def _allowed_tallies(self) -> int:
        return min(_MAX_TALLIES, _TALLIES_A_RUN * max(self.allowed_runs, _FEWEST_OPEN))

    def _shed(self) -> None:
        """Let the oldest runs go, the finished ones first, until there is room for more."""
        self.tallies.kept = sum(len(run.tallies) for run in (*self._finished, *self._open.values()))
        while self.tallies.kept > self._allowed_tallies() * 3 // 4:
            oldest = self._finished.popleft() if self._finished else self._open.popitem(last=False)[1]
            self.tallies.kept -= len(oldest.tallies)

    def _count(self, run: ObservedRun, record: Span | Log, measures: list[CompiledMeasure], now: float) -> None:
        self._touched[run] = None
        if not run.span_id:
            run.trace_id = record.trace_id or ""
            run.span_id = record.span_id or ""
        self.tallies.count(run, record, measures, self.sample, now)

    def _unshown(self, runs: list[ObservedRun]) -> list[Observation]:
        found = []
        for run in runs:
            for key, tally in run.tallies.items():
                if (events := tally.events - tally.events_shown) and self.is_sampled(run, key):
                    found.append(Observation(key, run, (tally.bad - tally.bad_shown) / events))
                    run.shown = True
                    tally.events_shown = tally.events
                    tally.bad_shown = tally.bad
                    if key.measure in self._relative:
                        rate = self.baseline.rate(key, run.name)
                        tally.usual = rate.share if rate.runs >= FEWEST else tally.bad / tally.events
        return found

    def _add_score(self, run: ObservedRun, span: Span, now: float) -> None:
        name = span.attributes.get(names.SCORE_NAME)
        value = span.attributes.get(names.SCORE_VALUE)
        if not isinstance(name, str) or not name or not isinstance(value, int | float) or not 0 <= value <= 1:
            return
        name = label(name)
        run.scores[name] = value
        if picked_by := span.attributes.get(names.JUDGE_PICKED_BY):
            run.judge_score = name
            run.is_judged_for_rollout = picked_by == names.ROLLOUT
        run.arrived = span.received or span.start
        if run.finished_at is None and run.began == inf:
            self._early_scores.append((now, run))
        elif run.finished_at is not None and self._stands_for_its_name(run):
            self._score_delays.append(now - run.finished_at)
            if name in run.own_scores:
                self.baseline.count_scoring(run.name, name, now)
            self.baseline.add(SCORE_DELAYS, now - run.finished_at, now)
            self.baseline.add(loss_series(name, run.name), 1 - value, now)
            self.baseline.add(sign_series(low_score_sign(name)), value < LOW_SCORE, now)

    def _finish(self, run: ObservedRun, closing: Span, now: float) -> None:
        run.finished_at = now
        self._open.pop(run.id, None)
        self._finished.append(run)
        if len(self._finished) > self.allowed_runs:
            self._drop_finished()
        if self.is_sampled(run):
            self._add_recent(run)
        if self._stands_for_its_name(run):
            self._learn_ending(run, closing, now)

    def _stands_for_its_name(self, run: ObservedRun) -> bool:
        """One that was read because it calls a rare tool is not like the other runs of its name."""
        return self.sample is WHOLE or self.sample.has(run.id, run.began, Target(names.RUN_NAME, run.name))

    def _learn_ending(self, run: ObservedRun, closing: Span, now: float) -> None:
        self._endings += 1
        if self._endings % 20 == 0:
            self.fixed_sessions = fixed_sessions(self.recent)
        learn = self.baseline.add
        if closing.attributes.get(names.BLAMELESS) != signs.CANCELLED:  # or a hang would pass for the usual length
            learn(duration_series(run.name), closing.duration, now)
        for score in (None, *run.own_scores):
            self.baseline.count_scoring(run.name, score, now)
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
