"""Stand-ins for the two things that the supervisor does I/O with."""

from collections.abc import Sequence

from reknit.evidence.protocol import Batch, EvidenceError
from reknit.measures.definitions import Measure
from reknit.protocol.leases import Start
from reknit.protocol.records import Log, Span
from reknit.store.incidents import Incident, Message
from reknit.store.rollouts import Rollout
from reknit.store.state import Reported, StateChanges, StateStore


class MemorySource:
    """An evidence source in memory. With `keep`, it holds what has been read, for a supervisor that restarts."""

    lag = 0.0

    def __init__(self, *, keep: bool = True) -> None:
        self.arrived: list[tuple[float, Span | Log]] = []
        self.own_spans: dict[str, Span] = {}
        self.keep = keep
        self._known: set[object] = set()
        self.down = False

    def add(self, record: Span | Log, now: float) -> None:
        """Take in a record, ignoring a repeat."""
        identity = (record.trace_id, record.span_id) if isinstance(record, Span) else repr(record)
        if self.keep:  # without it nothing may grow, and a simulation that long sends nothing twice
            if identity in self._known:
                return
            self._known.add(identity)
        self.arrived.append((now, record))

    def follow(self, since: float, measures: Sequence[Measure]) -> "_Feed":
        """A feed of what arrives from this time on."""
        return _Feed(self, sum(time < since for time, _ in self.arrived))

    def record(self, spans: Sequence[Span]) -> None:
        """Keep the supervisor's own spans."""
        self.own_spans.update((span.span_id, span) for span in spans)

    def trace_url(self, trace_id: str) -> None:
        """Nothing, since no page shows a trace."""
        return


class _Feed:
    def __init__(self, source: MemorySource, position: int) -> None:
        self._source = source
        self._position = position

    def close(self) -> None:
        """It holds nothing."""

    def read(self) -> Batch:
        source = self._source
        if source.down:
            raise EvidenceError("the simulated source is down")
        records = [record for _, record in source.arrived[self._position :]]
        if not source.keep:
            source.arrived.clear()
        self._position = len(source.arrived)
        return Batch(
            spans=[record for record in records if isinstance(record, Span)],
            logs=[record for record in records if isinstance(record, Log)],
        )


class MemoryStateStore(StateStore):
    """Enough of the state store for a supervisor that never restarts. Nothing is delivered."""

    def __init__(self) -> None:
        self._incidents: dict[str, Incident] = {}
        self._rollouts: dict[str, Rollout] = {}
        self._messages: list[tuple[float, Message]] = []
        self._starts: list[Reported] = []
        self._seq = 0

    def lead(self) -> StateStore:
        """Itself, since there is no other leader."""
        return self

    def remembered(self, key: str, kind: type) -> None:
        """Nothing, since no value is kept."""
        return

    def commit(self, changes: StateChanges) -> None:
        """Keep the incidents, the rollouts and the messages."""
        self._incidents.update(changes.incidents)
        self._rollouts.update(changes.rollouts)
        self._messages += [(0.0, message) for message in changes.messages]

    def incidents(self, limit: int = 100) -> list[Incident]:
        """The latest incidents, newest first."""
        return list(reversed(self._incidents.values()))[:limit]

    def open_incidents(self) -> list[Incident]:
        """None, as at a first start."""
        return []

    def closed_since(self, time: float) -> list[Incident]:
        """None, as at a first start."""
        return []

    def rollouts_since(self, time: float) -> list[Rollout]:
        """None, as at a first start."""
        return []

    def rollout(self, rollout_id: str) -> Rollout | None:
        """The rollout with this id, if there is one."""
        return self._rollouts.get(rollout_id)

    def recall(self, prefix: str, kind: type) -> dict:
        """Nothing, since no value is kept."""
        return {}

    def add_starts(self, starts: Sequence[Start], now: float) -> None:
        """Number the starts, and keep them until they are read."""
        self._starts += [Reported(self._seq + index, now, start) for index, start in enumerate(starts)]
        self._seq += len(starts)

    def starts_after(self, seq: int) -> list[Reported]:
        """The starts that have not been read."""
        starts = self._starts
        self._starts = []
        return starts

    def drop_starts(self, before: float) -> None:
        """They were dropped as they were read."""

    def outbox(self) -> list[tuple[float, Message]]:
        """Every message so far."""
        return self._messages

    def undelivered(self, message_id: str) -> bool:
        """False, so that an outside action counts as delivered at once."""
        return False
