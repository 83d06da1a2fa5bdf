"""A model looks into each new incident, on a thread of its own. The loop never waits for it."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from typing import Final

from reknit.common.background import Backoff, Worker
from reknit.common.coroutines import LoopThread
from reknit.common.figures import percent
from reknit.cures import cure_named
from reknit.explain.advisor import Advisor, Investigation, ModelUnavailable
from reknit.explain.incident import INVESTIGATOR
from reknit.store.incidents import Incident
from reknit.supervisor.incidents import policy
from reknit.supervisor.incidents.open_incident import OpenIncident
from reknit.supervisor.monitor import ServiceMonitor
from reknit.supervisor.replica import Supervisor

log = logging.getLogger("reknit.supervisor")

_POLL: Final = 1.0
_REST: Final = 60.0  # one investigation may take a whole minute's tokens


class Investigator:
    """Has a model look into each open incident, and adds what it finds to the timeline."""

    def __init__(self, supervisor: Supervisor, advisor: Callable[[], Advisor]) -> None:
        """`advisor` gives one for the configuration of the moment."""
        self._supervisor = supervisor
        self._advisor = advisor
        self._loop = LoopThread("investigations")
        self._submitting = threading.Lock()  # so that none begins once it is stopping
        self._investigation: Future[bool] | None = None
        self._worker = Worker(
            "investigator",
            self._step,
            _POLL,
            backoff=Backoff(_REST, _REST),
            last_step=False,
            on_failure=lambda error: log.error("The investigator failed, and will try again", exc_info=error),
        )

    def start(self) -> None:
        """Start investigating in the background."""
        self._worker.start()

    def stop(self) -> None:
        """Stop at once. An investigation that is cut off is made again after the next start."""
        with self._submitting:
            self._worker.stop()
            if self._investigation:
                self._investigation.cancel()
        self._worker.join()
        self._loop.close()

    async def investigate_next(self) -> bool:
        """Investigate the newest open incident that has not been investigated. False if there is none."""
        waiting = [one for one in self._supervisor.state_store.open_incidents() if not _investigated(one)]
        if not waiting:
            return False
        incident = max(waiting, key=lambda one: one.opened_at)
        found: Investigation | str
        try:
            found = await self._advisor().investigate(incident, self._cures(incident))
        except ModelUnavailable as error:
            found = str(error)
        except Exception as error:  # noted like any other, or it would be tried for ever, ahead of older incidents
            log.exception("An investigation failed")
            found = f"It failed with {type(error).__name__}."
        self._record(incident, found)
        return True

    def _step(self) -> float | None:
        models = self._supervisor.config.models
        if not (models.use and models.investigate and self._supervisor.leading):
            return None
        with self._submitting:
            if self._worker.stopping:
                return None
            self._investigation = self._loop.submit(self.investigate_next())
        try:
            return _REST if self._investigation.result() else None
        except CancelledError:
            return None

    def _record(self, incident: Incident, found: Investigation | str) -> None:
        """`found` is the investigation, or why there is none."""
        with self._supervisor.leader_transaction() as (loop, now):
            monitor = loop.monitors.get(incident.scope)
            if monitor is None:
                return
            still_open = {one.incident.id: one for one in monitor.open_incidents.values()}
            open_incident = still_open.get(incident.id)
            if open_incident is None:
                return
            if isinstance(found, str):
                open_incident.stage("diagnose", f"The investigator found nothing. {found}", now, by=INVESTIGATOR)
                return
            sentences = [*found.notices, _account(found), _put_to_policy(found, open_incident, monitor, now)]
            open_incident.stage("diagnose", " ".join(sentences).strip(), now, {"investigation": found}, INVESTIGATOR)

    def _cures(self, incident: Incident) -> list[str]:
        rules = self._supervisor.config.rules(incident.scope)
        failure = rules.failures.get(incident.failure)
        names = [entry.name for entry in failure.cures] if failure else []
        for measure in rules.measures:
            if measure.failure == incident.failure:
                names += measure.usual_cures
        return [name for name in dict.fromkeys(names) if cure_named(name).applied_by != "person"]


def _investigated(incident: Incident) -> bool:
    return any(stage.by == INVESTIGATOR for stage in incident.stages)


def _account(found: Investigation) -> str:
    flagged = f" No tool returned {', '.join(found.unverified)}." if found.unverified else ""
    cause = " ".join(found.cause.split()).rstrip(".")
    return f"A model ({found.model}) thinks, with confidence {percent(found.confidence)}: {cause}.{flagged}"


def _put_to_policy(found: Investigation, open_incident: OpenIncident, monitor: ServiceMonitor, now: float) -> str:
    """The model has read text that anyone may have written, so the most that it can bring about is a proposal.

    Whatever the policy would apply unasked, the loop applies without it.
    """
    incident = open_incident.incident
    situation = monitor.situation(now)
    if found.cure is None:
        return ""
    told = f"It recommends {found.cure}"
    if any(applied.cure == found.cure for applied in incident.in_force):
        return f"{told}, which is in force."
    if incident.proposal and incident.proposal.cure == found.cure:
        return f"{told}, which is already proposed."
    doubted = replace(incident, confidence=min(incident.confidence, found.confidence))
    decision = policy.decide(doubted, monitor.lifecycle.current_alarm(open_incident), situation, only=found.cure)
    if decision.spec is None:
        return f"{told}, which the policy refuses: {decision.reason}."
    if incident.state != "escalated" or incident.proposal:
        return f"{told}, which the policy would permit; nothing is changed."
    open_incident.change(proposal=decision.spec)  # it stays escalated, so a page that is due still goes out
    return f"{told}, which the policy permits. To approve: reknit cures approve {incident.id}"
