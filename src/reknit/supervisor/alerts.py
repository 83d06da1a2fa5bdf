"""What an alert from outside leads to. It is a hint, minutes old: only what Reknit measures itself can start a cure."""

import logging
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Final, Literal

from reknit.measures.modes import is_absence
from reknit.measures.modes.telemetry_silence import RUNS_REPORTED
from reknit.measures.own_telemetry import FAILURE_LABEL, OWNER_LABEL, slug
from reknit.protocol import names
from reknit.protocol.records import Scope
from reknit.supervisor.actor import Actor, on_leader
from reknit.supervisor.detection.alarm import Alarm
from reknit.supervisor.detection.runs import Key
from reknit.supervisor.loop import LeaderLoop
from reknit.supervisor.monitor import ServiceMonitor
from reknit.supervisor.outbox.writer import Severity
from reknit.supervisor.replica import Supervisor

Outcome = Literal[
    "test",  # it proves the wiring, and leads to nothing
    "repeat",
    "resolved",
    "paged",  # it is no failure mode, or one that Reknit cannot measure there
    "known",  # an incident already covers it
    "confirmed",  # the latest runs show it too, so it went to diagnosis and the policy
    "unconfirmed",
]

_MEMORY: Final = "alert "
_MOST_EPISODES: Final = 2000  # remembered, so as to page once for each
_MOST_PAGES: Final = 20  # for one delivery; the rest share one
_LATELY: Final = 300.0  # seconds of runs that are measured
_STAYS_FIRING: Final = 900.0  # after a fault has gone
_SURE: Final = 0.99  # the alert chose the moment to look, so a share that is merely over its limit proves little
_LONGEST_TEXT: Final = 500
_MOST_STREAMS: Final = 100  # measured for one alert, which may name no target
_SAID_ELSEWHERE: Final = ("alertname", "ruleId", "ruleSource", "threshold.name", "severity")

log = logging.getLogger("reknit.alerts")


@dataclass(frozen=True, slots=True, kw_only=True)
class Alert:
    """An alert from outside, as a webhook delivers it."""

    episode: str  # the same while one alert stays firing, and when it resolves
    firing: bool
    labels: Mapping[str, str]
    summary: str = ""
    url: str = ""

    @property
    def name(self) -> str:
        """The alert's name, cut to a safe length."""
        return self.labels.get("alertname", "An alert")[:_LONGEST_TEXT]

    @property
    def is_test(self) -> bool:
        """Whether someone pressed a test button, for a channel or a rule."""
        of_a_channel = self.name.startswith("Test Alert (") and "ruleId" not in self.labels
        return of_a_channel or self.labels.get("testalert") == "true" or self.name.endswith("_TEST_ALERT")


@dataclass(frozen=True, slots=True)
class _Paged:
    at: float
    open: bool  # a page went out, and has not been taken back


class Alerts(Actor):
    """Takes alerts from outside to the leader."""

    @on_leader
    def receive(self, alerts: Sequence[Alert]) -> list[Outcome]:
        """Act on alerts, and give each one's outcome. When this returns, whatever they led to is stored."""
        with self._supervisor.leader_transaction() as (loop, now):
            delivery = _Delivery(self._supervisor, loop)
            outcomes = list[Outcome]()
            for alert in alerts:
                outcomes.append(delivery.receive(alert, now, pages=outcomes.count("paged")))
                log.info("SigNoz's alert %r: %s", alert.name, outcomes[-1])
            return outcomes


class _Delivery:
    def __init__(self, supervisor: Supervisor, loop: LeaderLoop) -> None:
        self._loop = loop
        self._blind = bool(supervisor.evidence_error)
        stored = supervisor.state_store.recall(_MEMORY, _Paged)
        self._paged = OrderedDict(sorted(stored.items(), key=lambda item: item[1].at))
        failures = {measure.failure for measure in (RUNS_REPORTED, *supervisor.config.all_measures())}
        self._failures = {label: failure for failure in failures for label in (slug(failure), failure)}

    def receive(self, alert: Alert, now: float, pages: int) -> Outcome:
        if alert.is_test:
            return "test"
        episode = blake2b(alert.episode.encode(errors="replace"), digest_size=8).hexdigest()
        paged = self._paged.get(episode)
        if not alert.firing:
            # SigNoz also resolves an alert when telemetry stops, so this never ends an incident or lifts a cure.
            if paged and paged.open:
                self._notify("resolve", episode, alert, "SigNoz reports it resolved.")
            self._remember(episode, _Paged(now, open=False))
            return "resolved"
        if paged:
            return "repeat"
        if self._blind and OWNER_LABEL in alert.labels:
            return "unconfirmed"  # such as the heartbeat's rule, when the collector is down: the outage has its page
        failure = self._failures.get(alert.labels.get(FAILURE_LABEL, ""))
        if failure and (outcome := self._measure(failure, alert, now)):
            return outcome
        why = "Reknit has no recent runs to measure it by." if failure else "It is none of Reknit's failure modes."
        more = " More alerts came with it, and are not paged one by one." if pages == _MOST_PAGES else ""
        if pages <= _MOST_PAGES:
            self._notify("page", episode, alert, f"{why} Nothing was done about it.{more}")
        self._remember(episode, _Paged(now, open=pages <= _MOST_PAGES))
        return "paged"

    def _measure(self, failure: str, alert: Alert, now: float) -> Outcome | None:
        """None if there is nothing to measure it by."""
        monitors = [monitor for scope, monitor in self._loop.monitors.items() if _concerns(alert, scope)]
        if any(_covers(monitor, failure, alert, now) for monitor in monitors):
            return "known"
        # The loop tells an idle service from a silent one, which a rule cannot; and an outage has its own page.
        if self._blind or (is_absence(failure) and monitors):
            return "unconfirmed"
        found = [(monitor, alarm) for monitor in monitors for alarm in _latest(monitor, failure, alert, now)]
        confirmed = [(monitor, alarm) for monitor, alarm in found if alarm.over_limit and alarm.confidence >= _SURE]
        for monitor, alarm in confirmed:
            monitor.on_alarm(alarm, now)
        if confirmed:
            return "confirmed"
        return "unconfirmed" if found else None

    def _notify(self, kind: Literal["page", "resolve"], episode: str, alert: Alert, text: str) -> None:
        about = ", ".join(f"{key}={value}" for key, value in alert.labels.items() if key not in _SAID_ELSEWHERE)
        lines = (text, *(part[:_LONGEST_TEXT] for part in (alert.summary, about, alert.url)))
        severity: Severity = "critical" if alert.labels.get("severity") == "critical" else "warning"
        self._loop.work.outbox.add_notification(
            kind,
            about=f"alert-{episode}",
            key=kind,
            title=f"SigNoz: {alert.name}",
            text="\n".join(filter(None, lines)),
            severity="info" if kind == "resolve" else severity,
        )

    def _remember(self, episode: str, paged: _Paged) -> None:
        self._paged[episode] = paged
        self._loop.work.remember(_MEMORY + episode, paged)
        if len(self._paged) > _MOST_EPISODES:
            oldest, _ = self._paged.popitem(last=False)
            self._loop.work.forget(_MEMORY + oldest)


def _concerns(alert: Alert, scope: Scope) -> bool:
    service = alert.labels.get(names.SERVICE, scope.service)
    environment = alert.labels.get(names.ENVIRONMENT, scope.environment) or names.DEFAULT_ENVIRONMENT
    return (service, environment) == scope


def _names(alert: Alert, monitor: ServiceMonitor, failure: str, key: Key) -> bool:
    measure = monitor.aggregator.measures.get(key.measure)
    if measure is None or measure.failure != failure:
        return False
    return alert.labels.get(measure.target_key or "", key.target) == key.target


def _covers(monitor: ServiceMonitor, failure: str, alert: Alert, now: float) -> bool:
    """An alert stays firing for minutes after a cure, and its window still holds the fault."""
    lately = (one for one in monitor.closed if (one.closed_at or 0) > now - _STAYS_FIRING)
    keys = [*monitor.open_incidents, *(Key(f"{one.failure}/{one.target_kind}", one.target) for one in lately)]
    return any(_names(alert, monitor, failure, key) for key in keys)


def _latest(monitor: ServiceMonitor, failure: str, alert: Alert, now: float) -> list[Alarm]:
    """The streams that the alert names, over the latest runs."""
    runs = [run for run in monitor.aggregator.recent if (run.finished_at or 0) >= now - _LATELY]
    keys = {key for run in runs for key in run.tallies if _names(alert, monitor, failure, key)}
    alarms = []
    for key in sorted(keys)[:_MOST_STREAMS]:
        own = tuple(run for run in runs if key in run.tallies)
        measure = monitor.aggregator.measures[key.measure]
        # The newer half must show it, or a fault that has already passed would be cured.
        newer = own[len(own) // 2 :]
        last = Alarm.over(newer[-20:], key, measure, newer[0].began)
        alarms.append(Alarm.over(newer, key, measure, newer[0].began) if last.over_limit else last)
    return alarms
