"""Each spender's totals in the budgets that processes share. Every replica reads and writes the same rows."""

import threading
from collections.abc import Collection, Mapping
from itertools import islice
from typing import Final, NamedTuple

import msgspec
from sqlalchemy import Connection, delete, exists, select

from reknit.store.bulk import insert_rows, merging
from reknit.store.database import Database, as_text
from reknit.store.tables.spend import shared_spend

KEPT_SECONDS: Final = 30 * 86400.0  # since anything was last spent in a budget
_PRUNE_EVERY_SECONDS: Final = 600.0
_MOST_IN_QUERY: Final = 500
_REPLACE: Final = merging(shared_spend)
_TOTALS: Final = msgspec.json.Decoder(dict[str, float])


class SpenderTotals(NamedTuple):
    """What one spender has used of one budget, by kind, and when it last said so."""

    at: float
    totals: Mapping[str, float]


class SharedSpendStore:
    """Reads and writes spenders' totals. It is safe across threads."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: dict[tuple[str, str], SpenderTotals] = {}
        self._waiting_lock = threading.Lock()
        self._writing = threading.Lock()
        self._pruned_at = 0.0

    def read(self, budgets: Collection[str]) -> dict[str, dict[str, SpenderTotals]]:
        """For each of these budgets, its totals by spender."""
        found: dict[str, dict[str, SpenderTotals]] = {budget: {} for budget in budgets}
        unread = iter(budgets)
        with self._database.read() as db:
            while some := list(islice(unread, _MOST_IN_QUERY)):
                for row in db.execute(select(shared_spend).where(shared_spend.c.budget.in_(some))):
                    found[row.budget][row.spender] = SpenderTotals(row.at, _TOTALS.decode(row.record))
        return found

    def write(self, changes: Mapping[tuple[str, str], SpenderTotals], now: float) -> None:
        """Store totals by budget and spender. Callers that come together share one transaction."""
        with self._waiting_lock:
            self._waiting.update(changes)
        with self._writing:
            with self._waiting_lock:
                batch = self._waiting
                self._waiting = {}
            if not batch:
                return
            rows = [(*key, spent.at, as_text(spent.totals)) for key, spent in batch.items()]
            try:
                with self._database.write() as db:
                    insert_rows(db, shared_spend, rows, _REPLACE)
                    self._prune(db, now)
            except BaseException:
                with self._waiting_lock:  # so that the callers behind do not take theirs for stored
                    self._waiting = batch | self._waiting
                raise

    def _prune(self, db: Connection, now: float) -> None:
        if now < self._pruned_at + _PRUNE_EVERY_SECONDS:
            return
        self._pruned_at = now
        before = now - KEPT_SECONDS
        other = shared_spend.alias()
        still_used = exists().where(other.c.budget == shared_spend.c.budget, other.c.at >= before)
        db.execute(delete(shared_spend).where(shared_spend.c.at < before, ~still_used))
