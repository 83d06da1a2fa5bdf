"""Everything that the supervisor holds for one service in one environment."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Final

import msgspec

from reknit.config.model import Rules
from reknit.cures import cures_applied_by
from reknit.evidence.protocol import Source
from reknit.measures.modes import slow_calls
from reknit.measures.modes.model_errors import MEASURE as MODEL_ERRORS
from reknit.measures.modes.telemetry_silence import RUNS_REPORTED
from reknit.protocol import names
from reknit.protocol.records import Scope
from reknit.store.incidents import Incident
from reknit.supervisor.changes.watch import ChangeWatch
from reknit.supervisor.cluster.fleet import Presence
from reknit.supervisor.detection.aggregator import Observation, RunAggregator
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.backup_calls import describe_failover
from reknit.supervisor.detection.baseline import Baseline
from reknit.supervisor.detection.detector import Detector
from reknit.supervisor.detection.look_back import LOOK_BACK
from reknit.supervisor.detection.runs import Key, ObservedRun
from reknit.supervisor.detection.served import unlearn_fault
from reknit.supervisor.detection.silence import ReportingRate, SilenceDetector
from reknit.supervisor.diagnosis import causes
from reknit.supervisor.diagnosis.diagnoser import Diagnoser
from reknit.supervisor.diagnosis.origin import Peers
from reknit.supervisor.diagnosis.peers import Peer
from reknit.supervisor.incidents import policy
from reknit.supervisor.incidents.lifecycle import CureLifecycle
from reknit.supervisor.incidents.open_incident import OpenIncident, draft
from reknit.supervisor.incidents.policy import HOUR, Situation
from reknit.supervisor.incidents.switches import Switches
from reknit.supervisor.outbox.unit_of_work import UnitOfWork
from reknit.supervisor.rollouts.lifecycle import ServiceRollouts
from reknit.supervisor.rollouts.trial import RolloutTrial
from reknit.supervisor.trials.trial import Trial

LEARNED: Final = "learned "  # the prefix of its keys in the state store
_ENOUGH_RUNS: Final = 30  # for a healthy share to be what a recovery returns to
_MAX_OPEN_INCIDENTS: Final = 10  # open at once for one failure mode; further targets are listed on the latest
_COMPARE_EVERY: Final = 2.0  # seconds between looks at how incidents bear on each other's trials


class Learned(msgspec.Struct):
    """What is kept of a service across restarts."""

    scope: Scope
    baseline: Baseline
    reporting: ReportingRate = msgspec.field(name="pulse")  # its name in stored records


class ServiceMonitor:
    """Detects and diagnoses one service's faults, and holds its open incidents."""

    def __init__(
        self,
        learned: Learned,
        rules: Rules,
        switches: Switches,
        work: UnitOfWork,
        undelivered: Callable[[str], bool],
        *,
        source: Source,
        peers: Callable[[Key, float], Peers],
        lifecycle: Callable[..., CureLifecycle],
        now: float,
    ) -> None:
        self.scope = learned.scope
        self.learned = learned
        self.rules = rules
        self._switches = switches
        self._work = work
        self._source = source
        self._created_at = now
        measures = (*rules.measures, RUNS_REPORTED) if rules.silence else rules.measures
        self.aggregator = RunAggregator(measures, learned.baseline)
        self._detector = Detector(self.aggregator, now)
        self._silence_detector = SilenceDetector(learned.reporting, now)
        self.rollouts = ServiceRollouts(self.scope, self.aggregator, work, self.situation, source.lag)
        self.lifecycle = lifecycle(
            self.aggregator, self._detector, self.situation, undelivered, source.lag, self.rollouts.give_way
        )
        self.changes = ChangeWatch(self.scope, work)
        self._diagnoser = Diagnoser(self.changes.timeline, peers)
        self.open_incidents: dict[Key, OpenIncident] = {}
        self.closed: list[Incident] = []  # lately: the budget and the cooling-off still count them
        self._put_off: dict[Key, float] = {}
        self._merged_at: dict[Key, float] = {}  # when a stream's incident was last closed as a symptom
        self._deferrals = causes.Deferrals()
        self._reviewed_at = now
        self._compared_at = now
        self.presence = Presence()
        self.unsaved = False

    def situation(self, now: float) -> Situation:
        """What the policy needs to know of the service now."""
        self.closed = [incident for incident in self.closed if (incident.closed_at or 0) > now - HOUR]
        return Situation(
            rules=self.rules,
            baseline=self.learned.baseline,
            incidents=[*self.closed, *(open_incident.incident for open_incident in self.open_incidents.values())],
            paused_by=self._switches.paused_by,
            guard_cures=self._guard_cures(now),
            guard_providers=self.presence.providers if self.presence.heard_at else None,
            now=now,
        )

    def _guard_cures(self, now: float) -> Collection[str]:
        if self.presence.heard_at:
            return self.presence.cures
        # A guard that an earlier leader heard from, or whose spans are here, has not yet said what it can apply.
        was_heard = self.learned.reporting.heard_at > now - 24 * HOUR
        has_guard = was_heard or any(names.RUN_ID in run.attributes for run in self.aggregator.recent)
        return cures_applied_by("guard") if has_guard else ()

    def save(self) -> None:
        """Store the incidents' progress and the trials' counts, as they stood at the last review."""
        self.changes.timeline.save(self._reviewed_at)
        for open_incident in self.open_incidents.values():
            open_incident.save_progress()
            for trial in open_incident.trials.values():
                self.lifecycle.save(open_incident, trial, self._reviewed_at)
        for active in self.rollouts.active.values():
            active.save(self._reviewed_at)
            active.save_sessions()

    def as_peer(self, key: Key) -> Peer:
        """What another service's diagnosis reads of this one, for a stream that they may share."""
        open_incident = self.open_incidents.get(key)
        return Peer(self.scope, bool(open_incident and open_incident.failing), self.aggregator.recent)

    def all_trials(self) -> list[Trial | RolloutTrial]:
        """The trials of its cures and of its rollouts."""
        return [*self.trials(), *self.rollouts.trials()]

    def trials(self) -> Iterator[Trial]:
        """The trials of its cures in force."""
        return (trial for open_incident in self.open_incidents.values() for trial in open_incident.trials.values())

    def ingest(self, now: float) -> None:
        """Show what has arrived to the detector, the incidents and their trials."""
        new, finished, observations = self.aggregator.advance(now)
        sample = self.aggregator.sample
        # A service is sampled only while counts of its whole traffic show spans, however few of them are read.
        if self.aggregator.last_seen == now or sample.level():
            self._silence_detector.heard([*filter(self.aggregator.is_sampled, finished)], now, sample.one_in())
            self.unsaved = True
        for trial in self.all_trials():
            for run in new:
                trial.appeared(run)
            for run in finished:
                trial.finished(run)
        if finished:
            self._follow_changes(finished)
        for alarm in self._detector.advance(now):
            self.on_alarm(alarm, now)
        for observation in observations:
            self._observe(observation, now)

    def _follow_changes(self, finished: Sequence[ObservedRun]) -> None:
        incidents = [*self.closed, *(one.incident for one in self.open_incidents.values())]
        confirmed = self.changes.add_runs(finished, self.aggregator.recent, incidents)
        for open_incident in self.open_incidents.values():
            self._diagnoser.add_changes(open_incident, confirmed)

    def review(self, now: float, *, can_see: bool) -> None:
        """Check for silence, and move each incident on. Unless it `can_see`, the time counts towards nothing."""
        presence = self.presence
        elapsed = now - self._reviewed_at
        self._reviewed_at = now
        self.aggregator.clock_behind = presence.clock_behind
        self.aggregator.runs_open = presence.runs_open // self.aggregator.sample.one_in()
        self.aggregator.runs_open_at = presence.heard_at
        self.unsaved |= presence.heard_at > self.learned.reporting.heard_at
        if not can_see:
            self._silence_detector.postpone(elapsed)
        elif silence := self.rules.silence:
            if presence.busy_at and not silence.after and self._has_slow_calls():
                presence = replace(presence, busy_at=0.0)  # runs that are stuck in those calls are the same fault
            alarm = self._silence_detector.alarm(presence, silence.after, now)
            if alarm:
                self.on_alarm(alarm, now)
        if now >= self._compared_at + _COMPARE_EVERY:
            self._compared_at = now
            self._note_other_faults()
        self._diagnoser.review(now)
        for key, open_incident in list(self.open_incidents.items()):
            if not can_see:
                open_incident.postpone(elapsed)
            self.lifecycle.review(open_incident, now, can_see=can_see)
            if open_incident.incident.state != "closed":
                open_incident.pass_time(now)
            if open_incident.incident.state == "closed":
                self.closed.append(self.open_incidents.pop(key).incident)
        self.rollouts.review(elapsed, now, can_see=can_see)
        if self.learned.baseline.frozen:
            self.learned.baseline.frozen = any(open_incident.failing for open_incident in self.open_incidents.values())

    def _has_slow_calls(self) -> bool:
        return any(one.failing and one.incident.failure == slow_calls.MODE.name for one in self.open_incidents.values())

    def _note_other_faults(self) -> None:
        failing = {key: one.incident for key, one in self.open_incidents.items() if one.failing}
        for own, open_incident in self.open_incidents.items():
            for applied in open_incident.incident.in_force:
                others = {key: incident for key, incident in failing.items() if key != own}
                independent = causes.independent_faults(applied, own, others, self.aggregator.recent)
                open_incident.trials[applied.id].note_other_faults(others, independent)

    def draft(self, alarm: Alarm, now: float) -> Incident:
        """The record that an alarm's incident would have, not yet stored."""
        incident = draft(self.scope, alarm, self.aggregator.threshold(alarm.key, alarm.run_name), now)
        rate = self.learned.baseline.rate(alarm.key, alarm.run_name)
        healthy = rate.share if rate.runs >= _ENOUGH_RUNS and rate.share < incident.limit else 0.0
        summary = " ".join(filter(None, (incident.summary, self._sample_account(alarm), self._failover_account(alarm))))
        return replace(incident, summary=summary, healthy=healthy, trace_url=self._source.trace_url(incident.trace_id))

    def _sample_account(self, alarm: Alarm) -> str | None:
        one_in = self.aggregator.sample.one_in(self.aggregator.target_of(alarm.key))
        is_sampled = one_in > 1 and alarm.measure.signal == "traces"
        return f"They are a sample of 1 in {one_in:,}." if is_sampled else None

    def _failover_account(self, alarm: Alarm) -> str | None:
        if alarm.measure.failure != MODEL_ERRORS.failure:
            return None
        # A backup's call that was made outside any run is a run of its own, and none of the alarm's.
        since_onset = (run for run in self.aggregator.recent if (run.finished_at or 0) >= alarm.onset)
        runs = dict.fromkeys([*alarm.runs, *since_onset])
        return describe_failover((call for run in runs for call in run.backup_calls), alarm.key.target)

    def open(self, alarm: Alarm, now: float, by: str = "reknit") -> OpenIncident:
        """Open an incident for an alarm, and stop learning what is healthy."""
        open_incident = OpenIncident(self.draft(alarm, now), self._work, now)
        self.open_incidents[alarm.key] = open_incident
        open_incident.note_alarm(alarm, now, by=by)
        self._detector.forget(alarm.key)
        self._freeze(alarm)
        return open_incident

    def _since_last_cure(self) -> list[ObservedRun]:
        """The runs to contrast with. Against earlier ones, a cure would look like the next fault's cause."""
        applied_cures = (
            applied for open_incident in self.open_incidents.values() for applied in open_incident.incident.treatments
        )
        since = max((applied.ended_at or applied.started_at for applied in applied_cures), default=0.0)
        return [run for run in self.aggregator.recent if run.began >= since]

    def _freeze(self, alarm: Alarm) -> None:
        self.learned.baseline.freeze(alarm.onset)
        unlearn_fault(alarm.key, alarm.measure.limit, self.aggregator.recent, self.learned.baseline)
        self._work.remember(memory_key(self.scope), self.learned)

    def _observe(self, observation: Observation, now: float) -> None:
        key, run, share = observation
        open_incident = self.open_incidents.get(key)
        if run.arrived and run.arrived < self._created_at - (0 if open_incident else LOOK_BACK):
            return  # read again after a restart, for a trial's sake
        if open_incident:
            open_incident.observe(share, now)
            self._diagnoser.observe(open_incident, run)
            trials = open_incident.trials.values()
            if (run.finished_at or now) < now:  # the event came after the run's end, as a score does
                for trial in trials:
                    trial.finished(run)
            should_be_well = _healed(open_incident) and all(trial.should_be_well(run) for trial in trials)
            if trials and not should_be_well:
                return
        if alarm := self._detector.observe(observation, now):
            self.on_alarm(alarm, now)

    def on_alarm(self, alarm: Alarm, now: float) -> None:
        """Act on an alarm: diagnose a new fault, or reconsider a known one."""
        open_incident = self.open_incidents.get(alarm.key)
        if self._is_left_to_rollouts(alarm, now):
            return
        if open_incident and _healed(open_incident):
            self.lifecycle.retry(open_incident, alarm, now)
        elif self._switches.silenced(self.scope, alarm.measure.failure, now):
            # Someone knows of it and accepts it, so its sizes and rates are learned afresh.
            self.learned.baseline.forget_stream(alarm.key)
        elif open_incident is None or open_incident.incident.state == "probation":
            self._diagnose(alarm, now)
        elif open_incident.incident.state in ("escalated", "proposed"):
            self._reconsider(open_incident, alarm, now)

    def _is_left_to_rollouts(self, alarm: Alarm, now: float) -> bool:
        """Stop a rollout that caused a fault, rather than cure over it. The incident then measures the recovery."""
        has_rollouts = self.rollouts.active or self.rollouts.ended
        if not has_rollouts or self._switches.silenced(self.scope, alarm.measure.failure, now):
            return False
        is_left, stopped = self.rollouts.answer_for(alarm, self.draft(alarm, now).summary, now)
        if stopped and alarm.key not in self.open_incidents:
            open_incident = self.open(alarm, now)
            rollout = f"rollout {stopped.id} ({stopped.change.description})"
            self._diagnoser.diagnose_rollout(open_incident, alarm, self._since_last_cure(), rollout, now)
            open_incident.stage("decide", f"No cure is needed: {rollout} has been stopped.", now)
            open_incident.begin_probation(None, now)
        return is_left

    def _reconsider(self, open_incident: OpenIncident, alarm: Alarm, now: float) -> None:
        """The configuration, the confidence, the budget, a pause or the cause's own cure may have changed since."""
        # One that came back after it was closed as a symptom has a cause of its own, and would page each time.
        has_come_back = now < self._merged_at.get(alarm.key, float("-inf")) + HOUR
        for cause in () if open_incident.incident.treatments or has_come_back else self._causes(alarm):
            known = self.open_incidents.get(cause.key)
            if known and known.failing and self._will_be_cured(known, cause, now):
                known.add_symptom(alarm, now)
                self._merged_at[alarm.key] = now
                open_incident.close(f"it is a symptom of incident {known.incident.id}", now)
                return
        open_incident.update_figures(alarm)
        self.lifecycle.decide(open_incident, alarm, now)

    def _causes(self, alarm: Alarm) -> Iterator[Alarm]:
        stopping = {trial.key for trial in self.trials() if trial.counts.stops_runs}
        known = {key for key, one in self.open_incidents.items() if one.failing and one.has_symptom(alarm)}
        found = causes.causes(alarm, self.aggregator.measures, self.aggregator.recent, stopping, known)
        return (cause for cause in found if not (alarm.measure.is_root_cause and self._needs_own_cure(alarm, cause)))

    def _needs_own_cure(self, outer: Alarm, inner: Alarm) -> bool:
        """Whether a tool must not wait for the cure of what it calls. It may be the only one with a fallback."""
        listed = self.rules.failures[outer.measure.failure].cures
        is_live = any((cure.options.mode or self.rules.policy.mode) == "live" for cure in listed)
        known = self.open_incidents.get(inner.key)
        tried = known.incident.treatments if known else ()
        return is_live or any(one.judgement.verdict not in (None, "healed") for one in tried)

    def _will_be_cured(self, known: OpenIncident, alarm: Alarm, now: float) -> bool:
        return bool(known.trials) or policy.awaits_permission(known.incident, alarm, self.situation(now))

    def _diagnose(self, alarm: Alarm, now: float) -> None:
        applied_cures = [
            applied for open_incident in self.open_incidents.values() for applied in open_incident.incident.treatments
        ]
        if self._deferrals.defer(alarm, applied_cures, self.aggregator.recent, now):
            return
        own_cure = bool(self.rules.failures[alarm.measure.failure].cures)
        suspects = []
        for cause in self._causes(alarm):
            known = self.open_incidents.get(cause.key)
            if known and known.incident.state != "proposed":
                curable = self._will_be_cured(known, cause, now)
            else:
                curable = bool(self.rules.failures[cause.measure.failure].cures)
            if (own_cure and not curable) or self._switches.silenced(self.scope, cause.measure.failure, now):
                suspects.append(cause)  # nothing will be done about the cause, so the symptom gets its own cure
            elif known and known.incident.state != "probation":
                known.add_symptom(alarm, now)
                return
            elif cause.over_limit:
                self._respond(cause, [], now, symptom=alarm)
                return
            elif now > self._put_off.get(alarm.key, float("-inf")) + HOUR:
                # The cause may only look to be under its limit. The next alarm will tell.
                if (cause.before.share or 0) > 0.6 * cause.measure.limit:
                    self._put_off[alarm.key] = now
                    return
                suspects.append(cause)
        self._respond(alarm, suspects, now)

    def _respond(self, alarm: Alarm, suspects: list[Alarm], now: float, symptom: Alarm | None = None) -> None:
        if open_incident := self.open_incidents.get(alarm.key):
            self._freeze(alarm)
            if not alarm.measure.is_absence:
                self._diagnoser.diagnose_relapse(open_incident, alarm, self._since_last_cure(), now)
            self.lifecycle.relapse(open_incident, alarm, now)
            return
        alike = [one for key, one in self.open_incidents.items() if key.measure == alarm.key.measure and one.failing]
        if len(alike) >= _MAX_OPEN_INCIDENTS:
            alike[-1].add_symptom(alarm, now, "Also, with no incident of its own")
            return
        open_incident = self.open(alarm, now)
        if alarm.measure.is_absence:
            self._diagnoser.diagnose_silence(open_incident, self.presence, now)
        else:
            self._diagnoser.diagnose(
                open_incident, alarm, self._since_last_cure(), causes.notes(suspects, symptom), now
            )
        if failover := self._failover_account(alarm):
            open_incident.stage("diagnose", failover, now)
        if symptom:
            open_incident.add_symptom(symptom, now)
        for other in causes.symptoms(alarm, self.aggregator.measures, self.aggregator.recent):
            open_incident.add_symptom(other, now)
        self.lifecycle.decide(open_incident, alarm, now)


def _healed(open_incident: OpenIncident) -> bool:
    return bool(open_incident.trials) and open_incident.incident.in_force[-1].judgement.verdict == "healed"


def memory_key(scope: Scope) -> str:
    """The key under which what is learned of a service is stored."""
    return f"{LEARNED}{tuple(scope)!r}"
