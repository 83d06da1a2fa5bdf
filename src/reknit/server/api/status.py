"""Whether the supervisor has what it needs, and what to fix if not."""

import time
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Final

from fastapi import APIRouter

from reknit.common.time import format_duration
from reknit.evidence.protocol import EvidenceError, Signals
from reknit.protocol.records import Scope
from reknit.replies import Agent, CureInForce, ReplicaStatus, SupervisorStatus
from reknit.server.auth import VIEWER
from reknit.server.services import Running
from reknit.supervisor.inventory.unknown_names import stored_unknown_names

router = APIRouter(tags=["Status"])

VERSION: Final = version("reknit")
_REFUSAL_SHOWN: Final = 600.0  # seconds
_SIGNALS: Final = ("traces", "metrics", "logs")


@router.get("/api/v1/status", dependencies=[VIEWER])
def get_status(services: Running) -> SupervisorStatus:
    """Whether the supervisor has what it needs, and what to fix if not."""
    supervisor = services.supervisor
    error = supervisor.evidence_error
    try:
        # While SigNoz is failing, asking it again would only keep the answer waiting.
        arrivals = [] if error and services.signoz else services.evidence.signals()
    except EvidenceError as failure:
        arrivals = []
        error = str(failure)
    latest = {name: max(filter(None, (getattr(one, name) for one in arrivals)), default=None) for name in _SIGNALS}
    problems = [f"The evidence cannot be read: {error}"] if error else list(_missing(latest, bool(services.signoz)))

    warnings = [*services.warnings, *supervisor.warnings(), *filter(None, [services.tokens.problem])]
    warnings += stored_unknown_names(supervisor.config, services.state_store)
    signoz = None
    if services.signoz:
        signoz, its_problems, its_warnings = services.signoz.report()
        problems += [problem for problem in its_problems if problem != error]
        warnings += its_warnings
    if (refusal := services.intake.last_refusal) and (age := time.time() - refusal[0]) < _REFUSAL_SHOWN:
        warnings.append(f"Telemetry was refused {format_duration(age)} ago: {refusal[1]}")
    agents = supervisor.agents()
    warnings += _unheard(agents, arrivals) if not error else ()
    incidents = services.state_store.open_incidents()
    replica = ReplicaStatus(name=supervisor.name, leading=supervisor.leading, leader=supervisor.leader)
    return SupervisorStatus(
        ready=not problems,
        version=VERSION,
        mode=supervisor.config.policy.mode,
        signals=latest,
        problems=problems,
        warnings=warnings,
        services=arrivals,
        agents=agents,
        leases=[
            CureInForce(
                id=treatment.id,
                cure=treatment.cure,
                incident_id=incident.id,
                service=incident.service,
                environment=incident.environment,
                target=incident.target,
                expires_at=treatment.expires_at,
            )
            for incident in incidents
            for treatment in incident.in_force
        ],
        open_incidents=len(incidents),
        learning=tuple(supervisor.learning()),
        signoz=signoz,
        replica=replica if services.database.shared else None,
    )


def _missing(latest: dict[str, float | None], in_signoz: bool) -> Iterator[str]:
    if in_signoz:
        if absent := [name for name in _SIGNALS if latest[name] is None]:
            yield (
                f"SigNoz has had no {' or '.join(absent)} from a guarded agent in the last hour. Call "
                "reknit.init(service=...) in your agent, and set its OTEL_EXPORTER_OTLP_ENDPOINT to SigNoz's collector."
            )
        return
    if not any(latest.values()):
        yield (
            "No traces, metrics or logs have arrived. Call reknit.init(service=...) in your agent and let it finish a "
            "run; on another machine, also set REKNIT_URL and REKNIT_AGENT_TOKEN. Any other OTLP exporter needs this "
            "address and the header 'Authorization: Bearer <agent token>'."
        )
        return
    for name in _SIGNALS:
        if latest[name] is None:
            yield (
                f"No {name} have arrived. An agent that calls reknit.init() sends them shortly after its first run; "
                f"with your own OpenTelemetry set-up, add an OTLP exporter for {name} that sends to /v1/{name} here."
            )


def _unheard(agents: Sequence[Agent], arrivals: Sequence[Signals]) -> list[str]:
    heard = {Scope(one.service, one.environment) for one in arrivals if one.traces}
    busy = {Scope(agent.service, agent.environment) for agent in agents if agent.runs_started}
    return [f"{scope} has started runs, but none of its traces has arrived yet." for scope in sorted(busy - heard)]
