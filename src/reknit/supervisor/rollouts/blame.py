"""Whether an alarm is a rollout's doing."""

from collections.abc import Callable, Iterable
from math import log
from typing import Final, Literal

from reknit.measures.stats import Mean, log_fisher
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.runs import ObservedRun

Blame = Literal["caused", "suspected", "cleared"]

_BY_CHANCE: Final = log(0.002)  # each alarm is another look, so this is stricter than a verdict
_NEARLY_ALL: Final = 0.9


def blame(
    alarm: Alarm, since: float, recent: Iterable[ObservedRun], is_treated: Callable[[ObservedRun], bool]
) -> Blame:
    """Compare the sides in the alarm's own measure, session by session, over the runs since a time.

    A rollout is only `suspected` where the fault is all on its side, but too few others have run to tell.
    """
    if alarm.measure.is_absence or alarm.measure.target_kind == "session":
        return "cleared"
    units: dict[bool, dict[str, Mean]] = {True: {}, False: {}}
    for run in dict.fromkeys([*(run for run in recent if (run.finished_at or 0) >= since), *alarm.runs]):
        if (share := run.share(alarm.key)) is not None:
            units[is_treated(run)].setdefault(run.unit, Mean()).add(share)
    treated, control = ([unit.total / unit.count for unit in units[side].values()] for side in (True, False))
    if control and sum(control) / len(control) > alarm.measure.limit:
        return "cleared"  # it would be a fault without the rollout
    bad = sum(share > 0 for share in treated)
    all_bad = bad + sum(share > 0 for share in control)
    if log_fisher(bad, len(treated) - bad, all_bad, len(treated) + len(control) - all_bad) <= _BY_CHANCE:
        return "caused"
    return "suspected" if bad and bad >= _NEARLY_ALL * all_bad else "cleared"
