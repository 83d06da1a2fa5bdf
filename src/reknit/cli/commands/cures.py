"""`reknit cures`"""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from reknit.cli.common import AsJson, Url, connected, fail, plain, print_json, segment

app = typer.Typer(help="List the cures in force, and steer them. Every action is recorded with your login name.")

Id = Annotated[str, typer.Argument(metavar="ID", help="An incident, or one of its leases.")]
Service = Annotated[str | None, typer.Option(metavar="NAME", show_default="every service")]
Environment = Annotated[str | None, typer.Option(metavar="NAME", help="Needed only if the service has several.")]


@app.callback(invoke_without_command=True)
def _list(context: typer.Context, url: Url = None, as_json: AsJson = False) -> None:
    if context.invoked_subcommand:
        if url or as_json:
            fail(f"Put --url and --json after '{context.invoked_subcommand}'.")
        return
    with connected(url) as api:
        found = api.get("/api/v1/cures")
    if as_json:
        print_json(found)
        return

    from reknit.cli.views.cures import show_cures

    show_cures(found)


@app.command()
def apply(
    cure: Annotated[str, typer.Argument(help="As in reknit.yaml: break_circuit, or 'set_knob: {values: {k: 5}}'.")],
    service: Annotated[str, typer.Option(metavar="NAME")],
    failure: Annotated[str, typer.Option(metavar="MODE", help="The failure mode whose measure judges the cure.")],
    target: Annotated[str | None, typer.Option(metavar="NAME", help="The tool, model or run name.")] = None,
    environment: Environment = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Apply a cure by hand. It is verified like any other."""
    import yaml

    try:
        entry = yaml.safe_load(cure)
    except yaml.YAMLError as error:
        fail(f"The cure is not valid YAML: {error}")
    body = {"cure": entry, "service": service, "environment": environment, "failure": failure, "target": target}
    _act(url, "/cures", body, as_json)


@app.command()
def approve(id: Id, url: Url = None, as_json: AsJson = False) -> None:
    """Apply what a dry run proposed."""
    _act(url, f"/incidents/{segment(id)}/approve", None, as_json)


@app.command()
def extend(
    id: Id,
    by: Annotated[str, typer.Option(metavar="TIME", help="Such as 30m or 2h.")] = "1h",
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Make a lease last longer."""
    _act(url, f"/cures/{segment(id)}/extend", {"by": by}, as_json)


@app.command()
def revert(id: Id, url: Url = None, as_json: AsJson = False) -> None:
    """End a cure now, and take the incident over: Reknit tries nothing else for it."""
    _act(url, f"/cures/{segment(id)}/revert", None, as_json)


@app.command()
def silence(
    failure: Annotated[str, typer.Argument(metavar="MODE")],
    lasting: Annotated[str, typer.Option("--for", metavar="TIME", help="Such as 30m or 2d.")] = "1h",
    end: Annotated[bool, typer.Option("--end", help="End the silence now.")] = False,
    service: Service = None,
    environment: Environment = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Open no incident for a failure mode, for a time."""
    body = {"failure": failure, "service": service, "environment": environment, "lasting": None if end else lasting}
    _act(url, "/silences", body, as_json, f"{failure} is {'watched again' if end else f'silenced for {lasting}'}.")


@app.command()
def pause(url: Url = None, as_json: AsJson = False) -> None:
    """Apply no new cure. Faults are paged instead; cures in force run their course."""
    _act(url, "/pause", None, as_json, "Paused. `reknit cures resume` undoes this.")


@app.command()
def resume(url: Url = None, as_json: AsJson = False) -> None:
    """End a pause."""
    _act(url, "/resume", None, as_json, "Resumed.")


@app.command()
def test_page(url: Url = None, as_json: AsJson = False) -> None:
    """Send a real page to every configured channel, and then resolve it."""
    with connected(url) as api:
        errors = api.post("/api/v1/test-page")
    if as_json:
        print_json({"channels": [{"delivered": error is None, "error": error} for error in errors]})
    elif not errors:
        fail("No channel is configured, so pages go only to the supervisor's log. Add one under `page:`.")
    else:
        for number, error in enumerate(errors, 1):
            typer.echo(f"Channel {number}: {plain(error or 'delivered')}")
    raise typer.Exit(1 if any(errors) or not errors else 0)


def _act(url: str | None, path: str, body: Mapping[str, Any] | None, as_json: bool, done: str = "") -> None:
    with connected(url) as api:
        incident = api.post(f"/api/v1{path}", body)
        if as_json:
            print_json(incident or api.get("/api/v1/cures"))
        elif incident:
            last = next(stage for stage in reversed(incident["stages"]) if stage["name"] == "heal")
            typer.echo(f"{plain(last['summary'])}\nSee: reknit incidents {incident['id']}")
        else:
            typer.echo(plain(done))
