"""What `reknit status` says of detection: what is still being learned, and which bounds are biting."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from reknit.common.figures import counted, number
from reknit.common.time import format_duration
from reknit.evidence.sampler import MAX_TARGETS
from reknit.protocol.records import Scope
from reknit.supervisor.detection.aggregator import HISTORY, RECENT, RunAggregator
from reknit.supervisor.detection.baseline import MAX_SERIES, SIZE
from reknit.supervisor.detection.healthy_values import BLOCK, FEWEST

NOTES_KEY: Final = "detection notes"  # their key in the state store
LATELY: Final = 600.0  # seconds for which a bound that has bitten is reported
_MOST_NAMED: Final = 4  # in one sentence
_MOST_LINES: Final = 20


@dataclass(frozen=True, slots=True)
class DetectionNotes:
    """Sentences on what detection cannot see yet, or cannot see for want of room."""

    learning: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def detection_notes(aggregators: Mapping[Scope, RunAggregator], warnings: Sequence[str], now: float) -> DetectionNotes:
    """The notes on these services, after the loop's own `warnings`."""
    learning: list[str] = []
    for scope, aggregator in sorted(aggregators.items(), key=lambda item: -item[1].last_seen):
        if len(learning) >= _MOST_LINES:
            learning.append("Services that reported less lately are not listed.")
            break
        learning += (f"{scope}: {sentence}" for sentence in _learning(aggregator))
    return DetectionNotes(tuple(sorted(learning)), (*warnings, *_bounds(aggregators, now)))


def _learning(aggregator: RunAggregator) -> Iterator[str]:
    unjudged = []
    early = []
    for name, series in aggregator.baseline.series.items():
        if series.count or not name.startswith(SIZE):
            continue
        measure_id, _, rest = name.removeprefix(SIZE).partition(" ")
        target, _, run_name = rest.partition("\n")
        measure = aggregator.measures.get(measure_id)
        if measure is None or measure.threshold is not None:
            continue
        stream = f"{measure.failure} on {target}" + (f" in {run_name}" if run_name else "")
        if series.early_count:
            early.append(f"{stream} ({min(series.seen, BLOCK - 1)} of {BLOCK})")
        else:
            unjudged.append(f"{stream} ({series.seen} of {FEWEST})")
    if unjudged:
        yield f"these cannot alarm until more values are seen: {_listed(unjudged)}."
    if early:
        yield f"these alarm only on a large rise until more values are seen: {_listed(early)}."
    scoring = aggregator.baseline.scoring
    if new := [f"{name} ({one.runs:.0f} of {BLOCK})" for name, one in scoring.items() if name and one.runs < BLOCK]:
        yield f"a fault takes longer to detect until more runs of these names are seen: {_listed(new)}."


def _bounds(aggregators: Mapping[Scope, RunAggregator], now: float) -> Iterator[str]:
    since = now - LATELY
    services = [(str(scope), aggregator) for scope, aggregator in aggregators.items()]
    advice = "Keep ids out of the names of runs, tools and models."
    if refused := [name for name, one in services if one.baseline.refused_at > since]:
        yield f"Over {number(MAX_SERIES)} names are in use in {_listed(refused)}; new ones are not learned. {advice}"
    if crowded := [name for name, one in services if one.baseline.crowded_at > since >= one.baseline.refused_at]:
        yield f"There are over {number(MAX_SERIES)} names to learn in {_listed(crowded)}; idle ones give way. {advice}"
    if cut := [name for name, one in services if one.tallies.cut_at > since]:
        yield f"A run of {_listed(cut)} called more tools and models than are counted. {advice}"
    if busy := [f"{name} (1 in {number(one.sample.one_in())})" for name, one in services if one.sample.level()]:
        yield f"Alarms and verdicts rest on a sample of the runs of {_listed(busy)}. Spend and charts count every run."
    if sum(len(one.sample.targets) for _, one in services) >= MAX_TARGETS:
        yield (
            f"Only {MAX_TARGETS} rare tools, models and other targets have samples of their own. "
            "Any other gets one when it fails, but may turn slow or costly unnoticed."
        )
    if late := [name for name, one in services if one.history_at > since]:
        yield (
            f"Telemetry of {_listed(late)} arrived over {format_duration(HISTORY)} after its own time. "
            "It is stored as history, and raises no alarm. If it is not a backfill, check the sender's clock."
        )
    if short := [one.allowed_runs for _, one in services if one.kept_runs >= one.allowed_runs < RECENT]:
        yield (
            f"Memory is shared by so many services that only the latest {counted(min(short), 'run')} are kept for "
            f"{number(len(short))} of them. A mild fault may be missed there, and a late score may not find its run."
        )


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {number(more)} more" if more > 0 else "")
