"""What a fault's runs cannot tell: a change that they do not rule out, or a time in which none came."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import Final

from reknit.explain.splits import FEWEST
from reknit.store.changes import Change, ChangeKind
from reknit.supervisor.changes.versions import uses, versions_of
from reknit.supervisor.detection.runs import Key, ObservedRun

Runs = Sequence[ObservedRun]

_CHANCE: Final = 0.02  # that a fault spares so many runs in a row
_HIGHEST_SHARE: Final = 0.8  # so that this takes at least three
_WITHOUT: Final = 0.2  # of the bad runs, that lack a change which is not their cause
_IDLE: Final = 3600.0  # seconds without a run, and
_IDLE_TIMES: Final = 20.0  # times the usual wait for one


def is_ruled_out(change: Change, runs: Runs, bad: Runs, key: Key) -> bool:
    """Whether an alarm's bad runs lack a change, or runs with it were well for too long before the first of them."""
    exposed = [run for run in runs if run.began >= change.at and uses(run, change, change.after)]
    struck = set(bad).intersection(exposed)
    if not struck or len(bad) - len(struck) >= max(FEWEST, _WITHOUT * len(bad)):
        return True
    first = min(run.began for run in struck)
    before = [bool(run.share(key)) for run in exposed if run.began < first]
    share = min(len(struck) / (len(exposed) - len(before)), _HIGHEST_SHARE)
    if 2 * sum(before) >= share * len(before):  # the fault is older than its alarm, as when that had to wait
        return False
    return (1 - share) ** len(before) < _CHANCE


def unfamiliar_kind(earlier: Runs, bad: Runs) -> ChangeKind | None:
    """A kind of thing of which most bad runs use a version that no earlier run did, though those kept to a few.

    The timeline lists a change only after several sessions, and never one between fingerprints of different keys.
    """
    seen = Counter(version[:3] for run in earlier for version in versions_of(run))
    recurring = Counter(kind for (kind, _, _), runs in seen.items() if runs > 1 for _ in range(runs))
    new = Counter(
        kind
        for run in bad
        for kind in sorted({one.kind for one in versions_of(run, before_error=True) if one[:3] not in seen})
    )
    kinds = (kind for kind, runs in new.most_common() if 2 * runs > len(bad) and 2 * recurring[kind] > len(earlier))
    return next(kinds, None)


def idle_before(onset: float, since: float, runs: Runs) -> float:
    """The seconds of an unusually long time without runs that ended between these two times, or else zero."""
    waits = [(after, after - before) for before, after in pairwise(sorted(run.began for run in runs))]
    longest = max((wait for ended, wait in waits if since <= ended <= onset), default=0.0)
    return longest if longest >= _IDLE and longest >= _IDLE_TIMES * median(wait for _, wait in waits) else 0.0
