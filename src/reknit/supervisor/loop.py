"""The leader's loop: read what has arrived, move every incident on, store the result, and only then act."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import inf
from typing import Final

from reknit.common.figures import number
from reknit.config.model import Config
from reknit.evidence.protocol import Batch, EvidenceError, Source
from reknit.evidence.samples import WHOLE, Sample
from reknit.measures.modes.telemetry_silence import RUNS_REPORTED
from reknit.protocol import names
from reknit.protocol.records import Scope
from reknit.store.state import StateStore
from reknit.supervisor.changes.timeline import stored_timelines
from reknit.supervisor.cluster.fleet import Fleet
from reknit.supervisor.cluster.lease_cache import SNAPSHOT_KEY, LeaseSnapshot, leases_of
from reknit.supervisor.detection.baseline import Baseline
from reknit.supervisor.detection.capacity import idle_services, share_memory
from reknit.supervisor.detection.look_back import LOOK_BACK, LookBack
from reknit.supervisor.detection.notes import LATELY, NOTES_KEY, DetectionNotes, detection_notes
from reknit.supervisor.detection.runs import Key
from reknit.supervisor.detection.score_owners import ScoreOwners
from reknit.supervisor.detection.silence import ReportingRate
from reknit.supervisor.diagnosis.origin import Peers
from reknit.supervisor.diagnosis.peers import count_peers
from reknit.supervisor.incidents.lifecycle import TRIALS, CureLifecycle
from reknit.supervisor.incidents.open_incident import PROGRESS, OpenIncident, Progress
from reknit.supervisor.incidents.policy import HOUR, REVERTED
from reknit.supervisor.incidents.switches import stored_switches
from reknit.supervisor.inventory.recorder import InventoryRecorder
from reknit.supervisor.monitor import LEARNED, Learned, ServiceMonitor, memory_key
from reknit.supervisor.outbox.outage import EvidenceOutage
from reknit.supervisor.outbox.unit_of_work import UnitOfWork
from reknit.supervisor.rollouts.active import COUNTS, SESSIONS
from reknit.supervisor.rollouts.counts import RolloutCounts
from reknit.supervisor.rollouts.lifecycle import STRAGGLING
from reknit.supervisor.rollouts.sessions import KnownSessions
from reknit.supervisor.trials.counts import Counts

log = logging.getLogger("reknit.supervisor")

MAX_SERVICES: Final = 1000
_ROOM: Final = 100  # for new services, made by forgetting those that have gone
_GONE: Final = 24 * HOUR
_HOUSEKEEPING: Final = 60.0


class LeaderLoop:
    """The loop of one leader, while it leads. It begins with only what is stored, and is not safe across threads."""

    def __init__(
        self,
        config: Config,
        source: Source,
        state_store: StateStore,
        fleet: Fleet,
        about: LeaseSnapshot,
        now: float,
        *,
        lifecycle: Callable[..., CureLifecycle] = CureLifecycle,  # a backtest gives one that tries no cure
    ):
        self._lifecycle = lifecycle
        self._config = config
        self._source = source
        self._state_store = state_store
        self._fleet = fleet
        self.work = UnitOfWork(config.page)
        self.switches = stored_switches(state_store)
        self._outage = EvidenceOutage(self.work, state_store)
        self.monitors: dict[Scope, ServiceMonitor] = {}
        self.inventories = InventoryRecorder(state_store, self.work)
        self._score_owners = ScoreOwners()
        self._about = about
        self._snapshot: LeaseSnapshot | None = None
        self._samples: Mapping[Scope, Sample] = {}
        self._leased_samples: Mapping[Scope, Sample] = self._samples  # as of the snapshot
        self._reports_read = -1
        self._last_start = -1
        self._tidied_at = now
        self._crowded_at = -inf  # when a service last gave way to another,
        self._refused_at = -inf  # and when none could
        self._surveyed_at = -inf
        self.notes = DetectionNotes()
        self._stored_notes = state_store.remembered(NOTES_KEY, DetectionNotes) or self.notes
        self._look_back = LookBack(self.work, state_store, now)
        since = self._resume(now)
        for monitor in self.monitors.values():
            monitor.aggregator.read_from = since
        self._feed = source.follow(since, (*config.all_measures(), RUNS_REPORTED))

    @property
    def trouble(self) -> str | None:
        """Why the evidence cannot be read, if it cannot."""
        return self._outage.error

    def close(self) -> None:
        """Stop following the evidence."""
        self._feed.close()

    def read(self) -> Batch:
        """What has arrived since the last read, or else the source's trouble."""
        try:
            return self._feed.read()
        except EvidenceError as failure:
            return Batch(trouble=str(failure))

    def turn(self, batch: Batch, failing: str | None, now: float, *, blind: bool) -> Exception | None:
        """Take in a batch, and move every service's incidents on.

        Gives the fault of any one service, to be raised once the others' changes are stored.

        `blind` says that since the last turn, spans may have been sent and not taken in.
        """
        fault = None
        self._outage.note(batch.trouble or failing, now)
        self._take_samples(batch)
        self._admit_starts(now)
        self._route(batch, now)
        for scope, call, reported_at in self._fleet.take_open_calls(now):
            if monitor := self._monitor_within_limit(scope, now):
                monitor.aggregator.add_open_call(call, reported_at, now)
        self._look_back.note(batch, now)
        self.inventories.save(now)
        # While the feed is behind, a run that has not arrived may only be further on.
        can_see = batch.trouble is None and not batch.more and not blind
        for monitor in self.monitors.values():
            try:
                monitor.presence = self._fleet.presence(monitor.scope)
                monitor.ingest(now)
                monitor.review(now, can_see=can_see)
            except Exception as failure:
                fault = failure
        if now >= self._surveyed_at + 1 + len(self.monitors) / 500:
            self._survey(now)
        if now > self._tidied_at + _HOUSEKEEPING:
            self.tidy(now)
        return fault

    def store(self) -> LeaseSnapshot:
        """Commit the unit of work, and give the snapshot of leases.

        If this fails, the loop knows more than the state store does, and must not be used again.
        """
        snapshot = self._snapshot
        has_changes = self.work.changes_incidents or self.work.changes_rollouts
        is_resampled = self._samples is not self._leased_samples
        self._leased_samples = self._samples
        if snapshot is None or is_resampled or has_changes or snapshot.trouble != self.trouble:
            incidents = (
                open_incident.incident
                for monitor in self.monitors.values()
                for open_incident in monitor.open_incidents.values()
            )
            rollouts = (active for monitor in self.monitors.values() for active in monitor.rollouts.active.values())
            leases = (
                *leases_of(incidents, self._sample_levels()),
                *filter(None, (active.lease for active in rollouts)),
            )
            snapshot = replace(self._about, leases=leases, trouble=self.trouble)
            if snapshot != self._snapshot:
                self.work.remember(SNAPSHOT_KEY, snapshot)
        self.work.commit(self._state_store)
        self._snapshot = snapshot
        return snapshot

    def monitor_for(self, scope: Scope, now: float, learned: Learned | None = None) -> ServiceMonitor:
        """A service's monitor, which is made if there is none."""
        if scope not in self.monitors:
            self.monitors[scope] = ServiceMonitor(
                learned or Learned(scope, Baseline(), ReportingRate(now)),
                self._config.rules(scope),
                self.switches,
                self.work,
                self._undelivered,
                source=self._source,
                peers=partial(self._count_peers, scope),
                lifecycle=self._lifecycle,
                now=now,
            )
            self.monitors[scope].presence = self._fleet.presence(scope)
            self.monitors[scope].aggregator.clock_behind = self._fleet.presence(scope).clock_behind
            self.monitors[scope].aggregator.sample = self._samples.get(scope, WHOLE)
        return self.monitors[scope]

    def _count_peers(self, own: Scope, key: Key, since: float) -> Peers:
        others = (monitor.as_peer(key) for scope, monitor in self.monitors.items() if scope.service != own.service)
        return count_peers(key, others, since)

    def _undelivered(self, message_id: str) -> bool:
        unstored = any(message.id == message_id for message in self.work.outbox.messages)
        return unstored or self._state_store.undelivered(message_id)

    def _resume(self, now: float) -> float:
        """Take up what was stored, and say from when the evidence must be read."""
        since = now - self._look_back.seconds
        counts = self._state_store.recall(TRIALS, Counts)
        progress = self._state_store.recall(PROGRESS, Progress)
        for learned in self._state_store.recall(LEARNED, Learned).values():
            self.monitor_for(learned.scope, now, learned)
        for seen, changes in stored_timelines(self._state_store):
            self.monitor_for(seen.scope, now).changes.timeline.resume(seen, changes)
        for incident in self._state_store.closed_since(now - HOUR):
            self.monitor_for(incident.scope, now).closed.append(incident)
        for incident in self._state_store.open_incidents():
            monitor = self.monitor_for(incident.scope, now)
            open_incident = OpenIncident(incident, self.work, now, progress.get(incident.id))
            for applied in incident.in_force:
                monitor.lifecycle.resume(open_incident, applied, counts[applied.id], now)
                if applied.expires_at > now:
                    since = min(since, (counts[applied.id].resume_from or now) - self._look_back.seconds)
            protected = incident.target_kind == "tool" and incident.target in monitor.rules.protect
            if open_incident.key.measure in monitor.aggregator.measures and not (protected and incident.in_force):
                monitor.open_incidents[open_incident.key] = open_incident
                continue
            for applied in incident.in_force:
                monitor.lifecycle.end(open_incident, applied, REVERTED, f"Reverted {applied.cure}.", now)
            open_incident.close("the configuration no longer allows for it", now)
        return min(since, self._resume_rollouts(now) - self._look_back.seconds)

    def _resume_rollouts(self, now: float) -> float:
        """Take up the stored rollouts, and say when the earliest run that they wait for began."""
        counts = self._state_store.recall(COUNTS, RolloutCounts)
        sessions = self._state_store.recall(SESSIONS, KnownSessions)
        for rollout in self._state_store.rollouts_since(now - STRAGGLING):
            rollouts = self.monitor_for(rollout.scope, now).rollouts
            if rollout.ended_at is None:
                rollouts.resume(rollout, counts[rollout.id], sessions.get(rollout.id) or KnownSessions(), now)
            else:
                rollouts.ended.append(rollout)
        trials = (trial for monitor in self.monitors.values() for trial in monitor.rollouts.trials())
        return min((trial.counts.resume_from or now for trial in trials), default=now)

    def _take_samples(self, batch: Batch) -> None:
        if batch.samples is not None and batch.samples is not self._samples:
            self._samples = batch.samples
            for scope, monitor in self.monitors.items():
                monitor.aggregator.sample = batch.samples.get(scope, WHOLE)

    def _sample_levels(self) -> dict[str, tuple[int, int]]:
        trials = (trial for monitor in self.monitors.values() for trial in monitor.trials())
        return {trial.lease_id: trial.sample_levels() for trial in trials}

    def _attend_to_incidents(self) -> None:
        """Ask for larger samples where verdicts and recoveries are awaited."""
        streams = {
            (scope, target)
            for scope, monitor in self.monitors.items()
            for key in monitor.open_incidents
            for target in (None, monitor.aggregator.target_of(key))
        }
        self._feed.attend(streams)

    def _admit_starts(self, now: float) -> None:
        if (reports := self._fleet.reports_of_starts) == self._reports_read:
            return
        trials = {trial.lease_id: trial for monitor in self.monitors.values() for trial in monitor.all_trials()}
        for reported in self._state_store.starts_after(self._last_start):
            self._last_start = reported.seq
            for lease_id in reported.start.holdouts.keys() & trials.keys():
                trials[lease_id].admit(reported, now)
        self._reports_read = reports

    def _route(self, batch: Batch, now: float) -> None:
        for span in batch.spans:
            kind = span.attributes.get(names.KIND)
            if kind == names.HEAL:
                continue
            monitor = self._monitor_within_limit(span.scope, now)
            aggregator = monitor.aggregator if monitor else None
            if kind == names.SCORE:
                services = (one.aggregator for one in self.monitors.values())
                aggregator = self._score_owners.owner(span, aggregator, services, now)
            if aggregator:
                aggregator.add_span(span, now)
                if kind != names.SCORE:
                    self.inventories.add(span, now)
        for record in batch.logs:
            if monitor := self._monitor_within_limit(record.scope, now):
                monitor.aggregator.add_log(record, now)

    def _monitor_within_limit(self, scope: Scope, now: float) -> ServiceMonitor | None:
        if monitor := self.monitors.get(scope):
            return monitor
        if len(self.monitors) >= MAX_SERVICES and now >= self._refused_at + 1:
            self._drop_idle(now)
        return self.monitor_for(scope, now) if len(self.monitors) < MAX_SERVICES else None

    def _drop_idle(self, now: float) -> None:
        if now > self._crowded_at + LATELY:
            log.warning("There are over %d services; idle ones give way to new ones", MAX_SERVICES)
        self._crowded_at = now
        spare = {
            scope: monitor.learned.reporting
            for scope, monitor in self.monitors.items()
            if not (monitor.open_incidents or monitor.rollouts.active) and monitor.aggregator.last_seen < now
        }
        for scope in idle_services(spare, now)[:_ROOM]:
            self._forget(scope)
        if len(self.monitors) >= MAX_SERVICES:
            self._refused_at = now

    def _forget(self, scope: Scope) -> None:
        self.monitors.pop(scope).changes.timeline.forget()
        self.work.forget(memory_key(scope))
        self.inventories.forget(scope)

    def _survey(self, now: float) -> None:
        """Share the memory out, and bring up to date what `reknit status` says of detection."""
        self._surveyed_at = now
        if self._samples:
            self._attend_to_incidents()
        aggregators = {scope: monitor.aggregator for scope, monitor in self.monitors.items()}
        share_memory(aggregators.values())
        warnings = []
        if self._crowded_at > now - LATELY:
            refused = self._refused_at == self._crowded_at
            outcome = "New ones are stored, but not watched" if refused else "Idle ones give way to new ones"
            warnings.append(f"Over {number(MAX_SERVICES)} services report. {outcome}. Keep ids out of their names.")
        self.notes = detection_notes(aggregators, warnings, now)

    def tidy(self, now: float) -> None:
        """Save what has been learned, and drop the services and starts that are no longer needed."""
        self._tidied_at = now
        self._make_room(now)
        self._score_owners.tidy(now)
        self.inventories.save(now, at_once=True)
        if self.notes != self._stored_notes:  # for the other replicas
            self.work.remember(NOTES_KEY, self.notes)
            self._stored_notes = self.notes
        for monitor in self.monitors.values():
            monitor.save()
            if monitor.unsaved:
                monitor.learned.baseline.forget_unused(now)
                self.work.remember(memory_key(monitor.scope), monitor.learned)
                monitor.unsaved = False
        needed = (
            trial.counts.resume_from or now for monitor in self.monitors.values() for trial in monitor.all_trials()
        )
        if self._last_start >= 0:
            self._state_store.drop_starts(before=min(needed, default=now) - LOOK_BACK)

    def _make_room(self, now: float) -> None:
        """Or short-lived environments would in time take every place."""
        excess = len(self.monitors) + _ROOM - MAX_SERVICES
        if excess <= 0:
            return
        heard = (
            (monitor.learned.reporting.last_heard, scope)
            for scope, monitor in self.monitors.items()
            if not (monitor.open_incidents or monitor.rollouts.active)
        )
        for last_heard, scope in sorted(heard)[:excess]:
            if last_heard < now - _GONE:
                self._forget(scope)
