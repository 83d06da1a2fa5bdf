"""What each session has used."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Final
from weakref import WeakValueDictionary

from reknit.guard.limits.budgets import Tally

if TYPE_CHECKING:
    from reknit.guard.limits.idle_sessions import IdleSessions

MOST_SESSIONS: Final = 20_000  # in memory

_inherited: list[object] = []  # a parent's databases, which a forked child must neither use nor close


class SessionTallies:
    """The tallies of the most recent sessions, and the totals of older ones that have a budget."""

    def __init__(self, on_forget: Callable[[], None]) -> None:
        self.shared: dict[str, tuple[Tally, float]] = {}  # those with a budget that are in use, and when last
        self._recent: OrderedDict[str, Tally] = OrderedDict()
        self._lingering: WeakValueDictionary[str, Tally] = WeakValueDictionary()
        self._idle: IdleSessions | None = None
        self._on_forget = on_forget

    def tally(self, session: str) -> Tally:
        """A session's tally, which is new if the session is unknown."""
        tally = self._recent.pop(session, None)
        if tally is None:
            tally = self._lingering.pop(session, None) or self._restored(session)
            for _ in range(min(len(self._recent) + 1 - MOST_SESSIONS, 2)):  # the second makes up for one that stayed
                self._retire_oldest()
        self._recent[session] = tally
        return tally

    def _retire_oldest(self) -> None:
        session, tally = self._recent.popitem(last=False)
        if tally.runs:
            self._recent[session] = tally
            return
        self._lingering[session] = tally
        self.shared.pop(session, None)
        if tally.budgeted and not self._store(session, tally):
            self._on_forget()

    def _store(self, session: str, tally: Tally) -> bool:
        """False if any session's totals are lost."""
        try:
            if self._idle is None:
                from reknit.guard.limits.idle_sessions import IdleSessions  # late: few processes have so many

                self._idle = IdleSessions()
            return self._idle.put(session, tally.totals())
        except Exception:  # such as a full disk
            return False

    def _restored(self, session: str) -> Tally:
        tally = Tally()
        try:
            totals = None if self._idle is None else self._idle.get(session)
        except Exception:
            self._on_forget()
            return tally
        for what, amount in (totals or {}).items():
            setattr(tally, what, amount)
        return tally

    def disown(self) -> None:
        """Count what the parent spent as spent elsewhere. Call it in a forked child."""
        for session, inherited in self._recent.items():
            tally = Tally()
            self._recent[session] = tally
            tally.elsewhere = {what: inherited.used(what) for what in inherited.totals()}
        self.shared.clear()
        _inherited.append(self._idle)
        self._idle = None
