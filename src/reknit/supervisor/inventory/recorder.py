"""Keeps every service's inventory up to date, and in the state store."""

from math import inf
from typing import Final

from reknit.protocol import names
from reknit.protocol.records import Scope, Span
from reknit.store.state import StateStore
from reknit.supervisor.inventory.record import Inventory
from reknit.supervisor.outbox.unit_of_work import UnitOfWork

_PREFIX: Final = "inventory "  # of its keys in the state store
_SAVE_EVERY: Final = 1.0  # seconds, for each service,
_SAVE_INCOMPLETE_EVERY: Final = 60.0  # and for one that keeps making up names


def stored_inventories(state_store: StateStore) -> dict[Scope, Inventory]:
    """Every service's inventory. Any replica may read them; a new name is there within seconds."""
    return {one.scope: one for one in state_store.recall(_PREFIX, Inventory).values()}


class InventoryRecorder:
    """The leader's inventories, by service."""

    def __init__(self, state_store: StateStore, work: UnitOfWork) -> None:
        self.by_scope = stored_inventories(state_store)
        self._work = work
        self._unsaved: set[Scope] = set()
        self._saved_at: dict[Scope, float] = {}

    def add(self, span: Span, now: float) -> None:
        """Note the names in a span. A fork's are an experiment's, and not the service's."""
        if names.FORK_OF in span.attributes:
            return
        scope = span.scope
        inventory = self.by_scope.get(scope)
        if inventory is None:
            inventory = Inventory(scope, now)
            self.by_scope[scope] = inventory
            self._unsaved.add(scope)
        if inventory.add(span, now):
            self._unsaved.add(scope)

    def save(self, now: float, *, at_once: bool = False) -> None:
        """Add the changed inventories to the unit of work, each at a bounded rate unless `at_once`."""
        for scope in list(self._unsaved):
            inventory = self.by_scope[scope]
            pause = _SAVE_INCOMPLETE_EVERY if inventory.incomplete else _SAVE_EVERY
            if at_once or now >= self._saved_at.get(scope, -inf) + pause:
                self._work.remember(_key(scope), inventory)
                self._saved_at[scope] = now
                self._unsaved.remove(scope)

    def forget(self, scope: Scope) -> None:
        """Drop a service's inventory."""
        self.by_scope.pop(scope, None)
        self._saved_at.pop(scope, None)
        self._unsaved.discard(scope)
        self._work.forget(_key(scope))


def _key(scope: Scope) -> str:
    return f"{_PREFIX}{tuple(scope)!r}"
