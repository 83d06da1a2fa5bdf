"""Whether an alarm is a rollout's doing."""

from collections.abc import Callable, Iterable
from math import log
from typing import Final, Literal

from reknit.measures.stats import Mean, log_fisher
from reknit.store.rollouts import RolloutChange
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.runs import ObservedRun
from reknit.supervisor.rollouts import changes

Blame = Literal["caused", "suspected", "cleared"]

_BY_CHANCE: Final = log(0.002)  # each alarm is another look, so this is stricter than a verdict
_NEARLY_ALL: Final = 0.9


def blame(
    alarm: Alarm,
    change: RolloutChange,
    since: float,
    recent: Iterable[ObservedRun],
    is_treated: Callable[[ObservedRun], bool],
) -> Blame:
    """Compare the sides in the alarm's own measure, session by session, over the runs since a time.

    A rollout is only `suspected` where the fault is all in runs that had the change, but too few others have run.
    """
    if alarm.measure.is_absence or alarm.measure.target_kind == "session":
        return "cleared"
    units: dict[bool, dict[str, Mean]] = {True: {}, False: {}}
    changed = set[str]()  # the units in which the fault struck a run that may have had the change
    for run in dict.fromkeys([*(run for run in recent if (run.finished_at or 0) >= since), *alarm.runs]):
        if (share := run.share(alarm.key)) is not None:
            units[is_treated(run)].setdefault(run.unit, Mean()).add(share)
            if share and is_treated(run) and (not run.closing or changes.concerns(change, run)):
                changed.add(run.unit)
    treated, control = ([unit.total / unit.count for unit in units[side].values()] for side in (True, False))
    if control and sum(control) / len(control) > alarm.measure.limit:
        return "cleared"  # it would be a fault without the rollout
    bad = sum(share > 0 for share in treated)
    all_bad = bad + sum(share > 0 for share in control)
    if log_fisher(bad, len(treated) - bad, all_bad, len(treated) + len(control) - all_bad) <= _BY_CHANCE:
        return "caused"
    return "suspected" if changed and len(changed) >= _NEARLY_ALL * all_bad else "cleared"
