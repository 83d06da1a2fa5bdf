"""The supervisor's transaction: changes to its state, and the messages that they give rise to."""

from collections.abc import Sequence
from typing import Any

from reknit.config.model import Channel
from reknit.store.incidents import Action, Incident
from reknit.store.rollouts import Rollout
from reknit.store.state import StateChanges, StateStore
from reknit.supervisor.outbox.writer import OutboxWriter


class UnitOfWork:
    """Gathers what is stored together or not at all, so that no message is lost, or sent for a change that was."""

    def __init__(self, channels: Sequence[Channel]) -> None:
        self._channels = channels
        self._begin()

    @property
    def changes_incidents(self) -> bool:
        """Whether an incident has changed since the last commit."""
        return bool(self._incidents)

    @property
    def changes_rollouts(self) -> bool:
        """Whether a rollout has changed since the last commit."""
        return bool(self._rollouts)

    def save_rollout(self, rollout: Rollout) -> None:
        """Store a rollout as it now is."""
        self._rollouts[rollout.id] = rollout

    def save(self, incident: Incident) -> None:
        """Store an incident as it now is."""
        self._incidents[incident.id] = incident

    def record(self, action: Action) -> None:
        """Store what a person did."""
        self.actions.append(action)

    def remember(self, key: str, value: Any) -> None:
        """Store a value under a key, as the value is at the commit."""
        self._memory[key] = value

    def forget(self, key: str) -> None:
        """Delete what is stored under a key."""
        self._memory[key] = None

    def commit(self, state_store: StateStore) -> None:
        """Store everything in one transaction, and begin afresh."""
        changes = StateChanges(
            incidents=self._incidents,
            rollouts=self._rollouts,
            messages=self.outbox.messages,
            withdrawn=self.outbox.withdrawn,
            actions=self.actions,
            memory=self._memory,
        )
        if changes:
            state_store.commit(changes)
            self._begin()

    def _begin(self) -> None:
        self.outbox = OutboxWriter(self._channels)
        self.actions: list[Action] = []
        self._incidents: dict[str, Incident] = {}
        self._rollouts: dict[str, Rollout] = {}
        self._memory: dict[str, Any] = {}
