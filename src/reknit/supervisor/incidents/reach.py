"""Which run names a cure covers, where it would harm those that are healthy."""

from collections.abc import Collection
from typing import Final

from reknit.measures.stats import Mean
from reknit.protocol.run_names import without_ids
from reknit.store.incidents import Incident
from reknit.supervisor.detection.aggregator import RunAggregator
from reknit.supervisor.detection.alarm import Alarm

_MAX_NAMES: Final = 50
_LARGER: Final = 1.2  # times the incident's threshold, beyond which a name's healthy sizes would be cut too
_FEWEST_BAD: Final = 2  # runs, for a name to be added to a cure in force


def names_to_cover(
    incident: Incident, alarm: Alarm, aggregator: RunAggregator, covered: Collection[str] = ()
) -> tuple[str, ...]:
    """Those already covered, and those that have the alarm's fault. It is empty, for all, if they cannot be listed."""
    shares: dict[str, Mean] = {}
    for run in alarm.runs:
        if (share := run.share(alarm.key)) is not None:
            shares.setdefault(without_ids(run.name), Mean()).add(share)
    found = set(covered)
    for name, mean in shares.items():
        is_failing = mean.total > incident.limit * mean.count and (not covered or mean.total >= _FEWEST_BAD)
        threshold = aggregator.threshold(alarm.key, name)
        is_larger = threshold is not None and threshold > _LARGER * (incident.threshold or threshold)
        if is_failing and not is_larger:
            found.add(name)
    return tuple(sorted(found)) if len(found) <= _MAX_NAMES else ()
