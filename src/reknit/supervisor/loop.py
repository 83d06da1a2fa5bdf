"""The leader's loop: read what has arrived, move every incident on, store the result, and only then act."""

import logging
from dataclasses import replace
from typing import Final

from reknit.config.model import Config
from reknit.evidence.protocol import Batch, EvidenceError, Source
from reknit.protocol import names
from reknit.protocol.records import Scope
from reknit.store.state import StateChanges, StateStore
from reknit.supervisor.cluster.fleet import Fleet
from reknit.supervisor.cluster.lease_cache import BULLETIN, LeaseSnapshot, leases_of
from reknit.supervisor.detection.baseline import Baseline
from reknit.supervisor.detection.look_back import LOOK_BACK, LookBack
from reknit.supervisor.detection.silence import RETURN, ReportingRate
from reknit.supervisor.incidents.lifecycle import TRIALS
from reknit.supervisor.incidents.open_incident import OpenIncident
from reknit.supervisor.incidents.policy import HOUR, REVERTED
from reknit.supervisor.incidents.switches import stored_switches
from reknit.supervisor.monitor import LEARNED, Learned, ServiceMonitor, memory_key
from reknit.supervisor.outbox.outage import Outage
from reknit.supervisor.outbox.writer import OutboxWriter
from reknit.supervisor.trials.counts import Counts

log = logging.getLogger("reknit.supervisor")

MAX_SERVICES: Final = 1000
_ROOM: Final = 100  # for new services, made by forgetting those that have gone
_GONE: Final = 24 * HOUR
_HOUSEKEEPING: Final = 60.0


class LeaderLoop:
    """One term of one leader. It begins with nothing but what the ledger holds, and is not safe across threads."""

    def __init__(
        self, config: Config, source: Source, ledger: StateStore, fleet: Fleet, about: LeaseSnapshot, now: float
    ):
        self._config = config
        self._source = source
        self._ledger = ledger
        self._fleet = fleet
        self.herald = OutboxWriter(config.page)
        self.switches = stored_switches(ledger)
        self._outage = Outage(self.herald, ledger)
        self.watches: dict[Scope, ServiceMonitor] = {}
        self._about = about
        self._bulletin: LeaseSnapshot | None = None
        self._reports_read = -1
        self._last_start = -1
        self._tidied_at = now
        self._look_back = LookBack(self.herald, ledger, now)
        since = self._resume(now)
        for watch in self.watches.values():
            watch.traffic.read_from = since
        self._feed = source.follow(since, (*config.all_measures(), RETURN))

    @property
    def trouble(self) -> str | None:
        return self._outage.error

    def close(self) -> None:
        self._feed.close()

    def read(self) -> Batch:
        try:
            return self._feed.read()
        except EvidenceError as failure:
            return Batch(trouble=str(failure))

    def turn(self, batch: Batch, failing: str | None, now: float, *, blind: bool) -> Exception | None:
        """Gives the fault of any one service, to be raised once the others' changes are stored.

        `blind` says that since the last turn, spans may have been sent and not taken in.
        """
        fault = None
        self._outage.note(batch.trouble or failing, now)
        self._admit_starts(now)
        self._route(batch, now)
        self._look_back.note(batch, now)
        # While the feed is behind, a run that has not arrived may only be further on.
        can_see = batch.trouble is None and not batch.more and not blind
        for watch in self.watches.values():
            try:
                watch.take_in(now)
                watch.review(self._fleet.presence(watch.scope), now, can_see=can_see)
            except Exception as failure:
                fault = failure
        if now > self._tidied_at + _HOUSEKEEPING:
            self.tidy(now)
        return fault

    def store(self) -> LeaseSnapshot:
        """If this fails, the loop knows more than the ledger does, and must not be used again."""
        changes = self.herald.changes
        bulletin = self._bulletin
        if bulletin is None or changes.incidents or bulletin.trouble != self.trouble:
            incidents = (case.incident for watch in self.watches.values() for case in watch.cases.values())
            bulletin = replace(self._about, leases=leases_of(incidents), trouble=self.trouble)
            if bulletin != self._bulletin:
                changes.memory[BULLETIN] = bulletin
        if changes:
            self._ledger.commit(changes)
            self.herald.changes = StateChanges()
        self._bulletin = bulletin
        return bulletin

    def watch(self, scope: Scope, now: float, learned: Learned | None = None) -> ServiceMonitor:
        if scope not in self.watches:
            self.watches[scope] = ServiceMonitor(
                learned or Learned(scope, Baseline(), ReportingRate(now)),
                self._config.rules(scope),
                self.switches,
                self.herald,
                self._undelivered,
                source=self._source,
                now=now,
            )
        return self.watches[scope]

    def _undelivered(self, message_id: str) -> bool:
        unstored = any(message.id == message_id for message in self.herald.changes.messages)
        return unstored or self._ledger.undelivered(message_id)

    def _resume(self, now: float) -> float:
        """Take up what was stored, and say from when the evidence must be read."""
        since = now - self._look_back.seconds
        counts = self._ledger.recall(TRIALS, Counts)
        for learned in self._ledger.recall(LEARNED, Learned).values():
            self.watch(learned.scope, now, learned)
        for incident in self._ledger.closed_since(now - HOUR):
            self.watch(incident.scope, now).closed.append(incident)
        for incident in self._ledger.open_incidents():
            watch = self.watch(incident.scope, now)
            case = OpenIncident(incident, self.herald, now)
            for treatment in incident.in_force:
                watch.course.resume(case, treatment, counts[treatment.id], now)
                if treatment.expires_at > now:
                    since = min(since, (counts[treatment.id].resume_from or now) - self._look_back.seconds)
            protected = incident.target_kind == "tool" and incident.target in watch.rules.protect
            if case.key.measure in watch.traffic.measures and not (protected and incident.in_force):
                watch.cases[case.key] = case
                continue
            for treatment in incident.in_force:
                watch.course.end(case, treatment, REVERTED, f"Reverted {treatment.cure}.", now)
            case.close("the configuration no longer allows for it", now)
        return since

    def _admit_starts(self, now: float) -> None:
        if (reports := self._fleet.reports_of_starts) == self._reports_read:
            return
        trials = {trial.lease_id: trial for watch in self.watches.values() for trial in watch.trials()}
        for reported in self._ledger.starts_after(self._last_start):
            self._last_start = reported.seq
            for lease_id in reported.start.holdouts.keys() & trials.keys():
                trials[lease_id].admit(reported, now)
        self._reports_read = reports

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

    def _watch_within_limit(self, scope: Scope, now: float) -> ServiceMonitor | None:
        if watch := self.watches.get(scope):
            return watch
        if len(self.watches) == MAX_SERVICES - 1:
            log.warning("Watching %d services; any more are stored, but not watched", MAX_SERVICES)
        return self.watch(scope, now) if len(self.watches) < MAX_SERVICES else None

    def tidy(self, now: float) -> None:
        self._tidied_at = now
        self._make_room(now)
        for watch in self.watches.values():
            if watch.unsaved:
                watch.learned.baseline.forget_unused(now)
                self.herald.changes.memory[memory_key(watch.scope)] = watch.learned
                watch.unsaved = False
        needed = (trial.counts.resume_from or now for watch in self.watches.values() for trial in watch.trials())
        if self._last_start >= 0:
            self._ledger.drop_starts(before=min(needed, default=now) - LOOK_BACK)

    def _make_room(self, now: float) -> None:
        """Or short-lived environments would in time take every place."""
        if (excess := len(self.watches) + _ROOM - MAX_SERVICES) <= 0:
            return
        heard = ((watch.learned.pulse.last_heard, scope) for scope, watch in self.watches.items() if not watch.cases)
        for last_heard, scope in sorted(heard)[:excess]:
            if last_heard < now - _GONE:
                del self.watches[scope]
                self.herald.changes.memory[memory_key(scope)] = None
