"""Which service a score counts towards. It may come from another, such as the one that collects feedback."""

from collections.abc import Iterable
from math import inf
from typing import Final

from reknit.evidence.attributes import label
from reknit.protocol import names
from reknit.protocol.records import Scope, Span
from reknit.supervisor.detection.aggregator import RunAggregator

_LATELY: Final = 30.0  # seconds; a score that a sample shows less often would take too long to raise an alarm there


class ScoreOwners:
    """Finds the service that has a score's run, and remembers whose runs each sender has been scoring."""

    def __init__(self) -> None:
        self._latest: dict[tuple[Scope, str], tuple[RunAggregator, float]] = {}  # by sender and score

    def owner(
        self, score: Span, sender: RunAggregator | None, services: Iterable[RunAggregator], now: float
    ) -> RunAggregator | None:
        """The service that has the run, or else the sender. None if the run is one that a sample leaves out."""
        if sender and sender.knows(score.run_id):
            return sender
        source = score.scope, label(score.attributes.get(names.SCORE_NAME))
        if owner := next((one for one in services if one.knows(score.run_id)), None):
            self._latest[source] = owner, now
            return owner
        usual, seen_at = self._latest.get(source, (None, -inf))
        is_left_out = usual and seen_at > now - _LATELY and not usual.sample.has(score.run_id, score.start)
        return None if is_left_out else sender

    def tidy(self, now: float) -> None:
        """Forget the senders that have scored no other service's run lately."""
        self._latest = {source: latest for source, latest in self._latest.items() if latest[1] > now - _LATELY}
