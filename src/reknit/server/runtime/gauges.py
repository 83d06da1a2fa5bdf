"""What a supervisor says of itself both to SigNoz and on /metrics."""

from collections.abc import Callable
from typing import NamedTuple

from reknit.evidence.signoz.source import SigNozEvidence
from reknit.measures import own_telemetry
from reknit.supervisor import Supervisor


class Gauge(NamedTuple):
    """A metric, and how to read it."""

    name: str
    meaning: str
    read: Callable[[], float]


def behind(signoz: SigNozEvidence) -> float:
    """The seconds since SigNoz was last read to its end."""
    return max((feed.behind for feed in signoz.feeds), default=0.0)


def gauges(supervisor: Supervisor, evidence: object) -> list[Gauge]:
    """The supervisor's gauges."""
    incidents = supervisor.state_store.open_incidents
    found = [
        Gauge(own_telemetry.OPEN_INCIDENTS, "Incidents that are not closed.", lambda: len(incidents())),
        Gauge(own_telemetry.CURES_IN_FORCE, "Cures in force.", lambda: sum(len(one.in_force) for one in incidents())),
        Gauge(own_telemetry.AGENTS, "Agents that are pulling leases.", lambda: len(supervisor.agents())),
    ]
    if isinstance(evidence, SigNozEvidence):
        found.append(Gauge(own_telemetry.BEHIND, "Seconds since SigNoz was read to its end.", lambda: behind(evidence)))
    return found
