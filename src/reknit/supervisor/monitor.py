"""Everything that the supervisor holds for one service in one environment."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Final

from reknit.config.model import Rules
from reknit.evidence.protocol import Source
from reknit.measures.definitions import SILENCE
from reknit.protocol.records import Scope
from reknit.store.incidents import Incident
from reknit.supervisor.cluster.fleet import Presence
from reknit.supervisor.detection.aggregator import Observation, RunAggregator
from reknit.supervisor.detection.baseline import Baseline, size_series
from reknit.supervisor.detection.detector import Alarm, Detector
from reknit.supervisor.detection.look_back import LOOK_BACK
from reknit.supervisor.detection.runs import Key, ObservedRun
from reknit.supervisor.detection.silence import RETURN, Listener, ReportingRate
from reknit.supervisor.diagnosis import causes
from reknit.supervisor.incidents.lifecycle import CureLifecycle
from reknit.supervisor.incidents.open_incident import OpenIncident, draft
from reknit.supervisor.incidents.policy import HOUR, Situation
from reknit.supervisor.incidents.switches import Switches
from reknit.supervisor.outbox.writer import OutboxWriter
from reknit.supervisor.trials.trial import Trial

_MAX_CASES: Final = 10  # open at once for one failure mode; further targets are listed on the latest


@dataclass(slots=True)
class Learned:
    """What is kept of a service across restarts."""

    scope: Scope
    baseline: Baseline
    pulse: ReportingRate


class ServiceMonitor:
    def __init__(
        self,
        learned: Learned,
        rules: Rules,
        switches: Switches,
        herald: OutboxWriter,
        undelivered: Callable[[str], bool],
        *,
        source: Source,
        now: float,
    ) -> None:
        self.scope = learned.scope
        self.learned = learned
        self.rules = rules
        self._switches = switches
        self._herald = herald
        self._source = source
        self._born = now
        self.traffic = RunAggregator((*rules.measures, *[RETURN] * (SILENCE in rules.failures)), learned.baseline)
        self._detector = Detector(now)
        self._listener = Listener(learned.pulse, now)
        self.course = CureLifecycle(self.traffic, self._detector, self.situation, undelivered, source.lag)
        self.cases: dict[Key, OpenIncident] = {}
        self.closed: list[Incident] = []  # lately: the budget and the cooling-off still count them
        self._put_off: dict[Key, float] = {}
        self._deferrals = causes.Deferrals()
        self._reviewed_at = now
        self.unsaved = False

    def situation(self, now: float) -> Situation:
        self.closed = [incident for incident in self.closed if (incident.closed_at or 0) > now - HOUR]
        return Situation(
            rules=self.rules,
            baseline=self.learned.baseline,
            incidents=[*self.closed, *(case.incident for case in self.cases.values())],
            paused_by=self._switches.paused_by,
            now=now,
        )

    def trials(self) -> Iterator[Trial]:
        return (trial for case in self.cases.values() for trial in case.trials.values())

    def take_in(self, now: float) -> None:
        """Show what has arrived to the detector, the incidents and their trials."""
        new, finished, observations = self.traffic.advance(now)
        if self.traffic.last_seen == now:
            self._listener.heard(finished, now)
            self.unsaved = True
        for trial in self.trials():
            for run in new:
                trial.appeared(run)
            for run in finished:
                trial.finished(run)
        if observations:
            self._detector.count(len(observations), now)
        for observation in observations:
            self._observe(observation, now)

    def review(self, presence: Presence, now: float, *, can_see: bool) -> None:
        elapsed = now - self._reviewed_at
        self._reviewed_at = now
        self.unsaved |= presence.heard_at > self.learned.pulse.heard_at
        if not can_see:
            self._listener.postpone(elapsed)
        elif (silence := self.rules.failures.get(SILENCE)) and (
            alarm := self._listener.alarm(presence, silence.after, now)
        ):
            self.on_alarm(alarm, now)
        for key, case in list(self.cases.items()):
            if not can_see:
                case.postpone(elapsed)
            self.course.review(case, now, can_see=can_see)
            if case.incident.state != "closed":
                case.tend(now)
            if case.incident.state == "closed":
                self.closed.append(self.cases.pop(key).incident)
        if self.learned.baseline.frozen:
            self.learned.baseline.frozen = any(case.sick for case in self.cases.values())

    def draft(self, alarm: Alarm, now: float) -> Incident:
        incident = draft(self.scope, alarm, self.traffic.threshold(alarm.key), now)
        return replace(incident, trace_url=self._source.trace_url(incident.trace_id))

    def open(self, alarm: Alarm, now: float, by: str = "reknit") -> OpenIncident:
        case = self.cases[alarm.key] = OpenIncident(self.draft(alarm, now), self._herald, now)
        case.note_alarm(alarm, now, by=by)
        self._detector.forget(alarm.key)
        self._freeze(alarm)
        return case

    def _since_last_cure(self) -> list[ObservedRun]:
        """The runs to contrast with. Against earlier ones, a cure would look like the next fault's cause."""
        treatments = (treatment for case in self.cases.values() for treatment in case.incident.treatments)
        since = max((treatment.ended_at or treatment.started_at for treatment in treatments), default=0.0)
        return [run for run in self.traffic.recent if run.began >= since]

    def _freeze(self, alarm: Alarm) -> None:
        self.learned.baseline.freeze(alarm.onset)
        self._herald.changes.memory[memory_key(self.scope)] = self.learned

    def _observe(self, observation: Observation, now: float) -> None:
        key, run, share = observation
        case = self.cases.get(key)
        if run.arrived and run.arrived < self._born - (0 if case else LOOK_BACK):
            return  # read again after a restart, for a trial's sake
        if case:
            case.observe(share, now)
            for trial in case.trials.values() if (run.finished_at or now) < now else ():
                trial.finished(run)  # the event came after the run's end, as a score does
            if case.trials and not (_healed(case) and all(one.should_be_well(run) for one in case.trials.values())):
                return
        if alarm := self._detector.observe(observation, self.traffic, now):
            self.on_alarm(alarm, now)

    def on_alarm(self, alarm: Alarm, now: float) -> None:
        case = self.cases.get(alarm.key)
        if case and _healed(case):
            self.course.retry(case, alarm, now)
        elif self._switches.silenced(self.scope, alarm.measure.failure, now):
            # Someone knows of it and accepts it, so a learned size is learned afresh.
            self.learned.baseline.series.pop(size_series(alarm.measure, alarm.key.target), None)
        elif case is None or case.incident.state == "probation":
            self._diagnose(alarm, now)
        elif case.incident.state in ("escalated", "proposed"):
            # The configuration, the confidence, the budget or a pause may have changed since.
            case.weigh(alarm)
            self.course.decide(case, alarm, now)

    def _diagnose(self, alarm: Alarm, now: float) -> None:
        treatments = [treatment for case in self.cases.values() for treatment in case.incident.treatments]
        if self._deferrals.defer(alarm, treatments, self.traffic.recent, now):
            return
        own_cure = bool(self.rules.failures[alarm.measure.failure].cures)
        suspects = []
        stopping = {trial.key for trial in self.trials() if trial.counts.stops_runs}
        for cause in causes.causes(alarm, self.traffic.measures, self.traffic.recent, stopping):
            known = self.cases.get(cause.key)
            curable = bool(known.trials) if known else bool(self.rules.failures[cause.measure.failure].cures)
            if known and known.incident.state == "proposed":
                curable = bool(self.rules.failures[cause.measure.failure].cures)
            if (own_cure and not curable) or self._switches.silenced(self.scope, cause.measure.failure, now):
                suspects.append(cause)  # nothing will be done about the cause, so the symptom gets its own cure
            elif known and known.incident.state != "probation":
                known.add_symptom(alarm, now)
                return
            elif cause.over_limit:
                self._treat(cause, [], now, symptom=alarm)
                return
            elif now > self._put_off.get(alarm.key, float("-inf")) + HOUR:
                # The cause may only look to be under its limit. The next alarm will tell.
                if (cause.before.share or 0) > 0.6 * cause.measure.limit:
                    self._put_off[alarm.key] = now
                    return
                suspects.append(cause)
        self._treat(alarm, suspects, now)

    def _treat(self, alarm: Alarm, suspects: list[Alarm], now: float, symptom: Alarm | None = None) -> None:
        if case := self.cases.get(alarm.key):
            self._freeze(alarm)
            self.course.relapse(case, alarm, now)
        elif (
            len(alike := [one for key, one in self.cases.items() if key.measure == alarm.key.measure and one.sick])
            >= _MAX_CASES
        ):
            alike[-1].add_symptom(alarm, now, "Also, with no incident of its own")
        else:
            case = self.open(alarm, now)
            traffic = self.traffic
            account = causes.account(alarm, suspects, symptom, self._since_last_cure())
            case.change(confidence=account.confidence)
            case.stage("diagnose", account.summary, now, account.evidence)
            for one in (*([symptom] if symptom else []), *causes.symptoms(alarm, traffic.measures, traffic.recent)):
                case.add_symptom(one, now)
            self.course.decide(case, alarm, now)


def _healed(case: OpenIncident) -> bool:
    return bool(case.trials) and case.incident.in_force[-1].judgement.verdict == "healed"


LEARNED: Final = "learned "


def memory_key(scope: Scope) -> str:
    return f"{LEARNED}{tuple(scope)!r}"
