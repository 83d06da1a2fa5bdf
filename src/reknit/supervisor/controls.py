"""What an operator can do. Each action is recorded with who did it."""

import secrets
from collections.abc import Iterable
from dataclasses import replace

from pydantic import ValidationError

from reknit.common.time import format_duration
from reknit.config.cures import Cure
from reknit.measures.definitions import FAILURES, SILENCE
from reknit.protocol.records import Scope
from reknit.store.incidents import Action, AppliedCure, CureSpec, Incident, Message
from reknit.supervisor.cluster.leader_calls import Actor, UnknownTarget, on_leader
from reknit.supervisor.detection.detector import Alarm
from reknit.supervisor.detection.runs import Key
from reknit.supervisor.incidents import policy
from reknit.supervisor.incidents.lifecycle import format_cure
from reknit.supervisor.incidents.open_incident import OpenIncident
from reknit.supervisor.incidents.policy import OUTSIDE, REVERTED, Refused
from reknit.supervisor.incidents.switches import SWITCHES, Silence
from reknit.supervisor.loop import LeaderLoop
from reknit.supervisor.monitor import ServiceMonitor
from reknit.supervisor.outbox.deliveries import DeliveryError, send_page
from reknit.supervisor.outbox.writer import OutboxWriter


class Controls(Actor):
    """A person's cure needs no listing, confidence or budget. It still spares protected tools, and is verified."""

    @on_leader
    def apply(
        self, cure: Cure | str, *, service: str, environment: str | None, failure: str, target: str | None
    ) -> Incident:
        """A bare name takes its options from the configuration, if the failure lists that cure."""
        with self._supervisor.acting() as (loop, now):
            watch = _watch(loop, service, environment)
            key = _stream(watch, failure, target)
            case = watch.cases.get(key)
            alarm = _lately(watch, key, now)
            incident = case.incident if case else watch.draft(alarm, now)
            remedy = policy.fill_in(_as_configured(cure, watch, failure), incident, alarm, watch.learned.baseline)
            policy.check_safe(remedy, incident, watch.situation(now))
            return self._apply(watch, case or watch.open(alarm, now, self._by), remedy, alarm, "apply", now)

    @on_leader
    def approve(self, incident_id: str) -> Incident:
        with self._supervisor.acting() as (loop, now):
            watch, case = _case(loop, incident_id)
            if (remedy := case.incident.proposal) is None:
                raise Refused(f"incident {case.incident.id} has no proposal; it is {case.incident.state}")
            policy.check_safe(remedy, case.incident, watch.situation(now))
            return self._apply(watch, case, remedy, _lately(watch, case.key, now), "approve", now)

    @on_leader
    def extend(self, some_id: str, seconds: float) -> Incident:
        with self._supervisor.acting() as (loop, now):
            _, case, treatments = _in_force(loop, some_id)
            for treatment in treatments:
                case.change_treatment(treatment, expires_at=treatment.expires_at + seconds)
                detail = f"Extended {treatment.cure} by {format_duration(seconds)}."
                case.stage("heal", detail, now, {"lease": treatment.id}, self._by)
                self._record(case.herald, "extend", detail, now, case)
            return case.incident

    @on_leader
    def revert(self, some_id: str) -> Incident:
        """The incident is then the operator's: nothing else is tried, and nobody is paged for it."""
        with self._supervisor.acting() as (loop, now):
            watch, case, treatments = _in_force(loop, some_id)
            for treatment in treatments:
                watch.course.end(case, treatment, REVERTED, f"Reverted {treatment.cure}.", now, self._by)
                self._record(case.herald, "revert", f"Reverted {treatment.cure}.", now, case)
            case.change(taken_by=self._by)
            case.escalate(f"{self._by} has taken over", now)
            return case.incident

    @on_leader
    def silence(self, failure: str, seconds: float, *, service: str | None, environment: str | None) -> None:
        """Zero seconds ends a silence. Cures in force run their course; other incidents of the mode are closed."""
        supervisor = self._supervisor
        _choose("failure mode", failure, {*FAILURES, *(one.failure for one in supervisor.config.all_measures())})
        with supervisor.acting() as (loop, now):
            silence = Silence(
                failure=failure, service=service, environment=environment, until=now + seconds, by=self._by
            )
            switches = loop.switches
            others = [
                one
                for one in switches.silences
                if one.until > now and replace(one, until=silence.until, by=self._by) != silence
            ]
            switches.silences = [*others, silence] if seconds else others
            loop.herald.changes.memory[SWITCHES] = switches
            how_long = f"for {format_duration(seconds)}" if seconds else "no longer"
            self._record(loop.herald, "silence", f"Silenced {failure} in {service or 'every service'} {how_long}.", now)
            for watch in loop.watches.values() if seconds else ():
                for case in watch.cases.values():
                    if silence.covers(watch.scope, case.incident.failure) and not case.incident.in_force:
                        case.close("its failure mode was silenced", now, self._by)

    @on_leader
    def pause(self, paused: bool) -> None:
        """Cures in force are still judged, renewed and reverted."""
        with self._supervisor.acting() as (loop, now):
            loop.switches.paused_by = self._by if paused else None
            loop.herald.changes.memory[SWITCHES] = loop.switches
            action, done = ("pause", "Paused") if paused else ("resume", "Resumed")
            self._record(loop.herald, action, f"{done} new action.", now)

    def test_page(self) -> list[str | None]:
        """Page every channel and resolve the page. Gives each channel's error, or None."""
        body = {
            "about": f"test-{secrets.token_hex(4)}",
            "title": "A test page from Reknit",
            "text": f"{self._by} is testing this channel. Nothing is wrong.",
            "severity": "info",
        }
        errors: list[str | None] = []
        for channel in self._supervisor.config.page:
            try:
                send_page(channel, Message(id=f"{body['about']}-page", kind="page", body=body))
                send_page(channel, Message(id=f"{body['about']}-resolve", kind="resolve", body=body))
                errors.append(None)
            except DeliveryError as error:
                errors.append(str(error))
        with self._supervisor.telling() as herald:
            detail = f"Sent a test page to {len(errors)} channels."
            self._record(herald, "test-page", detail, self._supervisor.clock())
        return errors

    def _apply(
        self, watch: ServiceMonitor, case: OpenIncident, remedy: CureSpec, alarm: Alarm, action: str, now: float
    ) -> Incident:
        if alarm.runs:  # the fault may have passed since it was detected
            case.change(before=alarm.before)
        case.stage("decide", f"{self._by} chose {format_cure(remedy)}.", now, by=self._by)
        watch.course.apply(case, remedy, alarm, now, by=self._by, charged=False)
        self._record(case.herald, action, f"Applied {format_cure(remedy)}.", now, case)
        return case.incident

    def _record(
        self, herald: OutboxWriter, action: str, detail: str, now: float, case: OpenIncident | None = None
    ) -> None:
        incident_id = case.incident.id if case else None
        record = Action(at=now, by=self._by, action=action, detail=detail, incident_id=incident_id)
        herald.changes.actions.append(record)


def _watch(loop: LeaderLoop, service: str, environment: str | None) -> ServiceMonitor:
    watches = loop.watches
    _choose("service", service, (scope.service for scope in watches))
    environments = (scope.environment for scope in watches if scope.service == service)
    return watches[Scope(service, _choose("environment", environment, environments))]


def _case(loop: LeaderLoop, some_id: str) -> tuple[ServiceMonitor, OpenIncident]:
    for watch in loop.watches.values():
        for case in watch.cases.values():
            if case.incident.state != "closed" and (some_id == case.incident.id or some_id in case.trials):
                return watch, case
    raise UnknownTarget(f"no open incident or cure in force has the id {some_id!r}")


def _in_force(loop: LeaderLoop, some_id: str) -> tuple[ServiceMonitor, OpenIncident, list[AppliedCure]]:
    """A lease's id names one cure, and an incident's all of its cures."""
    watch, case = _case(loop, some_id)
    treatments = [one for one in case.incident.in_force if some_id in (one.id, one.incident_id)]
    if not treatments:
        raise Refused(f"incident {some_id} has no cure in force")
    return watch, case, treatments


def _lately(watch: ServiceMonitor, key: Key, now: float) -> Alarm:
    """How a stream stands now, for a cure that no alarm prompted. For a silence, the runs before it say nothing."""
    measure = watch.traffic.measures[key.measure]
    runs = tuple(run for run in watch.traffic.recent if key in run.tallies and measure.failure != SILENCE)
    runs = runs[-max(30, int(10 / measure.limit)) :]
    return Alarm.over(runs, key, measure, min((run.finished_at or now for run in runs), default=now))


def _choose(what: str, wanted: str | None, known: Iterable[str]) -> str:
    """What was asked for, or the only one that there is."""
    choices = sorted(set(known))
    if wanted is None and len(choices) == 1:
        return choices[0]
    if wanted is None or wanted not in choices:
        problem = f"name the {what}" if wanted is None else f"no {what} {wanted!r} is known"
        raise UnknownTarget(f"{problem}; there is {', '.join(choices[:30]) or 'none yet'}")
    return wanted


def _stream(watch: ServiceMonitor, failure: str, target: str | None) -> Key:
    """The events by which the cure will be judged."""
    _choose("failure mode", failure, watch.rules.failures)
    measures = {one.id: one for one in watch.traffic.measures.values() if one.failure == failure}
    seen = {*watch.cases, *(key for run in watch.traffic.recent for key in run.tallies)}
    streams = {key.target: key for key in sorted(seen) if key.measure in measures}
    usual = {name: key for name, key in streams.items() if measures[key.measure].target_kind != "session"}
    return streams[_choose("target", target, streams if target in streams else usual)]


def _as_configured(cure: Cure | str, watch: ServiceMonitor, failure: str) -> Cure:
    listed = watch.rules.failures[failure].cures
    if isinstance(cure, str):
        if found := next((one for one in listed if one.name == cure), None):
            return found
        try:
            cure = Cure.model_validate(_choose("cure", cure, Cure.model_fields))
        except ValidationError as error:
            missing = ", ".join(str(problem["loc"][-1]) for problem in error.errors())
            raise Refused(f"{cure} is not listed for {failure}, so it needs its options: {missing}") from None
    # An outside action runs with the supervisor's own authority, so only the configuration may say what it calls.
    if cure.name in OUTSIDE and all(one.options.params() != cure.options.params() for one in listed):
        raise Refused(f"{cure.name} can be applied only as the configuration lists it for {failure}")
    return cure
