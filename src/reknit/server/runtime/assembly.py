"""Puts a supervisor's parts together, and takes them apart."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from sqlalchemy.exc import DBAPIError

from reknit.common.time import Clock
from reknit.config.model import Config
from reknit.config.signoz import SigNoz, SigNozSetupError
from reknit.config.tokens import Tokens
from reknit.evidence.embedded.source import EmbeddedEvidence
from reknit.evidence.signoz.filters import Unaskable
from reknit.evidence.signoz.queries import counts
from reknit.evidence.signoz.source import SigNozEvidence
from reknit.server.api.explain import advisor_of
from reknit.server.ingest.intake import Intake
from reknit.server.runtime.retention import Retention
from reknit.server.runtime.signoz import BEAT, DiscardingIntake, SigNozReporter
from reknit.server.runtime.wakeup import Wakeup
from reknit.server.services import Services
from reknit.store.database import Database
from reknit.store.election import LeaderElection
from reknit.store.replica_messages import ReplicaMessages
from reknit.store.schema import LaterVersion
from reknit.store.state import StateStore
from reknit.supervisor import Supervisor
from reknit.supervisor.alerts import Alerts
from reknit.supervisor.investigator import Investigator


class ServeError(Exception):
    """The supervisor cannot start; the message says what to change."""


@contextmanager
def open_services(config: Config, database_url: str, tokens: Tokens) -> Iterator[Services]:
    """Everything but the listeners, running."""
    try:
        database = Database(database_url)
    except DBAPIError as error:
        advice = "Check --database-url" if database_url.startswith("post") else "Restore it, or use another --data-dir"
        raise ServeError(f"Cannot open the database: {str(error.orig).strip()}. {advice}.") from None
    except LaterVersion as error:
        raise ServeError(str(error)) from None
    with ExitStack() as stack:
        stack.callback(database.close)
        embedded = EmbeddedEvidence(database, database.clock)
        state_store = StateStore(database)
        changed = Wakeup()
        signoz = None
        if config.signoz:
            signoz = stack.enter_context(closing(_connect(config.signoz, config, database.clock)))
        election = LeaderElection(database) if database.shared else None
        if election:
            election.start()
            stack.callback(election.stop)
        supervisor = Supervisor(
            config,
            signoz or embedded,
            state_store,
            election=election,
            replica_messages=ReplicaMessages(database) if database.shared else None,
            refusal=database.refusal,
            on_change=changed.notify,
            clock=database.clock,
        )
        services = Services(
            tokens=tokens,
            database=database,
            state_store=state_store,
            embedded=embedded,
            evidence=signoz or embedded,
            supervisor=supervisor,
            alerts=Alerts(supervisor),
            intake=DiscardingIntake(embedded) if signoz else Intake(embedded),
            leases_changed=changed,
            signoz=SigNozReporter(signoz, supervisor) if signoz else None,
        )
        for part in (supervisor, services.intake, Investigator(supervisor, lambda: advisor_of(services))):
            part.start()
            stack.callback(part.stop)
        if services.signoz:
            services.signoz.start()
            stack.callback(services.signoz.stop)
        retention = Retention(services)
        retention.start()
        stack.callback(retention.stop)
        yield services


def _connect(settings: SigNoz, config: Config, clock: Clock) -> SigNozEvidence:
    """SigNoz itself is not asked: if it is down, the supervisor starts all the same and says so."""
    try:
        for measure in config.all_measures():
            counts(measure)
        return SigNozEvidence(settings, clock, beat=BEAT)
    except (SigNozSetupError, Unaskable) as error:
        raise ServeError(str(error)) from None
