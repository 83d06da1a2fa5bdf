"""What an operator can do. Each action is recorded with who did it."""

import secrets
from collections.abc import Iterable
from dataclasses import replace

from pydantic import ValidationError

from reknit.common.time import format_duration
from reknit.config.cures import CureEntry
from reknit.measures.modes import FAILURES
from reknit.protocol.records import Scope
from reknit.replies import Silence
from reknit.store.incidents import Action, AppliedCure, CureSpec, Incident, Message
from reknit.supervisor.actor import Actor, on_leader
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.runs import Key
from reknit.supervisor.errors import Refused, UnknownTarget
from reknit.supervisor.incidents import policy
from reknit.supervisor.incidents.open_incident import OpenIncident
from reknit.supervisor.incidents.policy import REVERTED
from reknit.supervisor.incidents.switches import SWITCHES
from reknit.supervisor.loop import LeaderLoop
from reknit.supervisor.monitor import ServiceMonitor
from reknit.supervisor.outbox.deliveries import DeliveryError, send_page
from reknit.supervisor.outbox.unit_of_work import UnitOfWork


class Controls(Actor):
    """An operator's actions on incidents and cures.

    A person's cure needs no listing, confidence or budget. It still waits out a pause, spares protected
    tools, and is verified.
    """

    @on_leader
    def apply(
        self, cure: CureEntry | str, *, service: str, environment: str | None, failure: str, target: str | None
    ) -> Incident:
        """Apply a cure by hand, opening an incident if there is none.

        A bare name takes its options from the configuration, if the failure lists that cure.
        """
        with self._supervisor.leader_transaction() as (loop, now):
            _check_not_paused(loop)
            monitor = _find_monitor(loop, service, environment)
            key = _stream(monitor, failure, target)
            open_incident = monitor.open_incidents.get(key)
            alarm = _lately(monitor, key, now)
            incident = open_incident.incident if open_incident else monitor.draft(alarm, now)
            spec = policy.fill_in(_as_configured(cure, monitor, failure), incident, alarm, monitor.learned.baseline)
            policy.check_safe(spec, incident, monitor.situation(now))
            return self._apply(monitor, open_incident or monitor.open(alarm, now, self._by), spec, alarm, "apply", now)

    @on_leader
    def approve(self, incident_id: str) -> Incident:
        """Apply the cure that an incident proposes. Approving again changes nothing, while that cure is in force."""
        with self._supervisor.leader_transaction() as (loop, now):
            monitor, open_incident = _find_incident(loop, incident_id)
            if (spec := open_incident.incident.proposal) is None:
                if any(applied.by != "reknit" for applied in open_incident.incident.in_force[-1:]):
                    return open_incident.incident
                raise Refused(
                    f"incident {open_incident.incident.id} has no proposal; it is {open_incident.incident.state}"
                )
            _check_not_paused(loop)
            policy.check_safe(spec, open_incident.incident, monitor.situation(now))
            return self._apply(monitor, open_incident, spec, _lately(monitor, open_incident.key, now), "approve", now)

    @on_leader
    def extend(self, some_id: str, seconds: float) -> Incident:
        """Make a lease, or all of an incident's, last longer."""
        with self._supervisor.leader_transaction() as (loop, now):
            _, open_incident, applied_cures = _in_force(loop, some_id)
            for applied in applied_cures:
                open_incident.change_cure(applied, expires_at=applied.expires_at + seconds)
                detail = f"Extended {applied.cure} by {format_duration(seconds)}."
                open_incident.stage("heal", detail, now, {"lease": applied.id}, self._by)
                self._record(open_incident.work, "extend", detail, now, open_incident)
            return open_incident.incident

    @on_leader
    def revert(self, some_id: str) -> Incident:
        """End a cure, or all of an incident's.

        The incident is then the operator's: nothing else is tried, and nobody is paged for it. Reverting again
        changes nothing.
        """
        with self._supervisor.leader_transaction() as (loop, now):
            if incident := _already_reverted(loop, some_id):
                return incident
            monitor, open_incident, applied_cures = _in_force(loop, some_id)
            for applied in applied_cures:
                monitor.lifecycle.end(open_incident, applied, REVERTED, f"Reverted {applied.cure}.", now, self._by)
                self._record(open_incident.work, "revert", f"Reverted {applied.cure}.", now, open_incident)
            open_incident.change(taken_by=self._by)
            open_incident.escalate(f"{self._by} has taken over", now)
            return open_incident.incident

    @on_leader
    def silence(self, failure: str, seconds: float, *, service: str | None, environment: str | None) -> None:
        """Open no incident for a failure mode for a time.

        Zero seconds ends a silence. Cures in force go on as usual; other incidents of the mode are closed.
        """
        supervisor = self._supervisor
        _choose("failure mode", failure, {*FAILURES, *(one.failure for one in supervisor.config.all_measures())})
        with supervisor.leader_transaction() as (loop, now):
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
            loop.work.remember(SWITCHES, switches)
            how_long = f"for {format_duration(seconds)}" if seconds else "no longer"
            self._record(loop.work, "silence", f"Silenced {failure} in {service or 'every service'} {how_long}.", now)
            if seconds:
                self._close_silenced(loop, silence, now)

    @on_leader
    def pause(self, paused: bool) -> None:
        """Stop or allow new cures. Those in force are still judged, renewed and reverted."""
        with self._supervisor.leader_transaction() as (loop, now):
            if paused == (loop.switches.paused_by is not None):
                return
            loop.switches.paused_by = self._by if paused else None
            loop.work.remember(SWITCHES, loop.switches)
            action, done = ("pause", "Paused") if paused else ("resume", "Resumed")
            self._record(loop.work, action, f"{done} new cures.", now)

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
        with self._supervisor.outbox_transaction() as work:
            detail = f"Sent a test page to {len(errors)} channels."
            self._record(work, "test-page", detail, self._supervisor.clock())
        return errors

    def _close_silenced(self, loop: LeaderLoop, silence: Silence, now: float) -> None:
        for monitor in loop.monitors.values():
            for open_incident in monitor.open_incidents.values():
                incident = open_incident.incident
                if silence.covers(monitor.scope, incident.failure) and not incident.in_force:
                    open_incident.close("its failure mode was silenced", now, self._by)

    def _apply(
        self,
        monitor: ServiceMonitor,
        open_incident: OpenIncident,
        spec: CureSpec,
        alarm: Alarm,
        action: str,
        now: float,
    ) -> Incident:
        if alarm.runs and not open_incident.incident.treatments:  # the fault may have passed since it was detected
            open_incident.change(before=alarm.before)
        open_incident.stage("decide", f"{self._by} chose {spec.description}.", now, by=self._by)
        monitor.lifecycle.apply(open_incident, spec, alarm, now, by=self._by, charged=False)
        self._record(open_incident.work, action, f"Applied {spec.description}.", now, open_incident)
        return open_incident.incident

    def _record(
        self, work: UnitOfWork, action: str, detail: str, now: float, open_incident: OpenIncident | None = None
    ) -> None:
        incident_id = open_incident.incident.id if open_incident else None
        record = Action(at=now, by=self._by, action=action, detail=detail, incident_id=incident_id)
        work.record(record)


def _check_not_paused(loop: LeaderLoop) -> None:
    if by := loop.switches.paused_by:
        raise Refused(f"{by} paused all new action, so nothing was applied; run `reknit cures resume` first")


def _find_monitor(loop: LeaderLoop, service: str, environment: str | None) -> ServiceMonitor:
    monitors = loop.monitors
    _choose("service", service, (scope.service for scope in monitors))
    environments = (scope.environment for scope in monitors if scope.service == service)
    return monitors[Scope(service, _choose("environment", environment, environments))]


def _find_incident(loop: LeaderLoop, some_id: str) -> tuple[ServiceMonitor, OpenIncident]:
    for monitor in loop.monitors.values():
        for open_incident in monitor.open_incidents.values():
            if open_incident.incident.state != "closed" and (
                some_id == open_incident.incident.id or some_id in open_incident.trials
            ):
                return monitor, open_incident
    raise UnknownTarget(f"no open incident or cure in force has the id {some_id!r}")


def _already_reverted(loop: LeaderLoop, some_id: str) -> Incident | None:
    """The open incident in which an operator has reverted this cure, or all of whose cures they have."""
    for monitor in loop.monitors.values():
        for open_incident in monitor.open_incidents.values():
            incident = open_incident.incident
            named = [applied for applied in incident.treatments if some_id in (applied.id, incident.id)]
            has_ended = bool(named) and all(applied.ended_at is not None for applied in named)
            if has_ended and incident.taken_by and any(applied.ended_because == REVERTED for applied in named):
                return incident
    return None


def _in_force(loop: LeaderLoop, some_id: str) -> tuple[ServiceMonitor, OpenIncident, list[AppliedCure]]:
    """A lease's id names one cure, and an incident's all of its cures."""
    monitor, open_incident = _find_incident(loop, some_id)
    applied_cures = [one for one in open_incident.incident.in_force if some_id in (one.id, one.incident_id)]
    if not applied_cures:
        raise Refused(f"incident {some_id} has no cure in force")
    return monitor, open_incident, applied_cures


def _lately(monitor: ServiceMonitor, key: Key, now: float) -> Alarm:
    """How a stream stands now, for a cure that no alarm prompted. For a silence, the runs before it say nothing."""
    measure = monitor.aggregator.measures[key.measure]
    runs = tuple(run for run in monitor.aggregator.recent if key in run.tallies and not measure.is_absence)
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


def _stream(monitor: ServiceMonitor, failure: str, target: str | None) -> Key:
    """The events by which the cure will be judged."""
    _choose("failure mode", failure, monitor.rules.failures)
    measures = {one.id: one for one in monitor.aggregator.measures.values() if one.failure == failure}
    seen = {*monitor.open_incidents, *(key for run in monitor.aggregator.recent for key in run.tallies)}
    streams = {key.target: key for key in sorted(seen) if key.measure in measures}
    usual = {name: key for name, key in streams.items() if measures[key.measure].target_kind != "session"}
    return streams[_choose("target", target, streams if target in streams else usual)]


def _as_configured(wanted: CureEntry | str, monitor: ServiceMonitor, failure: str) -> CureEntry:
    listed = monitor.rules.failures[failure].cures
    entry = _by_name(wanted, listed, failure) if isinstance(wanted, str) else wanted
    # An outside action runs with the supervisor's own authority, so only the configuration may say what it calls.
    is_listed = any(one.options.params() == entry.options.params() for one in listed)
    if entry.cure.applied_by == "supervisor" and not is_listed:
        raise Refused(f"{entry.name} can be applied only as the configuration lists it for {failure}")
    return entry


def _by_name(name: str, listed: Iterable[CureEntry], failure: str) -> CureEntry:
    for entry in listed:
        if entry.name == name:
            return entry
    try:
        return CureEntry.model_validate(_choose("cure", name, CureEntry.model_fields))
    except ValidationError as error:
        missing = ", ".join(str(problem["loc"][-1]) for problem in error.errors())
        raise Refused(f"{name} is not listed for {failure}, so it needs its options: {missing}") from None
