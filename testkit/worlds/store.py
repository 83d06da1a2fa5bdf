"""A state store in memory, from which a supervisor can restart."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec

from reknit.protocol.leases import Start
from reknit.store.incidents import Incident, Message
from reknit.store.rollouts import Rollout
from reknit.store.state import Reported, StateChanges, StateStore


class QuickStateStore(StateStore):
    """The state store without SQL. What a restart reads has been through JSON, as it has in the real one."""

    def __init__(self) -> None:
        self._incidents: dict[str, Incident] = {}
        self._rollouts: dict[str, bytes] = {}
        self._messages: dict[str, Message] = {}
        self._memory: dict[str, bytes] = {}
        self._starts: list[Reported] = []
        self._reports = 0

    def lead(self) -> StateStore:
        return self

    def commit(self, changes: StateChanges) -> None:
        self._incidents.update(changes.incidents)
        self._rollouts.update((id, msgspec.json.encode(rollout)) for id, rollout in changes.rollouts.items())
        for message in changes.messages:
            self._messages.setdefault(message.id, message)
        for message_id in changes.withdrawn:
            self._messages.pop(message_id, None)
        for key, value in changes.memory.items():
            self._memory.pop(key, None)
            if value is not None:
                self._memory[key] = msgspec.json.encode(value)

    def incidents(self, limit: int = 100) -> list[Incident]:
        return list(reversed(self._incidents.values()))[:limit]

    def incident(self, incident_id: str) -> Incident | None:
        return self._incidents.get(incident_id)

    def open_incidents(self) -> list[Incident]:
        return [one for one in self._read_incidents() if one.closed_at is None]

    def closed_since(self, time: float) -> list[Incident]:
        return [one for one in self._read_incidents() if one.closed_at is not None and one.closed_at > time]

    def rollout(self, rollout_id: str) -> Rollout | None:
        return msgspec.json.decode(self._rollouts[rollout_id], type=Rollout) if rollout_id in self._rollouts else None

    def rollouts_since(self, time: float) -> list[Rollout]:
        rollouts = filter(None, map(self.rollout, self._rollouts))
        return [one for one in rollouts if one.ended_at is None or one.ended_at > time]

    def remembered(self, key: str, kind: Any) -> Any:
        return msgspec.json.decode(self._memory[key], type=kind) if key in self._memory else None

    def recall(self, prefix: str, kind: Any) -> dict[str, Any]:
        return {key.removeprefix(prefix): self.remembered(key, kind) for key in self._memory if key.startswith(prefix)}

    def add_starts(self, starts: Sequence[Start], now: float) -> None:
        self._reports += 1
        self._starts += [Reported(seq, now, start) for seq, start in enumerate(starts, self._reports << 20)]

    def starts_after(self, seq: int) -> list[Reported]:
        return self._starts[bisect_right(self._starts, seq, key=attrgetter("seq")) :]

    def drop_starts(self, before: float) -> None:
        del self._starts[: bisect_left(self._starts, before, key=attrgetter("received"))]

    def outbox(self) -> list[tuple[float, Message]]:
        return [(0.0, message) for message in self._messages.values()]

    def undelivered(self, message_id: str) -> bool:
        return message_id in self._messages

    def _read_incidents(self) -> list[Incident]:
        return msgspec.json.decode(msgspec.json.encode(list(self._incidents.values())), type=list[Incident])
