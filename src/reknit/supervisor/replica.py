"""One supervisor. Every replica hears agents and hands out leases; the one that leads also runs the loop."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from hashlib import blake2b
from typing import Final

from sqlalchemy.exc import SQLAlchemyError

from reknit.config.model import Config
from reknit.core.leases import Grant, Pull
from reknit.core.records import Scope
from reknit.core.time import Clock
from reknit.evidence.protocol import Source
from reknit.store.database import explain
from reknit.store.ledger import Deposed, Ledger
from reknit.store.mail import Mail
from reknit.store.seat import Seat
from reknit.supervisor.board import BULLETIN, Board, Bulletin
from reknit.supervisor.courier import Courier
from reknit.supervisor.errands import NoLeader, run_errands
from reknit.supervisor.fleet import Agent, Fleet
from reknit.supervisor.herald import Herald
from reknit.supervisor.loop import Loop
from reknit.supervisor.outage import Breakdown
from reknit.supervisor.relay import Relay

log = logging.getLogger("reknit.supervisor")

TICK: Final = 0.1
_AWAY: Final = 60.0  # seconds between two turns
_EXCHANGE: Final = 0.2  # seconds between a replica's looks at what the others have left


class Supervisor:
    """With a `seat` and `mail` it is one of several. Without them it has its database to itself, and always leads."""

    def __init__(
        self,
        config: Config,
        source: Source,
        ledger: Ledger,
        *,
        seat: Seat | None = None,
        mail: Mail | None = None,
        on_change: Callable[[], None] = lambda: None,
        clock: Clock = time.time,
    ) -> None:
        self.config, self.clock, self.ledger, self.mail = config, clock, ledger, mail
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self._source, self._seat = source, seat
        self.fleet, self._board = Fleet(), Board(on_change)
        self.courier = Courier(lambda: self.config.page, source, ledger, clock, lambda: self.leading)
        self._breakdown = Breakdown(lambda: self.config.page)
        self._relay = Relay(mail, self.fleet) if mail else None
        self._lock, self._stopping = threading.RLock(), threading.Event()
        self._loop: Loop | None = None
        self._failing: dict[str, Exception] = {}  # by job
        self._reading, self._read_at = threading.Lock(), 0.0
        self._turned_at = clock()
        jobs = [("loop", self._turn, TICK), *[("link to the database", self._exchange, _EXCHANGE)] * bool(mail)]
        self._threads = [
            threading.Thread(target=self._repeat, args=job, name="reknit-supervisor", daemon=True) for job in jobs
        ]
        with suppress(SQLAlchemyError):  # such as a full disk, which the loop reports while it tries again
            self._catch_up_with_seat()

    @property
    def leading(self) -> bool:
        return self._loop is not None and self._may_lead()

    @property
    def leader(self) -> str:
        """The name of the replica that led last."""
        return self._board.bulletin.leader

    @property
    def evidence_error(self) -> str | None:
        """Why nothing is being detected or verified, if so."""
        loop = self._loop
        return (
            (loop.trouble if loop else None)
            or self._own_trouble()
            or self._store_trouble()
            or self._board.bulletin.trouble
        )

    def warnings(self) -> list[str]:
        found = self.fleet.wrong_clocks(self.clock())
        if not self.leading and self._board.bulletin.config not in ("", _digest(self.config)):
            found.append(f"The replica {self.name} has another configuration than the leader, {self.leader}.")
        return found

    def start(self) -> None:
        for thread in self._threads:
            thread.start()
        self.courier.start()

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        self.courier.stop()
        if self._relay:
            with suppress(Exception):
                self._relay.send(self.clock())
        self._step_down()

    def reconfigure(self, config: Config) -> None:
        """The loop begins again from what is stored, as it does after a restart."""
        with self._lock:
            self._step_down()
            self.config = config
            self._catch_up_with_seat()

    def report(self, pull: Pull) -> None:
        now = self.clock()
        try:
            if pull.starts:
                self.ledger.add_starts(pull.starts, now)
        finally:  # the agent is there, whatever the store does
            self.fleet.hear(pull, now)
            if self._relay:
                self._relay.add(pull, now)

    def may_be_behind(self, pull: Pull) -> bool:
        """An agent that has heard the news from another replica must not be told older news by this one."""
        return not self.leading and pull.revision != self.grant(pull).revision

    def read_bulletin(self) -> None:
        """Callers that come together share one query."""
        asked = time.monotonic()
        with self._reading:
            if self._read_at < asked and not self.leading:
                began = time.monotonic()
                self._board.post(self.ledger.remembered(BULLETIN, Bulletin) or Bulletin())
                self._read_at = began

    def grant(self, pull: Pull) -> Grant:
        grant = self._board.grant(Scope(pull.service, pull.environment), self.clock())
        return replace(grant, spent_elsewhere=self.fleet.spent_elsewhere(pull)) if pull.spent else grant

    def hold_seconds(self, pull: Pull) -> float:
        """Starts and spend come with pulls, so those are brisk while they matter, as far as the fleet's size allows."""
        if pull.applied or pull.spent:
            return min(10.0, max(0.5, len(self.fleet) / 200))
        return 10.0

    def agents(self) -> list[Agent]:
        return self.fleet.agents(self.clock())

    def tick(self) -> bool:
        """One turn of the loop, if this replica leads. True if more is waiting."""
        self._catch_up_with_seat()
        if (loop := self._loop) is None:
            return False
        arrived = loop.read()  # outside the lock, since the source may be slow
        with self._lock, suppress(NoLeader):
            if loop is self._loop:
                with self.acting() as (_, now):
                    fault = loop.turn(arrived, self._own_trouble(), now)
                if fault:
                    raise fault
        return arrived.more

    @contextmanager
    def acting(self) -> Iterator[tuple[Loop, float]]:
        """Change incidents, and store the changes. Agents see a lease only once it is stored."""
        with self._lock:
            if (loop := self._loop) is None:
                raise NoLeader("This replica is not leading just now, so nothing was done. Try again.")
            yield loop, self.clock()
            try:
                self._store(loop)
            except Deposed:
                self._drop_loop()
                log.warning("Another replica has taken over; what this one had not stored is dropped")
                raise NoLeader("Another replica has just taken over, so nothing was done. Try again.") from None

    @contextmanager
    def telling(self) -> Iterator[Herald]:
        """Store messages and actions that change no incident, which any replica may."""
        herald = Herald(self.config.page)
        yield herald
        self.ledger.commit(herald.changes)
        self.courier.wake()

    def _store(self, loop: Loop) -> None:
        told = bool(loop.herald.changes.messages)
        bulletin = loop.store()
        if bulletin != self._board.bulletin:
            with self._reading:  # or a follower's last reading could land on top of it
                self._board.post(bulletin)
        if told:
            self.courier.wake()

    def _may_lead(self) -> bool:
        return self._seat is None or self._seat.held

    def _catch_up_with_seat(self) -> None:
        with self._lock:
            if self._loop and not self._may_lead():
                self._drop_loop()
                log.warning("This replica no longer leads")
            elif self._loop is None and self._may_lead():
                about = Bulletin(leader=self.name, config=_digest(self.config))
                self._loop = Loop(self.config, self._source, self.ledger.lead(), self.fleet, about, self.clock())
                with self.acting():
                    self.courier.wake()
                if self._seat:
                    log.info("This replica, %s, leads", self.name)

    def _step_down(self) -> None:
        with self._lock:
            try:
                with suppress(NoLeader), self.acting() as (loop, now):
                    loop.tidy(now)
            except Exception as error:
                log.warning("What was learned in the last minute could not be stored: %s", type(error).__name__)
            self._drop_loop()

    def _drop_loop(self) -> None:
        loop, self._loop = self._loop, None
        if loop:
            loop.close()

    def _turn(self) -> bool:
        before, self._turned_at = self._turned_at, self.clock()
        if abs(self._turned_at - before) > _AWAY and self._loop:
            # It would take a gap for every service's silence, and wait out a step back before it saw anything.
            log.warning("The clock has jumped, or the supervisor was suspended; it begins again from what is stored")
            self.reconfigure(self.config)
        return self.tick()

    def _exchange(self) -> bool:
        assert self.mail and self._relay
        self.read_bulletin()
        self._relay.receive()
        self._relay.send(self.clock())
        if self.leading:
            run_errands(self, self.mail)
            self.courier.wake()  # for what the others have stored
        return False

    def _own_trouble(self) -> str | None:
        for name, error in self._failing.copy().items():
            if not isinstance(error, SQLAlchemyError):
                return f"The supervisor's {name} is failing with {type(error).__name__}; its log has the details."
        return None

    def _store_trouble(self) -> str | None:
        errors = (error for error in self._failing.copy().values() if isinstance(error, SQLAlchemyError))
        return next(map(explain, errors), None)

    def _repeat(self, name: str, job: Callable[[], bool], every: float) -> None:
        failures = 0
        while not self._stopping.is_set():
            try:
                pause, failures = 0 if job() else every, 0
                self._failing.pop(name, None)
            except Exception as error:
                self._failing[name] = error
                failures += 1
                pause = min(1.0, every * failures)
                if failures.bit_count() == 1:
                    log.exception("The supervisor's %s failed, and will try again", name)
            self._breakdown.note(self._store_trouble(), time.monotonic())
            self._stopping.wait(pause)


def _digest(config: Config) -> str:
    return blake2b(config.model_dump_json().encode(), digest_size=8).hexdigest()
