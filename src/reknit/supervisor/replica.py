"""One supervisor. Every replica hears agents and hands out leases; the one that leads also runs the loop."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from hashlib import blake2b
from typing import Final

from sqlalchemy.exc import SQLAlchemyError

from reknit.common.time import Clock
from reknit.config.model import Config
from reknit.evidence.protocol import Source
from reknit.protocol.leases import Pull, PullReply
from reknit.protocol.records import Scope
from reknit.store.database import explain, go_first
from reknit.store.election import LeaderElection
from reknit.store.replica_messages import ReplicaMessages
from reknit.store.state import LeadershipLost, StateStore
from reknit.supervisor.cluster.fleet import Agent, Fleet
from reknit.supervisor.cluster.leader_calls import NoLeader, UnknownTarget, serve_leader_calls
from reknit.supervisor.cluster.lease_cache import BULLETIN, LeaseCache, LeaseSnapshot
from reknit.supervisor.cluster.relay import Relay
from reknit.supervisor.incidents.policy import Refused
from reknit.supervisor.job import PeriodicJob
from reknit.supervisor.loop import LeaderLoop
from reknit.supervisor.outbox.outage import Breakdown
from reknit.supervisor.outbox.sender import OutboxSender
from reknit.supervisor.outbox.writer import OutboxWriter

log = logging.getLogger("reknit.supervisor")

TICK: Final = 0.1
_STALLED: Final = 5.0  # seconds between two turns
_AWAY: Final = 60.0
_EXCHANGE: Final = 0.2  # seconds between a replica's looks at what the others have left
_HUNG: Final = 10.0  # seconds that one such look has taken


class Supervisor:
    """With a `seat` and `mail` it is one of several. Without them it has its database to itself, and always leads."""

    def __init__(
        self,
        config: Config,
        source: Source,
        ledger: StateStore,
        *,
        seat: LeaderElection | None = None,
        mail: ReplicaMessages | None = None,
        refusal: Callable[[], str | None] = lambda: None,
        on_change: Callable[[], None] = lambda: None,
        clock: Clock = time.time,
    ) -> None:
        self.config = config
        self.clock = clock
        self.ledger = ledger
        self.mail = mail
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self._source = source
        self._seat = seat
        self._refusal = refusal
        self.fleet = Fleet()
        self._board = LeaseCache(on_change)
        self.courier = OutboxSender(lambda: self.config.page, source, ledger, clock, lambda: self.leading)
        self._breakdown = Breakdown(lambda: self.config.page)
        self._relay = Relay(mail, self.fleet) if mail else None
        self._lock = threading.RLock()
        self._loop: LeaderLoop | None = None
        self._reading = threading.Lock()
        self._read_at = 0.0
        self._turned_at = clock()
        # The seat hears of every write, and so of all news but SigNoz's.
        self._turning = PeriodicJob("loop", self._turn, TICK, dozes=seat is not None and config.signoz is None)
        self._linking = PeriodicJob("link to the database", self._exchange, _EXCHANGE, dozes=seat is not None)
        self._jobs = [
            self._turning,
            *[self._linking] * bool(mail),
            PeriodicJob("watch on the store", self._watch_store, 1.0),
        ]
        if seat:
            seat.on_news = self._wake
        with suppress(SQLAlchemyError, NoLeader):  # such as a full disk, which the loop reports while it tries again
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
        for job in self._jobs:
            job.start()
        self.courier.start()

    def stop(self) -> None:
        for job in self._jobs:
            job.stop()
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
                self._linking.wake()

    def may_be_behind(self, pull: Pull) -> bool:
        """An agent that has heard the news from another replica must not be told older news by this one.

        Even the leader may be behind: with what it has just stored, or with a successor that it has not heard of.
        """
        return (self.mail is not None or not self.leading) and pull.revision != self.grant(pull).revision

    def read_bulletin(self) -> None:
        """Callers that come together share one query."""
        go_first()  # the loop may be waiting for this lock
        asked = time.monotonic()
        with self._reading:
            if self._read_at < asked:
                began = time.monotonic()
                self._board.post(self.ledger.remembered(BULLETIN, LeaseSnapshot) or LeaseSnapshot())
                self._read_at = began

    def grant(self, pull: Pull) -> PullReply:
        grant = self._board.grant(Scope(pull.service, pull.environment), self.clock())
        return replace(grant, spent_elsewhere=self.fleet.spent_elsewhere(pull)) if pull.spent else grant

    def hold_seconds(self, pull: Pull) -> float:
        """Starts and spend come with pulls, so those are brisk while they matter, as far as the fleet's size allows."""
        if pull.applied or pull.spent:
            return min(10.0, max(0.5, len(self.fleet) / 200))
        return 10.0

    def agents(self) -> list[Agent]:
        return self.fleet.agents(self.clock())

    def tick(self, *, regular: bool = False) -> bool:
        """One turn of the loop, if this replica leads. True if more is waiting.

        Where turns are `regular`, a gap between two means that the process was suspended, or that its clock has jumped.
        """
        with suppress(NoLeader):
            self._catch_up_with_seat()
            if (loop := self._loop) is None:
                return False
            arrived = loop.read()  # outside the lock, since the source may be slow
            with self._lock:
                if loop is not self._loop:
                    return True
                now = self.clock()
                gap = abs(now - self._turned_at) * regular
                self._turned_at = now
                if gap > _AWAY:
                    # After a step back it would see nothing until the clock had made that up.
                    log.warning("The clock has jumped, or the supervisor was suspended; it begins again")
                    self.reconfigure(self.config)
                    return True
                fault = loop.turn(arrived, self._own_trouble(), now, blind=gap > _STALLED or bool(self._refusal()))
                self._store(loop)
            if fault:
                raise fault
            return arrived.more
        return False

    @contextmanager
    def acting(self) -> Iterator[tuple[LeaderLoop, float]]:
        """Change incidents, and store all of the changes or none. Refuse before making any."""
        with self._lock:
            if (loop := self._loop) is None:
                why = self._store_trouble() or "This replica is not leading just now; try again."
                raise NoLeader(f"Nothing was done. {why}")
            try:
                yield loop, self.clock()
            except (Refused, UnknownTarget):
                raise
            except Exception:
                self._drop_loop()
                raise
            self._store(loop)

    @contextmanager
    def telling(self, within: AbstractContextManager[object] | None = None) -> Iterator[OutboxWriter]:
        """Store messages and actions that change no incident, which any replica may, `within` another's transaction."""
        herald = OutboxWriter(self.config.page)
        with within or nullcontext():
            yield herald
            self.ledger.commit(herald.changes)
        self.courier.wake()

    def _store(self, loop: LeaderLoop) -> None:
        """Agents see a lease only once it is stored. What cannot be stored is forgotten, as in a crash."""
        told = bool(loop.herald.changes.messages)
        try:
            bulletin = loop.store()
        except Exception as error:
            self._drop_loop()
            if not isinstance(error, LeadershipLost):
                raise
            log.warning("Another replica has taken over; what this one had not stored is dropped")
            raise NoLeader("Another replica has just taken over, so nothing was done. Try again.") from None
        if bulletin != self._board.bulletin:
            with self._reading:  # or an earlier reading could land on top of it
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
                about = LeaseSnapshot(leader=self.name, config=_digest(self.config))
                ledger = self.ledger.lead()
                self._turned_at = self.clock()
                self._loop = LeaderLoop(self.config, self._source, ledger, self.fleet, about, self._turned_at)
                self._store(self._loop)
                self.courier.wake()
                self._wake()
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
        loop = self._loop
        self._loop = None
        if loop:
            loop.close()

    def _wake(self) -> None:
        self._turning.wake()
        self._linking.wake()

    def _turn(self) -> bool:
        return self.tick(regular=True)

    def _exchange(self) -> None:
        assert self.mail and self._relay
        if not self.leading:
            self.read_bulletin()
        self._relay.receive()
        self._relay.send(self.clock())
        if self.leading:
            serve_leader_calls(self, self.mail)
            self.courier.wake()  # for what the others have stored

    def _watch_store(self) -> None:
        """On a thread of its own, since a database that hangs holds up the others."""
        self._breakdown.note(self._store_trouble(), time.monotonic())

    def _own_trouble(self) -> str | None:
        for job in self._jobs:
            if (error := job.error) and not isinstance(error, SQLAlchemyError):
                return f"The supervisor's {job.name} is failing with {type(error).__name__}; its log has the details."
        return None

    def _store_trouble(self) -> str | None:
        for job in self._jobs:
            if isinstance(error := job.error, SQLAlchemyError):
                return explain(error)
        return "The database does not answer." if self._linking.busy_for > _HUNG else self._refusal()


def _digest(config: Config) -> str:
    return blake2b(config.model_dump_json().encode(), digest_size=8).hexdigest()
