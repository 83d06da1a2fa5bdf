"""One supervisor. Every replica hears agents and hands out leases; the one that leads also runs the loop."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from hashlib import blake2b
from typing import Final

from sqlalchemy.exc import SQLAlchemyError

from reknit.common.background import Backoff, Worker
from reknit.common.time import Clock
from reknit.config.model import Config
from reknit.evidence.protocol import Source
from reknit.protocol.leases import Pull, PullReply
from reknit.protocol.records import Scope
from reknit.replies import Agent
from reknit.store.database import explain, go_first
from reknit.store.election import LeaderElection
from reknit.store.replica_messages import ReplicaMessages
from reknit.store.state import LeadershipLost, StateStore
from reknit.supervisor.cluster.fleet import Fleet
from reknit.supervisor.cluster.leader_calls import serve_leader_calls
from reknit.supervisor.cluster.lease_cache import SNAPSHOT_KEY, LeaseCache, LeaseSnapshot
from reknit.supervisor.cluster.relay import Relay
from reknit.supervisor.cluster.spend import exchange_spend
from reknit.supervisor.detection.notes import NOTES_KEY, DetectionNotes
from reknit.supervisor.errors import NoLeader, Refused, UnknownTarget
from reknit.supervisor.loop import LeaderLoop
from reknit.supervisor.outbox.outage import StoreOutage
from reknit.supervisor.outbox.sender import OutboxSender
from reknit.supervisor.outbox.unit_of_work import UnitOfWork

log = logging.getLogger("reknit.supervisor")

TICK: Final = 0.1
_STALLED: Final = 5.0  # seconds between two turns
_AWAY: Final = 60.0
_EXCHANGE: Final = 0.2  # seconds between a replica's looks at what the others have left
_IDLE_PAUSE: Final = 1.0  # the longest between two steps of a worker
_HUNG: Final = 10.0  # seconds that one such look has taken


class Supervisor:
    """One replica of the supervisor: it answers agents, and while it leads it detects, cures and verifies.

    `reknit serve` makes one. With an `election` and `replica_messages` it is one of several. Without them it has
    its database to itself, and always leads.

    Args:
        config: The configuration, until `reconfigure` gives another.
        source: Where the agents' telemetry is read, and its own spans are written.
        state_store: Where incidents, leases and the outbox are kept.
        election: This replica's bid to lead.
        replica_messages: How it passes pulls and operators' calls to the other replicas.
        refusal: Says why the store has just refused a write, if it has: telemetry may then be missing.
        on_change: Called when the leases in force change.
        clock: Gives the time, in seconds since the epoch.

    Example:
        database = Database("sqlite:///reknit.db")
        supervisor = Supervisor(load_config(), EmbeddedEvidence(database), StateStore(database))
        supervisor.start()  # or call tick() for each turn
        ...
        supervisor.stop()
    """

    def __init__(
        self,
        config: Config,
        source: Source,
        state_store: StateStore,
        *,
        election: LeaderElection | None = None,
        replica_messages: ReplicaMessages | None = None,
        refusal: Callable[[], str | None] = lambda: None,
        on_change: Callable[[], None] = lambda: None,
        clock: Clock = time.time,
    ) -> None:
        self.config = config
        self.clock = clock
        self.state_store = state_store
        self.replica_messages = replica_messages
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self._source = source
        self._election = election
        self._refusal = refusal
        self.fleet = Fleet()
        self._lease_cache = LeaseCache(on_change)
        self.sender = OutboxSender(lambda: self.config.page, source, state_store, clock, lambda: self.leading)
        self._store_outage = StoreOutage(lambda: self.config.page)
        self._relay = Relay(replica_messages, self.fleet) if replica_messages else None
        self._lock = threading.RLock()
        self._loop: LeaderLoop | None = None
        self._reading = threading.Lock()
        self._read_at = 0.0
        self._turned_at = clock()
        # The election hears of every write, and so of all news but SigNoz's.
        hears_writes = election is not None
        self._loop_worker = _worker("loop", self._turn, TICK, is_woken=hears_writes and config.signoz is None)
        self._exchange_worker = _worker("link to the database", self._exchange, _EXCHANGE, is_woken=hears_writes)
        self._workers = [self._loop_worker]
        if replica_messages:
            self._workers.append(self._exchange_worker)
        self._workers.append(_worker("check on the store", self._check_store, _IDLE_PAUSE))
        if election:
            election.on_news = self._wake
        with suppress(SQLAlchemyError, NoLeader):  # such as a full disk, which the loop reports while it tries again
            self._follow_election()

    @property
    def leading(self) -> bool:
        """Whether this replica runs the loop just now."""
        return self._loop is not None and self._may_lead()

    @property
    def leader(self) -> str:
        """The name of the replica that led last."""
        return self._lease_cache.snapshot.leader

    @property
    def evidence_error(self) -> str | None:
        """Why nothing is being detected or verified, if so."""
        loop = self._loop
        return (
            (loop.trouble if loop else None)
            or self._own_trouble()
            or self._store_trouble()
            or self._lease_cache.snapshot.trouble
        )

    def warnings(self) -> list[str]:
        """What `reknit status` should say of the agents and of this replica."""
        found = self.fleet.wrong_clocks(self.clock())
        found += self.fleet.missing_cures(self._cures_needed, self.clock())
        found += self.fleet.missing_providers(self._providers_needed, self.clock())
        if not self.leading and self._lease_cache.snapshot.config not in ("", _digest(self.config)):
            found.append(f"The replica {self.name} has another configuration than the leader, {self.leader}.")
        return [*found, *self._detection_notes().warnings]

    def learning(self) -> list[str]:
        """What `reknit status` should say is still being learned."""
        return list(self._detection_notes().learning)

    def _detection_notes(self) -> DetectionNotes:
        if loop := self._loop:
            return loop.notes
        with suppress(SQLAlchemyError):  # which is reported as the store's trouble
            return self.state_store.remembered(NOTES_KEY, DetectionNotes) or DetectionNotes()
        return DetectionNotes()

    def start(self) -> None:
        """Start the loop and the sender in the background."""
        for worker in self._workers:
            worker.start()
        self.sender.start()

    def stop(self) -> None:
        """Stop the background work, and store what has been learned."""
        for worker in self._workers:
            worker.stop()
            worker.join()
        self.sender.stop()
        if self._relay:
            with suppress(Exception):
                self._relay.send(self.clock())
        self._step_down()

    def reconfigure(self, config: Config) -> None:
        """Change the configuration. The loop begins again from what is stored, as it does after a restart."""
        with self._lock:
            self._step_down()
            self.config = config
            self._follow_election()

    def report(self, pull: Pull) -> None:
        """Take in what an agent says in a pull. One with starts waits for the database."""
        now = self.clock()
        try:
            if self.replica_messages and not self._lease_cache.knows_leases_of(pull.starts):
                self.read_snapshot()
            pull = self._lease_cache.without_unlisted_cures(pull)
            pull = self._lease_cache.without_unread_starts(pull)
            if pull.starts:
                self.state_store.add_starts(pull.starts, now)
        finally:  # the agent is there, whatever the store does
            self.fleet.record(pull, now)
            if self._relay:
                self._relay.add(pull, now)
                self._exchange_worker.wake()

    def may_be_behind(self, pull: Pull) -> bool:
        """Whether the stored snapshot must be read before this pull is answered.

        An agent that has heard the news from another replica must not be told older news by this one.

        Even the leader may be behind: with what it has just stored, or with a successor that it has not heard of.
        """
        return (self.replica_messages is not None or not self.leading) and pull.revision != self.reply_to(pull).revision

    def read_snapshot(self) -> None:
        """Read the leases that the leader last stored. Callers that come together share one query."""
        go_first()  # the loop may be waiting for this lock
        asked = time.monotonic()
        with self._reading:
            if self._read_at < asked:
                began = time.monotonic()
                self._lease_cache.update(self.state_store.remembered(SNAPSHOT_KEY, LeaseSnapshot) or LeaseSnapshot())
                self._read_at = began

    def reply_to(self, pull: Pull) -> PullReply:
        """The leases that an agent is offered."""
        return self._lease_cache.reply_to(pull, self.clock())

    def share_spend(self, pull: Pull) -> PullReply:
        """Store a pull's spend, and give a reply with only what was spent elsewhere. It waits for the database."""
        go_first()
        return exchange_spend(self.state_store.shared_spend, pull, self.clock())

    def hold_seconds(self, pull: Pull) -> float:
        """How long a pull may wait for a change.

        Starts and spend come with pulls, so those are brisk while they matter, as far as the fleet's size allows.
        """
        if pull.applied or pull.spent:
            return min(10.0, max(0.5, len(self.fleet) / 200))
        return 10.0

    def agents(self) -> list[Agent]:
        """The agents that have pulled lately, from any replica."""
        return self.fleet.agents(self.clock())

    def tick(self, *, regular: bool = False) -> bool:
        """One turn of the loop, if this replica leads. True if more is waiting.

        Where turns are `regular`, a gap between two means that the process was suspended, or that its clock has jumped.
        """
        with suppress(NoLeader):
            self._follow_election()
            if (loop := self._loop) is None:
                return False
            arrived = loop.read()  # outside the lock, since the source may be slow
            with self._lock:
                if loop is not self._loop:
                    return True
                now = self.clock()
                gap = abs(now - self._turned_at) if regular else 0.0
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
    def leader_transaction(self) -> Iterator[tuple[LeaderLoop, float]]:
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
    def outbox_transaction(self, within: AbstractContextManager[object] | None = None) -> Iterator[UnitOfWork]:
        """Store messages and actions that change no incident, `within` another's transaction. Any replica may."""
        work = UnitOfWork(self.config.page)
        with within or nullcontext():
            yield work
            work.commit(self.state_store)
        self.sender.wake()

    def _store(self, loop: LeaderLoop) -> None:
        """Agents see a lease only once it is stored. What cannot be stored is forgotten, as in a crash."""
        told = bool(loop.work.outbox.messages)
        try:
            snapshot = loop.store()
        except Exception as error:
            self._drop_loop()
            if not isinstance(error, LeadershipLost):
                raise
            log.warning("Another replica has taken over; what this one had not stored is dropped")
            raise NoLeader("Another replica has just taken over, so nothing was done. Try again.") from None
        if snapshot != self._lease_cache.snapshot:
            with self._reading:  # or an earlier reading could land on top of it
                self._lease_cache.update(snapshot)
        if told:
            self.sender.wake()

    def _cures_needed(self, scope: Scope) -> set[str]:
        """Those that a scope's guards are asked to apply now, or may be under the configuration."""
        entries = (entry for failure in self.config.rules(scope).failures.values() for entry in failure.cures)
        listed = {entry.name for entry in entries if entry.cure.applied_by == "guard"}
        return listed | self._lease_cache.cures_in_force(scope, self.clock())

    def _providers_needed(self, scope: Scope) -> set[str]:
        """Those that the cures in a scope's configuration name."""
        entries = (entry for failure in self.config.rules(scope).failures.values() for entry in failure.cures)
        return {provider for entry in entries if (provider := entry.cure.provider_named(entry.options.params()))}

    def _may_lead(self) -> bool:
        return self._election is None or self._election.held

    def _follow_election(self) -> None:
        with self._lock:
            if self._loop and not self._may_lead():
                self._drop_loop()
                log.warning("This replica no longer leads")
            elif self._loop is None and self._may_lead():
                about = LeaseSnapshot(leader=self.name, config=_digest(self.config))
                state_store = self.state_store.lead()
                self._turned_at = self.clock()
                self._loop = LeaderLoop(self.config, self._source, state_store, self.fleet, about, self._turned_at)
                self._store(self._loop)
                self.sender.wake()
                self._wake()
                if self._election:
                    log.info("This replica, %s, leads", self.name)

    def _step_down(self) -> None:
        with self._lock:
            try:
                with suppress(NoLeader), self.leader_transaction() as (loop, now):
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
        self._loop_worker.wake()
        self._exchange_worker.wake()

    def _turn(self) -> float | None:
        more_is_waiting = self.tick(regular=True)
        return 0.0 if more_is_waiting else None

    def _exchange(self) -> None:
        assert self.replica_messages and self._relay
        if not self.leading:
            self.read_snapshot()
        self._relay.receive()
        self._relay.send(self.clock())
        if self.leading:
            serve_leader_calls(self, self.replica_messages, self.clock())
            self.sender.wake()  # for what the others have stored

    def _check_store(self) -> None:
        """On a thread of its own, since a database that hangs holds up the others."""
        self._store_outage.note(self._store_trouble(), time.monotonic())

    def _own_trouble(self) -> str | None:
        for worker in self._workers:
            error = worker.error
            if error and not isinstance(error, SQLAlchemyError):
                return (
                    f"The supervisor's {worker.name} is failing with {type(error).__name__}; its log has the details."
                )
        return None

    def _store_trouble(self) -> str | None:
        for worker in self._workers:
            if isinstance(error := worker.error, SQLAlchemyError):
                return explain(error)
        if self._exchange_worker.busy_for > _HUNG:
            return "The database does not answer."
        return self._refusal()


def _worker(name: str, step: Callable[[], float | None], interval: float, *, is_woken: bool = False) -> Worker:
    """One that `is_woken` whenever there is news steps only once a second otherwise."""

    def log_failure(error: Exception) -> None:
        log.error("The supervisor's %s failed, and will try again", name, exc_info=error)

    return Worker(
        name,
        step,
        _IDLE_PAUSE if is_woken else interval,
        min_interval=interval,
        backoff=Backoff(interval, _IDLE_PAUSE),
        last_step=False,
        on_start=go_first,
        on_failure=log_failure,
    )


def _digest(config: Config) -> str:
    return blake2b(config.model_dump_json().encode(), digest_size=8).hexdigest()
