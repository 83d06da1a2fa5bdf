"""How much work a service has, or why its workers must stay as they are. Nothing is remembered between calls."""

from dataclasses import dataclass
from math import ceil
from typing import Final

import msgspec

from reknit.evidence.protocol import EvidenceError, Point
from reknit.measures.definitions import Measure
from reknit.measures.modes import is_absence, is_waste
from reknit.server.keda.trigger import RATES, RUN_RATE, RUNS, RUNS_UNDER_WAY, Trigger
from reknit.server.services import Services
from reknit.store.incidents import Incident
from reknit.supervisor.monitor import memory_key

_STEP: Final = 5  # SigNoz counts in these, from the epoch
_MOST_OPEN: Final = 10**6  # in one process, whatever it claims


class ScalingHeld(Exception):
    """Scaling would feed an incident.

    KEDA does not say how many workers there are, so any figure, even an earlier one, might be above them or far below.
    An error is the one answer on which Kubernetes leaves their number alone.
    """


class UnknownService(Exception):
    """The service has never been seen."""


@dataclass(frozen=True, slots=True)
class Demand:
    """How much work a service has."""

    value: float  # of all the workers together
    active: bool  # there is work, whatever the measure says


def demand(services: Services, trigger: Trigger) -> Demand:
    """The service's demand. It raises rather than give a figure that cannot be trusted."""
    supervisor = services.supervisor
    scope = trigger.scope
    _check_incidents(services, trigger)
    if trouble := supervisor.evidence_error:  # a loop would then open no incident either
        raise EvidenceError(trouble)
    guards = [agent for agent in supervisor.agents() if (agent.service, agent.environment) == scope]
    under_way = sum(min(max(0, guard.runs_open), _MOST_OPEN) for guard in guards)
    window = ceil(trigger.window / _STEP) * _STEP
    end = (supervisor.clock() - services.evidence.lag) // _STEP * _STEP
    start = end - window
    if not _is_heard(services, trigger, since=start, guards=len(guards), under_way=under_way):
        return Demand(0.0, active=False)

    def points(measure: Measure, of: str = "") -> list[Point]:
        return services.evidence.series(measure, scope, of, start=start, end=end, step=window, where=None)

    # A run's span comes when it ends, so those under way are missing from the evidence.
    runs = sum(point.events for point in points(RUNS)) + under_way
    if trigger.measure == RUNS_UNDER_WAY:
        value = float(under_way)
    elif trigger.measure == RUN_RATE:
        value = runs / window
    elif trigger.modes:
        value = sum(point.bad for mode in trigger.modes for point in points(mode, trigger.of)) / window
    else:
        value = sum(point.events for point in points(RATES[trigger.measure])) / window
    return Demand(value, active=bool(value or runs))


def _check_incidents(services: Services, trigger: Trigger) -> None:
    for incident in services.state_store.open_incidents():
        if incident.scope != trigger.scope or _is_over(incident):
            continue
        if is_absence(incident.failure):
            raise EvidenceError(f"The telemetry of {trigger.scope} has stopped: see incident {incident.id}.")
        if incident.target_kind == "session":  # one user's spending is no reason to make the others wait
            continue
        # A loop that another fault causes has no incident of its own.
        shown = (incident.failure, *(symptom.partition(" on ")[0] for symptom in incident.symptoms))
        if waste := next((failure for failure in shown if is_waste(failure)), None):
            raise ScalingHeld(
                f"The workers of {trigger.scope} are held at their number: incident {incident.id} shows a {waste}. "
                "Scaling resumes once that is healed, has passed, or is silenced."
            )


def _is_over(incident: Incident) -> bool:
    """By measurement. A cure that is unproven, or that only contains the waste, is not enough."""
    healed = bool(incident.in_force) and incident.in_force[-1].judgement.verdict == "healed"
    return healed or incident.recovered_at is not None


def _is_heard(services: Services, trigger: Trigger, *, since: float, guards: int, under_way: int) -> bool:
    """False if the service is silent because it has no workers. Any other silence is an error."""
    scope = trigger.scope
    signals = next((one for one in services.evidence.signals() if (one.service, one.environment) == scope), None)
    spans_come = bool(signals and (signals.traces or 0) >= since)
    # An idle guard still sends metrics, which shows that the way is open.
    heard = spans_come or bool(signals and max(signals.metrics or 0, signals.logs or 0) >= since)
    counts_guards = trigger.measure == RUNS_UNDER_WAY
    if guards:
        idle = not under_way and services.supervisor.fleet.presence(scope).started_after < since
        # Guards' own counts need no spans, but a loop is seen only if telemetry comes.
        if spans_come or (heard and (counts_guards or idle)):
            return True
        raise EvidenceError(f"The workers of {scope} are up, but their telemetry has not come within the window.")
    if spans_come and counts_guards:
        raise EvidenceError(f"No guard of {scope} is connected, and only guards can count the runs under way.")
    if spans_come:
        return True
    # SigNoz's signals go back only an hour; what the supervisor has learned of a service is kept.
    if not (signals or services.state_store.recall(memory_key(scope), msgspec.Raw)):
        raise UnknownService(f"Nothing has ever come from {scope}. Check the trigger's service and environment.")
    if trigger.scale_to_zero:
        return False
    raise EvidenceError(
        f"No guard of {scope} is connected, and no span has come within the window. "
        'If it is meant to have no workers when idle, set scaleToZero: "true".'
    )
