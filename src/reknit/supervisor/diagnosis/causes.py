"""Diagnose: tell a cause from its symptoms, so that one fault gives one incident."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Final

from reknit.measures.definitions import Measure
from reknit.measures.stats import confidence_over
from reknit.protocol import names
from reknit.store.incidents import AppliedCure, Incident
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.runs import Key, ObservedRun
from reknit.supervisor.diagnosis.failures import Sides

_MOST: Final = 0.7
_NEARLY_ALL: Final = 0.9
_SURE: Final = 0.95
_DEFER: Final = 300.0


def causes(
    alarm: Alarm,
    measures: Mapping[str, Measure],
    recent: Sequence[ObservedRun],
    stopping: Collection[Key],
    known: Collection[Key] = (),
) -> Iterator[Alarm]:
    """The other failures that could have produced this one and go with it, run for run. The deepest comes first.

    `stopping` are the streams whose cure cuts runs short: only there does a stopped run count as one of theirs.
    `known` are those of which this one is already a symptom.
    """
    order = _order(measures)
    for key in sorted(_suffered(alarm, stopping), key=lambda key: order.index(key.measure)):
        if _explains(key, alarm, measures, stopping) or (key in known and _may_still_explain(key, alarm, stopping)):
            cause = _across_service(key, alarm, measures, recent)
            if cause.over_limit or not cause.measure.is_relative:  # at its healthy share, however high, it is no cause
                yield cause


def symptoms(alarm: Alarm, measures: Mapping[str, Measure], recent: Sequence[ObservedRun]) -> Iterator[Alarm]:
    """The other measures that this failure has taken over their limits, whether or not they have alarmed yet."""
    for key in _suffered(alarm):
        if measures[key.measure].is_root_cause:  # its own alarm settles whether it gets an incident
            continue
        other = _across_service(key, alarm, measures, recent)
        if other.measure.target_kind != "session" and other.over_limit and _explains(alarm.key, other, measures):
            yield other


def _order(measures: Mapping[str, Measure]) -> list[str]:
    return sorted(measures, key=lambda measure_id: not measures[measure_id].is_root_cause)


def _hit(run: ObservedRun, key: Key, stopping: Collection[Key]) -> bool:
    return run.suffered(key) if key in stopping else bool(run.share(key))


def _suffered(alarm: Alarm, stopping: Collection[Key] = ()) -> list[Key]:
    """What else went wrong in the alarm's bad runs, the commonest first."""
    counts = Counter(
        key for run in alarm.bad_runs for key in run.tallies if key != alarm.key and _hit(run, key, stopping)
    )
    return [key for key, _ in counts.most_common(20)]


def _explains(cause: Key, effect: Alarm, measures: Mapping[str, Measure], stopping: Collection[Key] = ()) -> bool:
    order = _order(measures)
    bad = effect.bad_runs
    if effect.measure.is_root_cause:
        return _fails_inside(cause, measures[cause.measure], effect)
    if not bad or order.index(cause.measure) >= order.index(effect.key.measure):
        return False
    good = [run for run in effect.runs if run.share(effect.key) == 0]
    among_bad = sum(_hit(run, cause, stopping) for run in bad) / len(bad)
    among_good = sum(_hit(run, cause, stopping) for run in good) / len(good) if good else 0.0
    # When a fault touches every run there is nothing to contrast. If it is not the cause, the symptom will
    # outlast its cure and get an incident then.
    return among_bad >= _MOST and (among_bad - among_good >= 0.25 or among_bad > 0.95)


def _may_still_explain(cause: Key, effect: Alarm, stopping: Collection[Key]) -> bool:
    """A symptom alarms again every few runs, so some alarm will by chance have too few runs of its cause."""
    bad = effect.bad_runs
    unexplained = sum(not _hit(run, cause, stopping) for run in bad)
    return confidence_over(unexplained, len(bad), 1 - _MOST) < _SURE


def _fails_inside(cause: Key, measure: Measure, effect: Alarm) -> bool:
    """Whether a tool fails because a tool or a model that it calls does."""
    outer = Sides(effect.key, effect.measure.target_kind, effect.bad_runs, ())
    own = sum((one.kind, one.target) == (measure.target_kind, cause.target) for one in outer.failures_inside())
    return measure.is_root_cause and own > _NEARLY_ALL * len(outer.failures())


def _across_service(key: Key, alarm: Alarm, measures: Mapping[str, Measure], recent: Sequence[ObservedRun]) -> Alarm:
    """Another stream over the same time. The alarm's own runs may be an unusual part of it."""
    since = [run for run in recent if (run.finished_at or 0) >= alarm.onset]
    runs = tuple(run for run in dict.fromkeys([*since, *alarm.runs]) if key in run.tallies)
    return Alarm.over(runs, key, measures[key.measure], alarm.onset)


def independent_faults(
    applied: AppliedCure, own: Key, others: Mapping[Key, Incident], recent: Sequence[ObservedRun]
) -> Iterator[Key]:
    """The faults of other models and tools that strike runs without this cure too, and so are not its doing."""
    # An outside action reaches every run, so until it is proved, nothing clears it of a fault that began under it.
    is_answerable = applied.kind.applied_by != "guard" and applied.judgement.verdict != "healed"
    for key, incident in others.items():
        if incident.target_kind not in ("model", "tool") or key.target == own.target:
            continue
        if is_answerable and incident.onset >= applied.started_at:
            continue
        since = (run for run in recent if (run.finished_at or 0) >= incident.onset)
        shares = (run.share(key) for run in since if not run.lists(names.TREATED, applied.id))
        untreated = [share for share in shares if share is not None]
        if sum(untreated) >= max(2.0, incident.limit * len(untreated)):
            yield key


class Deferrals:
    """Alarms that a cure in force may have caused wait for that cure's own trial, but only while that is plausible."""

    def __init__(self) -> None:
        self._waiting: dict[Key, tuple[float, float, int]] = {}  # the first onset, the last alarm, and how many

    def defer(
        self, alarm: Alarm, applied_cures: Sequence[AppliedCure], recent: Sequence[ObservedRun], now: float
    ) -> bool:
        """Whether this alarm should wait, since one of these cures may have caused it."""
        self._waiting = {key: entry for key, entry in self._waiting.items() if entry[1] > now - 6 * _DEFER}
        if not alarm.measure.is_outcome:
            applied_cures = [applied for applied in applied_cures if _may_be_side_effect(alarm, applied)]
            if not applied_cures:
                return False
        since, _, alarms = self._waiting.get(alarm.key, (alarm.onset, now, 0))
        self._waiting[alarm.key] = since, now, alarms + 1
        bad = alarm.bad_runs
        later = [run for run in recent if (run.finished_at or 0) >= since]
        for applied in applied_cures:
            if sum(run.lists(names.TREATED, applied.id) for run in bad) < _MOST * len(bad):
                continue
            if applied.ended_at is not None:  # its runs are still ending
                return True
            shares = (run.share(alarm.key) for run in later if not run.lists(names.TREATED, applied.id))
            untreated = [share for share in shares if share is not None]
            spared = sum(untreated) < 0.7 * alarm.measure.limit * len(untreated)
            affected = len(untreated) >= 5 and sum(untreated) >= alarm.measure.limit * len(untreated)
            # A trial that is still to give its verdict has a large holdout, and a deadline.
            until = since + _DEFER if applied.judgement.verdict else applied.deadline
            unknown = not affected and (alarms < 2 or (applied.holdout > 0 and now < until))
            if spared or unknown:
                return True
        return False


def _may_be_side_effect(alarm: Alarm, applied: AppliedCure) -> bool:
    """Whether only runs under a cure show a fault, while that cure is on trial or has just been taken back."""
    bad = alarm.bad_runs
    is_in_doubt = applied.ended_at is not None or (applied.judgement.verdict is None and applied.holdout > 0)
    treated = sum(run.lists(names.TREATED, applied.id) for run in bad)
    return bool(bad) and is_in_doubt and treated >= _NEARLY_ALL * len(bad)


def notes(suspects: Sequence[Alarm], symptom: Alarm | None) -> list[str]:
    """What else went wrong in an alarm's runs, in sentences that follow its diagnosis."""
    found = [f"It was found through {symptom.measure.failure}, whose bad runs are the same ones."] if symptom else []
    return found + [f"The same runs show {one.measure.failure} on {one.key.target}." for one in suspects[:2]]
