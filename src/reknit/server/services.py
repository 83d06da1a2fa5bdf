"""What routes work with. A route asks for it as `services: Running`."""

from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from reknit.config.tokens import Tokens
from reknit.evidence.embedded.source import EmbeddedEvidence
from reknit.evidence.protocol import Evidence
from reknit.server.ingest.intake import Intake
from reknit.server.runtime.signoz import SigNozReporter
from reknit.server.runtime.wakeup import Wakeup
from reknit.store.database import Database
from reknit.store.state import StateStore
from reknit.supervisor import Supervisor
from reknit.supervisor.alerts import Alerts


@dataclass(slots=True, kw_only=True)
class Services:
    """A running supervisor's parts."""

    tokens: Tokens
    database: Database
    state_store: StateStore
    embedded: EmbeddedEvidence  # where OTLP goes; it stays empty when the evidence is SigNoz
    evidence: Evidence  # where answers come from
    supervisor: Supervisor
    alerts: Alerts
    intake: Intake
    leases_changed: Wakeup
    signoz: SigNozReporter | None = None
    warnings: list[str] = field(default_factory=list)  # about the server itself, for `reknit status`


async def services_of(request: Request) -> Services:
    """The services of the application that took a request."""
    services: Services = request.app.state.services
    return services


Running = Annotated[Services, Depends(services_of)]
