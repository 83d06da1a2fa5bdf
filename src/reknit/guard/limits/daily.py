"""A service's daily budget: exact among one machine's processes, and shared with others through the supervisor."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from hashlib import blake2b
from typing import TYPE_CHECKING, Final
from uuid import uuid4

from reknit.guard.limits.budgets import HeldElsewhere, Tally
from reknit.guard.limits.day_file import DayFile, DayRecord, ProcessHold
from reknit.protocol.gateway import scope_name
from reknit.protocol.leases import DayElsewhere, DaySpend
from reknit.protocol.roles import home

if TYPE_CHECKING:
    from reknit.guard.state import GuardState

_KINDS: Final = ("usd", "tokens", "steps")
_HOLD_SECONDS: Final = 30.0  # a live process renews its hold every few seconds
_UNHEARD_SECONDS: Final = 10.0
_DAY_SECONDS: Final = 86_400


class DailyTally(Tally):
    """What the service has used today, in UTC. Read and change it only inside `synced`, under the guard's lock.

    Its own counts go on growing from day to day; `elsewhere` holds the difference between them and today's total.
    """

    wall_clock = staticmethod(time.time)

    def __init__(self, guard: "GuardState") -> None:
        path = None
        if guard.scope is not None:  # a guard that never connected, as in a test, shares nothing
            with suppress(RuntimeError):  # a user with no home folder
                name = blake2b(scope_name(*guard.scope).encode(), digest_size=16).hexdigest()
                path = home() / "spend" / f"{name}.json"
        self._guard = guard
        self._file = DayFile(path, guard.warn)
        self._id = uuid4().hex
        self._process = os.getpid()
        self._saved = self.totals()
        self._record: DayRecord | None = None  # while it is being edited
        self.view = DayView(self)

    @contextmanager
    def synced(self) -> Iterator[DayRecord]:
        """Bring it up to date, keep other processes waiting meanwhile, and then tell them what has changed."""
        if self._record is not None:  # the collector has ended a stream
            yield self._record
            return
        now = self.wall_clock()
        record = _for_day(self._file.begin(), now)
        self._record = record
        try:
            self._read(record, now)
            yield record
        finally:
            totals = self._write(record, now)
            if self._file.commit(record):
                self._saved = totals
            self._record = None

    def save(self) -> None:
        """Tell the machine's other processes what this one has spent and holds."""
        with self.synced():
            pass

    def report(self) -> tuple[DaySpend, bool]:
        """The machine's totals, and whether the supervisor has yet to hear some of them."""
        with self.synced() as record:
            pass
        return DaySpend(day=record.day, spender=record.spender, totals=record.spent), record.spent != record.reported

    def hear(self, report: DaySpend, reply: DayElsewhere | None) -> None:
        """Take the supervisor's reply to a report; None if there was none."""
        with self.synced() as record:
            if reply is None:
                record.heard_at = 0.0
            elif record.day == report.day:
                record.elsewhere = dict(reply.totals)
                record.other_machines = reply.spenders
                record.reported = dict(report.totals)
                record.heard_at = self.wall_clock()

    def _read(self, record: DayRecord, now: float) -> None:
        if self._process != os.getpid():  # forked: the parent answers for what it spent and holds
            self._process = os.getpid()
            self._id = uuid4().hex
            self._saved = self.totals()
            self.forget_reservations()
        record.holds.pop(self._id, None)
        for process, hold in list(record.holds.items()):
            if hold.until < now:  # its calls may have been billed, and no usage will come
                del record.holds[process]
                record.spent["usd"] += hold.usd
                record.spent["tokens"] += hold.tokens
        holds = record.holds.values()
        self.held_elsewhere = HeldElsewhere()
        if holds:
            self.held_elsewhere = HeldElsewhere(
                usd=sum(hold.usd for hold in holds),
                tokens=sum(hold.tokens for hold in holds),
                calls=sum(hold.calls for hold in holds),
                can_settle=any(hold.can_settle for hold in holds),
            )
        used = {kind: record.spent[kind] - self._saved[kind] for kind in _KINDS}
        if record.elsewhere or record.other_machines:
            used = {kind: used[kind] + self._on_other_machines(record, kind, now) for kind in _KINDS}
        self.elsewhere = used

    def _on_other_machines(self, record: DayRecord, kind: str, now: float) -> float:
        """While the supervisor is away, each machine leaves the others equal shares of what was left."""
        known = record.elsewhere.get(kind, 0.0)
        limit: float | None = getattr(self._guard.settings.daily_budget, kind, None)
        if limit is None or not record.other_machines or now < record.heard_at + _UNHEARD_SECONDS:
            return known
        left = max(limit - known - record.reported.get(kind, 0.0), 0.0)
        return known + left * record.other_machines / (record.other_machines + 1)

    def _write(self, record: DayRecord, now: float) -> dict[str, float]:
        totals = self.totals()
        for kind in _KINDS:
            record.spent[kind] += totals[kind] - self._saved[kind]
        if reservations := list(self.reservations or ()):
            can_settle = any(one.can_settle(self._guard.clock(), None) for one in reservations)
            hold = ProcessHold(self.held_usd, self.held_tokens, len(reservations), can_settle, now + _HOLD_SECONDS)
            record.holds[self._id] = hold
        return totals


class DayView(Tally):
    """The day, for a gateway's calls that the agent's guard charges to it. What is charged here goes no further."""

    def __init__(self, day: DailyTally) -> None:
        self._day = day

    @contextmanager
    def synced(self) -> Iterator[None]:
        """Bring it up to date."""
        own = self.totals()
        with self._day.synced():
            used = {kind: self._day.used(kind) - own[kind] for kind in _KINDS}
        used["steps"] -= 1  # that guard has taken this call's
        self.elsewhere = used
        yield

    def save(self) -> None:
        """Read what the day has used."""
        with self.synced():
            pass


@lru_cache(maxsize=1)
def _date(days: int) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(days * _DAY_SECONDS))


def _for_day(record: DayRecord, now: float) -> DayRecord:
    """The record, or a new one if its day is over. A clock that is set back does not start a day again."""
    today = _date(int(now // _DAY_SECONDS))
    if record.day >= today:
        return record
    spent = dict.fromkeys(_KINDS, 0.0)
    return DayRecord(today, uuid4().hex, spent, record.holds, {}, record.other_machines, record.heard_at)
