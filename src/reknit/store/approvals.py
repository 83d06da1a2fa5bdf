"""Approvals. Each change is one transaction, so of two people deciding at once only the first counts."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

import msgspec
from sqlalchemy import ColumnElement, delete, func, select, true, update

from reknit.protocol.approvals import Approval, State
from reknit.store.database import Database, as_text
from reknit.store.tables.approvals import approvals as table


class ApprovalStore:
    """The stored approvals."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def transaction(self) -> AbstractContextManager[object]:
        """A transaction, for a change that must be stored with what is told of it."""
        return self._database.write()

    def add(self, approval: Approval) -> None:
        """Store an approval, unless its id is taken."""
        row = {name: getattr(approval, name) for name in ("id", "state", "asked_at", "expires_at")}
        with self._database.write() as db:
            db.execute(self._database.upsert(table).values(**row, record=as_text(approval)).on_conflict_do_nothing())

    def get(self, id: str) -> Approval | None:
        """The approval with this id, if there is one."""
        return next(iter(self._where(table.c.id == id, 1)), None)

    def beginning_with(self, prefix: str, limit: int) -> list[Approval]:
        """The newest approvals whose ids begin so."""
        return self._where(func.substr(table.c.id, 1, len(prefix)) == prefix, limit)

    def latest(self, limit: int, state: State | None = None) -> list[Approval]:
        """The newest approvals, in one state or in any."""
        return self._where(true() if state is None else table.c.state == state, limit)

    def count_pending(self, now: float) -> int:
        """How many approvals still wait for an answer."""
        query = select(func.count()).where(table.c.state == "pending", table.c.expires_at > now)
        with self._database.read() as db:
            return db.execute(query).scalar_one()

    def overdue(self, now: float) -> list[Approval]:
        """The pending approvals whose time is up."""
        return self._where((table.c.state == "pending") & (table.c.expires_at <= now), None)

    def change(self, id: str, change: Callable[[Approval], Approval]) -> Approval:
        """Read, change and store an approval in one transaction."""
        with self._database.write() as db:
            record = db.execute(select(table.c.record).where(table.c.id == id)).scalar_one()
            approval = change(msgspec.json.decode(record, type=Approval))
            db.execute(update(table).where(table.c.id == id).values(state=approval.state, record=as_text(approval)))
        return approval

    def claim(self, id: str, claim: str, now: float) -> Approval | None:
        """Mark an approval used. None if it is not approved, or was used under another claim."""
        with self._database.write() as db:
            row = db.execute(select(table).where(table.c.id == id)).one()
            if row.state != "approved" or row.claim not in (None, claim):
                return None
            approval = msgspec.json.decode(row.record, type=Approval)
            approval = replace(approval, used_at=approval.used_at or now)
            db.execute(update(table).where(table.c.id == id).values(claim=claim, record=as_text(approval)))
        return approval

    def prune(self, before: float) -> None:
        """Delete the approvals that expired before this time."""
        with self._database.write() as db:
            db.execute(delete(table).where(table.c.expires_at < before))

    def _where(self, condition: ColumnElement[bool], limit: int | None) -> list[Approval]:
        query = select(table.c.record).where(condition).order_by(table.c.asked_at.desc()).limit(limit)
        with self._database.read() as db:
            return [msgspec.json.decode(record, type=Approval) for record in db.scalars(query)]
