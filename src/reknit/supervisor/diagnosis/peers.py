"""How other services fare with the same model or tool."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Final, NamedTuple

from reknit.protocol.records import Scope
from reknit.supervisor.detection.runs import Key, ObservedRun
from reknit.supervisor.diagnosis.origin import Peers, symptom

_MOST_READ: Final = 100  # services whose latest runs are read; the rest count by their incidents alone
_LATEST: Final = 12  # runs of each
_FEWEST_BAD: Final = 3
_FEWEST_WELL: Final = 6
_LATELY: Final = 120.0


class Peer(NamedTuple):
    """What is looked at of another service."""

    scope: Scope
    has_incident: bool  # in the same stream
    recent: Sequence[ObservedRun]


def count_peers(key: Key, peers: Iterable[Peer], since: float) -> Peers:
    """How many services show the stream's fault too, and how many have been well in it since this time."""
    failing: dict[str, str] = {}
    well = set()
    for place, peer in enumerate(peers):
        latest = list(islice(reversed(peer.recent), _LATEST if place < _MOST_READ else 0))
        shares = [(run.began, share) for run in latest if (share := run.share(key)) is not None]
        bad = sum(bool(share) for began, share in shares if began >= since - _LATELY)
        is_reporting = bool(peer.recent) and peer.recent[-1].began >= since - _LATELY
        if (peer.has_incident and is_reporting) or bad >= max(_FEWEST_BAD, len(shares) / 3):
            failures = (one for run in latest if run.share(key) for one in run.profile.failures)
            failing[peer.scope.service] = symptom([one for one in failures if one.target == key.target])
        elif not bad and sum(began >= since for began, _ in shares) >= _FEWEST_WELL:
            well.add(peer.scope.service)
    return Peers(tuple(failing.values()), len(well - failing.keys()))
