"""Pull leases, report starts, and share sessions' and days' spending with other processes."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from math import inf
from time import time_ns
from typing import Final

import msgspec

from reknit.common.background import Unreachable, Worker
from reknit.guard.client.connection import Connection
from reknit.guard.limits.budgets import Tally
from reknit.guard.open_calls import report_open_calls
from reknit.guard.state import GuardState
from reknit.guard.telemetry.flushing import FlushRequests
from reknit.protocol.leases import DaySpend, Pull, PullReply, Start

_MOST_STARTS: Final = 5000  # in one pull
_MOST_SESSIONS: Final = 500
_SHARE_EVERY: Final = 0.5  # seconds
_SHARE_FOR: Final = 5.0  # after a session's last call
_IDLE_DAY_SECONDS: Final = 2.0  # between asks for the day's total, while nothing is spent here
_SHORT_TIMEOUT_SECONDS: Final = 0.5  # the longest that the agent's own thread waits for the supervisor
_LONGEST_HOLD: Final = 10.0  # seconds for which the supervisor may keep a pull waiting


def pull_leases(connection: Connection, pull: Pull) -> PullReply:
    """Send one pull, and give the reply. Raises Unreachable."""
    timeout = 5 + (_LONGEST_HOLD if pull.wait else 0)
    reply = connection.post("/api/v1/leases/pull", msgspec.json.encode(pull), "application/json", timeout=timeout)
    if reply is None:
        raise Unreachable("the supervisor refused the pull")
    return msgspec.json.decode(reply, type=PullReply)


class LeasePoller:
    """Keeps one guard's leases and its sessions' totals current, in two threads."""

    def __init__(self, guard: GuardState, identity: Pull, send: Callable[[Pull], PullReply]) -> None:
        self._guard = guard
        self._identity = identity
        self._send = send
        self._revision = ""
        self._starts: tuple[Start, ...] = ()  # sent, and not yet acknowledged
        self._tried = threading.Event()
        self._day_tried = threading.Event()
        self._day_asked_at = -inf
        self._fetched = threading.Condition()
        self._slow = False
        self._flushes = FlushRequests()
        self._puller = Worker("leases", self._pull, 0.05)
        # A thread of its own, since the puller spends most of its time in a held request.
        self.sharer = Worker("sessions", self._share, _SHARE_EVERY)

    def start(self, *, wait: bool) -> None:
        """Start the threads. With `wait`, wait briefly for the first leases and the day's total."""
        self._puller.start()
        self.sharer.start()
        if wait:  # so that even the first run of a short-lived process is cured
            self._slow = not self._tried.wait(_SHORT_TIMEOUT_SECONDS)
            if self._guard.settings.daily_budget is not None and not self._slow:
                self._day_tried.wait(_SHORT_TIMEOUT_SECONDS)

    def stop_pulling(self) -> None:
        """Take no more leases. The last report goes when `sharer` is stopped."""
        self._puller.stop()

    def flush(self, deadline: float) -> bool:
        """Report the starts and the spending that wait. False if the supervisor has not taken them in time."""
        return not self._puller.failing and self._flushes.wait(self.sharer, deadline)

    def fetch_spend(self, tally: Tally) -> None:
        """Wait for a session's totals elsewhere, unless the supervisor is known to be away or slow."""
        if self._slow or self._puller.failing or self.sharer.failing or self._guard.clock() - tally.fetched_at < 1:
            return
        before = tally.fetched_at
        self.sharer.wake()
        with self._fetched:
            self._slow = not self._fetched.wait_for(
                lambda: tally.fetched_at > before or self.sharer.failing, _SHORT_TIMEOUT_SECONDS
            )

    def _report(self) -> Pull:
        guard = self._guard
        applied = tuple(lease.id for lease in guard.leases.current()) if guard.acts else ()
        with guard.lock:
            open_calls = report_open_calls(guard.open_calls, time_ns() / 1e9)
        return replace(
            self._identity,
            revision=self._revision,
            providers=tuple(guard.settings.providers),
            applied=applied,
            runs_started=guard.runs_started,
            runs_open=guard.count_open_runs(),
            open_calls=open_calls,
            warnings=tuple(guard.warnings),
            sent_at=time.time(),
        )

    def _take_starts(self, most: int) -> tuple[Start, ...]:
        waiting = self._guard.starts
        with self._guard.lock:
            self._starts += tuple(waiting.popleft() for _ in range(min(len(waiting), most - len(self._starts))))
            return self._starts

    def _pull(self) -> None:
        if self._puller.stopping:
            return
        starts = self._take_starts(_MOST_STARTS)
        try:
            wait = self._tried.is_set() and len(starts) < _MOST_STARTS
            reply = self._send(replace(self._report(), starts=starts, wait=wait))
            with self._guard.lock:
                self._starts = self._starts[len(starts) :]
            self._revision = reply.revision
            if not self._puller.stopping:
                self._guard.leases.replace(reply.leases)
        finally:
            self._tried.set()

    def _share(self) -> None:
        with self._flushes.serving() as flushing:
            self._share_spending(flushing=flushing)

    def _share_spending(self, *, flushing: bool) -> None:
        guard = self._guard
        leaving = self.sharer.stopping
        with guard.lock:
            shared = guard.sessions.shared
            since = guard.clock() - _SHARE_FOR
            for session, (tally, used) in shared.copy().items():  # the collector may end a dropped stream here
                if used < since and tally.fetched_at > used and not tally.runs:
                    del shared[session]
            stalest_first = sorted(shared.copy().items(), key=lambda item: item[1][0].fetched_at)
            due = dict(stalest_first[:_MOST_SESSIONS])
            spent = {session: tally.totals() for session, (tally, _) in due.items()}
            today = self._day_report(urgent=leaving or flushing)
        if not (spent or today or leaving or flushing):
            return
        pull = replace(self._report(), spent=spent, spent_today=today, wait=False)
        if leaving or flushing:
            pull = replace(pull, starts=self._take_starts(2 * _MOST_STARTS), leaving=leaving)
        asked = guard.clock()
        reply = self._send_spend(pull)
        with self._fetched:
            for session, (tally, _) in due.items():
                tally.elsewhere = reply.spent_elsewhere.get(session, tally.elsewhere)
                tally.fetched_at = asked
            self._slow = guard.clock() - asked > _SHORT_TIMEOUT_SECONDS
            self._fetched.notify_all()

    def _day_report(self, *, urgent: bool) -> DaySpend | None:
        """The day's totals, if it is time to send them. Reading them renews this process's hold."""
        guard = self._guard
        if guard.settings.daily_budget is None:
            return None
        report, is_news = guard.daily_tally().report()
        if not (urgent or is_news or guard.clock() > self._day_asked_at + _IDLE_DAY_SECONDS):
            return None
        self._day_asked_at = guard.clock()
        return report

    def _send_spend(self, pull: Pull) -> PullReply:
        reply = None
        try:
            with self.sharer.waiting():
                reply = self._send(pull)
            return reply
        finally:
            if pull.spent_today is not None:
                with self._guard.lock:
                    self._guard.daily_tally().hear(pull.spent_today, reply.today_elsewhere if reply else None)
                self._day_tried.set()
