"""Everything that the supervisor holds for one service in one environment."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Final

from reknit.config.model import Rules
from reknit.core.incidents import Incident
from reknit.core.measures import SILENCE
from reknit.core.records import Scope
from reknit.supervisor import diagnose
from reknit.supervisor.baseline import Baseline
from reknit.supervisor.case import Case, draft
from reknit.supervisor.course import Course
from reknit.supervisor.detect import Alarm, Detector
from reknit.supervisor.fleet import Presence
from reknit.supervisor.herald import Herald
from reknit.supervisor.policy import HOUR, Situation
from reknit.supervisor.runs import Key
from reknit.supervisor.silence import RETURN, Listener, Pulse
from reknit.supervisor.switches import Switches
from reknit.supervisor.traffic import Observation, Traffic
from reknit.supervisor.trial import Trial

_MAX_CASES: Final = 25  # open at once; past that a service is plainly down, and more records help nobody


@dataclass(slots=True)
class Learned:
    """What is kept of a service across restarts."""

    scope: Scope
    baseline: Baseline
    pulse: Pulse


class Watch:
    def __init__(
        self,
        learned: Learned,
        rules: Rules,
        switches: Switches,
        herald: Herald,
        undelivered: Callable[[str], bool],
        *,
        lag: float,
        now: float,
    ) -> None:
        self.scope, self.learned, self.rules = learned.scope, learned, rules
        self._switches, self._herald, self._born = switches, herald, now
        self.traffic = Traffic((*rules.measures, *[RETURN] * (SILENCE in rules.failures)), learned.baseline)
        self._detector, self._listener = Detector(now), Listener(learned.pulse, now)
        self.course = Course(self.traffic, self._detector, self.situation, undelivered, lag)
        self.cases: dict[Key, Case] = {}
        self.closed: list[Incident] = []  # lately: the budget and the cooling-off still count them
        self._put_off: dict[Key, float] = {}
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
            self._listener.heard(len(finished), now)
            self.unsaved = True
        for trial in self.trials():
            for run in new:
                trial.appeared(run)
            for run in finished:
                trial.finished(run, now)
        if observations:
            self._detector.count(len(observations), now)
        for observation in observations:
            self._observe(observation, now)

    def review(self, presence: Presence, now: float, *, can_see: bool) -> None:
        if not can_see:
            self._listener.restart_wait(now)
        elif (silence := self.rules.failures.get(SILENCE)) and (
            alarm := self._listener.alarm(presence, silence.after, now)
        ):
            self._on_alarm(alarm, now)
        for key, case in list(self.cases.items()):
            if not can_see:
                case.restart_waits(now)
            self.course.review(case, now, can_see=can_see)
            if case.incident.state != "closed":
                case.tend(now)
            if case.incident.state == "closed":
                self.closed.append(self.cases.pop(key).incident)
        if self.learned.baseline.frozen:
            self.learned.baseline.frozen = any(case.incident.state != "probation" for case in self.cases.values())

    def draft(self, alarm: Alarm, now: float) -> Incident:
        return draft(self.scope, alarm, self.traffic.threshold(alarm.key), now)

    def open(self, alarm: Alarm, now: float, by: str = "reknit") -> Case:
        case = self.cases[alarm.key] = Case(self.draft(alarm, now), self._herald, now)
        case.note_alarm(alarm, now, by=by)
        self._detector.forget(alarm.key)
        self._freeze(alarm)
        return case

    def _freeze(self, alarm: Alarm) -> None:
        self.learned.baseline.freeze(alarm.onset)
        self._herald.changes.memory[memory_key(self.scope)] = self.learned

    def _observe(self, observation: Observation, now: float) -> None:
        if case := self.cases.get(observation.key):
            if observation.run.began < self._born:
                return  # read again after a restart; the incident has already taken it into account
            case.observe(observation.share, now)
            for trial in case.trials.values() if (observation.run.finished_at or now) < now else ():
                trial.finished(observation.run, now)  # the event came after the run's end, as a score does
            if case.trials:
                return
        measure = self.traffic.measures[observation.key.measure]
        if alarm := self._detector.observe(observation, measure, now, by_run=self.traffic.closed_circle):
            self._on_alarm(alarm, now)

    def _on_alarm(self, alarm: Alarm, now: float) -> None:
        if self._switches.silenced(self.scope, alarm.measure.failure, now):
            return
        case = self.cases.get(alarm.key)
        if case and case.incident.state == "closed":
            return
        if case is None or case.incident.state == "probation":
            self._diagnose(alarm, now)
        elif case.incident.state == "escalated" and not case.incident.in_force:
            # Confidence, the budget or a pause may have changed since the refusal.
            case.weigh(alarm)
            self.course.decide(case, alarm, now)

    def _diagnose(self, alarm: Alarm, now: float) -> None:
        for case in self.cases.values():
            # Runs that began under a cure can still be ending after it has been reverted.
            if any(diagnose.may_be_harm(alarm, one.id, self.traffic.recent) for one in case.incident.treatments):
                return
        own_cure = bool(self.rules.failures[alarm.measure.failure].cures)
        suspects = []
        for cause in diagnose.causes(alarm, self.traffic.measures, self.traffic.recent):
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
        elif len(self.cases) < _MAX_CASES:
            case, traffic = self.open(alarm, now), self.traffic
            summary, evidence = diagnose.account(alarm, suspects, symptom, traffic.recent)
            case.stage("diagnose", summary, now, evidence)
            for one in (*([symptom] if symptom else []), *diagnose.symptoms(alarm, traffic.measures, traffic.recent)):
                case.add_symptom(one, now)
            self.course.decide(case, alarm, now)


LEARNED: Final = "learned "


def memory_key(scope: Scope) -> str:
    return f"{LEARNED}{tuple(scope)!r}"
