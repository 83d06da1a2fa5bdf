"""Diagnose: tell a cause from its symptoms, so that one fault gives one incident."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

from reknit.core import names
from reknit.core.measures import SILENCE, Measure
from reknit.supervisor.detect import Alarm
from reknit.supervisor.runs import Key, Run

_ROOTS: Final = ("tool_errors", "model_errors")  # they come from outside the agent, so nothing in it causes them
_OUTCOMES: Final = ("run_failures", "quality_drop")
_MOST: Final = 0.7


def causes(alarm: Alarm, measures: Mapping[str, Measure], recent: Sequence[Run]) -> Iterator[Alarm]:
    """The other failures that could have produced this one and go with it, run for run. The deepest comes first."""
    order = _order(measures)
    for key in sorted(_suffered(alarm), key=lambda key: order.index(key.measure)):
        if _explains(key, alarm, measures):
            yield _across_service(key, alarm, measures, recent)


def symptoms(alarm: Alarm, measures: Mapping[str, Measure], recent: Sequence[Run]) -> Iterator[Alarm]:
    """The other measures that this failure has taken over their limits, whether or not they have alarmed yet."""
    for key in _suffered(alarm):
        other = _across_service(key, alarm, measures, recent)
        if other.measure.target_kind != "session" and other.over_limit and _explains(alarm.key, other, measures):
            yield other


def _order(measures: Mapping[str, Measure]) -> list[str]:
    return sorted(measures, key=lambda measure_id: measures[measure_id].failure not in _ROOTS)


def _suffered(alarm: Alarm) -> list[Key]:
    """What else went wrong in the alarm's bad runs, the commonest first."""
    counts = Counter(key for run in alarm.bad_runs for key in run.tallies if key != alarm.key and run.suffered(key))
    return [key for key, _ in counts.most_common(20)]


def _explains(cause: Key, effect: Alarm, measures: Mapping[str, Measure]) -> bool:
    order, bad = _order(measures), effect.bad_runs
    if not bad or effect.measure.failure in _ROOTS or order.index(cause.measure) >= order.index(effect.key.measure):
        return False
    good = [run for run in effect.runs if run.share(effect.key) == 0]
    among_bad = sum(run.suffered(cause) for run in bad) / len(bad)
    among_good = sum(run.suffered(cause) for run in good) / len(good) if good else 0.0
    # When a fault touches every run there is nothing to contrast. If it is not the cause, the symptom will
    # outlast its cure and get an incident then.
    return among_bad >= _MOST and (among_bad - among_good >= 0.25 or among_bad > 0.95)


def _across_service(key: Key, alarm: Alarm, measures: Mapping[str, Measure], recent: Sequence[Run]) -> Alarm:
    """Another stream over the same time. The alarm's own runs may be an unusual part of it."""
    since = [run for run in recent if (run.finished_at or 0) >= alarm.onset]
    runs = tuple(run for run in dict.fromkeys([*since, *alarm.runs]) if key in run.tallies)
    return Alarm.over(runs, key, measures[key.measure], alarm.onset)


def may_be_harm(alarm: Alarm, lease_id: str, recent: Sequence[Run]) -> bool:
    """Whether a cure in force could be behind this alarm. If so, its own trial is the one to say."""
    if alarm.measure.failure not in _OUTCOMES:
        return False
    bad = alarm.bad_runs
    if sum(run.lists(names.TREATED, lease_id) for run in bad) < _MOST * len(bad):
        return False
    untreated = _shares(recent, alarm.key, lease_id, since=alarm.onset)
    return len(untreated) < 5 or sum(untreated) / len(untreated) < alarm.measure.limit


def _shares(runs: Sequence[Run], key: Key, lease_id: str, since: float) -> list[float]:
    return [
        share
        for run in runs
        if (run.finished_at or 0) >= since
        and not run.lists(names.TREATED, lease_id)
        and (share := run.share(key)) is not None
    ]


def account(
    alarm: Alarm, suspects: Sequence[Alarm], symptom: Alarm | None, recent: Sequence[Run]
) -> tuple[str, dict[str, Any]]:
    """The diagnosis in words, and the evidence for it."""
    if alarm.measure.failure == SILENCE:
        return "The evidence source is answering, and the service neither said goodbye nor is idle.", {}
    sentences = [f"Confidence that the share is over its limit: {alarm.confidence:.0%}."]
    if symptom:
        sentences.append(f"It was found through {symptom.measure.failure}, whose bad runs are the same ones.")
    sentences += [f"The same runs show {one.measure.failure} on {one.key.target}." for one in suspects[:2]]
    return " ".join(sentences), {"confidence": alarm.confidence}
