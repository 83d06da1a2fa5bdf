"""One incident's record as it changes, and who is told."""

import secrets
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from math import inf, log
from typing import Any, Final

import msgspec

from reknit.common.figures import percent
from reknit.common.time import format_duration
from reknit.measures.modes import is_absence
from reknit.measures.stats import Cusum, Mean, fault_step, recovery_step
from reknit.protocol import names
from reknit.protocol.records import Link, Scope
from reknit.store.incidents import AppliedCure, CureSpec, Incident, Stage, StageName
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.runs import Key
from reknit.supervisor.outbox.unit_of_work import UnitOfWork
from reknit.supervisor.outbox.writer import Severity
from reknit.supervisor.trials.design import example_runs
from reknit.supervisor.trials.trial import Trial
from reknit.supervisor.trials.verdict import RECOVERED

PROBATION: Final = 600.0
PROGRESS: Final = "progress "  # the prefix of its keys in the state store
_ABSENCE: Final = 90.0  # since progress was saved, which is once a minute; for longer, no supervisor was watching
_BLIP: Final = 10.0  # a fault that is over this soon after its detection wakes nobody
_UNSEEN: Final = 120.0  # but one that nothing contradicts for this long does
_IDLE: Final = 6 * 3600.0
# The level is the mean of the latest units. It is stored when it has moved, and not too often.
_LEVEL_UNITS: Final = 40
_FEWEST_LEVEL_UNITS: Final = 5
_LEVEL_STEP: Final = 0.02
_LEVEL_EVERY: Final = 5.0
_MAX_STAGES: Final = 200
_MAX_SYMPTOMS: Final = 30


@dataclass(slots=True, kw_only=True)
class Progress:
    """How an open incident's fault is going, and what its waits are timed from. A restart resets none of it."""

    last_seen: float
    failing_since: float  # when it opened or relapsed
    probation_from: float
    reviewed_at: float
    lasting: Cusum = field(default_factory=Cusum)  # that the fault outlasted a blip
    has_lasted: bool = False
    recovery: Cusum = field(default_factory=Cusum)
    on_probation: Mean = field(default_factory=Mean)


class OpenIncident:
    """An incident that is not closed: its record, its trials, and whether its fault lasts."""

    def __init__(self, incident: Incident, work: UnitOfWork, now: float, progress: Progress | None = None) -> None:
        self.incident = incident
        self.work = work
        self.key = Key(f"{incident.failure}/{incident.target_kind}", incident.target)
        self.trials: dict[str, Trial] = {}
        self.progress = progress or Progress(last_seen=now, failing_since=now, probation_from=now, reviewed_at=now)
        self._latest_shares: deque[float] = deque(maxlen=_LEVEL_UNITS)
        self._level_stored_at = -inf
        absence = now - self.progress.reviewed_at
        if absence > _ABSENCE:
            self.postpone(absence)
        self.progress.reviewed_at = now

    @property
    def failing(self) -> bool:
        """Whether the fault is taken to be still there."""
        return self.incident.state not in ("probation", "closed")

    def change(self, **fields: Any) -> None:
        """Change fields of the record, which is stored with the unit of work."""
        self.incident = replace(self.incident, **fields)
        self.work.save(self.incident)
        self.save_progress()

    def save_progress(self) -> None:
        """Store its progress with the unit of work, for as long as it is open."""
        if self.incident.state == "closed":
            self.work.forget(PROGRESS + self.incident.id)
        else:
            self.work.remember(PROGRESS + self.incident.id, self.progress)

    def change_cure(self, applied: AppliedCure, **fields: Any) -> AppliedCure:
        """Change fields of one of its cures, and give the changed cure."""
        changed = replace(applied, **fields)
        self.change(treatments=tuple(changed if one.id == changed.id else one for one in self.incident.treatments))
        return changed

    def stage(
        self, name: StageName, summary: str, now: float, evidence: Mapping[str, Any] | None = None, by: str = "reknit"
    ) -> None:
        """Add a stage to the timeline."""
        stage = Stage(name=name, at=now, summary=summary, evidence=msgspec.to_builtins(evidence or {}), by=by)
        stages = (*self.incident.stages, stage)
        # A fault that comes and goes for weeks keeps its beginning and its latest turns.
        self.change(stages=stages if len(stages) <= _MAX_STAGES else (*stages[:50], *stages[51:]))

    def note_alarm(self, alarm: Alarm, now: float, prefix: str = "", by: str = "reknit") -> None:
        """Record that the fault has been detected, for the first time or again."""
        self.update_figures(alarm)
        self.progress.failing_since = now
        self.progress.lasting = Cusum()
        self.progress.recovery = Cusum()
        self.progress.has_lasted = now - alarm.onset >= 3 * _BLIP
        evidence = {"before": alarm.before, "limit": self.incident.limit, "run_ids": example_runs(alarm)}
        evidence["onset"] = min(now, max(alarm.onset, self.incident.recovered_at or 0.0))
        self.stage("detect", prefix + describe(alarm, self.incident.threshold, now), now, evidence, by)
        self.work.outbox.add_span(self.incident, "reknit.detect", now, {}, links(alarm))

    def update_figures(self, alarm: Alarm) -> None:
        """Take an alarm's confidence, and until the first cure its figures and its example runs too."""
        self.change(confidence=alarm.confidence)
        if not self.incident.treatments:
            self.change(before=alarm.before, run_ids=example_runs(alarm))

    def has_symptom(self, alarm: Alarm) -> bool:
        """Whether an alarm's stream is listed on this incident."""
        return _as_symptom(alarm) in self.incident.symptoms

    def add_symptom(self, alarm: Alarm, now: float, how: str = "A symptom, in the same runs") -> None:
        """List another stream's alarm on this incident, once."""
        symptom = _as_symptom(alarm)
        if symptom not in self.incident.symptoms and len(self.incident.symptoms) < _MAX_SYMPTOMS:
            self.change(symptoms=(*self.incident.symptoms, symptom))
            self.stage("diagnose", f"{how}: {symptom}.", now, {"before": alarm.before})

    def observe(self, share: float, now: float) -> None:
        """Take in a unit of the incident's stream, whether or not a cure is in force."""
        incident = self.incident
        self.progress.last_seen = now
        if incident.in_force:
            self._latest_shares.clear()
        else:
            self._latest_shares.append(share)
        if not self.progress.has_lasted and now > self.progress.failing_since + _BLIP:
            self.progress.lasting.add(fault_step(share, incident.limit, incident.healthy), now)
            self.progress.has_lasted = self.progress.lasting.score >= log(1000)
        if incident.recovered_at is not None:
            self.progress.on_probation.add(share)
        elif not incident.in_force and incident.state != "closed":
            self.progress.recovery.add(recovery_step(share, incident.limit, incident.healthy), now)
            if self.progress.recovery.score >= RECOVERED:
                self.stage("verify", "The measure is back under its limit, with no cure in force.", now)
                self.begin_probation(self.progress.recovery.since, now)

    def begin_probation(self, recovered_at: float | None, now: float) -> None:
        """Start the wait for a relapse.

        Without a time of recovery, the lease ran out and the recovery is still to be measured.
        """
        self.progress.on_probation = Mean()
        self.progress.probation_from = now
        self.progress.recovery = Cusum()
        self.change(state="probation", recovered_at=recovered_at, proposal=None)

    def escalate(self, refusal: str, now: float, proposal: CureSpec | None = None) -> None:
        """Record why nothing more may be done, and any cure that a person could approve.

        The page follows once it is clear that this is no blip.
        """
        if refusal != self.incident.refusal:
            nothing = "No further cure" if self.incident.treatments else "No cure"
            self.stage("decide", f"{nothing}: {refusal}.", now)
        self.change(refusal=refusal, proposal=proposal, state="treating" if self.incident.in_force else "escalated")
        self.progress.recovery = Cusum()

    def page(self, text: str, now: float, severity: Severity = "critical") -> None:
        """Page a person. An incident pages once, and whatever else is urgent follows that up."""
        if self.incident.paged_at is not None:
            self.notify(text, now)
            return
        self.stage("report", f"Paged: {text}", now)
        self.change(paged_at=now)
        self.work.outbox.add_incident_notification(self.incident, "page", text, severity)
        self.work.outbox.add_span(self.incident, "reknit.page", now, {names.CURE: "page"})

    def notify(self, text: str, now: float, *, once: bool = False) -> None:
        """Send a notice. With `once`, none whose text was sent since the fault was last detected."""
        since_detection = takewhile(lambda stage: stage.name != "detect", reversed(self.incident.stages))
        if once and any(stage.summary == f"Notice: {text}" for stage in since_detection):
            return
        self.stage("report", f"Notice: {text}", now)
        self.work.outbox.add_incident_notification(self.incident, "notice", text)

    def close(self, why: str, now: float, by: str = "reknit") -> None:
        """Close the incident, and follow up its page if there was one."""
        self.stage("report", f"Closed: {why}.", now, by=by)
        self.change(state="closed", closed_at=now, proposal=None)
        if self.incident.paged_at is not None:
            # Only a measurement, or a person, resolves a page.
            resolved = self.incident.recovered_at is not None or by != "reknit"
            self.work.outbox.add_incident_notification(
                self.incident, "resolve" if resolved else "notice", f"Closed: {why}."
            )

    def pass_time(self, now: float) -> None:
        """Page or close, as the time that has passed calls for."""
        self.progress.reviewed_at = now
        self._store_level(now)
        incident = self.incident
        if incident.recovered_at is not None:
            if now < self.progress.probation_from + PROBATION:
                return
            if (self.progress.on_probation.value or 0.0) <= (incident.healthy + incident.limit) / 2:
                self.close(f"no relapse in {format_duration(PROBATION)}", now)
            else:  # still near the limit: the next alarm would be this same fault
                self.progress.on_probation = Mean()
                self.progress.probation_from = now
        elif incident.state == "escalated" and incident.paged_at is None and incident.taken_by is None:
            if (
                self.progress.has_lasted
                or now > self.progress.last_seen + _UNSEEN
                or now > self.progress.failing_since + PROBATION
            ):
                verdict = f"{incident.cure}: {incident.verdict}. " if incident.verdict else ""
                self.page(f"{verdict}No cure is in force: {incident.refusal}.", now)
        elif now > self.progress.last_seen + _IDLE and not is_absence(incident.failure) and not incident.in_force:
            self.close(f"no traffic for {format_duration(_IDLE)}; recovery was not measured", now)

    def _store_level(self, now: float) -> None:
        """Keep the record's level current, since a cure's own figures say nothing once it has ended."""
        stored = self.incident.level
        if self.incident.in_force:
            if stored is not None:
                self.change(level=None)
            return
        if len(self._latest_shares) < _FEWEST_LEVEL_UNITS or now < self._level_stored_at + _LEVEL_EVERY:
            return
        level = sum(self._latest_shares) / len(self._latest_shares)
        if stored is None or abs(level - stored) >= _LEVEL_STEP or (level != stored and level in (0, 1)):
            self._level_stored_at = now
            self.change(level=level)

    def postpone(self, seconds: float) -> None:
        """Leave time without evidence out of every wait."""
        self.progress.last_seen += seconds
        self.progress.probation_from += seconds
        for trial in self.trials.values():
            trial.postpone(seconds)


def _as_symptom(alarm: Alarm) -> str:
    return alarm.measure.failure + (f" on {alarm.key.target}" if alarm.key.target else "")


def draft(scope: Scope, alarm: Alarm, threshold: float | None, now: float) -> Incident:
    """A new incident's record, not yet stored."""
    measure = alarm.measure
    return Incident(
        id=secrets.token_hex(4),
        service=scope.service,
        environment=scope.environment,
        failure=measure.failure,
        target_kind=measure.target_kind,
        target=alarm.key.target,
        state="escalated",
        summary=describe(alarm, threshold, now),
        onset=alarm.onset,
        opened_at=now,
        limit=measure.limit,
        threshold=threshold,
        trace_id=secrets.token_hex(16),
    )


def describe(alarm: Alarm, threshold: float | None, now: float) -> str:
    """What broke, in one sentence."""
    measure = alarm.measure
    before = alarm.before
    if measure.is_absence:
        return f"No spans have arrived for {format_duration(now - alarm.onset)}."
    size = ""
    if threshold is not None and measure.size:
        size = f" (over {measure.size.in_words(threshold)})"
    subject = f"{measure.target_kind.capitalize()} {alarm.key.target}: " if alarm.key.target else ""
    return (
        f"{subject}{percent(before.share or 0)} of {measure.noun}{size} across {before.counted}, "
        f"against a limit of {percent(measure.limit)}."
    )


def links(alarm: Alarm) -> list[Link]:
    """Span links to the runs that showed the fault."""
    return [
        Link(run.trace_id, run.closing.span_id if run.closing else run.span_id)
        for run in alarm.bad_runs[-10:]
        if run.trace_id and run.span_id
    ]
