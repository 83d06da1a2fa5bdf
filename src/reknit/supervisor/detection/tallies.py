"""Judges each record under each measure, and counts it in its run."""

from collections.abc import Iterable, Sequence
from typing import Final

from reknit.evidence.attributes import label
from reknit.evidence.samples import WHOLE, Sample, Target
from reknit.measures.definitions import Measure
from reknit.protocol import names
from reknit.protocol.records import Log, Span
from reknit.protocol.run_names import without_ids
from reknit.supervisor.detection.baseline import MAX_SERIES, Baseline, duration_series
from reknit.supervisor.detection.compiled import CompiledMeasure
from reknit.supervisor.detection.healthy_values import FEWEST
from reknit.supervisor.detection.runs import EventCount, Key, ObservedRun, without_content

MAX_HELD: Final = 200  # calls of one run that wait for its name, or that were counted while open
_MAX_STREAMS: Final = 1000  # that one run's calls count in; each tool or model takes two
_JITTER: Final = 0.25  # seconds


class Tallies:
    """The counting of good and bad events in one service's runs."""

    def __init__(self, measures: Iterable[CompiledMeasure], baseline: Baseline) -> None:
        self.kept = 0  # tallies in all runs; whoever drops a run takes its own off
        self.cut_at = 0.0  # when a run last called more tools and models than are counted
        self._measures = {one.measure.id: one for one in measures}
        self._baseline = baseline
        self._run_targets: dict[str, str] = {}  # by run name without its ids

    def count(
        self, run: ObservedRun, record: Span | Log, measures: Sequence[CompiledMeasure], sample: Sample, now: float
    ) -> None:
        """Count a record under those of the measures of which it is an event."""
        for one in measures:
            if not (one.event(record) or self._has_hung(run, one, record)) or one.target(record) is None:
                continue
            if one.size and run.closing is None and not run.name and _hold(run, one, record):
                continue
            self._tally(run, one, record, sample, now)

    def count_held(self, run: ObservedRun, sample: Sample, now: float) -> None:
        """Count the calls that waited for their run's name."""
        held = run.unjudged or ()
        run.unjudged = None
        for measure_id, span in held:
            self._tally(run, self._measures[measure_id], span, sample, now)

    def of(self, run: ObservedRun, key: Key, one: CompiledMeasure, now: float) -> EventCount | None:
        """A run's tally in a stream, or None if it has too many."""
        tally = run.tallies.get(key)
        if tally is None:
            if len(run.tallies) >= _MAX_STREAMS and one.kind != names.RUN:
                self.cut_at = now
                return None
            tally = EventCount()
            run.tallies[key] = tally
            self.kept += 1
        return tally

    def _has_hung(self, run: ObservedRun, one: CompiledMeasure, record: Span | Log) -> bool:
        """Whether a run was cancelled after nine in ten would have ended, and in no call that could be blamed."""
        if one.hung is None or not isinstance(record, Span) or not one.hung(record):
            return False
        healthy = self._baseline.get(duration_series(run.name))
        usual = healthy.usual() if healthy.seen >= FEWEST else None
        in_a_call = any(call.ended > record.start + record.duration - _JITTER for call in run.last_calls.values())
        return usual is not None and record.duration > usual[1] + _JITTER and not in_a_call

    def _tally(self, run: ObservedRun, one: CompiledMeasure, record: Span | Log, sample: Sample, now: float) -> None:
        target = str(one.target(record))
        if one.measure.target_key == names.RUN_NAME:
            target = self._run_target(label(target))
        key, series = one.stream(target, run.name)
        learns = sample is WHOLE or sample.has(run.id, run.began, sampled_target(one.measure, key))
        bad = self._is_too_large(one, record, series, now, learns=learns) if one.size else one.bad(record)
        if one.hung and one.hung(record):
            bad = True
        if bad is None or (one.size and record.span_id in run.counted_open):
            return
        if bad and record.span_id and record.trace_id == run.trace_id and not _any_bad(run):
            run.span_id = record.span_id
        if tally := self.of(run, key, one, now):
            tally.add(bad, one.stopped(record))

    def _run_target(self, run_name: str) -> str:
        """A run's target. Names that differ by an id share one, while `report 2024` alone keeps its name."""
        kind = without_ids(run_name)
        if kind == run_name or (kind not in self._run_targets and len(self._run_targets) >= MAX_SERIES):
            return kind
        if self._run_targets.setdefault(kind, run_name) != run_name:
            self._run_targets[kind] = kind
        return self._run_targets[kind]

    def _is_too_large(
        self, one: CompiledMeasure, record: Span | Log, series: str, now: float, *, learns: bool
    ) -> bool | None:
        """Judge an event by its size, and learn from it. A call that was cancelled early is no evidence: None."""
        measure = one.measure
        assert one.size and measure.size
        healthy = self._baseline.sizes(series)
        threshold = measure.threshold or (healthy.threshold(measure.size) if healthy else None)
        size = one.size(record)
        if not isinstance(size, (int, float)):
            return one.always_bad(record)
        too_large = threshold is not None and size > threshold
        if one.cancelled(record):
            patience = healthy.cancelled_threshold(measure.size) if healthy else None
            return True if too_large or (patience is not None and size > patience) else None
        if learns:
            self._baseline.add_size(series, size, now, measure)
        return too_large or one.always_bad(record)


def sampled_target(measure: Measure, key: Key) -> Target | None:
    """A stream's target, as a sample names it."""
    return Target(measure.target_key, key.target) if measure.target_key else None


def _hold(run: ObservedRun, one: CompiledMeasure, record: Span | Log) -> bool:
    """Keep a call until its run's name is known, which another instrumentor gives only on the run's own span."""
    if not isinstance(record, Span) or len(run.unjudged or ()) >= MAX_HELD:
        return False
    run.unjudged = run.unjudged or []
    run.unjudged.append((one.measure.id, without_content(record)))
    return True


def _any_bad(run: ObservedRun) -> bool:
    return any(tally.bad for tally in run.tallies.values())
