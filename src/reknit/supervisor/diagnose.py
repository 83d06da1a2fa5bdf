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


def causes(alarm: Alarm, measures: Mapping[str, Measure]) -> Iterator[Alarm]:
    """The other failures that could have produced this one and go with it, run for run. The deepest comes first."""
    if alarm.measure.failure in _ROOTS:
        return
    order = sorted(measures, key=lambda measure_id: measures[measure_id].failure not in _ROOTS)
    upstream = order[: order.index(alarm.key.measure)]
    bad, good = alarm.bad_runs, [run for run in alarm.runs if run.share(alarm.key) == 0]
    suffered = Counter(key for run in bad for key in run.tallies if key.measure in upstream and run.suffered(key))
    for key in sorted(suffered, key=lambda key: (upstream.index(key.measure), -suffered[key])):
        among_bad = suffered[key] / len(bad)
        among_good = sum(run.suffered(key) for run in good) / len(good) if good else 0.0
        # When a fault touches every run there is nothing to contrast. If it is not the cause, the symptom will
        # outlast its cure and get an incident then.
        if among_bad >= _MOST and (among_bad - among_good >= 0.25 or among_bad > 0.95):
            yield Alarm.over(alarm.runs, key, measures[key.measure], alarm.onset)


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
