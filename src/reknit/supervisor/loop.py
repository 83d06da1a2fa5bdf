"""The supervisor's loop: read what has arrived, move every incident on, store the result, and only then act."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final

from reknit.config.model import Config
from reknit.core import names
from reknit.core.incidents import Incident, Treatment
from reknit.core.leases import Grant, Lease, Pull
from reknit.core.records import Scope
from reknit.core.time import Clock
from reknit.evidence.protocol import Batch, EvidenceError, Source
from reknit.store.ledger import Changes, Ledger
from reknit.supervisor.baseline import Baseline
from reknit.supervisor.case import Case
from reknit.supervisor.counts import Counts
from reknit.supervisor.courier import Courier
from reknit.supervisor.course import TRIALS
from reknit.supervisor.fleet import Agent, Fleet
from reknit.supervisor.herald import Herald
from reknit.supervisor.outage import Outage
from reknit.supervisor.policy import HOUR, OUTSIDE, REVERTED
from reknit.supervisor.silence import RETURN, Pulse
from reknit.supervisor.switches import SWITCHES, Switches
from reknit.supervisor.watch import LEARNED, LOOK_BACK, Learned, Watch, memory_key

log = logging.getLogger("reknit.supervisor")

TICK: Final = 0.1
MAX_SERVICES: Final = 1000
_HOUSEKEEPING: Final = 60.0


@dataclass(frozen=True, slots=True)
class _Published:
    revision: str = "none"
    cures: tuple[tuple[Incident, Treatment], ...] = ()


class Supervisor:
    def __init__(
        self,
        config: Config,
        source: Source,
        ledger: Ledger,
        *,
        on_change: Callable[[], None] = lambda: None,
        clock: Clock = time.time,
    ) -> None:
        self.config, self.clock, self.ledger = config, clock, ledger
        self._source, self._on_change = source, on_change
        self._lock, self._stopping = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="reknit-supervisor", daemon=True)
        self.fleet, self.herald = Fleet(), Herald(config.page)
        self.courier = Courier(config.page, source, ledger, clock)
        self.switches = ledger.recall(SWITCHES, Switches).get("", Switches())
        self._outage = Outage(self.herald, ledger)
        self.watches: dict[Scope, Watch] = {}
        self._published: dict[Scope, _Published] = {}
        self._failing: str | None = None
        self._starts_waiting, self._last_start = True, -1
        self._tidied_at = now = clock()
        since = self._resume(now)
        self._feed = source.follow(since, (*config.all_measures(), RETURN))

    @property
    def evidence_error(self) -> str | None:
        """Why nothing is being detected or verified, if so."""
        return self._outage.error or self._failing

    def start(self) -> None:
        self._thread.start()
        self.courier.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        with self.acting() as now:
            self._tidy(now)
        self.courier.stop()

    def report(self, pull: Pull) -> None:
        now = self.clock()
        self.fleet.hear(pull, now)
        if pull.starts:
            self.ledger.add_starts(pull.starts, now)
            self._starts_waiting = True

    def grant(self, pull: Pull) -> Grant:
        published, now = self._published.get(Scope(pull.service, pull.environment), _Published()), self.clock()
        leases = tuple(
            Lease(
                id=treatment.id,
                cure=treatment.cure,
                params=treatment.params,
                target_kind=incident.target_kind,
                target=incident.target,
                holdout=treatment.holdout,
                seconds_left=treatment.expires_at - now,
            )
            for incident, treatment in published.cures
            if treatment.expires_at > now
        )
        spent = self.fleet.spent_elsewhere(pull) if pull.spent else {}
        return Grant(revision=published.revision, leases=leases, spent_elsewhere=spent)

    def hold_seconds(self, pull: Pull) -> float:
        """Starts and spend come with pulls, so those are brisk while they matter, as far as the fleet's size allows."""
        if pull.applied or pull.spent:
            return min(10.0, max(0.5, len(self.fleet) / 200))
        return 10.0

    def agents(self) -> list[Agent]:
        return self.fleet.agents(self.clock())

    def tick(self) -> bool:
        """One turn of the loop. True if more is waiting."""
        try:
            batch = self._feed.read()
            error = batch.trouble
        except EvidenceError as failure:
            batch, error = Batch(), str(failure)
        fault: Exception | None = None
        with self.acting() as now:
            self._outage.note(error or self._failing, now)
            self._admit_starts(now)
            self._route(batch, now)
            for watch in self.watches.values():
                try:
                    watch.take_in(now)
                    # While the feed is behind, a run that has not arrived may only be further on.
                    watch.review(self.fleet.presence(watch.scope), now, can_see=error is None and not batch.more)
                except Exception as failure:  # one service's trouble must not stop the others' cures
                    fault = failure
            if now > self._tidied_at + _HOUSEKEEPING:
                self._tidy(now)
        if fault:
            raise fault
        return batch.more

    @contextmanager
    def acting(self) -> Iterator[float]:
        """Change incidents, and store the changes. Agents see a lease only once it is stored."""
        with self._lock:
            yield self.clock()
            if changes := self.herald.changes:
                self.ledger.commit(changes)  # if this fails they stay, and go with the next
                self.herald.changes = Changes()
                self._publish({incident.scope for incident in changes.incidents.values()})
                if changes.messages:
                    self.courier.wake()

    def watch(self, scope: Scope, now: float, learned: Learned | None = None) -> Watch:
        if scope not in self.watches:
            self.watches[scope] = Watch(
                learned or Learned(scope, Baseline(), Pulse(now)),
                self.config.rules(scope),
                self.switches,
                self.herald,
                self._undelivered,
                source=self._source,
                now=now,
            )
        return self.watches[scope]

    def _undelivered(self, message_id: str) -> bool:
        unstored = any(message.id == message_id for message in self.herald.changes.messages)
        return unstored or self.ledger.undelivered(message_id)

    def _run(self) -> None:
        failures = 0
        while not self._stopping.is_set():
            try:
                pause, failures = 0 if self.tick() else TICK, 0
                self._failing = None
            except Exception as error:
                self._failing = (
                    f"The supervisor's loop is failing with {type(error).__name__}; its log has the details."
                )
                failures += 1
                pause = min(1.0, TICK * failures)
                if failures.bit_count() == 1:
                    log.exception("The supervisor's loop failed, and will try again")
            self._stopping.wait(pause)

    def _resume(self, now: float) -> float:
        """Take up what was stored, and say from when the evidence must be read."""
        since, counts = now - LOOK_BACK, self.ledger.recall(TRIALS, Counts)
        with self.acting():
            for learned in self.ledger.recall(LEARNED, Learned).values():
                self.watch(learned.scope, now, learned)
            for incident in self.ledger.incidents(limit=1000):
                if (incident.closed_at or 0) > now - HOUR:
                    self.watch(incident.scope, now).closed.append(incident)
            for incident in self.ledger.open_incidents():
                watch, case = self.watch(incident.scope, now), Case(incident, self.herald, now)
                for treatment in incident.in_force:
                    watch.course.resume(case, counts[treatment.id])
                    if treatment.expires_at > now:
                        since = min(since, (counts[treatment.id].resume_from or now) - LOOK_BACK)
                protected = incident.target_kind == "tool" and incident.target in watch.rules.protect
                if case.key.measure in watch.traffic.measures and not (protected and incident.in_force):
                    watch.cases[case.key] = case
                    continue
                for treatment in incident.in_force:
                    watch.course.end(case, treatment, REVERTED, f"Reverted {treatment.cure}.", now)
                case.close("the configuration no longer allows for it", now)
            self._publish(set(self.watches))
        return since

    def _admit_starts(self, now: float) -> None:
        if not self._starts_waiting:
            return
        self._starts_waiting = False
        trials = {trial.lease_id: trial for watch in self.watches.values() for trial in watch.trials()}
        for reported in self.ledger.starts_after(self._last_start):
            self._last_start = reported.seq
            for lease_id in reported.start.holdouts.keys() & trials.keys():
                trials[lease_id].admit(reported, now)

    def _route(self, batch: Batch, now: float) -> None:
        for span in batch.spans:
            kind = span.attributes.get(names.KIND)
            if kind == names.HEAL:
                continue
            watch = self._watch_within_limit(span.scope, now)
            if kind == names.SCORE and not (watch and watch.traffic.knows(span.run_id)):
                # It may come from another service, such as the one that collects feedback.
                watch = next((one for one in self.watches.values() if one.traffic.knows(span.run_id)), watch)
            if watch:
                watch.traffic.add_span(span, now)
        for record in batch.logs:
            if watch := self._watch_within_limit(record.scope, now):
                watch.traffic.add_log(record, now)

    def _watch_within_limit(self, scope: Scope, now: float) -> Watch | None:
        if watch := self.watches.get(scope):
            return watch
        if len(self.watches) == MAX_SERVICES - 1:
            log.warning("Watching %d services; any more are stored, but not watched", MAX_SERVICES)
        return self.watch(scope, now) if len(self.watches) < MAX_SERVICES else None

    def _publish(self, scopes: set[Scope]) -> None:
        changed = False
        for scope in scopes:
            cures = tuple(
                (case.incident, treatment)
                for case in self.watches[scope].cases.values()
                for treatment in case.incident.in_force
                if treatment.cure not in OUTSIDE
            )
            if _terms(cures) != _terms(self._published.get(scope, _Published()).cures):
                self._published[scope], changed = _Published(secrets.token_hex(6), cures), True
        if changed:
            self._on_change()

    def _tidy(self, now: float) -> None:
        self._tidied_at = now
        for watch in self.watches.values():
            if watch.unsaved:
                watch.learned.baseline.forget_unused(now)
                self.herald.changes.memory[memory_key(watch.scope)], watch.unsaved = watch.learned, False
        needed = (trial.counts.resume_from or now for watch in self.watches.values() for trial in watch.trials())
        if self._last_start >= 0:
            self.ledger.drop_starts(before=min(needed, default=now) - LOOK_BACK)


def _terms(cures: tuple[tuple[Incident, Treatment], ...]) -> list[tuple[str, float, float]]:
    """What an agent must hear of when it changes."""
    return [(treatment.id, treatment.holdout, treatment.expires_at) for _, treatment in cures]
