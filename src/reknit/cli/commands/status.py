"""`reknit status`"""

from typing import Annotated, Any

import typer

from reknit.cli.common import AsJson, Url, connected, print_json
from reknit.protocol.records import Scope


def status(
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 unless it is ready.")] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show whether telemetry is arriving, what to fix if not, and which agents are connected."""
    with connected(url) as api:
        report = api.get("/api/v1/status")
    if as_json:
        print_json(report)
    else:
        _show(report, api.url)
    if check and not report["ready"]:
        raise typer.Exit(1)


def _show(report: dict[str, Any], url: str) -> None:
    from reknit.cli.views.screen import Screen, ago, seconds_since, text
    from reknit.common.time import format_duration

    screen = Screen()
    state = text("Ready", "bold green") if report["ready"] else text("Not ready", "bold yellow")
    screen.line(state, f": {url}, policy {report['mode']}, open incidents: {report['open_incidents']}")
    if replica := report["replica"]:
        role = "leads" if replica["leading"] else f"follows {replica['leader'] or 'nobody yet'}"
        screen.line(f"The replica {replica['name']} answered, and it {role}.")
    if signoz := report["signoz"]:
        key = f", key of {signoz['account']} ({', '.join(signoz['roles']) or 'no role'})" if signoz["account"] else ""
        screen.line(f"SigNoz {signoz['version'] or '(version unknown)'} at {signoz['url']}{key}")
        for one in signoz["runs"]:
            screen.line(f"  {_scope(one)}: it shows {one['found']} of the last {one['started']} runs")
    for problem in report["problems"]:
        screen.line(text("Fix: ", "yellow"), problem)
    for warning in report["warnings"]:
        screen.line(text("Warning: ", "yellow"), warning)

    if report["services"]:
        screen.heading("Telemetry")
        screen.table(
            ("Service", "Traces", "Metrics", "Logs"),
            (
                (_scope(one), *(ago(one[name]) or text("never", "yellow") for name in ("traces", "metrics", "logs")))
                for one in report["services"]
            ),
        )

    if report["leases"]:
        screen.heading("Cures in force")
        screen.table(
            ("Lease?", "Cure", "Service", "Target", "Incident", ">Left"),
            (
                (
                    one["id"],
                    one["cure"],
                    _scope(one),
                    one["target"] or None,
                    one["incident_id"],
                    format_duration(max(0, left)),
                )
                for one in report["leases"]
                for left in [-seconds_since(one["expires_at"])]
            ),
        )

    screen.heading("Agents" if report["agents"] else "No agent is connected, so no cure could reach one.")
    if report["agents"]:
        cures = {lease["id"]: f"{lease['cure']} ({lease['id']})" for lease in report["leases"]}
        rows = []
        for agent in report["agents"]:
            applied = ", ".join(cures.get(lease, lease) for lease in agent["applied"]) or None
            seen = ago(agent["seen_at"])
            rows.append((agent["id"], _scope(agent), agent["version"], seen, agent["runs_started"], applied))
        screen.table(("Agent", "Service", "Version?", "Seen?", ">Runs?", "Leases applied"), rows)
    for scope, warning in sorted({(_scope(agent), line) for agent in report["agents"] for line in agent["warnings"]}):
        screen.line(text("Warning: ", "yellow"), f"{scope}: {warning}")


def _scope(record: dict[str, Any]) -> str:
    return str(Scope(record["service"], record["environment"]))
