"""The supervisor's status in the terminal."""

from reknit.cli.views.screen import Screen, ago, text, time_left
from reknit.evidence.protocol import Signals
from reknit.protocol.records import Scope
from reknit.replies import CureInForce, SigNozStatus, SupervisorStatus


def show_status(status: SupervisorStatus, url: str) -> None:
    """Print whether the supervisor is ready and what to fix, and then its telemetry, cures and agents."""
    screen = Screen()
    state = text("Ready", "bold green") if status.ready else text("Not ready", "bold yellow")
    screen.line(state, f": {url}, policy {status.mode}, open incidents: {status.open_incidents}")
    if replica := status.replica:
        role = "leads" if replica.leading else f"follows {replica.leader or 'nobody yet'}"
        screen.line(f"The replica {replica.name} answered, and it {role}.")
    if status.signoz:
        _show_signoz(screen, status.signoz)
    for problem in status.problems:
        screen.line(text("Fix: ", "yellow"), problem)
    for warning in status.warnings:
        screen.line(text("Warning: ", "yellow"), warning)
    if status.services:
        screen.heading("Telemetry")
        screen.table(("Service", "Traces", "Metrics", "Logs"), map(_signals_row, status.services))
    if status.learning:
        screen.heading("Still learning")
        for sentence in status.learning:
            screen.line(sentence)
    if status.leases:
        screen.heading("Cures in force")
        screen.table(("Lease?", "Cure", "Service", "Target", "Incident", ">Left"), map(_lease_row, status.leases))
    _show_agents(screen, status)


def _show_signoz(screen: Screen, signoz: SigNozStatus) -> None:
    key = ""
    if signoz.account:
        key = f", key of {signoz.account} ({', '.join(signoz.roles) or 'no role'})"
    screen.line(f"SigNoz {signoz.version or '(version unknown)'} at {signoz.url}{key}")
    for runs in signoz.runs:
        screen.line(f"  {Scope(runs.service, runs.environment)}: it shows {runs.found} of the last {runs.started} runs")


def _signals_row(signals: Signals) -> list[object]:
    arrivals = [ago(time) or text("never", "yellow") for time in (signals.traces, signals.metrics, signals.logs)]
    return [Scope(signals.service, signals.environment), *arrivals]


def _lease_row(lease: CureInForce) -> list[object]:
    scope = Scope(lease.service, lease.environment)
    return [lease.id, lease.cure, scope, lease.target or None, lease.incident_id, time_left(lease.expires_at)]


def _show_agents(screen: Screen, status: SupervisorStatus) -> None:
    if not status.agents:
        screen.heading("No agent is connected, so no cure could reach one.")
        return
    cures = {lease.id: f"{lease.cure} ({lease.id})" for lease in status.leases}
    rows = []
    warnings: set[str] = set()
    for agent in status.agents:
        scope = Scope(agent.service, agent.environment)
        applied = ", ".join(cures.get(lease, lease) for lease in agent.applied)
        rows.append((agent.id, scope, agent.version, ago(agent.seen_at), agent.runs_started, applied or None))
        warnings.update(f"{scope}: {warning}" for warning in agent.warnings)
    screen.heading("Agents")
    screen.table(("Agent", "Service", "Version?", "Seen?", ">Runs?", "Leases applied"), rows)
    for warning in sorted(warnings):
        screen.line(text("Warning: ", "yellow"), warning)
